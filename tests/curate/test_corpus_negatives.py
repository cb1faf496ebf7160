"""Negatives from a separate corpus or a run file, and the teacher filter."""

import random
from types import SimpleNamespace

import pytest

from rerank_ray import Reranker
from tests.curate.helpers import TRAIN_ONLY_STEPS, build_recipe
from tests.support.data import generate_sentence, generate_word_pairs, write_jsonl


def get_negative_pairs(rows):
    return {(row["query"], row["passage"]) for row in rows if not row["label"]}


@pytest.fixture(scope="module")
def faq(tmp_path_factory):
    """A QA source of 12 questions, its corpus, and a run file that ranks a fragment of each answer first."""
    directory = tmp_path_factory.mktemp("faq")
    rng = random.Random(0)
    rows = [
        {"id": f"q{index}", "question": query, "answer": generate_sentence(rng, 12)}
        for index, (query, _, _) in enumerate(generate_word_pairs(12))
    ]
    unrelated_documents = sorted({passage for _, passage, _ in generate_word_pairs(40) if len(passage) > 30})
    # These rank high because they repeat the question, but they contain part of its answer.
    answer_fragments = [f"{row['question']} {row['answer'][:70]}" for row in rows]
    corpus = unrelated_documents + answer_fragments
    documents = [{"id": index, "text": text} for index, text in enumerate(corpus)]
    source = {
        "kind": "qa",
        "path": write_jsonl(directory / "faq.jsonl", rows),
        "corpus": write_jsonl(directory / "corpus.jsonl", documents),
        "negatives": 2,
        "negative_ranks": [1, 2],
    }

    run_lines = []
    run_negatives = []
    for index, row in enumerate(rows):
        ranking = [len(unrelated_documents) + index, *rng.sample(range(len(unrelated_documents)), 3)]
        run_lines += [f"{row['id']} Q0 {document_id} 0 {-rank} live\n" for rank, document_id in enumerate(ranking)]
        run_negatives += [(row["question"], corpus[document_id]) for document_id in ranking[1:3]]
    run_path = directory / "live.trec"
    run_path.write_text("".join(run_lines))
    return SimpleNamespace(
        source=source,
        corpus=corpus,
        answer_by_query={row["question"]: row["answer"] for row in rows},
        run_path=str(run_path),
        run_negatives=run_negatives,
    )


@pytest.fixture(scope="module")
def bm25_negatives(cluster, tmp_path_factory, faq):
    _, kept_rows = build_recipe(tmp_path_factory.mktemp("bm25"), {"faq": faq.source}, steps=TRAIN_ONLY_STEPS)
    return get_negative_pairs(kept_rows)


def test_bm25_mines_the_requested_number_of_negatives(bm25_negatives):
    assert len(bm25_negatives) == 24


def test_negatives_are_corpus_documents(faq, bm25_negatives):
    assert all(passage in faq.corpus for _, passage in bm25_negatives)


def test_document_containing_part_of_the_answer_is_not_a_negative(bm25_negatives):
    assert not any(passage.startswith(query) for query, passage in bm25_negatives)


@pytest.fixture(scope="module")
def teacher_run(cluster, tmp_path_factory, make_tiny_model, faq):
    """Mine from the run file, with the margin at which the teacher drops half of the 24 negatives."""
    teacher = Reranker(make_tiny_model(), precision="fp32")
    positive_scores = teacher.predict((query, faq.answer_by_query[query]) for query, _ in faq.run_negatives)
    score_gaps = positive_scores - teacher.predict(faq.run_negatives)
    sorted_gaps = sorted(score_gaps)
    margin = float(sorted_gaps[11] + sorted_gaps[12]) / 2
    source = faq.source | {
        "run": faq.run_path,
        "teacher": {"name": make_tiny_model(), "precision": "fp32"},
        "margin": margin,
    }
    summaries, kept_rows = build_recipe(tmp_path_factory.mktemp("teacher"), {"faq": source}, steps=TRAIN_ONLY_STEPS)
    return SimpleNamespace(
        summary=summaries["curate"],
        negatives=get_negative_pairs(kept_rows),
        expected_negatives={pair for pair, gap in zip(faq.run_negatives, score_gaps, strict=True) if gap > margin},
    )


def test_teacher_keeps_run_file_negatives_beyond_the_margin(teacher_run):
    assert teacher_run.negatives == teacher_run.expected_negatives


def test_false_negatives_are_reported_as_teacher_veto(teacher_run):
    assert teacher_run.summary["dropped"] == {"teacher_veto": 12}
