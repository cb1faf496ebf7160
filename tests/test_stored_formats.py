"""Python names that are also stored data. The expected values are those of format version 1."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import save_file

from rerank_ray import UserError
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.planning import plan_stages, prepare_run
from rerank_ray.runtime.stage import compute_fingerprint
from rerank_ray.storage.output_directory import Manifest
from rerank_ray.train import checkpoints
from rerank_ray.train.trainer import TrainerState
from tests.support.data import write_jsonl, write_pairs


@pytest.fixture
def prepared_recipe(tmp_path):
    """A recipe with every stage, whose input files have fixed content."""
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 1}
    (model_directory / "config.json").write_text(json.dumps(config))
    pairs_path = write_pairs(tmp_path / "pairs.jsonl", [("a query", "a passage", 1), ("a query", "another", 0)])
    paper = {"id": "1", "title": "A title", "abstract": "An abstract", "year": 2020, "references": ["2"]}
    phase = {"epochs": 1, "learning_rate": 2e-5}
    recipe = {
        "output": str(tmp_path / "output"),
        "citations": {"papers": write_jsonl(tmp_path / "papers.jsonl", [paper])},
        "curate": {"sources": {"labelled": {"kind": "pairs", "path": pairs_path}}},
        "distill": {"collections": {"curated": "dataset/train"}, "teacher": str(model_directory), "val_share": 0.02},
        "train": {"model": str(model_directory), "pairs": phase, "lists": phase},
        "evaluate": {"sets": {"held_out": "dataset/test"}},
        "score": {"path": pairs_path},
        "export": {},
    }
    return prepare_run(recipe, [], None, None)


def test_stage_fingerprints_are_unchanged(prepared_recipe):
    fingerprints = {stage.name: stage.fingerprint for stage in plan_stages(*prepared_recipe, None)}
    assert fingerprints == {
        "citations": "97fac44cc3575298",
        "curate": "4e421a7e9c5d9ac9",
        "distill": "af683e6c85107dc9",
        "train": "7fb96cbc4f03465b",
        "evaluate": "489583ae04891c7d",
        "score": "fdc094a1549422f2",
        "export": "d9c1377c6ed69e00",
    }


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [([], "a8c94b37b4d8f3fa"), (["distill.teacher=null", "distill.retriever=bm25"], "bbce034830d85f8f")],
)
def test_fingerprint_of_distill_without_curate_is_unchanged(prepared_recipe, overrides, expected):
    recipe, _ = prepared_recipe
    distill = {"collections": {"labelled": recipe.score.path}, "teacher": recipe.train.model, "val_share": 0.02}
    (stage,) = plan_stages(*prepare_run({"output": recipe.output, "distill": distill}, overrides, None, None), None)
    assert stage.fingerprint == expected


def test_fingerprint_of_strict_rules_is_unchanged(prepared_recipe):
    def get_fingerprint(*overrides):
        recipe, _ = prepared_recipe
        curate = {"rules": "strict", "sources": {"labelled": {"kind": "pairs", "path": recipe.score.path}}}
        (stage,) = plan_stages(*prepare_run({"output": recipe.output, "curate": curate}, overrides, None, None), None)
        return stage.fingerprint

    assert get_fingerprint() == "03c8d66c8754d6fd"
    assert get_fingerprint("curate.steps.merge_words=false") != get_fingerprint()


def test_teacher_score_directory_is_unchanged(prepared_recipe):
    recipe, context = prepared_recipe
    assert (
        compute_fingerprint(ModelSpec("distill.teacher", recipe.distill.teacher[0], context).get_fingerprint_inputs())
        == "0c2a13e750739919"
    )


def test_manifest_keys_are_unchanged():
    assert {field.name for field in dataclasses.fields(Manifest)} == {"format", "fingerprint", "files", "summary"}


def test_checkpoint_state_keys_are_unchanged():
    expected = "step pairs seconds curve validations start best probe_scores losses resumed_from"
    assert set(dataclasses.asdict(TrainerState())) == set(expected.split())


def test_checkpoint_of_an_unknown_format_raises_user_error(tmp_path):
    save_file({"weights/a": torch.zeros(1)}, tmp_path / "step-000000001.safetensors", {"format": "2", "state": "{}"})
    with pytest.raises(UserError, match=r"step-000000001.safetensors has checkpoint format 2"):
        checkpoints.open_latest_checkpoint(str(tmp_path)).__enter__()
