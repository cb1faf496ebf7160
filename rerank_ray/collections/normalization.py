"""Conversion of every layout's files to one set of table schemas, in which rows are identified by string ids."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rerank_ray.collections.document_reader import DocumentBatch
from rerank_ray.collections.grades import parse_grades
from rerank_ray.collections.layout import ROLES_BY_TABLE_KIND, SINGLE_TABLE_KINDS, CollectionReadTask, TrecFile
from rerank_ray.errors import UserError
from rerank_ray.formats import list_rows, trec
from rerank_ray.formats.role_binding import RoleBinding
from rerank_ray.formats.settings import MAX_TEXT_CHARACTERS
from rerank_ray.formats.trec import PAIR_SCHEMA
from rerank_ray.formats.value_conversion import TEXT, map_distinct, parse_number
from rerank_ray.text.unicode import as_texts

_SCHEMAS = {
    "corpus": pa.schema({"id": TEXT, "text": TEXT}),
    "documents": pa.schema({"id": TEXT, "text": pa.uint64()}),  # the corpus, with a hash in place of each text
    "queries": pa.schema({"id": TEXT, "text": TEXT}),
    "qrels": PAIR_SCHEMA,
    "candidates": PAIR_SCHEMA,
    "run": PAIR_SCHEMA,
    "pairs": PAIR_SCHEMA.append(pa.field("source", TEXT)),
    "strategies": PAIR_SCHEMA.append(pa.field("strategy", TEXT)),
    "excluded": pa.schema({"reason": TEXT}),  # the reasons become keys in stage summaries
    "notes": pa.schema({"text": TEXT}),
}
_JUDGMENT_SCHEMA = pa.schema({"query": TEXT, "document": TEXT, "score": TEXT, "line": pa.int64()})  # as read
_DROPPED_LABEL_REASON = "judgments whose label maps to null"
CollectionTables = dict[str, pa.Table]  # a subset of the tables in _SCHEMAS


def read_collection_tables(task: CollectionReadTask) -> Iterator[CollectionTables]:
    """Yield the normalized tables for each batch of the task's fragment."""
    if isinstance(task.fragment, DocumentBatch):
        for passages in task.fragment.read_passages():
            exclusion_reasons = [("documents without any text",)] * passages["id"].null_count
            yield {"corpus": passages.drop_null(), "excluded": _build_table("excluded", exclusion_reasons)}
        return

    url = task.fragment.url
    binding = RoleBinding(task.roles or ROLES_BY_TABLE_KIND[task.table_kind], task.column_by_role, task.ignored_columns)
    for table in task.fragment.read_strict(binding):
        if task.source_name:
            table = table.filter(pc.field("source") == task.source_name)
        if task.table_kind == "click_lists":
            tables = _parse_click_lists(table)
        elif task.table_kind in SINGLE_TABLE_KINDS:
            tables = _parse_single_table_layout(table, task, url)
        else:
            tables = _PARSERS[task.table_kind](_trim_ids(table, url), task, url)
        for name in ("corpus", "queries"):
            if name in tables:
                _check_text_lengths(tables[name], url)
        yield tables
    if binding.notes:
        yield {"notes": _build_table("notes", [(note,) for note in binding.notes])}


def read_trec_qrels(file: TrecFile) -> CollectionTables:
    table = trec.read_file(file.url, "qrels", file.options.encoding)
    if not file.options.labels:
        return {"qrels": table}
    return _apply_grades(table, parse_grades(table["score"].cast(TEXT), file.options.labels, file.url))


def merge_collection_tables(batches: list[CollectionTables]) -> CollectionTables:
    """Concatenate `batches`. The result has every table in _SCHEMAS, some of them empty."""
    merged_tables = {}
    for name, schema in _SCHEMAS.items():
        tables = [batch[name].cast(schema) for batch in batches if name in batch]
        merged_tables[name] = pa.concat_tables([schema.empty_table(), *tables])
    return merged_tables


def _trim_ids(table: pa.Table, url: str) -> pa.Table:
    for name in ("id", "query", "document"):
        if name in table.column_names:
            ids = pc.utf8_trim_whitespace(as_texts(table[name]))
            _check_rows(table, pc.equal(ids, ""), url, f"the {name} is empty")
            table = table.set_column(table.column_names.index(name), name, ids)
    return table


def _check_rows(table: pa.Table, is_invalid: pa.Array | np.ndarray, url: str, message: str) -> None:
    """Raise UserError for the first row in the mask `is_invalid`, if there is one."""
    invalid_lines = table["line"].filter(is_invalid)
    if len(invalid_lines) > 0:
        raise UserError(f"{url}, line {invalid_lines[0].as_py()}: {message}")


def _check_text_lengths(table: pa.Table, url: str) -> None:
    oversized_ids = table.filter(pc.greater(pc.utf8_length(table["text"]), MAX_TEXT_CHARACTERS))["id"]
    if len(oversized_ids) > 0:
        first_id = oversized_ids[0].as_py()
        raise UserError(f"{url}: the text of '{first_id}' has more than {MAX_TEXT_CHARACTERS:,} characters")


def _parse_corpus(table: pa.Table, task: CollectionReadTask, url: str) -> CollectionTables:
    texts = as_texts(table["text"])
    if "title" in table.column_names:
        texts = pc.binary_join_element_wise(as_texts(table["title"]), texts, pa.scalar(" ", TEXT))
    return {"corpus": pa.table({"id": table["id"], "text": pc.utf8_trim_whitespace(texts)})}


def _parse_queries(table: pa.Table, task: CollectionReadTask, url: str) -> CollectionTables:
    tables = {"queries": pa.table({"id": table["id"], "text": as_texts(table["text"])})}
    if "relevant" in table.column_names:  # PIRB stores qrels with the queries
        judgments = []
        for row in table.to_pylist():
            document_ids = row["relevant"]
            labels = row.get("grades") or ["1"] * len(document_ids)
            if len(labels) != len(document_ids):
                raise UserError(
                    f"{url}, line {row['line']}: relevant_scores must have one integer for each of the "
                    f"{len(document_ids)} relevant ids, got {labels!r:.100}"
                )
            judgments += [(row["id"], *judgment, row["line"]) for judgment in zip(document_ids, labels, strict=True)]
        tables |= _parse_qrels(_build_table_with_schema(_JUDGMENT_SCHEMA, judgments), task, url)
    return tables


def _parse_qrels(table: pa.Table, task: CollectionReadTask, url: str) -> CollectionTables:
    if "score" not in table.column_names:  # a list of the relevant pairs
        return _apply_grades(table, np.ones(len(table)))
    return _apply_grades(table, parse_grades(table["score"], task.grade_by_label, url, table["line"]))


def _apply_grades(table: pa.Table, grades: np.ndarray) -> CollectionTables:
    """Return the pairs of `table` as qrels. Those whose grade is NaN are excluded."""
    is_kept = ~np.isnan(grades)
    qrels = pa.table([table["query"], table["document"], grades], schema=PAIR_SCHEMA)
    tables = {
        "qrels": qrels.filter(is_kept),
        "excluded": _build_table("excluded", [(_DROPPED_LABEL_REASON,)] * int((~is_kept).sum())),
    }
    if "strategy" in table.column_names:
        tables["strategies"] = qrels.append_column("strategy", table["strategy"]).filter(is_kept)
    return tables


def _parse_run(table: pa.Table, task: CollectionReadTask, url: str) -> CollectionTables:
    scores = pa.nulls(len(table), pa.float64())
    if role_name := next((name for name in ("score", "rank") if name in table.column_names), None):
        values = map_distinct(table[role_name], parse_number)
        _check_rows(table, np.isnan(values), url, f"the {role_name} is not a number")
        scores = pa.array(values if role_name == "score" else -values)
    return {"run": pa.table([table["query"], table["document"], scores], schema=PAIR_SCHEMA)}


def _parse_top_ranked(table: pa.Table, task: CollectionReadTask, url: str) -> CollectionTables:
    document_lists = table["documents"].combine_chunks()
    query_ids = table["query"].take(pc.list_parent_indices(document_lists))
    scores = pa.nulls(len(query_ids), pa.float64())
    return {"candidates": pa.table([query_ids, document_lists.flatten(), scores], schema=PAIR_SCHEMA)}


_PARSERS = {
    "corpus": _parse_corpus,
    "queries": _parse_queries,
    "qrels": _parse_qrels,
    "run": _parse_run,
    "top_ranked": _parse_top_ranked,
}


def _parse_click_lists(table: pa.Table) -> CollectionTables:
    """Return the graded lists of a search log, with the logged order as the candidates' scores."""
    list_indices = pc.list_parent_indices(table["passages"]).to_numpy()
    passages = pc.list_flatten(table["passages"])
    document_ids = pa.array(map(_make_content_id, passages.to_pylist()), TEXT)
    query_ids = pa.array(map(_make_content_id, table["query"].to_pylist()), TEXT)
    grades = np.floor(pc.list_flatten(table["grades"]).to_numpy().astype(np.float64) + 0.5)
    first_stage_scores = pc.list_flatten(table["first_stage_scores"]).to_numpy().astype(np.float64)
    # A filter may have rejected the only clicked passage.
    has_positive = np.bincount(list_indices, grades, minlength=len(table)) > 0

    def build_pairs(scores: np.ndarray) -> pa.Table:
        columns = [query_ids.take(list_indices), document_ids, pa.array(scores, mask=np.isnan(scores))]
        return pa.table(columns, schema=PAIR_SCHEMA).filter(has_positive[list_indices])

    return {
        "corpus": pa.table({"id": document_ids, "text": as_texts(passages)}),
        "queries": pa.table({"id": query_ids, "text": table["query"]}),
        "qrels": build_pairs(grades),
        "candidates": build_pairs(first_stage_scores),
    }


def _parse_single_table_layout(table: pa.Table, task: CollectionReadTask, url: str) -> CollectionTables:
    """Derive the corpus, queries, qrels and candidates from a table of texts without ids.

    Ids are content hashes: score ties are broken by id, so an id based on position would leak the label.
    """
    corpus: dict[str, str] = {}
    queries: dict[str, str] = {}
    qrels, labelled_pairs, exclusion_reasons = [], [], []
    if "label" in table.column_names:
        grades = parse_grades(table["label"], task.grade_by_label, url, table["line"], allow_fractions=True)
        exclusion_reasons += [(_DROPPED_LABEL_REASON,)] * int(np.isnan(grades).sum())
        table = table.append_column("grade", pa.array(grades)).filter(~np.isnan(grades))
    grade_by_text = _parse_list_labels(table, task, url) if "labels" in table.column_names else {}
    for row in table.to_pylist():
        if "right" in row and row["right"] is None:
            exclusion_reasons.append(("queries without judgments",))
            continue
        try:
            if grade_by_text:
                exclusion_reasons += [(_DROPPED_LABEL_REASON,)] * _replace_list_labels(row, grade_by_text)
            raw_passages = _get_graded_passages(row, task.table_kind)
        except ValueError as error:
            raise UserError(f"{url}, line {row['line']}: {error}") from None
        passages = [(text.strip(), grade) for text, grade in raw_passages if text and text.strip()]
        query = (row["query"] or "").strip()
        if not query or not passages:
            exclusion_reasons.append(("rows with an empty query or passage",))
            continue

        corpus |= {_make_content_id(text): text for text, _ in passages}
        _, first_grade = passages[0]
        if task.pair_usage == "passages" or (task.pair_usage == "positives" and first_grade < 0.5):
            continue
        if task.column_by_role.get("answer") == "answers.text" and not any(row["answer"]):
            exclusion_reasons.append(("unanswerable questions",))
            continue
        if "positives" in row and len({grade for _, grade in passages}) < 2:
            exclusion_reasons.append(("rows without both a positive and a negative",))
            continue

        id_components = [query]
        if task.table_kind == "lists":  # the same text with other candidates is a separate query
            id_components += sorted(text for text, _ in passages)
        query_id = _make_content_id("\0".join(id_components))
        queries[query_id] = query
        # Rounding thresholds labels in [0, 1] at 0.5, and keeps larger ones as grades.
        qrels += [(query_id, _make_content_id(text), math.floor(grade + 0.5)) for text, grade in passages]
        if task.table_kind == "pairs":
            labelled_pairs.append((*qrels[-1], row.get("source") or "all"))

    tables = {
        "corpus": _build_table("corpus", list(corpus.items())),
        "queries": _build_table("queries", list(queries.items())),
        "qrels": _build_table("qrels", qrels),
        "excluded": _build_table("excluded", exclusion_reasons),
    }
    if task.table_kind != "qa" and task.pair_usage == "all":
        candidates = [(query_id, document_id, None) for query_id, document_id, _ in qrels]
        tables["candidates"] = _build_table("candidates", candidates)
        tables["pairs"] = _build_table("pairs", labelled_pairs)
    return tables


def _parse_list_labels(table: pa.Table, task: CollectionReadTask, url: str) -> dict[str, float]:
    """Return the grade of each distinct text in the lists of `labels`, or NaN if its passages are dropped."""
    texts = pa.chunked_array([pc.unique(pc.list_flatten(table["labels"]))])
    grades = parse_grades(texts, task.grade_by_label, url, allow_fractions=True)
    return dict(zip(texts.to_pylist(), grades.tolist(), strict=True))


def _replace_list_labels(row: dict[str, Any], grade_by_text: Mapping[str, float]) -> int:
    """Replace the labels of `row` with grades. Remove the passages that have none, and return their count."""
    passages = row["passages"] or []
    grades = [grade_by_text[text] for text in row["labels"] or []]
    if len(passages) != len(grades):
        raise ValueError(f"{len(passages)} passages have {len(grades)} labels")
    row["passages"] = [passage for passage, grade in zip(passages, grades, strict=True) if not math.isnan(grade)]
    row["labels"] = [grade for grade in grades if not math.isnan(grade)]
    return len(passages) - len(row["passages"])


def _get_graded_passages(row: dict[str, Any], table_kind: str) -> list[tuple[str | None, float]]:
    """Return (text, grade) for each passage of `row`. Raise ValueError if its labels are invalid."""
    if table_kind == "lists":
        return _get_graded_list(row)
    if "passage" not in row:
        return [(text, 1) for text in row["answer"]]
    return [(row["passage"], row.get("grade", 1))]


def _get_graded_list(row: dict[str, Any]) -> list[tuple[str | None, float]]:
    if not (row.get("passages") or row.get("positives") or list_rows.get_negatives(row)):
        return []
    if row.get("right") == []:  # no candidate answers the question
        return [(text, 0) for text in row["passages"]]
    members = list_rows.parse_list_row(row)
    if "labels" not in row:
        return [(text, label) for text, label, _ in members]
    # `parse_list_row` clips labels to 1, whereas nDCG uses the grades.
    return [
        (text, max(label, grade) if label else 0)
        for (text, label, _), grade in zip(members, row["labels"], strict=True)
    ]


def _make_content_id(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _build_table(name: str, rows: Sequence[Sequence[object]]) -> pa.Table:
    return _build_table_with_schema(_SCHEMAS[name], rows)


def _build_table_with_schema(schema: pa.Schema, rows: Sequence[Sequence[object]]) -> pa.Table:
    columns = [[row[column_index] for row in rows] for column_index in range(len(schema))]
    return pa.table(columns, schema=schema)
