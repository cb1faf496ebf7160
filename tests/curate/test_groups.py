import pyarrow as pa

from rerank_ray.curate import sources
from rerank_ray.curate.settings import CurateSettings, SourceSettings
from rerank_ray.formats import tables


def test_merged_group_cell_continues_in_later_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BATCH_ROWS", 64)
    topics = ["", "first", *[""] * 200, "second", *[" "] * 100]
    (tmp_path / "a.csv").write_text("question,answer,topic\n" + "".join(f"q,a,{topic}\n" for topic in topics))
    source = SourceSettings(kind="qa", path=[str(tmp_path / "a.csv")], columns={"group": "topic"})
    (task,) = sources.Sources(CurateSettings(sources={"faq": source})).readings()
    batches = list(sources.read(task))
    groups = pa.concat_tables(batches)["group"].to_pylist()
    assert len(batches) == 5
    assert groups == [0, *[groups[1]] * 201, *[groups[-1]] * 101]
    assert len(set(groups)) == 3
