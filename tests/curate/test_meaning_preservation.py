"""Default curation keeps rows and markup that differ in meaning, and reports what it changed or could not mine."""

from types import SimpleNamespace

import pytest

from rerank_ray.curate.summary import format_summary
from tests.curate.helpers import PASSAGE, QUERY, TRAIN_ONLY_STEPS, write_pair_source
from tests.support.data import compute_jaccard, run_curate, write_jsonl

ENGLISH = "Which steps does the current handbook of our support department recommend to new employees for {} and why"
RUSSIAN = "Можно ли вернуть купленный в интернет-магазине товар в любой пункт выдачи заказов, если упаковка {}"
CHINESE = (
    "根据本公司最新发布的售后服务管理办法以及消费者权益保护的有关规定，顾客通过网上商城或者线下门店购买的各类家用电器"
    "和数码产品在签收之后的三十天之内如果外包装{}是否仍然可以申请全额退款"
)
MINIMAL_PAIRS = [
    (ENGLISH, "Hepatitis A", "Hepatitis B"),
    (ENGLISH, "type II", "type III"),
    (ENGLISH, "Austria", "Australia"),
    (ENGLISH, "C", "C++"),
    (ENGLISH, "C++", "C#"),
    (ENGLISH, "x < y", "x > y"),
    (ENGLISH, "the ? operator", "the ! operator"),
    (ENGLISH, "1/2 tablet", "1-2 tablet"),
    (ENGLISH, "now here", "nowhere"),
    (ENGLISH, "A to B", "B to A"),
    (RUSSIAN, "вскрыта", "не вскрыта"),
    (RUSSIAN, "все испортили", "всё испортили"),
    (CHINESE, "已拆封", "未拆封"),
    (CHINESE, "完整", "不完整"),
]
# The passage of each minimal pair has its own number, so that only the two rows of that pair can merge.
MINIMAL_PAIR_ROWS = [
    (template.format(variant), f"{PASSAGE} {index}", 1)
    for index, (template, *variants) in enumerate(MINIMAL_PAIRS)
    for variant in variants
]
NEGATED_PASSAGE = PASSAGE.replace("отдыха", "не отдыха")
LABELLED_ROWS = [(QUERY, PASSAGE, 1), (QUERY, NEGATED_PASSAGE, 0.6), (QUERY, NEGATED_PASSAGE + ".", 0)]
COPIED_ROWS = [(ENGLISH[:60] + suffix, PASSAGE + edit, 1) for suffix, edit in [("", ""), (" ?", " же"), ("!", ".")]]
QUERY_WITH_MARKUP = "Is <i>x</i> italic?"
PASSAGE_BY_ANSWER = {
    "Put <script></script> before </body>.": "Put <script></script> before </body>.",
    "<p>&lt;p&gt;Hello&lt;/p&gt;</p>": "<p>Hello</p>",
    "<p>Dogs are <b>welcome</b>.</p>": "Dogs are welcome.",
    "The pool opens\nat seven.": "The pool opens at seven.",
    "Breakfast is included.": "Breakfast is included.",
}


@pytest.fixture(scope="module")
def gentle_run(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gentle")
    questions = ["script", "paragraph", "dogs", "pool", "breakfast"]
    faq_rows = [
        {"question": question, "answer": answer} for question, answer in zip(questions, PASSAGE_BY_ANSWER, strict=True)
    ]
    faq_path = write_jsonl(directory / "faq.jsonl", faq_rows)
    markup_rows = [(QUERY_WITH_MARKUP, "yes", 1), ("saving", "Press <b>Save</b> now", 1)]
    sources = {
        "minimal": write_pair_source(
            directory / "minimal.jsonl", MINIMAL_PAIR_ROWS, steps={"val_share": 0.33, "test_share": 0.33}
        ),
        "labelled": write_pair_source(directory / "labelled.jsonl", LABELLED_ROWS),
        "copied": write_pair_source(directory / "copied.jsonl", COPIED_ROWS),
        "faq": {"kind": "qa", "path": faq_path, "negatives": 20, "steps": TRAIN_ONLY_STEPS},
        "stripped": write_pair_source(directory / "b.jsonl", markup_rows, steps={"strip_ambiguous_markup": True}),
        "overlapping": write_pair_source(directory / "c.jsonl", markup_rows[:1]),
    }
    evaluation_path = write_jsonl(directory / "evaluation.jsonl", [{"question": QUERY_WITH_MARKUP, "context": "yes"}])
    summary, kept_rows, _ = run_curate(directory, sources, evaluate={"sets": {"held_out": evaluation_path}})
    rows_by_source = {name: [row for row in kept_rows if row["source"] == name] for name in sources}
    (card_path,) = directory.glob("**/dataset/README.md")
    return SimpleNamespace(summary=summary, rows=rows_by_source, card=card_path.read_text())


def test_minimal_pairs_are_similar_enough_to_be_candidates():
    for template, first, second in MINIMAL_PAIRS:
        assert compute_jaccard(template.format(first), template.format(second)) >= 0.8


def test_minimal_pairs_are_kept(gentle_run):
    actual_rows = [(row["query"], row["passage"], row["label"]) for row in gentle_run.rows["minimal"]]
    assert sorted(actual_rows) == sorted(MINIMAL_PAIR_ROWS)


def test_minimal_pairs_share_a_split(gentle_run):
    assert len({row["split"] for row in gentle_run.rows["minimal"]}) > 1
    assert len({(row["passage"], row["split"]) for row in gentle_run.rows["minimal"]}) == len(MINIMAL_PAIRS)


def test_similar_passages_with_different_labels_are_kept(gentle_run):
    assert sorted(row["label"] for row in gentle_run.rows["labelled"]) == pytest.approx([0, 0.6, 1])


def test_similar_passages_of_one_query_and_label_are_merged(gentle_run):
    assert gentle_run.summary["sources"]["copied"]["dropped"] == {"near_duplicate": 2}


def test_positives_and_mined_negatives_keep_mentioned_markup(gentle_run):
    for label in (0, 1):
        passages = {row["passage"] for row in gentle_run.rows["faq"] if row["label"] == label}
        assert passages == set(PASSAGE_BY_ANSWER.values())


def test_ambiguous_markup_is_stripped_on_request(gentle_run):
    assert [row["passage"] for row in gentle_run.rows["stripped"]] == ["Press Save now"]


@pytest.mark.parametrize("source_name", ["stripped", "overlapping"])
def test_evaluation_query_with_markup_is_dropped_in_either_form(gentle_run, source_name):
    assert gentle_run.summary["sources"][source_name]["dropped"] == {"evaluation_overlap": 1}


@pytest.mark.parametrize(
    "expected",
    [
        "faq: cleaning changed 3 rows, and removed HTML from 2 of them.",
        "faq: 1 rows keep HTML tags",
        "faq: mining found 20 of 100 requested negatives",
    ],
)
def test_summary_and_card_report_changed_rows_and_missing_negatives(gentle_run, expected):
    assert expected in format_summary(gentle_run.summary)
    assert expected in gentle_run.card


def test_strict_rules_merge_minimal_pairs(cluster, tmp_path):
    rows = [(f"Hepatitis {letter}: {ENGLISH}", PASSAGE, 1) for letter in "AB"]
    summary, _, _ = run_curate(tmp_path, {"a": write_pair_source(tmp_path / "a.jsonl", rows)}, rules="strict")
    assert summary["dropped"] == {"near_duplicate": 1}


def test_every_medquad_question_is_kept(cluster, tmp_path, dataset_directory):
    source = {"kind": "qa", "path": str(dataset_directory / "medquad/qa.jsonl.gz"), "negatives": 0}
    _, kept_rows, rejected_rows = run_curate(tmp_path, {"medquad": source})
    kept_queries = {row["query"].lower() for row in kept_rows}
    assert {row["query"].lower() for row in rejected_rows} <= kept_queries
    assert all(any(f"hepatitis {letter} " in query for query in kept_queries) for letter in "abc")
