import pytest

import rerank_ray
from rerank_ray import UserError
from rerank_ray.curate.stage import CurateStage
from rerank_ray.storage.output_directory import StageResult
from tests.support.data import write_pairs


@pytest.mark.parametrize("stage_error", [None, UserError("the node does not share the file")])
def test_input_appended_to_during_a_stage_is_named(cluster, tmp_path, monkeypatch, stage_error):
    for file_name in ("a.jsonl", "b.jsonl"):
        write_pairs(tmp_path / "in" / file_name, [("query", "passage", 1)])

    def append_to_input(*_):
        with open(tmp_path / "in/b.jsonl", "a") as file:
            file.write("{}\n")
        if stage_error:
            raise stage_error
        return StageResult([], {})

    monkeypatch.setattr(CurateStage, "run", append_to_input)
    sources = {"log": {"kind": "pairs", "path": str(tmp_path / "in")}}
    with pytest.raises(UserError, match=r"b\.jsonl was modified during the run"):
        rerank_ray.build({"output": str(tmp_path / "out"), "curate": {"sources": sources}})
    assert not (tmp_path / "out/.manifests/curate.json").exists()
