"""One evaluation of the same set in every layout, with a real reranker and a real embedding model."""

import json

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from rerank_ray.formats import trec
from tests.evaluate.helpers import CORPUS, QRELS, QUERIES, run_evaluate, write_beir_set, write_mteb_set
from tests.support.data import write_jsonl, write_pairs

RERANKER = "cross-encoder/ms-marco-TinyBERT-L2-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PASSAGES = list(CORPUS.values())
POSITIVE_PAIRS = [(QUERIES[query_id], CORPUS[document_id]) for query_id, document_id, _ in QRELS]
CANDIDATE_ID_PAIRS = [(query_id, document_id) for query_id, _, _ in QRELS for document_id in CORPUS]


def write_pirb_set(directory):
    passages = [{"id": document_id, "contents": text} for document_id, text in CORPUS.items()]
    queries = [
        {"id": query_id, "contents": QUERIES[query_id], "relevant": [document_id]} for query_id, document_id, _ in QRELS
    ]
    write_jsonl(directory / "passages/passages.jsonl", passages)
    write_jsonl(directory / "queries/queries.jsonl", queries)
    return str(directory)


def write_trec_qrels(path):
    lines = [f"{query_id} 0 {document_id} {grade}\n" for query_id, document_id, grade in QRELS]
    path.write_text("# a comment\n" + "".join(lines))
    return str(path)


def write_trec_run(path):
    lines = [
        f"{query_id} Q0 {trec.escape_id(document_id)} 0 {score} x\n"
        for query_id in QUERIES
        for score, document_id in enumerate(CORPUS)
    ]
    path.write_text("".join(lines))
    return str(path)


def write_squad_set(path):
    paragraphs = []
    for passage in PASSAGES:
        questions = [query for query, positive in POSITIVE_PAIRS if positive == passage]
        qas = [{"question": question, "answers": [{"text": "x"}]} for question in questions]
        paragraphs.append({"context": passage, "qas": qas})
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return str(path)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")
    beir_path = write_beir_set(directory / "beir")
    all_candidates = {query_id: list(CORPUS) for query_id in QUERIES}
    list_rows = [
        {"query": query, "positive": [positive], "negative": sorted(set(PASSAGES) - {positive})}
        for query, positive in POSITIVE_PAIRS
    ]
    selqa_rows = [
        {"question": query, "candidates": PASSAGES, "answers": [PASSAGES.index(positive)]}
        for query, positive in POSITIVE_PAIRS
    ]
    pair_rows = [(query, passage, passage == positive) for query, positive in POSITIVE_PAIRS for passage in PASSAGES]
    return {
        "beir": beir_path,
        "mteb": write_mteb_set(directory / "mteb", all_candidates),
        "prefixed": {"path": write_mteb_set(directory / "prefixed", all_candidates, ("ru-", "pl-")), "subset": "ru"},
        "pirb": write_pirb_set(directory / "pirb"),
        "trec": {
            "path": beir_path,
            "qrels": write_trec_qrels(directory / "qrels.txt"),
            "run": write_trec_run(directory / "run"),
        },
        "squad": write_squad_set(directory / "squad.json"),
        "rows": write_jsonl(directory / "rows.jsonl", list_rows),
        "selqa": write_jsonl(directory / "selqa.jsonl", selqa_rows),
        "pairs": write_pairs(directory / "pairs.jsonl", pair_rows),
        "dense": {"path": beir_path, "retriever": EMBEDDER},
        "fused": {"path": beir_path, "retriever": ["bm25", EMBEDDER]},
    }


@pytest.fixture(scope="module")
def evaluation(cluster, sets, tmp_path_factory):
    return run_evaluate(tmp_path_factory.mktemp("layouts_output"), sets, models={"cross": RERANKER, "cosine": EMBEDDER})


@pytest.fixture(scope="module")
def expected_cosines():
    embed = SentenceTransformer(EMBEDDER).encode
    return {
        (query_id, document_id): embed(QUERIES[query_id]) @ embed(CORPUS[document_id])
        for query_id, document_id in CANDIDATE_ID_PAIRS
    }


def test_reranker_scores_match_sentence_transformers(evaluation):
    text_pairs = [(QUERIES[query_id], CORPUS[document_id]) for query_id, document_id in CANDIDATE_ID_PAIRS]
    logits = CrossEncoder(RERANKER, activation_fn=lambda logits: logits).predict(text_pairs)
    expected = dict(zip(CANDIDATE_ID_PAIRS, logits, strict=True))
    assert evaluation.read_run_scores("beir", "cross") == pytest.approx(expected, abs=1e-4)


def test_embedding_model_scores_match_sentence_transformers(evaluation, expected_cosines):
    assert evaluation.read_run_scores("mteb", "cosine") == pytest.approx(expected_cosines, abs=1e-4)


def test_dense_retriever_scores_match_sentence_transformers(evaluation, expected_cosines):
    assert evaluation.read_run_scores("dense", "first_stage") == pytest.approx(expected_cosines, abs=1e-4)


def test_candidates_without_scores_get_bm25_scores(evaluation):
    expected = evaluation.read_run_scores("beir", "first_stage")
    assert evaluation.read_run_scores("mteb", "first_stage") == pytest.approx(expected)


def test_retrievers_are_fused_by_reciprocal_rank(evaluation):
    assert evaluation.read_run_scores("fused", "first_stage")["q1", "7"] == pytest.approx(2 / 61)


@pytest.mark.parametrize("system", ["cross", "cosine"])
def test_every_layout_gives_the_same_ndcg(evaluation, sets, system):
    assert len({evaluation.summary["results"][name][system]["ndcg_at_10"] for name in sets}) == 1


def test_every_layout_gives_the_same_query_count(evaluation, sets):
    assert {evaluation.summary["sets"][name]["queries"] for name in sets} == {3}


def test_unjudged_queries_are_counted_as_excluded(evaluation):
    assert evaluation.summary["sets"]["beir"]["left_out"] == {"queries without judgments": 1}


def test_labelled_pairs_get_classification_metrics(evaluation):
    assert {"auc", "accuracy", "f1"} <= evaluation.summary["results"]["pairs"]["cross"].keys()


def test_mean_over_equivalent_sets_equals_their_metric(evaluation):
    summary = evaluation.summary
    assert summary["mean"]["cross"]["map_at_10"] == summary["results"]["beir"]["cross"]["map_at_10"]


def test_mteb_result_file_has_the_main_metric(evaluation):
    (result_path,) = evaluation.output_directory.glob("evaluation/mteb/cross-encoder__*/*/beir.json")
    main_score = json.loads(result_path.read_text())["scores"]["test"][0]["main_score"]
    assert main_score == evaluation.summary["results"]["beir"]["cross"]["ndcg_at_10"]
