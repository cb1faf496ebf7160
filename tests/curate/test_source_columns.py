"""The roles of a source's columns, in `init` and in a recipe with only `kind` and `path`. No Ray."""

import csv
import json
import random
import re
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from rerank_ray import UserError
from rerank_ray.curate import sources
from rerank_ray.pipeline import dry_run
from rerank_ray.recipe_loader import load_recipe
from rerank_ray.scaffold.input_detection import detect_input
from rerank_ray.scaffold.recipe_writer import write_recipe
from tests.support.data import generate_sentence, run_curate, write_jsonl

RNG = random.Random(0)
# A query, its positive and its two negatives.
LISTS = [(generate_sentence(RNG, 4), generate_sentence(RNG), [generate_sentence(RNG) for _ in "ab"]) for _ in range(6)]
PAIRS = [
    (query, passage, int(passage == positive))
    for query, positive, negatives in LISTS
    for passage in (positive, *negatives)
]
POSITIVE_PAIRS = [pair for pair in PAIRS if pair[2]]
TITLED_PAIRS = [(query, f"Title {passage}", label) for query, passage, label in PAIRS]


def write_table(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".jsonl":
        write_jsonl(path, rows)
    else:
        with open(path, "w") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return str(path)


def make_recipe(source):
    return {"output": "unused", "curate": {"sources": {"a": source}}}


def read_source(source):
    """Return the sorted (query, passage, label) of the rows, or the reason in place of a rejected row's label."""
    read_tasks = sources.Sources(load_recipe(make_recipe(source)).curate).readings()
    rows = [row for task in read_tasks for table in sources.read(task) for row in table.to_pylist()]
    return sorted(((row["query"], row["passage"], row["reason"] or row["label"]) for row in rows), key=repr_texts)


def repr_texts(row):
    return repr(row[:2])


def assert_rows(source, expected):
    assert read_source(source) == sorted(expected, key=repr_texts)


def get_advice(source):
    """Return the settings of each reading in the source's error message."""
    with pytest.raises(UserError) as error:
        read_source(source)
    _, _, advice = str(error.value).partition("in the recipe:\n")
    return [yaml.safe_load(textwrap.dedent(block)) for block in re.split(r"  # reading \d+\n", advice) if block]


def make_passage(text):
    return {"docid": "7", "title": "Title", "text": text}


def make_messages(text, role="assistant"):
    return [{"role": "system", "content": "Judge the relevance."}, {"role": role, "content": text}]


PAIR_TABLES = {
    "unknown passage name": lambda q, p, label, i: {
        "QuestionID": f"Q{i}",
        "Question": q,
        "Sentence": p,
        "Label": label,
    },
    "document id": lambda q, p, label, i: {"query": q, "doc": f"D{i}", "text": p, "label": label},
    "numeric document id": lambda q, p, label, i: {"query": q, "document": i, "body": p, "label": label},
    "file name": lambda q, p, label, i: {"query": q, "document": f"Staff handbook {i}.pdf", "chunk": p, "label": label},
    "retriever score": lambda q, p, label, i: {"query": q, "passage": p, "score": i / 19, "relevance": label},
    "grade beside a score": lambda q, p, label, i: {"query": q, "text": p, "score": i / 7, "human_grade": 2 * label},
    "rating": lambda q, p, label, i: {"query": q, "document": p, "rating": 3 * label},
    "name words": lambda q, p, label, i: {"user_query": q, "page_content": p, "url": f"http://a/{i}", "is_gold": label},
    "unknown names": lambda q, p, label, i: {"Urteil": label, "Frage": q, "Abschnitt": p, "Rang": 100 + i},
    "words": lambda q, p, label, i: {"запрос": q, "фрагмент": p, "итог": "да" if label else "нет"},
    "answer as label": lambda q, p, label, i: {"question": q, "sentence": p, "answer": label},
    "nested label": lambda q, p, label, i: {"query": q, "passage": p, "metadata": {"source": "a", "label": label}},
    "Argilla": lambda q, p, label, i: {"query": q, "text": p, "relevance": [{"user_id": "u1", "value": 3 * label}]},
    "Label Studio": lambda q, p, label, i: {
        "data": {"query": q, "text": p},
        "annotations": [{"result": [{"value": {"choices": ["Relevant" if label else "Not relevant"]}}]}],
    },
    "Chinese words": lambda q, p, label, i: {"查询": q, "段落": p, "是否相关": "相关" if label else "不相关"},
    "SQL": lambda q, p, label, i: {"query": f"SELECT a FROM t{i}", "question": q, "passage": p, "label": label},
}


@pytest.fixture(params=PAIR_TABLES)
def pair_table(request, tmp_path):
    """A table of PAIRS in a random format, with its columns in a random order."""
    rng = random.Random(request.param)
    rows = [PAIR_TABLES[request.param](*pair, index) for index, pair in enumerate(PAIRS)]
    columns = rng.sample(list(rows[0]), len(rows[0]))
    is_nested = any(isinstance(value, dict | list) for value in rows[0].values())
    path = tmp_path / f"a.{rng.choice(['json', 'parquet'] if is_nested else ['csv', 'json', 'jsonl', 'parquet'])}"
    return write_table(path, [{column: row[column] for column in columns} for row in rows])


def test_init_reads_labelled_pairs(pair_table):
    assert_rows(detect_input(pair_table, "utf-8").settings, PAIRS)


def test_labelled_pairs_as_qa_stop_with_working_advice(pair_table):
    source = {"kind": "qa", "path": pair_table}
    labelled, unlabelled = get_advice(source)
    assert_rows(source | labelled, PAIRS)
    assert_rows(source | unlabelled, [(query, passage, 1) for query, passage, _ in PAIRS])


LIST_TABLES = {
    "DPR": lambda q, p, n: {
        "question": q,
        "answers": ["short"],
        "positive_ctxs": [make_passage(p)],
        "negative_ctxs": [make_passage(n[0])],
        "hard_negative_ctxs": [make_passage(n[1])],
    },
    "Tevatron": lambda q, p, n: {
        "query": q,
        "positive_passages": [make_passage(p)],
        "negative_passages": list(map(make_passage, n)),
    },
    "ms-swift messages": lambda q, p, n: {
        "messages": make_messages(q, "user"),
        "positive_messages": [make_messages(p)],
        "negative_messages": list(map(make_messages, n)),
    },
    "ms-swift responses": lambda q, p, n: {"query": q, "response": p, "rejected_response": n},
    "nested hits": lambda q, p, n: {
        "query": q,
        "hits": [{"content": text, "label": -rank} for rank, text in enumerate([p, *n], 1)],
    },
    "unknown nested names": lambda q, p, n: {
        "query": q,
        "found": [{"snippet": text, "score": 0.5 + i, "useful": text == p} for i, text in enumerate([p, *n])],
    },
    "MS MARCO QA": lambda q, p, n: {
        "query": q,
        "answers": ["short"],
        "passages": {"is_selected": [0, 1, 0], "passage_text": [n[0], p, n[1]]},
    },
    "SelQA": lambda q, p, n: {"question": q, "candidates": [*n, p], "answers": [2], "is_paraphrase": p > q},
    "FlagEmbedding": lambda q, p, n: {"query": q, "pos": [p], "neg": n, "prompt": "Does passage B answer query A?"},
    "text2vec": lambda q, p, n: {"text": q, "text_pos": p, "text_neg": n},
    "negated names": lambda q, p, n: {"question": q, "relevant": p, "not_relevant": n[0], "unrelated": n[1]},
    "wrapped record": lambda q, p, n: {"set": {"query": q, "pos": [p], "neg": n}},
    "MuSiQue": lambda q, p, n: {
        "question": q,
        "answer": "short",
        "paragraphs": [{"sentence": text, "is_supporting": text == p} for text in (*n, p)],
    },
    "name words": lambda q, p, n: {"вопрос": q, "правильный ответ": p, "неверный 1": n[0], "неверный 2": n[1]},
}


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", LIST_TABLES)
def test_list_layout_is_read_or_advised(tmp_path, layout, extension):
    path = write_table(tmp_path / f"a.{extension}", [LIST_TABLES[layout](*row) for row in LISTS])
    expected = TITLED_PAIRS if layout in ("DPR", "Tevatron") else PAIRS
    assert_rows(detect_input(path, "utf-8").settings, expected)
    assert_rows({"kind": "lists", "path": path}, expected)
    for kind in ("qa", "pairs"):
        source = {"kind": kind, "path": path}
        assert_rows(source | get_advice(source)[0], expected)


def test_third_text_without_a_header_is_a_negative(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text("".join(f"{query}\t{positive}\t{'\t'.join(negatives)}\n" for query, positive, negatives in LISTS))
    source = {"path": str(path), "header": False}
    assert_rows(source | {"kind": "lists"}, PAIRS)
    assert_rows(source | get_advice(source | {"kind": "qa"})[0], PAIRS)


def test_title_above_a_header_of_unknown_names_is_skipped(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Bewertungen,,\nFrage,Abschnitt,Urteil\n" + "".join(f"{q},{p},{label}\n" for q, p, label in PAIRS))
    assert_rows({"kind": "pairs", "path": str(path)}, PAIRS)


def test_llamaindex_document_is_joined(tmp_path):
    document = {
        "queries": {f"q{index}": query for index, (query, _, _) in enumerate(LISTS)},
        "corpus": {f"n{index}": positive for index, (_, positive, _) in enumerate(LISTS)} | {"x": "an unused text"},
        "relevant_docs": {f"q{index}": [f"n{index}"] for index in range(len(LISTS))},
        "mode": "text",
    }
    settings = detect_input(write_table(tmp_path / "a.json", document), "utf-8").settings
    assert_rows(settings, [*POSITIVE_PAIRS, (None, "an unused text", 1)])


FAQ_COLUMNS = {
    "id": lambda index: index,
    "url": lambda index: f"https://example.org/{index}",
    "Дата": lambda index: f"2024-01-0{index + 1} 10:00",
    "author": lambda index: ["Anna Maria Nowak", "Jan"][index % 2],
    "views": lambda index: index % 3,
    "category": lambda index: ["billing", "account"][index % 2],
    "Abteilung": lambda index: ["Personal", "Vertrieb"][index % 2],
    "language": lambda index: ["en", "ru"][index % 2],
    "published": lambda index: index % 2 == 0,
    "tags": lambda index: ["a b c", "d e f"],
    "document": lambda index: "handbook.pdf",
    "comment": lambda index: f"checked by the legal team on day {index}",
}


@pytest.mark.parametrize("names", [("question", "answer"), ("Frage", "Antwort")])
@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_ordinary_faq_columns_are_unused(tmp_path, extension, names):
    rows = [
        {name: get_value(index) for name, get_value in FAQ_COLUMNS.items()} | dict(zip(names, pair, strict=False))
        for index, pair in enumerate(POSITIVE_PAIRS)
    ]
    path = write_table(tmp_path / f"a.{extension}", rows)
    assert_rows(detect_input(path, "utf-8").settings, POSITIVE_PAIRS)
    assert_rows({"kind": "qa", "path": path}, POSITIVE_PAIRS)


@pytest.mark.parametrize(
    ("make_row", "kind", "expected_message", "reading_count"),
    [
        (lambda q, p, n: {"query": q, "question": n[0], "answer": p}, "qa", "could each be the query", 2),
        (lambda q, p, n: {"query": q, "passage": p, "text": n[0]}, "qa", "could each be the passage", 3),
        (lambda q, p, n: {"query": q, "text": p, "label": p > q, "grade": q > p}, "pairs", "each be the label", 2),
        (lambda q, p, n: {"question": q, "answer": p, "flag": int(p > q)}, "qa", "'flag' looks like a label", 2),
        (lambda q, p, n: {"question": q, "answer": p, "rating": 3 + (p > q)}, "qa", "'rating' looks like a label", 2),
        (lambda q, p, n: {"question": q, "answer": p, "others": n}, "qa", "'others' looks like negatives", 2),
        (lambda q, p, n: {"query": q, "pos": p, "neg": n[0], "more": n}, "lists", "'more' looks like negatives", 2),
    ],
)
def test_each_reading_of_an_ambiguous_table_works(tmp_path, make_row, kind, expected_message, reading_count):
    source = {"kind": kind, "path": write_table(tmp_path / "a.jsonl", [make_row(*row) for row in LISTS])}
    write_recipe([source["path"]], str(tmp_path / "recipe.yaml"), "utf-8")
    with pytest.raises(UserError, match=expected_message):
        sources.Sources(load_recipe(tmp_path / "recipe.yaml").curate).readings()
    results = {repr(read_source(source | settings)) for settings in get_advice(source)}
    assert len(results) == reading_count


@pytest.mark.parametrize(("positive", "negative"), [("E", "I"), ("подходит", "мимо"), (1, -1)])
def test_unknown_labels_need_a_label_map(tmp_path, positive, negative):
    rows = [{"query": q, "product_title": p, "esci": positive if label else negative} for q, p, label in PAIRS]
    source = {"kind": "pairs", "path": write_table(tmp_path / "a.csv", rows)}
    expected_labels = {str(positive): "???", str(negative): "???"}
    assert detect_input(source["path"], "utf-8").settings["labels"] == expected_labels
    assert get_advice(source) == [{"labels": expected_labels}]
    assert_rows(source | {"labels": {positive: 1, negative: 0}}, PAIRS)


def test_grades_in_a_pairs_source_need_a_threshold(tmp_path):
    rows = [{"query": query, "passage": passage, "label": 3 * label} for query, passage, label in PAIRS]
    source = {"kind": "pairs", "path": write_table(tmp_path / "a.csv", rows)}
    assert_rows(source | get_advice(source)[0], PAIRS)


def test_row_of_totals_does_not_move_the_threshold(tmp_path):
    rows = [{"query": query, "passage": passage, "rating": 3 * label} for query, passage, label in PAIRS]
    path = write_table(tmp_path / "a.csv", [*rows, {"query": "Total", "passage": "", "rating": 18}])
    assert detect_input(path, "utf-8").settings["threshold"] == 1.5


@pytest.mark.parametrize(
    ("column", "positive", "negative"),
    [
        ("status", "accepted", "declined"),
        ("category", 1, 0),
        ("quality", 95, 12),
        ("rank", 1, 2),
        ("assessment", "fully answers the question", "does not answer the question at all"),
    ],
)
def test_column_that_varies_within_a_query_stops_a_qa_source(tmp_path, column, positive, negative):
    rows = [{"query": q, "passage": p, column: positive if label else negative} for q, p, label in PAIRS]
    with pytest.raises(UserError, match=f"'{column}' looks like a label"):
        read_source({"kind": "qa", "path": write_table(tmp_path / "a.csv", rows)})


@pytest.mark.parametrize(("column", "positive", "negative"), [("rank", 1, 2), ("is_negative", 0, 1)])
def test_inverse_labels_are_advised_with_their_map(tmp_path, column, positive, negative):
    rows = [{"query": q, "passage": p, column: positive if label else negative} for q, p, label in PAIRS]
    path = write_table(tmp_path / "a.csv", rows)
    for settings in ({"kind": "qa"}, {"kind": "pairs"}, {"kind": "pairs", "columns": {"label": column}}):
        source = settings | {"path": path}
        assert_rows(source | get_advice(source)[0], PAIRS)


def test_ranks_in_lists_are_not_grades(tmp_path):
    rows = [{"query": q, "passages": [*n, p], "ranks": [2, 3, 1]} for q, p, n in LISTS]
    assert_rows(detect_input(write_table(tmp_path / "a.jsonl", rows), "utf-8").settings, PAIRS)


@pytest.mark.parametrize("mark", ["x", "1"])
def test_blank_in_a_checkbox_column_is_a_label(tmp_path, mark):
    rows = [{"question": q, "answer": p, "accepted": mark if label else ""} for q, p, label in PAIRS]
    source = {"kind": "qa", "path": write_table(tmp_path / "a.csv", rows)}
    settings = get_advice(source)[0]
    assert settings["labels"] == {"": "???", mark: "???"}
    assert_rows(source | settings | {"labels": {"": 0, mark: 1}}, PAIRS)


def test_list_grades_that_start_at_one_need_a_label_map(tmp_path):
    rows = [{"query": q, "docs": [p, *n], "labels": [5, 1, 1]} for q, p, n in LISTS]
    source = {"kind": "lists", "path": write_table(tmp_path / "a.jsonl", rows)}
    assert get_advice(source) == [{"labels": {"1": "???", "5": "???"}}]
    assert_rows(source | {"labels": {1: 0, 5: 1}}, PAIRS)


def test_numpy_arrays_in_cells_are_lists(tmp_path):
    rows = [{"query": q, "docs": np.array([p, *n]), "labels": np.array([1, 0, 0])} for q, p, n in LISTS]
    assert_rows({"kind": "lists", "path": write_table(tmp_path / "a.csv", rows)}, PAIRS)


def test_json_object_keyed_by_id_has_records(tmp_path):
    document = {f"q{index}": {"question": q, "answer": p} for index, (q, p, _) in enumerate(LISTS)}
    assert_rows({"kind": "qa", "path": write_table(tmp_path / "a.json", document)}, POSITIVE_PAIRS)


def test_reference_contexts_are_preferred_to_short_answers(tmp_path):
    rows = [{"user_input": q, "reference_contexts": [p], "reference_answer": "short"} for q, p, _ in LISTS]
    assert_rows({"kind": "qa", "path": write_table(tmp_path / "a.jsonl", rows)}, POSITIVE_PAIRS)


def test_unnamed_texts_are_not_negatives_without_confirmation(tmp_path):
    rows = [{"question": q, "answer": p, "retrieved": n} for q, p, n in LISTS]
    source = {"kind": "lists", "path": write_table(tmp_path / "a.jsonl", rows)}
    assert_rows(source | get_advice(source)[0], PAIRS)


def test_lists_take_a_label_map(tmp_path):
    rows = [{"query": q, "docs": [p, *n], "labels": ["hit", "miss", "miss"]} for q, p, n in LISTS]
    source = {"kind": "lists", "path": write_table(tmp_path / "a.jsonl", rows)}
    assert get_advice(source) == [{"labels": {"hit": "???", "miss": "???"}}]
    assert_rows(source | {"labels": {"hit": 1, "miss": 0}}, PAIRS)


def test_ids_are_not_passages(tmp_path):
    rows = [{"query": query, "doc": f"D{index}", "label": label} for index, (query, _, label) in enumerate(PAIRS)]
    with pytest.raises(UserError, match=r"no column for passage \(the values of 'doc'"):
        read_source({"kind": "pairs", "path": write_table(tmp_path / "a.csv", rows)})


def test_column_can_filter_rows_and_play_a_role(tmp_path):
    rows = [{"query": query, "passage": passage, "label": label} for query, passage, label in PAIRS]
    path = write_table(tmp_path / "a.csv", rows)
    for kind in ("pairs", "qa"):
        assert_rows({"kind": kind, "path": path, "where": {"label": 1}}, POSITIVE_PAIRS)


def test_misspelled_ignored_column_is_an_error(tmp_path):
    path = write_table(tmp_path / "a.csv", [{"question": "q", "answer": "a", "views": 1}])
    with pytest.raises(UserError, match=r"ignore_columns has 'viewz'.*did you mean 'views'"):
        read_source({"kind": "qa", "path": path, "ignore_columns": ["viewz"]})


def test_null_answers_are_not_read_as_all_negative(tmp_path):
    rows = [{"question": q, "candidates": [p, *n], "answers": [0]} for q, p, n in LISTS]
    rows.append({"question": "unjudged", "candidates": ["a", "b"], "answers": None})
    source = {"kind": "lists", "path": write_table(tmp_path / "a.parquet", rows)}
    assert_rows(source, [*PAIRS, ("unjudged", None, "malformed")])


def test_numbered_negatives_follow_their_scores(tmp_path):
    row = {"query": "q", "positive": "p", "negative_10": "tenth", "negative_2": "second", "scores": [9, 2, 1]}
    recipe = load_recipe(make_recipe({"kind": "lists", "path": write_table(tmp_path / "a.jsonl", [row])}))
    (task,) = sources.Sources(recipe.curate).readings()
    rows = next(sources.read(task)).to_pydict()
    assert dict(zip(rows["passage"], rows["score"], strict=True)) == {"p": 9, "second": 2, "tenth": 1}


def test_key_that_first_appears_late_is_read(tmp_path):
    rows = [{"query": "a query", "positive": "a positive", "negative_1": "a negative"}] * 1200
    path = write_table(tmp_path / "a.jsonl", [*rows, rows[0] | {"negative_2": "a late negative"}])
    assert ("a query", "a late negative", 0) in read_source({"kind": "lists", "path": path})


def test_label_that_first_appears_late_stops_a_qa_source(tmp_path):
    rows = [{"question": "a query", "answer": "an answer"}] * 1200
    path = write_table(tmp_path / "a.jsonl", [*rows, rows[0] | {"label": 0}])
    with pytest.raises(UserError, match="'label' looks like a label"):
        read_source({"kind": "qa", "path": path})


def test_columns_are_reported_by_dry_run_summary_and_card(cluster, tmp_path, capsys):
    rows = [{"query": query, "content": passage, "label": label, "url": "a"} for query, passage, label in PAIRS]
    source = {"kind": "pairs", "path": write_table(tmp_path / "a.csv", rows)}
    roles = "query = 'query', passage = 'content', label = 'label'"
    dry_run(make_recipe(source))
    assert f"Columns of a: {roles}. Unused: 'url'." in capsys.readouterr().out
    run_curate(tmp_path / "output", {"a": source})
    assert f"Columns of a: {roles}. Unused: 'url'." in capsys.readouterr().out
    assert re.search(rf"\| a +\| {roles} +\| 'url'", (tmp_path / "output/dataset/README.md").read_text())


@pytest.mark.parametrize(
    ("path", "expected_columns"),
    [
        ("rubq/RuBQ_1.0_test.json", {"query": "question_text", "answer": "answer_text"}),
        ("xnli-ru/xnli_ru.csv.gz", {"query": "sentence1", "passage": "sentence2", "label": "gold_label"}),
        ("paraphraser-ru/train.jsonl.gz", {"query": "text_1", "passage": "text_2", "label": "class"}),
        ("rumeddanet-ru/dev_v1.jsonl", {"query": "question", "passage": "context", "answer": "answer"}),
        (
            "cmrc2018-zh/data/cmrc2018_trial.json.gz",
            {"query": "query_text", "passage": "context_text", "answer": "answers"},
        ),
        ("poquad-pl/data.json.gz", {"query": "question", "passage": "context", "answer": "answers.text"}),
    ],
)
def test_init_finds_the_columns_of_public_datasets(dataset_directory, path, expected_columns):
    assert detect_input(str(dataset_directory / path), "utf-8").settings["columns"] == expected_columns


def test_unjudged_candidates_in_the_layout_of_ms_marco_need_confirmation(tmp_path):
    path = tmp_path / "top1000.tsv"
    lines = [
        f"{1000 + index // 3}\t{5000 + index}\t{query}?\t{passage}.\n"
        for index, (query, passage, _) in enumerate(PAIRS)
    ]
    path.write_text("".join(lines))
    with pytest.raises(UserError, match="unjudged candidates"):
        detect_input(str(path), "utf-8")
    source = {"kind": "qa", "path": str(path)}
    with pytest.raises(UserError, match="unjudged candidates") as raised:
        read_source(source)
    advice = yaml.safe_load(textwrap.dedent(str(raised.value).partition("recipe:\n")[2]))
    assert len(read_source(source | advice)) == len(PAIRS)
