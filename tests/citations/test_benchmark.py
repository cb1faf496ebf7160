import collections
import csv
import random

import datasets
import pytest

import rerank_ray
from rerank_ray import UserError
from tests.support.data import WORDS, read_rows, write_jsonl

QUERY_COUNT = 60
MAX_NEGATIVES = 8


def make_papers():
    rng = random.Random(0)
    papers = [
        {
            "id": f"p{index}",
            "title": f"Paper {index}",
            "abstract": " ".join(rng.choices(WORDS, k=9)),
            "year": 2000 + index // 20,
            "subjects": rng.sample(WORDS[:6], 2),
            "references": [f"p{rng.randrange(index + 30)}" for _ in range(6)],
        }
        for index in range(300)
    ]
    papers[200]["references"] += ["p200", "unknown"]
    papers[5]["year"] = None
    papers[6]["abstract"] = None
    return papers


PAPERS = make_papers()
PAPERS_BY_ID = {paper["id"]: paper for paper in PAPERS}


def build_benchmark(output_directory, papers_path, **other_sections):
    settings = {
        "papers": papers_path,
        "queries": QUERY_COUNT,
        "positives": 3,
        "negatives": MAX_NEGATIVES,
        "training_queries": 100,
    }
    return rerank_ray.build({"output": str(output_directory), "citations": settings, **other_sections})


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("citations")


@pytest.fixture(scope="module")
def summaries(cluster, output_directory):
    """Build and evaluate a benchmark from `PAPERS`, one duplicate and one row without an id."""
    papers_path = write_jsonl(output_directory / "papers.jsonl", [*PAPERS, PAPERS[9], {"title": "no id"}])
    return build_benchmark(output_directory, papers_path, evaluate={"sets": {"cites": "benchmark"}})


@pytest.fixture(scope="module")
def tables(summaries, output_directory):
    """The rows of each config, as the datasets library loads them."""
    rows_by_config = {}
    for name in ("corpus", "queries", "qrels", "top_ranked"):
        splits = datasets.load_dataset(
            str(output_directory / "benchmark"), name, cache_dir=str(output_directory / "cache")
        )
        rows_by_config[name] = splits["test"].to_list()
    return rows_by_config


@pytest.fixture(scope="module")
def judgments(tables):
    """(query paper, candidate paper, qrels row) for each row of qrels."""
    return [(PAPERS_BY_ID[row["query-id"]], PAPERS_BY_ID[row["corpus-id"]], row) for row in tables["qrels"]]


@pytest.fixture(scope="module")
def candidate_ids_by_query(tables):
    candidate_ids = collections.defaultdict(list)
    for row in tables["qrels"]:
        candidate_ids[row["query-id"]].append(row["corpus-id"])
    return dict(candidate_ids)


@pytest.mark.parametrize(
    "defect",
    ["repeated ids", "papers without a date", "papers without an abstract", "rows that are malformed or have no id"],
)
def test_summary_counts_defective_rows(summaries, defect):
    assert summaries["citations"]["table"][defect] == 1


def test_summary_counts_self_citations(summaries):
    expected = sum(paper["references"].count(paper["id"]) for paper in PAPERS)
    assert summaries["citations"]["table"]["self-citations"] == expected


def test_benchmark_has_the_requested_query_count(candidate_ids_by_query):
    assert len(candidate_ids_by_query) == QUERY_COUNT


def test_query_is_not_its_own_candidate(judgments):
    for query, candidate, _ in judgments:
        assert candidate is not query


def test_candidates_have_an_abstract(judgments):
    for _, candidate, _ in judgments:
        assert candidate["abstract"]


def test_candidate_is_positive_exactly_when_cited(judgments):
    for query, candidate, row in judgments:
        assert (candidate["id"] in query["references"]) == row["score"] == (row["strategy"] == "reference")


def test_negatives_predate_the_query(judgments):
    for query, candidate, row in judgments:
        assert row["score"] or candidate["year"] < query["year"]


def test_subject_negatives_share_a_subject_with_the_query(judgments):
    for query, candidate, row in judgments:
        if row["strategy"] == "subject":
            assert set(candidate["subjects"]) & set(query["subjects"])


def test_reference_of_reference_negatives_are_cited_by_a_reference(judgments):
    for query, candidate, row in judgments:
        if row["strategy"] == "reference_of_reference":
            cited_papers = [PAPERS_BY_ID[paper_id] for paper_id in query["references"] if paper_id in PAPERS_BY_ID]
            assert any(candidate["id"] in paper["references"] for paper in cited_papers)


def test_negatives_setting_limits_each_strategy(tables):
    candidate_counts = collections.Counter((row["query-id"], row["strategy"]) for row in tables["qrels"])
    assert max(candidate_counts.values()) == MAX_NEGATIVES


def test_top_ranked_lists_the_judged_candidates_in_id_order(tables, candidate_ids_by_query):
    actual = {row["query-id"]: row["corpus-ids"] for row in tables["top_ranked"]}
    expected = {query_id: sorted(set(candidate_ids)) for query_id, candidate_ids in candidate_ids_by_query.items()}
    assert actual == expected


def test_qrels_has_one_row_per_candidate(tables):
    assert len(tables["qrels"]) == sum(len(row["corpus-ids"]) for row in tables["top_ranked"])


def test_corpus_holds_exactly_the_candidates(tables):
    assert {row["id"] for row in tables["corpus"]} == {row["corpus-id"] for row in tables["qrels"]}


def test_query_text_is_title_and_abstract(tables, candidate_ids_by_query):
    expected = {query_id: "{title} {abstract}".format(**PAPERS_BY_ID[query_id]) for query_id in candidate_ids_by_query}
    assert {row["id"]: row["text"] for row in tables["queries"]} == expected


def test_training_set_excludes_benchmark_queries(output_directory, candidate_ids_by_query):
    training_qrels = read_rows(output_directory / "benchmark_train/qrels")
    training_ids = {row[column] for row in training_qrels for column in ("query-id", "corpus-id")}
    assert not candidate_ids_by_query.keys() & training_ids


def test_evaluation_reports_each_negative_strategy(summaries):
    strategies = list(summaries["evaluate"]["sets"]["cites"]["by_strategy"])
    assert strategies == ["random", "reference_of_reference", "subject"]


@pytest.mark.usefixtures("summaries")
def test_sample_is_independent_of_row_order_format_and_file_count(output_directory, tmp_path):
    rows = [paper | {name: "; ".join(paper[name]) for name in ("subjects", "references")} for paper in PAPERS[::-1]]
    csv_directory = tmp_path / "csv"
    csv_directory.mkdir()
    for file_index in range(3):
        with open(csv_directory / f"{file_index}.csv", "w") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows[file_index::3])])
    build_benchmark(tmp_path / "output", str(csv_directory))
    assert read_rows(tmp_path / "output/benchmark/qrels") == read_rows(output_directory / "benchmark/qrels")


def test_table_without_internal_references_raises_user_error(cluster, tmp_path):
    papers_path = write_jsonl(tmp_path / "papers.jsonl", [paper | {"references": ["x"]} for paper in PAPERS])
    with pytest.raises(UserError, match=r"papers.jsonl has no eligible query.*300 references to papers outside"):
        build_benchmark(tmp_path, papers_path)
