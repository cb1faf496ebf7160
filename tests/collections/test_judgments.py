"""Qrels and runs in every format, grade maps, and the options of single files."""

import random
import re

import pytest
import yaml

import rerank_ray
from rerank_ray import UserError
from rerank_ray.formats import trec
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
from tests.evaluate.helpers import run_evaluate
from tests.support.data import write_jsonl

BASE_FILES = {"corpus.tsv": CORPUS_TSV, "queries.tsv": QUERIES_TSV}


def make_rated_pairs(relevant_label, irrelevant_label):
    rows = [
        f"where are the {query},a text about {topic},{relevant_label if query == topic else irrelevant_label}\n"
        for query in ("pools", "dogs")
        for topic in ("pools", "dogs")
    ]
    return "query,document,rating\n" + "".join(rows)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("qrels.tsv", "q1\td1\nq2\td2\n"),
        ("qrels.txt", "q1 d1\n\nq2 d2\n"),
        ("qrels.csv", "q1,d1\nq2,d2\n"),
        ("qrels.tsv", "qid\tpid\nq1\td1\nq2\td2\n"),
        ("qrels.csv", "Export 2024\nqid,pid,score\nq1,d1,1\nq2,d2,1\n"),
        ("qrels.txt", "q1 d1 1\nq2 d2 1\n"),
        ("qrels.txt", "q1 0\td1 1\nq2 0\td2 1\n"),
        ("qrels.csv", "Query ID;Doc ID;Relevance\nq1;d1;yes\nq2;d2;Relevant\n"),
        ("qrels.jsonl", '{"qid": "q1", "docid": "d1"}\n{"qid": "q2", "docid": "d2"}\n'),
    ],
)
def test_qrels_formats_give_the_same_judgments(tmp_path, file_name, content):
    path = write_files(tmp_path, BASE_FILES | {file_name: content})
    assert get_scores(read_tables(path=path)["qrels"]) == EXPECTED_QRELS


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("run.trec", "q1 Q0 d1 1 0.2 a tag\nq1 Q0 d2 2 0.9 a tag\n"),
        ("run.tsv", "q1\td2\t1\nq1\td1\t2\n"),
        ("run.txt", "q1 d2 0\nq1 d1 1\n"),
        ("run.tsv", "q1\td2\t81.5\nq1\td1\t79.25\n"),
        ("run.tsv", "q1\td2\t30\nq1\td1\t12\n"),
        ("run.tsv", "q1\td2\t1\t20.5\nq1\td1\t2\t19.5\n"),
        ("run.csv", "query_id,doc_id,rank\nq1,d1,2\nq1,d2,1\n"),
        ("run.jsonl", '{"qid": "q1", "pid": "d1", "score": -3}\n{"qid": "q1", "pid": "d2", "score": -1}\n'),
    ],
)
def test_run_formats_give_the_same_order(tmp_path, file_name, content):
    path = write_files(tmp_path, BASE_FILES | {file_name: content})
    scores = get_scores(read_tables(path=path, run=f"{path}/{file_name}")["run"])
    assert scores["q1", "d2"] > scores["q1", "d1"]


@pytest.mark.parametrize("seed", range(5))
def test_ranks_are_recognized_in_any_line_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(trec, "LINES_PER_TABLE", 7)
    lines = [f"q{query}\td{rank}\t{rank}\n" for query in range(5) for rank in range(1, 11)]
    random.Random(seed).shuffle(lines)
    write_files(tmp_path, {"run": "".join(lines)})
    run = trec.read_file(f"{tmp_path}/run", "run").to_pylist()
    assert all(row["document"] == f"d{-row['score']:g}" for row in run)


@pytest.mark.parametrize("lines", ["q1\td1\t2\nq1\td2\t1\n", "q1\td2\t0.5\nq1\td1\t0.75\n"])
@pytest.mark.parametrize(("header", "expected_best"), [("query document rank", "d2"), ("query document score", "d1")])
def test_advice_for_an_ambiguous_run_works(tmp_path, lines, header, expected_best):
    write_files(tmp_path, {"ambiguous": lines, "named": f"{header}\n{lines}"})
    with pytest.raises(UserError, match=f"may be a rank or a score.*`{header}`"):
        trec.read_file(f"{tmp_path}/ambiguous", "run")
    assert trec.read_file(f"{tmp_path}/named", "run").sort_by("score")["document"][-1].as_py() == expected_best


def test_qrels_line_with_a_missing_field_raises_user_error(tmp_path):
    path = write_files(tmp_path, BASE_FILES | {"qrels.tsv": "q1\td1\t0\nq1\td2\t1\nq2\td2\n"})
    with pytest.raises(UserError, match="line 3: expected `query document integer-grade`"):
        read_tables(path=path)


def test_advice_for_unknown_labels_works(tmp_path):
    path = write_files(tmp_path, PRODUCT_FILES)
    with pytest.raises(UserError, match=r"label\.csv, line 2") as error:
        read_tables(path=path)
    grades = {"Exact": 2, "Partial": None, "Irrelevant": 0}
    assert parse_advice(error, "labels")["labels"].keys() == grades.keys()
    for settings in ({"labels": grades}, {"qrels": {"labels": grades}}):
        tables = read_tables(path=path, **settings)
        assert get_scores(tables["qrels"]) == {("1", "1"): 2, ("1", "2"): 0}
        assert tables["excluded"]["reason"].to_pylist() == ["judgments whose label maps to null"]


def test_labels_apply_to_trec_qrels(tmp_path):
    path = write_files(tmp_path, BASE_FILES | {"qrels.txt": "q1 0 d1 3\nq1 0 d2 1\n"})
    assert get_scores(read_tables(path=path, labels={1: 0})["qrels"]) == {("q1", "d1"): 3, ("q1", "d2"): 0}


def test_advice_for_a_missing_column_works(tmp_path):
    path = write_files(tmp_path, BASE_FILES | {"gold.csv": "qid,item,score\nq1,d1,1\nq2,d2,1\n"})
    with pytest.raises(UserError, match=r"gold\.csv") as error:
        read_tables(path=path, qrels=f"{path}/gold.csv")
    (role_name,) = parse_advice(error, "columns")["columns"]
    qrels = {"path": parse_advice(error, "qrels")["qrels"]["path"], "columns": {role_name: "item"}}
    assert get_scores(read_tables(path=path, qrels=qrels)["qrels"]) == EXPECTED_QRELS


def test_qrels_with_an_unknown_column_are_not_all_relevant(tmp_path):
    path = write_files(tmp_path, BASE_FILES | {"qrels.csv": "qid,docid,mark\nq1,d1,1\nq1,d2,0\n"})
    with pytest.raises(UserError, match="mark") as error:
        read_tables(path=path)
    readings = [yaml.safe_load(text) for text in re.split(r"  # reading \d", str(error.value))[1:]]
    grades = [read_tables(path=path, **reading)["qrels"]["score"].to_pylist() for reading in readings]
    assert grades == [[1, 0], [1, 1]]


@pytest.mark.parametrize("header", ["qid,docid,score,relevance", "qid,docid,bm25,human_rating"])
def test_continuous_score_beside_a_grade_is_unused(tmp_path, header):
    path = write_files(tmp_path, BASE_FILES | {"qrels.csv": f"{header}\nq1,d1,7.5,2\nq1,d2,9.25,0\n"})
    assert read_tables(path=path)["qrels"]["score"].to_pylist() == [2, 0]


def test_two_grade_columns_raise_user_error(tmp_path):
    path = write_files(tmp_path, BASE_FILES | {"qrels.csv": "qid,docid,score,label\nq1,d1,3,1\nq1,d2,1,0\n"})
    with pytest.raises(UserError, match=r"(?s)score: score.*score: label"):
        read_tables(path=path)


POOL, DOGS = "The pool opens at seven.", "Dogs are welcome in all rooms."


@pytest.mark.parametrize(
    ("fields", "labels", "expected_grades"),
    [
        ({"positive_ctxs": [{"text": POOL}], "negative_ctxs": [], "hard_negative_ctxs": [{"text": DOGS}]}, {}, [1, 0]),
        ({"positive": POOL, "negative_1": DOGS}, {}, [1, 0]),
        ({"hits": [{"text": POOL, "grade": -1}, {"text": DOGS, "grade": -2}]}, {}, [1, 0]),
        ({"passages": [POOL, DOGS], "labels": [3, 1]}, {}, [3, 1]),
        ({"passages": [POOL, "Not yet judged.", DOGS], "labels": ["A", "?", "F"]}, {"A": 2, "F": 0, "?": None}, [2, 0]),
    ],
)
def test_list_layouts_are_sets_with_candidates(tmp_path, fields, labels, expected_grades):
    path = write_jsonl(tmp_path / "lists.jsonl", [{"query": "when does the pool open", **fields}])
    tables = read_tables(path=path, labels=labels)
    assert tables["corpus"]["text"].to_pylist() == [POOL, DOGS]
    assert tables["qrels"]["score"].to_pylist() == expected_grades
    assert len(tables["candidates"]) == 2


def test_each_file_has_its_own_options(tmp_path):
    files = {"corpus.tsv": "d1\thttp://a\tБассейн\n".encode("cp1251"), "queries.tsv": "когда\tq1\n", "qrels": QRELS_TSV}
    tables = read_tables(
        path=write_files(tmp_path, files),
        encoding="cp1251",
        corpus={"columns": {"id": 0, "text": 2}},
        queries={"columns": {"id": 1, "text": 0}, "encoding": "utf-8"},
    )
    assert tables["corpus"].to_pylist() == [{"id": "d1", "text": "Бассейн"}]
    assert tables["queries"].to_pylist() == [{"id": "q1", "text": "когда"}]


def test_options_of_a_file_change_the_fingerprints(tmp_path):
    path = write_files(tmp_path, PRODUCT_FILES)
    first, second = (make_source(path=path, qrels={"labels": {"Exact": grade}}) for grade in (1, None))
    assert first.get_fingerprint_inputs() != second.get_fingerprint_inputs()
    assert first.get_query_fingerprint() != second.get_query_fingerprint()


@pytest.mark.parametrize(("labels", "grades"), [((3, 0), {}), (("A", "F"), {"A": 3, "F": 0}), ((5, 1), {5: 3, 1: 0})])
def test_ratings_of_a_single_table_are_grades(tmp_path, labels, grades):
    write_files(tmp_path, {"rated.csv": make_rated_pairs(*labels)})
    assert read_tables(path=f"{tmp_path}/rated.csv", labels=grades)["qrels"]["score"].to_pylist() == [3, 0, 0, 3]


def test_scale_without_an_irrelevant_grade_raises_user_error(cluster, tmp_path):
    write_files(tmp_path, {"rated.csv": make_rated_pairs(5, 1)})
    with pytest.raises(UserError, match="every pair would be relevant") as error:
        run_evaluate(tmp_path / "output", {"rated": f"{tmp_path}/rated.csv"})
    assert list(parse_advice(error, "labels")["labels"]) == ["1", "5"]


def test_missing_documents_are_stated_by_evaluate_and_distill(cluster, tmp_path, capsys):
    files = BASE_FILES | {"qrels.tsv": "q1\td1\nq2\td7\nq2\td8\n", "run.tsv": "q1\td2\t1\nq1\td1\t2\nq2\td1\t1\n"}
    settings = {"path": write_files(tmp_path / "set", files), "run": f"{tmp_path}/set/run.tsv"}
    expected = "2 of 3 judged documents are not in the corpus, such as 'd7', so 1 of 2 queries"

    evaluation = run_evaluate(tmp_path / "evaluation", {"set": settings})
    assert evaluation.summary["results"]["set"]["first_stage"]["mrr_at_10"] == pytest.approx(0.25)
    assert expected in evaluation.stdout
    assert "2 of 3 judged documents" in (tmp_path / "evaluation/report.html").read_text()

    rerank_ray.build({"output": f"{tmp_path}/lists", "distill": {"collections": {"set": settings}, "teacher": None}})
    assert expected in capsys.readouterr().out
