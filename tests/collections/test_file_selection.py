"""Which files of a directory are the corpus, the queries and the qrels, and which are named as not read."""

import re

import pytest

from rerank_ray import UserError
from rerank_ray.recipe_loader import load_recipe
from rerank_ray.scaffold.recipe_writer import write_recipe
from tests.collections.helpers import (
    CORPUS_TSV,
    EXPECTED_QRELS,
    PRODUCT_FILES,
    QRELS_TSV,
    QUERIES_TSV,
    get_scores,
    make_source,
    parse_advice,
    read_tables,
    write_files,
)

OTHER_QUERIES_TSV = "q9\twhere can I park\n"
MS_MARCO_FILES = {
    "collection.tsv": CORPUS_TSV,
    "qrels.dev.small.tsv": QRELS_TSV,
    "qrels.train.tsv": "q9\t0\td1\t1\n",
    "queries.dev.small.tsv": QUERIES_TSV,
} | dict.fromkeys(("queries.dev.tsv", "queries.eval.small.tsv", "queries.train.tsv"), OTHER_QUERIES_TSV)


def make_miracl_files(language, text):
    name = f"miracl-v1.0-{language}"
    return {
        f"miracl-corpus-v1.0-{language}/docs-0.jsonl": f'{{"docid": "d1", "title": "T", "text": "{text}"}}\n',
        f"{name}/topics/topics.{name}-dev.tsv": QUERIES_TSV,
        f"{name}/topics/topics.{name}-test-a.tsv": OTHER_QUERIES_TSV,
        f"{name}/topics/topics.{name}-train.tsv": OTHER_QUERIES_TSV,
        f"{name}/qrels/qrels.{name}-dev.tsv": QRELS_TSV.replace("\t0\t", "\tQ0\t"),
        f"{name}/qrels/qrels.{name}-train.tsv": "q9\tQ0\td1\t1\n",
    }


def run_init(directory, files):
    """Return the path of the recipe that `init` writes for `files`."""
    recipe_path = str(directory / "recipe.yaml")
    write_recipe([write_files(directory / "set", files)], recipe_path, "utf-8")
    return recipe_path


@pytest.mark.parametrize(
    ("queries_name", "qrels_name"),
    [
        ("dev.query.txt", "qrels.dev.tsv"),
        ("dev_queries.tsv", "dev_qrels.txt"),
        ("Questions.tsv", "judgments.tsv"),
        ("msmarco-test2019-queries.tsv", "2019qrels-pass.txt"),
        ("topics.dl19", "qrels.dl19"),
        ("queries/all.tsv", "parquet_export/qrels.txt"),
    ],
)
def test_queries_and_qrels_are_found_by_name(tmp_path, queries_name, qrels_name):
    path = write_files(tmp_path, {"corpus.tsv": CORPUS_TSV, queries_name: QUERIES_TSV, qrels_name: QRELS_TSV})
    tables = read_tables(path=path)
    assert tables["queries"]["id"].to_pylist() == ["q1", "q2"]
    assert get_scores(tables["qrels"]) == EXPECTED_QRELS


@pytest.mark.parametrize("files", [MS_MARCO_FILES, make_miracl_files("ru", "a")])
def test_every_listed_split_has_the_queries_of_its_qrels(tmp_path, files):
    path = write_files(tmp_path, files)
    with pytest.raises(UserError, match="no qrels for the split 'test'") as error:
        read_tables(path=path)
    splits = re.search("set `split` to one of (.*)", str(error.value))[1].split(", ")
    assert len(splits) == 2
    for split in [*splits, "dev", "validation"]:
        tables = read_tables(path=path, split=split)
        assert tables["queries"]["id"].to_pylist() == tables["qrels"]["query"].to_pylist()


def test_language_in_directory_names_is_a_subset(tmp_path):
    path = write_files(tmp_path, make_miracl_files("ru", "да") | make_miracl_files("zh", "是"))
    with pytest.raises(UserError, match="set `subset` to one of ru, zh"):
        read_tables(path=path)
    assert read_tables(path=path, subset="zh", split="dev")["corpus"]["text"].to_pylist() == ["T 是"]


def test_split_name_may_start_with_none(tmp_path):
    files = {"corpus.tsv": CORPUS_TSV, "qrels/nonexpert.tsv": QRELS_TSV, "qrels/expert.tsv": "q9\t0\td1\t1\n"}
    assert get_scores(read_tables(path=write_files(tmp_path, files), split="nonexpert")["qrels"]) == EXPECTED_QRELS


def test_tables_with_arbitrary_names_are_found_by_their_shared_ids(tmp_path):
    files = {
        "articles.csv": "id,article_id,article_text\n1,d1,Opens at seven.\n2,d2,Dogs are welcome.\n",
        "searches.csv": "search_id,question\nq1,pool hours\nq2,pets\n",
        "export.csv": "search_id,article_id,grade\nq1,d1,1\nq2,d2,1\n",
    }
    tables = read_tables(path=write_files(tmp_path, files))
    assert tables["corpus"].to_pydict() == {"id": ["d1", "d2"], "text": ["Opens at seven.", "Dogs are welcome."]}
    assert get_scores(tables["qrels"]) == EXPECTED_QRELS


def test_skipped_files_and_unused_columns_are_named(tmp_path):
    other_files = dict.fromkeys(("README.md", "_old.csv", "more.xls", ".DS_Store"), "")
    notes = make_source(path=write_files(tmp_path, PRODUCT_FILES | other_files)).layout.notes
    assert notes[-1] == "Files not read: _old.csv, more.xls."
    assert (
        "Columns of product.csv: id = 'product_id', text = 'product_description', title = 'product_name'. "
        "Unused: 'price'." in notes
    )


@pytest.mark.parametrize("set_files", [{}, {"queries.txt": QUERIES_TSV, "qrels.txt": "q1 0 guide.md 1\n"}])
def test_documents_with_the_name_of_a_role_are_documents(tmp_path, set_files):
    names = ["guide.md", "topics.txt", "topics.rst", "queries-guide.rst", "queries/slow.txt", "qrels-notes.txt"]
    documents = dict.fromkeys(names, "Version 2\n\nIn 2020, we wrote this text.\n")
    path = write_files(tmp_path, documents | set_files)
    tables = read_tables(path=path)
    assert sorted(tables["corpus"]["id"].to_pylist()) == sorted(f"{name}#1" for name in names)
    assert len(tables["queries"]) == len(set_files)
    assert make_source(path=path).layout.skipped_paths == []


def test_numbered_topics_without_qrels_are_a_document(tmp_path):
    path = write_files(tmp_path, {"guide.md": "A text.", "topics.txt": "1\tIntroduction\n2\tSetup\n"})
    assert read_tables(path=path)["corpus"]["id"].to_pylist() == ["guide.md#1", "topics.txt#1"]


@pytest.mark.parametrize("file_role", ["corpus", "queries", "qrels"])
def test_advice_for_a_missing_file_works(tmp_path, file_role):
    files = {"corpus.tsv": CORPUS_TSV, "queries.tsv": QUERIES_TSV, "qrels.tsv": QRELS_TSV}
    files["other.tsv"] = files.pop(f"{file_role}.tsv")
    path = write_files(tmp_path, files)
    with pytest.raises(UserError, match=rf"no {file_role}\. Set `{file_role}: FILE`.*other\.tsv"):
        make_source(path=path).layout.check_judged_queries()
    make_source(path=path, **{file_role: f"{path}/other.tsv"}).layout.check_judged_queries()


def test_init_chooses_a_split_that_is_not_train(tmp_path):
    assert load_recipe(run_init(tmp_path, MS_MARCO_FILES)).evaluate.sets["set"].split == "dev-small"


def test_init_asks_for_a_grade_for_each_label(tmp_path):
    recipe_path = run_init(tmp_path, PRODUCT_FILES)
    with pytest.raises(UserError, match=r"labels\.Exact is required"):
        load_recipe(recipe_path)
    grades = {"Exact": 2, "Partial": 1, "Irrelevant": 0}
    overrides = [f"evaluate.sets.set.labels.{label}={grade}" for label, grade in grades.items()]
    assert load_recipe(recipe_path, overrides).evaluate.sets["set"].labels == grades


def test_init_finds_unnamed_qrels_and_a_run(tmp_path):
    files = {"collection.tsv": CORPUS_TSV, "queries.tsv": QUERIES_TSV, "gold.tsv": "q1\td1\n", "run.tsv": "q1\td2\t1\n"}
    settings = load_recipe(run_init(tmp_path, files)).evaluate.sets["set"]
    assert (settings.qrels.path, settings.run.path) == (f"{tmp_path}/set/gold.tsv", f"{tmp_path}/set/run.tsv")


def test_init_error_gives_a_recipe_to_complete(tmp_path):
    files = {"corpus.tsv": CORPUS_TSV, "qrels.tsv": QRELS_TSV, "asked.tsv": QUERIES_TSV}
    with pytest.raises(UserError, match=r"has no queries.*asked\.tsv") as error:
        run_init(tmp_path, files)
    settings = parse_advice(error, "{output")["evaluate"]["sets"]["mine"]
    assert len(read_tables(**settings, queries=f"{tmp_path}/set/asked.tsv")["queries"]) == 2
