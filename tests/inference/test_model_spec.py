"""How a recipe's models are identified, fingerprinted and checked before any stage runs."""

import json
import shutil
import sys

import httpx2
import numpy as np
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RevisionNotFoundError

from rerank_ray import Reranker, UserError
from rerank_ray.collections.source import CollectionSource
from rerank_ray.evaluate.mteb_writer import get_model_directory
from rerank_ray.formats.file_discovery import find_table_files
from rerank_ray.model.prompts import QWEN3_TASK
from rerank_ray.pipeline import build, dry_run
from rerank_ray.planning import plan_stages, prepare_run
from rerank_ray.storage.model_source import ModelSource
from tests.collections.helpers import write_files
from tests.support.data import write_pairs
from tests.support.models import CAUSAL_MODEL, PAIRS, TRAINED_RERANKER
from tests.support.stand_ins import PAIR_TEMPLATE, PROMPT, make_stand_in
from tests.test_cli import find_imported_modules

PROMPT_SETTINGS = {key: list(value) for key, value in PROMPT.items()}


@pytest.fixture
def make_recipe(tmp_path):
    pairs_path = write_pairs(tmp_path / "pairs.jsonl", [("a query", "a passage", 1), ("a query", "another", 0)])

    def build_recipe(**sections):
        sources = {"labelled": {"kind": "pairs", "path": pairs_path}}
        return {"output": str(tmp_path / "output"), "curate": {"sources": sources}} | sections

    return build_recipe


def make_evaluate_section(**models):
    return {"sets": {"held_out": "dataset/test"}, "models": models}


def plan_recipe(recipe):
    return {stage.name: stage for stage in plan_stages(*prepare_run(recipe, [], None, None), None)}


@pytest.mark.parametrize(
    ("name", "settings", "expected_kind", "was_scored_wrongly", "was_trained_wrongly"),
    [
        ("classifier", {}, "classifier", False, False),
        ("two_labels", {}, "classifier", False, True),
        ("module_stack", {}, "classifier", True, True),
        ("default_prompt", {}, "classifier", True, True),
        ("chat_classifier", {}, "classifier", True, True),
        ("logit_score", {}, "causal", True, True),
        ("chat_model", PROMPT_SETTINGS, "causal", False, True),
        ("Qwen3-Reranker-0.6B", {}, "causal", False, True),
        ("unigram_reranker", {}, "classifier", True, True),
    ],
)
def test_reranker_is_the_base_and_only_wrong_outputs_get_new_fingerprints(
    make_recipe, name, settings, expected_kind, was_scored_wrongly, was_trained_wrongly
):
    stages = plan_recipe(make_recipe(train={"model": make_stand_in(name)} | settings, evaluate=make_evaluate_section()))
    base_model = stages["evaluate"].systems.models["base"]
    assert base_model.kind == expected_kind
    assert ("features" in base_model.get_fingerprint_inputs()) == was_scored_wrongly
    assert ("features" in stages["train"].get_fingerprint_inputs()) == was_trained_wrongly


def test_scores_of_qwen3_reranker_with_a_saved_template_are_reused(make_recipe, tmp_path):
    directory = shutil.copytree(make_stand_in("yes_no_template"), tmp_path / "model")
    (directory / "chat_template.jinja").write_text(QWEN3_TASK + PAIR_TEMPLATE)
    stages = plan_recipe(make_recipe(evaluate=make_evaluate_section(qwen=str(directory))))
    assert "features" not in stages["evaluate"].systems.models["qwen"].get_fingerprint_inputs()


def test_planning_again_does_not_import_transformers(make_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    recipe = make_recipe(train={"model": make_stand_in("unigram_reranker")}, evaluate=make_evaluate_section())
    fingerprints = [stage.fingerprint for stage in plan_recipe(recipe).values()]
    statements = (
        "from rerank_ray.planning import plan_stages, prepare_run; "
        f"stages = plan_stages(*prepare_run({recipe!r}, [], None, None), None); "
        f"assert [stage.fingerprint for stage in stages] == {fingerprints!r}"
    )
    assert find_imported_modules(statements, ["transformers", "torch"]) == []


@pytest.mark.parametrize("architectures", [None, ["Qwen3Model"], ["Qwen3ForSequenceClassification"]], ids=str)
def test_kind_causal_overrides_the_models_files(make_recipe, tmp_path, architectures):
    directory = shutil.copytree(make_stand_in("chat_model"), tmp_path / "model")
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"architectures": architectures}))
    settings = {"name": str(directory), "kind": "causal", "precision": "fp32"} | PROMPT_SETTINGS
    model = plan_recipe(make_recipe(evaluate=make_evaluate_section(other=settings)))["evaluate"].systems.models["other"]
    model.validate()
    model.check_tokenizer()
    assert model.shares_query_prefixes()
    assert "features" not in model.get_fingerprint_inputs()
    expected = Reranker(make_stand_in("chat_model"), precision="fp32", **PROMPT).predict(PAIRS)
    np.testing.assert_allclose(model.load_model().predict(PAIRS), expected, atol=1e-5)


def get_documents_fingerprint_inputs(tmp_path, train_section):
    directory = write_files(tmp_path / "documents", {"page.txt": "The pool opens at seven."})
    sections = {"train": train_section, "evaluate": {"sets": {"pages": {"corpus": directory}}}}
    recipe, context = prepare_run({"output": str(tmp_path / "output")} | sections, [], None, None)
    return CollectionSource("pages", recipe.evaluate.sets["pages"], context, "test").get_fingerprint_inputs()


@pytest.mark.parametrize(("name", "was_split_wrongly"), [("module_stack", False), ("unigram_reranker", True)])
def test_only_passages_of_a_mismatched_tokenizer_get_a_new_fingerprint(tmp_path, name, was_split_wrongly):
    inputs = get_documents_fingerprint_inputs(tmp_path, {"model": make_stand_in(name)})
    assert ("features" in inputs) == was_split_wrongly


def test_documents_are_split_with_the_pinned_revision(tmp_path, monkeypatch):
    from rerank_ray.runtime import model_lookup

    commit = model_lookup.resolve_hub_commit(TRAINED_RERANKER, None)
    monkeypatch.setattr(model_lookup, "resolve_hub_commit", lambda _, revision: {"pinned": commit}[revision])
    inputs = get_documents_fingerprint_inputs(tmp_path, {"model": TRAINED_RERANKER, "revision": "pinned"})
    assert inputs["tokenizer"] == commit


def test_systems_of_one_hub_model_have_separate_mteb_directories(make_recipe):
    models = {name: {"name": CAUSAL_MODEL, "instruction": name} | PROMPT_SETTINGS for name in ("first", "second")}
    systems = plan_recipe(make_recipe(evaluate=make_evaluate_section(**models)))["evaluate"].systems
    assert get_model_directory("mteb", "first", systems) != get_model_directory("mteb", "second", systems)


def test_revision_applies_to_training_and_to_the_base_model(make_recipe, monkeypatch):
    from rerank_ray.runtime import model_lookup

    commit = model_lookup.resolve_hub_commit(TRAINED_RERANKER, None)
    monkeypatch.setattr(model_lookup, "resolve_hub_commit", lambda _, revision: {"patched": commit}[revision])
    train_section = {"model": TRAINED_RERANKER, "revision": "patched"}
    stages = plan_recipe(make_recipe(train=train_section, evaluate=make_evaluate_section()))
    assert stages["train"].get_fingerprint_inputs()["model"] == commit
    assert stages["evaluate"].systems.models["base"].source.version == commit


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("three_labels", {}, "has 3 labels"),
        ("chat_model", {}, "needs both `prompt` and `tokens`"),
        ("conversation_classifier", {}, "cannot format a pair"),
        ("logit_score", {"tokens": ["no", "definitely"]}, "'definitely' is not one token"),
        ("mt5-13b-mmarco-100k", {"tokens": ["no", "definitely"]}, "'definitely' is not one token"),
    ],
)
def test_dry_run_rejects_an_unusable_model(make_recipe, name, settings, message):
    with pytest.raises(UserError, match=f"evaluate.models.other: .*{message}"):
        dry_run(make_recipe(evaluate=make_evaluate_section(other={"name": make_stand_in(name)} | settings)))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("chat_model", [], "train.model: .* needs both `prompt` and `tokens`"),
        ("classifier", ["train.layers=3"], "has only 2 layers"),
        ("logit_score", ["train.lora.rank=4", "export.model=trained"], "export.model: .* Set export=null"),
    ],
)
def test_dry_run_rejects_an_unusable_student(make_recipe, name, overrides, message):
    with pytest.raises(UserError, match=message):
        dry_run(make_recipe(train={"model": make_stand_in(name)}), overrides)


@pytest.mark.parametrize(
    ("name", "message"), [("bm25", "applies only to an embedding model"), (TRAINED_RERANKER, r"rerank-ray\[faiss\]")]
)
def test_dry_run_rejects_an_unusable_approximate_index(make_recipe, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "faiss", None)
    sets = {"held_out": {"path": "dataset/test", "retriever": {"name": name, "index": "approximate"}}}
    with pytest.raises(UserError, match=message):
        dry_run(make_recipe(evaluate={"sets": sets}))


def test_build_rejects_an_unusable_model_before_any_stage(cluster, make_recipe, tmp_path):
    models = {"usable": make_stand_in("classifier"), "other": make_stand_in("three_labels")}
    with pytest.raises(UserError, match=r"evaluate.models.other: .*has 3 labels"):
        build(make_recipe(evaluate=make_evaluate_section(**models)))
    assert not (tmp_path / "output/dataset").exists()


def test_dry_run_rejects_a_model_without_tokenizer_files(make_recipe, make_tiny_model, tmp_path):
    directory = shutil.copytree(make_tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match=r"train.model: .* has no tokenizer files"):
        dry_run(make_recipe(train={"model": str(directory)}))


def make_http_error(error_class, status_code, message):
    return error_class(
        message, response=httpx2.Response(status_code, request=httpx2.Request("HEAD", "http://127.0.0.1"))
    )


def mock_hub_status(monkeypatch, status_code):
    def download_file(*arguments, **options):
        raise LocalEntryNotFoundError("not cached") from make_http_error(HfHubHTTPError, status_code, f"{status_code}")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)


def test_hub_fault_is_not_a_missing_file(monkeypatch):
    source = ModelSource("owner/model", "0" * 40, on_hub=True)
    mock_hub_status(monkeypatch, 503)
    with pytest.raises(UserError, match=r"downloading modules.json of owner/model .* failed: 503"):
        source.read_layout()
    mock_hub_status(monkeypatch, 404)
    assert source.read_json("modules.json") is None


def test_hub_refusal_of_a_dataset_gives_its_reason(monkeypatch):
    def get_repository_info(*arguments, **options):
        raise make_http_error(RevisionNotFoundError, 404, "Revision Not Found")

    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", get_repository_info)
    with pytest.raises(UserError, match="cannot be read: Revision Not Found"):
        find_table_files("hf://datasets/owner/data@typo")
