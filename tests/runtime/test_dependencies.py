"""Outputs that used the trained model expire when training repeats. The summaries are as release 0.1.0 stores them."""

import json

import pytest

from rerank_ray.planning import plan_stages, prepare_run
from rerank_ray.recipe import STAGE_NAMES
from rerank_ray.runtime import dependencies
from rerank_ray.storage.output_directory import OutputDirectory, StageResult
from tests.support.data import write_pairs


def plan_recipe(directory, *overrides):
    """Return the stages of a recipe that uses the trained model in `evaluate`, `score` and `export`, by name."""
    (directory / "base").mkdir(exist_ok=True)
    (directory / "base/config.json").write_text(json.dumps({"model_type": "bert"}))
    pairs_path = write_pairs(directory / "pairs.jsonl", [("a query", "a passage", 1)])
    recipe = {
        "output": str(directory / "output"),
        "curate": {"sources": {"labelled": {"kind": "pairs", "path": pairs_path}}},
        "train": {"model": str(directory / "base")},
        "evaluate": {"sets": {"held_out": "dataset/test"}},
        "score": {"path": pairs_path},
        "export": {},
    }
    return {stage.name: stage for stage in plan_stages(*prepare_run(recipe, overrides, None, None), None)}


@pytest.fixture
def stages(tmp_path):
    return plan_recipe(tmp_path)


@pytest.fixture
def output(stages, tmp_path):
    output = OutputDirectory(str(tmp_path / "output"))
    train_fingerprint = stages["train"].fingerprint
    summaries = {
        "curate": {},
        "train": {},
        "evaluate": {"uses_trained": True, "trained": train_fingerprint},
        "score": {"uses_trained": False},
    }
    with output.hold_lease():
        for name, summary in summaries.items():
            output.publish(name, stages[name].fingerprint, StageResult([], summary))
        yield output


def list_expired_stages(output):
    return [name for name in STAGE_NAMES if (manifest := output.find_manifest(name)) and not manifest.fingerprint]


@pytest.mark.parametrize("name", ["evaluate", "score", "export"])
def test_stage_that_uses_the_trained_model_records_its_fingerprint(stages, output, name):
    assert dependencies.make_summary_entries(stages[name], output) == {"trained": stages["train"].fingerprint}


def test_stage_that_uses_another_model_has_no_dependency(tmp_path):
    stages = plan_recipe(tmp_path, f"score.model={tmp_path}/base", f"export.model={tmp_path}/base")
    assert [name for name, stage in stages.items() if stage.depends_on] == ["evaluate"]


def test_repeated_training_expires_only_its_dependents(stages, output):
    dependencies.expire_dependents(stages["train"], STAGE_NAMES, output)
    assert list_expired_stages(output) == ["evaluate"]


def test_repeated_curation_expires_nothing(stages, output):
    dependencies.expire_dependents(stages["curate"], STAGE_NAMES, output)
    assert list_expired_stages(output) == []


def test_training_with_other_settings_expires_nothing(output, tmp_path):
    dependencies.expire_dependents(plan_recipe(tmp_path, "train.pairs.epochs=7")["train"], STAGE_NAMES, output)
    assert list_expired_stages(output) == []


def test_dependencies_are_not_current_after_training_another_model(output):
    assert dependencies.has_current_dependencies(output.read_manifest("evaluate"), output)
    output.publish("train", "another fingerprint", StageResult([], {}))
    assert not dependencies.has_current_dependencies(output.read_manifest("evaluate"), output)
    assert dependencies.has_current_dependencies(output.read_manifest("score"), output)
