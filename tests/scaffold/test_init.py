"""The `init` command, and the ways to try a recipe before a full run."""

import contextlib
from types import SimpleNamespace

import pytest

from rerank_ray.cli import main
from rerank_ray.curate import sources
from rerank_ray.recipe_loader import get_shipped_recipes_directory, load_recipe
from rerank_ray.sample_mode import apply_sample_limits
from tests.support.data import write_jsonl

SAMPLE_DIRECTORY = get_shipped_recipes_directory() / "sample"
SPECIAL_FILE_NAME = "no: #1 ${oc.env:HOME}.csv"


@pytest.fixture(scope="module", autouse=True)
def keep_signal_handlers():
    """`main` would replace the test process's SIGTERM handler."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("signal.signal", lambda *_: None)
        yield


def run_init(directory, *paths):
    """Run `init` in `directory`, and return the recipe that it wrote."""
    with contextlib.chdir(directory):
        assert main(["init", *map(str, paths)]) == 0
        return load_recipe("recipe.yaml")


@pytest.fixture(scope="module")
def sample_project(tmp_path_factory):
    """A directory with a recipe for one source of each kind and an evaluation set."""
    directory = tmp_path_factory.mktemp("sample_project")
    write_jsonl(directory / "triplets.jsonl", [{"anchor": "a", "positive": "b", "negative_1": "c"}])
    names = ("faq.csv", "judged.jsonl", "statements.tsv", "similar.tsv", "helpdesk")
    recipe = run_init(directory, *(SAMPLE_DIRECTORY / name for name in names), "triplets.jsonl")
    return SimpleNamespace(directory=directory, recipe=recipe)


def test_source_kinds_are_detected(sample_project):
    kinds = {name: source.kind for name, source in sample_project.recipe.curate.sources.items()}
    assert kinds == {"faq": "qa", "judged": "pairs", "statements": "nli", "similar": "graded", "triplets": "lists"}


def test_recipe_evaluates_on_held_out_rows_and_judged_sets(sample_project):
    assert list(sample_project.recipe.evaluate.sets) == ["faq", "triplets", "test_pairs", "helpdesk"]


def test_recipe_trains_on_pairs_and_lists(sample_project):
    assert list(sample_project.recipe.train.get_phases()) == ["pairs", "lists"]


def test_recipe_passes_a_dry_run(sample_project, monkeypatch):
    monkeypatch.chdir(sample_project.directory)
    assert main(["curate", "--config", "recipe.yaml", "--dry-run"]) == 0


def test_existing_recipe_file_is_an_error(sample_project, monkeypatch, capsys):
    monkeypatch.chdir(sample_project.directory)
    assert main(["init", "triplets.jsonl"]) == 2
    assert "recipe.yaml exists already" in capsys.readouterr().err


@pytest.fixture(scope="module")
def russian_recipe(tmp_path_factory):
    """A recipe for a Russian table whose file name and column names look like YAML or OmegaConf syntax."""
    directory = tmp_path_factory.mktemp("russian_project")
    lines = [
        f"{index};Как оформить отпуск {index}?;Напишите заявление в отдел кадров заранее {index}\n"
        for index in range(9)
    ]
    (directory / SPECIAL_FILE_NAME).write_text("Выгрузка\n№;null;${x}: y\n" + "".join(lines))
    return run_init(directory, SPECIAL_FILE_NAME)


def test_file_and_column_names_are_escaped(russian_recipe):
    (source,) = russian_recipe.curate.sources.values()
    assert source.path == [SPECIAL_FILE_NAME]
    assert source.columns == {"query": "null", "passage": "${x}: y"}


def test_non_english_input_gets_a_multilingual_model(russian_recipe):
    assert "mMiniLM" in russian_recipe.train.model


def write_judged_set(directory, training_query_count):
    write_jsonl(directory / "corpus.jsonl", [{"_id": "d", "text": "a document"}])
    query_ids = {"test": ["0"], "train": [str(index + 1) for index in range(training_query_count)]}
    queries = [{"_id": query_id, "text": f"query {query_id}"} for ids in query_ids.values() for query_id in ids]
    write_jsonl(directory / "queries.jsonl", queries)
    for split, ids in query_ids.items():
        if ids:
            qrels = [{"query-id": query_id, "corpus-id": "d", "score": 1} for query_id in ids]
            write_jsonl(directory / f"qrels/{split}.jsonl", qrels)
    return directory


def test_set_without_a_train_split_evaluates_the_named_model(tmp_path, make_tiny_model):
    recipe = run_init(tmp_path, write_judged_set(tmp_path / "set", 0), "--model", make_tiny_model())
    assert recipe.train is None
    assert recipe.evaluate.models["reranker"].name == make_tiny_model()


@pytest.mark.parametrize(("query_count", "expected_member_count"), [(20, 3), (600, 0)])
def test_train_split_gets_a_teacher_only_if_it_is_small(tmp_path, make_tiny_model, query_count, expected_member_count):
    recipe = run_init(tmp_path, write_judged_set(tmp_path / "set", query_count), "--model", make_tiny_model())
    assert recipe.train.model == make_tiny_model()
    assert recipe.distill.collections["set"].split == "train"
    assert len(recipe.distill.teacher or []) == expected_member_count


def test_model_without_a_head_gets_a_teacher_and_generated_queries(tmp_path):
    recipe = run_init(tmp_path, SAMPLE_DIRECTORY / "faq.csv", "--model", "google/bert_uncased_L-2_H-128_A-2")
    assert [member.name for member in recipe.distill.teacher] == ["cross-encoder/ms-marco-MiniLM-L6-v2"]
    assert recipe.distill.collections["curated"].made_queries > 0


def test_topic_column_is_offered_as_a_group(tmp_path, capsys):
    rows = [
        {
            "Topic": f"part {index // 2}",
            "question": f"How is part {index} fitted?",
            "answer": f"Turn screw {index}.",
        }
        for index in range(40)
    ]
    run_init(tmp_path, write_jsonl(tmp_path / "faq.jsonl", rows))
    assert "add `group: Topic` to the columns" in capsys.readouterr().out


@pytest.fixture(scope="module")
def documents_project(tmp_path_factory):
    """A directory with a recipe for seven documents and a table of papers."""
    directory = tmp_path_factory.mktemp("documents_project")
    (directory / "manuals").mkdir()
    for index in range(7):
        (directory / f"manuals/{index}.md").write_text(f"# Part {index}\nTurn the handle.")
    paper = {"id": "1", "title": "a", "abstract": "b", "year": 2000, "references": []}
    recipe = run_init(directory, "manuals", write_jsonl(directory / "papers.jsonl", [paper]))
    return SimpleNamespace(directory=directory, recipe=recipe)


@pytest.fixture
def dry_run_arguments(documents_project, make_tiny_model, monkeypatch):
    monkeypatch.chdir(documents_project.directory)
    return ["distill", "--config", "recipe.yaml", "--dry-run", f"distill.teacher={make_tiny_model()}", "evaluate=null"]


def test_documents_become_a_distill_collection(documents_project):
    assert documents_project.recipe.distill.collections["manuals"].path == "manuals"


def test_papers_become_a_citation_benchmark(documents_project):
    assert documents_project.recipe.evaluate.sets["papers"].path == "benchmark"


@pytest.mark.parametrize(("options", "expected_pair_count"), [([], 448), (["--sample", "3"], 24)])
def test_dry_run_estimates_the_teacher_pair_count(dry_run_arguments, capsys, options, expected_pair_count):
    assert main([*dry_run_arguments, *options]) == 0
    assert f"The teacher would score at most {expected_pair_count} " in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--sample", "3"]])
def test_dry_run_creates_no_output_directory(documents_project, dry_run_arguments, options):
    assert main([*dry_run_arguments, *options]) == 0
    assert not (documents_project.directory / "runs").exists()


def test_sample_mode_has_a_separate_output_directory():
    recipe = load_recipe("ru_reranker_mega")
    full_output = recipe.output
    apply_sample_limits(recipe, 50)
    assert recipe.output == f"{full_output}-sample"


def test_sample_mode_caps_every_source():
    recipe = load_recipe("ru_reranker_mega")
    apply_sample_limits(recipe, 50)
    assert {source.cap for source in recipe.curate.sources.values()} == {50, 200}  # 200 includes mined negatives


def test_misspelled_recipe_name_gets_a_suggestion(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["build", "--config", "quickstrat"]) == 2
    assert "did you mean 'quickstart'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file_name", "content", "expected_settings"),
    [
        ("a.jsonl", '{"query": "q", "answer": ["a", "b"], "scores": [2, 1]}', {"kind": "lists"}),
        ("a.csv", "question,answer,score\nq,a,1\nr,b,0", {"kind": "pairs"}),
        ("a.csv", "question,answer,document\nq,a rather long answer,a.pdf", {"kind": "qa", "passage": "answer"}),
        ("a.csv", "Обращение;Текст\nкак войти;нажмите кнопку входа", {"kind": "qa"}),
    ],
)
def test_detected_settings_read_every_row(tmp_path, monkeypatch, file_name, content, expected_settings):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file_name).write_text(content)
    recipe = run_init(tmp_path, file_name)
    assert {key: getattr(recipe.curate.sources["a"], key) for key in expected_settings} == expected_settings
    (read_task,) = sources.Sources(recipe.curate).readings()
    rows = next(sources.read(read_task))
    assert rows["reason"].null_count == len(rows)
    assert rows["passage"][0].as_py() in ("a", "a rather long answer", "нажмите кнопку входа")
