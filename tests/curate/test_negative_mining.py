"""Negatives mined from a QA source's own passages."""

import json
import random
from types import SimpleNamespace

import pytest

from rerank_ray.curate import negative_mining
from tests.curate.helpers import TRAIN_ONLY_STEPS
from tests.support.data import compute_jaccard, generate_sentence, run_curate, write_jsonl


def make_squad_paragraphs():
    """Return 60 contexts and a near duplicate of each, with two questions apiece, plus one unanswerable question."""
    rng = random.Random(0)
    vocabulary = generate_sentence(rng, 200).split()
    paragraphs = []
    for _ in range(60):
        context = " ".join(rng.choices(vocabulary, k=40))
        for variant in (context, context + " ещё"):
            questions = [" ".join(rng.sample(context.split(), 4)) for _ in range(2)]
            qas = [{"question": question, "answers": [{"text": generate_sentence(rng, 2)}]} for question in questions]
            paragraphs.append({"context": variant, "qas": qas})
    paragraphs[0]["qas"].append({"question": "без ответа", "is_impossible": True, "plausible_answers": []})
    return paragraphs


@pytest.fixture(scope="module")
def squad_runs(cluster, tmp_path_factory):
    """The result of curating one SQuAD file, by passage form."""
    paragraphs = make_squad_paragraphs()
    path = tmp_path_factory.mktemp("squad_input") / "squad.json"
    path.write_text(json.dumps({"data": [{"title": "t", "paragraphs": paragraphs}]}))
    runs = {}
    for passage_form in ("context", "both", "answer"):
        source = {"kind": "qa", "path": str(path), "passage": passage_form, "negatives": 2}
        summary, kept_rows, _ = run_curate(tmp_path_factory.mktemp(passage_form), {"a": source})
        runs[passage_form] = SimpleNamespace(
            passage_form=passage_form,
            paragraphs=paragraphs,
            summary=summary,
            positive_by_query={row["query"]: row for row in kept_rows if row["label"]},
            negatives=[row for row in kept_rows if not row["label"]],
        )
    return runs


@pytest.fixture(params=["context", "both", "answer"])
def squad_run(request, squad_runs):
    return squad_runs[request.param]


def test_unanswerable_questions_are_dropped(squad_run):
    assert squad_run.summary["dropped"] == {"no_answer": 1}


def test_mined_negatives_count_as_read(squad_run):
    assert squad_run.summary["mined"] == 480
    assert squad_run.summary["read"] == 721


def test_questions_of_one_context_share_a_split(squad_run):
    context_splits = {
        (paragraph["context"], squad_run.positive_by_query[qa["question"]]["split"])
        for paragraph in squad_run.paragraphs
        for qa in paragraph["qas"][:2]
    }
    assert len(context_splits) == 120


def test_positives_have_the_requested_passage_form(squad_run):
    paragraph = squad_run.paragraphs[0]
    qa = paragraph["qas"][0]
    answer, context = qa["answers"][0]["text"], paragraph["context"]
    expected = {"context": context, "answer": answer, "both": f"{answer}. {context}"}[squad_run.passage_form]
    assert squad_run.positive_by_query[qa["question"]]["passage"] == expected


def test_negatives_are_passages_of_the_same_split(squad_run):
    positive_passages = {(row["passage"], row["split"]) for row in squad_run.positive_by_query.values()}
    for row in squad_run.negatives:
        assert (row["passage"], row["split"]) in positive_passages
        assert row["split"] == squad_run.positive_by_query[row["query"]]["split"]


def test_negatives_are_not_near_duplicates_of_the_positive(squad_run):
    for row in squad_run.negatives:
        assert compute_jaccard(row["passage"], squad_run.positive_by_query[row["query"]]["passage"]) < 0.6


@pytest.mark.parametrize("passage_form", ["context", "both"])
def test_train_negatives_share_a_term_with_the_query(squad_runs, passage_form):
    train_negatives = [row for row in squad_runs[passage_form].negatives if row["split"] == "train"]
    assert all(set(row["query"].split()) & set(row["passage"].split()) for row in train_negatives)


@pytest.fixture(scope="module")
def unnormalized_qa_rows(cluster, tmp_path_factory):
    """The kept rows of two sources: one with a no-break space in an answer, and one with markup in its contexts."""
    directory = tmp_path_factory.mktemp("unnormalized_qa")
    answer_rows = [{"question": "кто основал город", "answer": ["Пётр\u00a0Первый", "царь"]}]
    for index, answer in enumerate(["царь", "флот основал Пётр Первый", "река"]):
        answer_rows.append({"question": f"вопрос {index}", "answer": answer})
    rng = random.Random(0)
    contexts = [generate_sentence(rng) for _ in range(50)]
    context_rows = [
        {"question": generate_sentence(rng), "context": variant}
        for context in contexts
        for variant in (context, f"<p>{context}</p>")
    ]
    sources = {
        "answers": {"kind": "qa", "path": write_jsonl(directory / "a.jsonl", answer_rows), "steps": TRAIN_ONLY_STEPS},
        "contexts": {"kind": "qa", "path": write_jsonl(directory / "b.jsonl", context_rows), "negatives": 0},
    }
    _, kept_rows, _ = run_curate(directory, sources)
    return kept_rows


def test_negatives_do_not_depend_on_the_number_of_tasks(cluster, tmp_path, monkeypatch):
    rng = random.Random(0)
    questions = [
        {"question": generate_sentence(rng, 3, "абв"), "context": generate_sentence(rng, 30, "абв")} for _ in range(100)
    ]
    sources = {"qa": {"kind": "qa", "path": write_jsonl(tmp_path / "qa.jsonl", questions)}}
    _, expected_rows, _ = run_curate(tmp_path / "one_task", sources)
    tasks = [negative_mining.MiningTask(split, index, 5) for split in range(3) for index in range(5)]
    monkeypatch.setattr("rerank_ray.curate.run.plan_mining_tasks", lambda *_: tasks)
    _, actual_rows, _ = run_curate(tmp_path / "five_tasks", sources)
    assert len(expected_rows) > 2 * len(questions)
    assert sorted(map(repr, actual_rows)) == sorted(map(repr, expected_rows))


def test_passage_containing_any_answer_is_not_a_negative(unnormalized_qa_rows):
    label_by_passage = {row["passage"]: row["label"] for row in unnormalized_qa_rows if "город" in row["query"]}
    assert label_by_passage == {"Пётр Первый": 1, "река": 0}


def test_contexts_that_differ_only_in_markup_share_a_split(unnormalized_qa_rows):
    context_splits = {(row["passage"], row["split"]) for row in unnormalized_qa_rows if row["source"] == "contexts"}
    assert len(context_splits) == 50
