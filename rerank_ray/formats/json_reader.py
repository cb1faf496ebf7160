"""Records from JSON Lines, from a JSON document, and from the nested layouts of SQuAD and LlamaIndex."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import orjson

from rerank_ray.errors import UserError
from rerank_ray.formats.layouts import LLAMAINDEX_KEYS
from rerank_ray.formats.line_reader import LINE_TOO_LONG_MESSAGE, open_text

MAX_DOCUMENT_CHARACTERS = 500_000_000
MAX_FIELD_DEPTH = 4  # Label Studio's labels are in `annotations.result.value.choices`
# The line number (in a JSON document, the record number), and the fields or an error message.
JsonRecord = tuple[int, dict[str, object] | str]


def is_single_document(first_lines: list[str | None], has_jsonl_extension: bool) -> bool:
    """Return whether the file is one JSON document and not JSON Lines. Each often has the other's extension."""
    lines = [line for line in first_lines if line is None or line.strip()]
    if not lines:
        return False
    first_line = lines[0] or ""
    has_line_records = any(isinstance(record, dict) for _, record in parse_lines(lines[:2]))
    if first_line.lstrip().startswith("["):
        # Either an array, or JSON Lines with a malformed first line.
        is_json_lines = (
            has_jsonl_extension and has_line_records and first_line.strip() != "[" and (lines[1] or "").endswith("}\n")
        )
    else:
        is_json_lines = has_jsonl_extension or (len(lines) > 1 and has_line_records and first_line != "{\n")
    return not is_json_lines


def parse_lines(lines: Iterable[str | None]) -> Iterator[JsonRecord]:
    """Yield one record per non-blank line of JSON Lines."""
    for line_number, line in enumerate(lines, 1):
        if line is None:
            yield line_number, LINE_TOO_LONG_MESSAGE
        elif not line.isspace():
            try:
                # A line that was copied from an array ends in a comma.
                record = _parse_json(line[:-2] if line.endswith("},\n") else line)
            except ValueError:
                record = None
            yield line_number, record if isinstance(record, dict) else f"not a JSON object: {line[:200].strip()}"


def read_document_records(url: str, encoding: str) -> Iterator[JsonRecord]:
    """Yield the records of a file that is one JSON document."""
    with open_text(url, encoding) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(
            f"{url} exceeds the limit of {MAX_DOCUMENT_CHARACTERS:,} characters per JSON document. "
            "Save it as JSON Lines."
        )
    try:
        document = _parse_json(text)
    except ValueError as error:
        raise UserError(f"{url} is not valid JSON: {error}") from None
    del text
    for record_number, record in enumerate(_flatten_squad_articles(_extract_records(document, url)), 1):
        yield record_number, record if isinstance(record, dict) else f"not a JSON object: {str(record)[:200]}"


def _parse_json(text: str) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        # Python and pandas write NaN for a missing value, which only the standard library's parser accepts.
        return json.loads(text.lstrip("\ufeff"), parse_constant=lambda _: None, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _extract_records(document: object, url: str) -> list[Any]:
    """Return the records of an array, of an object that wraps an array, or of an object keyed by id or by column."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if all(isinstance(document.get(key), dict) for key in LLAMAINDEX_KEYS):
        return _join_llamaindex_tables(*(document[key] for key in LLAMAINDEX_KEYS))

    record_list_keys = [
        key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(record_list_keys) > 1:
        raise UserError(
            f"{url} contains several lists of records ({', '.join(record_list_keys)}). Save each as a separate file."
        )
    if record_list_keys:
        return document[record_list_keys[0]]

    columns = list(document.values())
    if columns and isinstance(columns[0], dict) and _has_id_keys(document) and not _has_id_keys(columns[0]):
        return columns
    # pandas saves a table column by column.
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[row_key] for name, column in document.items()} for row_key in columns[0]]
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return [document]


def _has_id_keys(fields: Mapping[str, object]) -> bool:
    return all(any(map(str.isdigit, key)) for key in fields)


def _join_llamaindex_tables(
    queries: dict[str, object], corpus: dict[str, object], relevant_docs: dict[str, object]
) -> list[dict[str, object]]:
    """Return one record per relevant pair. A text without a partner gets a record too, so that it is counted."""
    records = []
    unpaired_documents = dict(corpus)
    for query_id in queries | relevant_docs:
        document_ids = relevant_docs.get(query_id)
        for document_id in document_ids if isinstance(document_ids, list) and document_ids else [document_ids]:
            records.append({"query": queries.get(query_id), "passage": corpus.get(str(document_id))})
            unpaired_documents.pop(str(document_id), None)
    return records + [{"query": None, "passage": text} for text in unpaired_documents.values()]


def _flatten_squad_articles(records: Iterable[object]) -> Iterator[object]:
    """Replace each SQuAD article or paragraph with one record per question, in the schema that the Hub uses."""
    for record in records:
        if isinstance(record, dict) and isinstance(questions := record.get("qas"), list) and questions:  # CMRC
            context = {name: value for name, value in record.items() if name != "qas"}
            yield from (context | question if isinstance(question, dict) else question for question in questions)
            continue
        if not (isinstance(record, dict) and isinstance(record.get("paragraphs"), list)):
            yield record
            continue
        for paragraph in record["paragraphs"]:
            if not (isinstance(paragraph, dict) and isinstance(paragraph.get("qas"), list)):
                yield [paragraph]  # not a dict, so it is reported as malformed
                continue
            for question in paragraph["qas"]:
                if isinstance(question, dict):
                    answers = [] if question.get("is_impossible") else question.get("answers") or []
                    context = {"title": record.get("title"), "context": paragraph.get("context")}
                    question = question | context | {"answers": {"text": get_field(answers, "text")}}
                yield question


def get_field(value: object, path: str) -> object:
    """Return the field at the dotted `path` of a record, or of each record in a list."""
    if isinstance(value, list):
        return [_unwrap_single_item(get_field(item, path)) if isinstance(item, dict) else item for item in value]
    if not isinstance(value, dict):
        return None
    outer_name, separator, inner_path = path.partition(".")
    return get_field(value.get(outer_name), inner_path) if separator and path not in value else value.get(path)


def _unwrap_single_item(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def iter_field_paths(record: Mapping[str, object], max_depth: int = MAX_FIELD_DEPTH) -> Iterator[str]:
    """Yield each field's name, followed by `outer.inner` for each field of an object or of a list of objects."""
    for name, value in record.items():
        yield name
        element = value[0] if isinstance(value, list) and value else value
        if isinstance(element, dict) and max_depth > 1:
            yield from (f"{name}.{path}" for path in iter_field_paths(element, max_depth - 1))
