import pytest

from rerank_ray import UserError
from rerank_ray.recipe_loader import dump_recipe, get_shipped_recipes_directory, load_recipe
from rerank_ray.reference import format_reference

SHORTHAND_OVERRIDES = [
    "evaluate.models.other=some/model",
    "evaluate.models.other.max_length=64",
    "evaluate.sets.helpdesk.retriever=bm25",
]
TWO_PHASE_RECIPE = {
    "output": "x",
    "curate": {"sources": {"a": {"kind": "qa", "path": "a"}, "b": {"kind": "pairs", "path": "b"}}},
    "distill": {"collections": {"a": "a"}, "teacher": "t"},
    "train": {"model": "m"},
}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.wokers=2", "unknown key train.wokers; did you mean 'workers'?"),
        ("curate.sources.faq.knd=qa", "did you mean 'kind'?"),
        ("curate.sources.faq.kind=QA", "did you mean 'qa'?"),
        ("train.workers=many", "train.workers: Value 'many'"),
        ("train.workers=0", "train.workers must be at least 1"),
        ("train.pairs.loss=ranknet", "loss cannot be 'ranknet' here"),
        ("train=3", "train takes keys and values"),
        ("curate.sources.new.kind=qa", "give either path or dataset"),
        ("curate.sources.new.path=x", "curate.sources.new.kind is required"),
        ("curate.sources.faq.kind=graded", "needs a threshold"),
        ("evaluate.models.a/b=x", "a name is text made of"),
        ("my.yaml", "write --config my.yaml"),
    ],
)
def test_invalid_override_error_names_the_file_and_the_key(override, message):
    with pytest.raises(UserError, match=r"quickstart\.yaml") as raised:
        load_recipe(None, [override])
    assert message in str(raised.value)


def test_override_keeps_the_value_given_as_shorthand():
    recipe = load_recipe(None, SHORTHAND_OVERRIDES)
    assert recipe.evaluate.models["other"].name == "some/model"


def test_dumped_recipe_loads_as_an_equal_recipe(tmp_path):
    recipe = load_recipe(None, SHORTHAND_OVERRIDES)
    (tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "recipe.yaml") == recipe


def test_loss_override_replaces_only_the_default_loss_of_its_phase():
    phases = load_recipe(TWO_PHASE_RECIPE, ["train.lists.loss=kl"]).train.get_phases()
    assert {name: phase.loss for name, phase in phases.items()} == {"pairs": {"bce": 1}, "lists": {"kl": 1}}


def test_disabling_the_pairs_phase_keeps_the_default_lists_phase():
    phases = load_recipe(TWO_PHASE_RECIPE, ["train.pairs=null"]).train.get_phases()
    assert phases["lists"].loss == {"listnet": 1, "infonce": 0.3}


def load_with_teacher(teacher, overrides=()):
    distill = TWO_PHASE_RECIPE["distill"] | {"teacher": teacher}
    return load_recipe(TWO_PHASE_RECIPE | {"distill": distill, "evaluate": {}}, overrides)


@pytest.mark.parametrize(
    ("teacher", "overrides", "expected"),
    [
        ("a", ["distill.teacher.max_length=256"], [("a", 256)]),
        ("a", ["distill.teacher={max_length: 256}"], [("a", 256)]),
        ("a", ["distill.teacher.0.max_length=256"], [("a", 256)]),
        (["a"], ["distill.teacher.max_length=256"], [("a", 256)]),
        (None, ["distill.teacher.name=a"], [("a", None)]),
        ("a", ["distill.teacher=[b, bm25]", "distill.teacher.0.max_length=256"], [("b", 256), ("bm25", None)]),
        (["a", "b"], ["distill.teacher[1].max_length=256"], [("a", None), ("b", 256)]),
        (["a", "b"], ["distill.teacher=c", "distill.teacher.max_length=256"], [("c", 256)]),
        (["a", "b"], ["distill.teacher={name: c}"], [("c", None)]),
        (["a", "b"], ["distill.teacher=null"], []),
    ],
)
def test_teacher_overrides(teacher, overrides, expected):
    members = load_with_teacher(teacher, overrides).distill.teacher
    assert [(member.name, member.max_length) for member in members or ()] == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("distill.teacher.max_length=256", "as in distill.teacher.0.max_length=256"),
        ("distill.teacher=[]", "teacher is an empty list"),
        ("distill.teacher=[a, trained]", "cannot be the teacher"),
    ],
)
def test_invalid_ensemble_is_an_error(override, message):
    with pytest.raises(UserError, match=message):
        load_with_teacher(["a", "b"], [override])


def test_interpolation_refers_to_a_single_teacher_after_overrides():
    recipe = load_with_teacher({"name": "a"}, ["train.model=${distill.teacher.name}", "seed=1"])
    assert recipe.train.model == "a"


@pytest.mark.parametrize(
    ("teacher", "expected_models", "expected_tokenizer"),
    [("a", ["teacher"], "a"), (["bm25", "a", "b"], [], "a"), ("BM25", [], "m"), (None, [], "m")],
)
def test_defaults_that_follow_the_teacher(tmp_path, teacher, expected_models, expected_tokenizer):
    recipe = load_with_teacher(teacher)
    assert list(recipe.evaluate.models) == expected_models
    assert recipe.get_default_tokenizer_name() == expected_tokenizer
    (tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "recipe.yaml") == recipe


def test_recipe_reference_is_up_to_date():
    reference_path = get_shipped_recipes_directory().parent / "docs/recipe.md"
    assert reference_path.read_text() == format_reference(), "run python -m rerank_ray.reference"


@pytest.mark.parametrize(
    ("kinds", "train", "collection", "expected"),
    [
        (["qa"], {}, None, {"lists": ["qa"]}),
        (["qa"], {"lists": {"epochs": 2}}, None, {"lists": ["qa"]}),
        (["qa"], {"pairs": {}}, None, {"pairs": None}),
        (["qa", "nli"], {}, None, {"pairs": None, "lists": ["qa"]}),
        (["nli"], {}, None, {"pairs": None}),
        (["qa"], {}, "documents", {"lists": ["qa"]}),
        (["qa"], {"lists": {}}, "documents", {"lists": []}),
        (["qa"], {}, "dataset/train", {"pairs": None, "lists": []}),
    ],
)
def test_default_phases_and_their_sources(tmp_path, kinds, train, collection, expected):
    sources = {kind: {"kind": kind, "path": "a.csv"} for kind in kinds}
    values = {"output": "out", "curate": {"sources": sources}, "train": {"model": "model", **train}}
    if collection:
        values["distill"] = {"collections": {"a": collection}, "teacher": "bm25"}
    recipe = load_recipe(values)
    assert {name: getattr(phase, "sources", None) for name, phase in recipe.train.get_phases().items()} == expected

    (tmp_path / "saved.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "saved.yaml") == recipe


def test_override_of_a_list_setting_does_not_change_the_sources():
    recipe = load_recipe(None, ["distill={collections: {a: documents}, teacher: bm25}", "train.lists.epochs=2"])
    assert (recipe.train.pairs, recipe.train.lists.sources) == (None, ["faq"])


def test_numbers_from_the_environment_are_converted(monkeypatch):
    monkeypatch.setenv("RATE", "1e-4")
    phase = load_recipe(None, ["train.lists.learning_rate=${oc.env:RATE}", "train.lists.epochs=2"]).train.lists
    assert (phase.learning_rate, phase.epochs) == (1e-4, 2)


def test_word_other_than_auto_raises_user_error():
    with pytest.raises(UserError, match="epochs must be a number or `auto`, not 'many'"):
        load_recipe(None, ["train.lists.epochs=many"])
