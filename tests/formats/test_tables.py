"""Schema detection and reading of CSV, JSON, Parquet and .xlsx files."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_ray import UserError
from rerank_ray.formats import csv_reader, line_reader
from rerank_ray.formats.column_mapping import ANSWER, LABEL, PASSAGE, QUERY, apply_column_overrides
from rerank_ray.formats.role_binding import RoleBinding
from rerank_ray.formats.schema_detection import open_table
from rerank_ray.formats.settings import TableOptions

HEADER = ("query", "passage", "label")
ROWS = [("Где отпуск?", 'В "кадрах", тут', "1"), ("Czy żółw?", "Tak; 是", "0")]
TYPED_ROWS = [(query, passage, int(label)) for query, passage, label in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
# A title, blank rows, an empty first column and a note beside the table.
UNTIDY_SHEET = [
    ("Выгрузка",),
    (),
    (None, " Query", "PASSAGE", "label"),
    (None, *TYPED_ROWS[0], "a note"),
    (),
    (None, *TYPED_ROWS[1]),
]


def read_table(path, content=None, **option_values):
    """Write `content` to `path` if given. Return the valid rows, and the line numbers of the malformed ones."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    options = TableOptions(**option_values)
    roles = apply_column_overrides({"query": QUERY, "passage": PASSAGE, "label": LABEL}, options.columns)
    table, column_by_role = open_table(str(path), roles, options)
    valid_rows, malformed_line_numbers = [], []
    for fragment in table.get_fragments():
        for batch in fragment.read_batches(dict.fromkeys(column_by_role.values(), "scalar")):
            columns = [batch.columns[column_by_role[role_name]].to_pylist() for role_name in roles]
            for index, row in enumerate(zip(*columns, strict=True)):
                if index in batch.errors:
                    malformed_line_numbers.append(batch.line_numbers[index])
                else:
                    valid_rows.append(row)
    return valid_rows, malformed_line_numbers


def format_csv(rows, **writer_options):
    buffer = io.StringIO()
    csv.writer(buffer, **writer_options).writerows(rows)
    return buffer.getvalue()


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for sheet_name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(sheet_name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


CONTENT_BY_FILE_NAME = {
    "plain.csv": format_csv([HEADER, *ROWS]),
    "excel.csv": "\ufeffsep=;\n" + format_csv([(" Query ", "PASSAGE", "Label"), *ROWS], delimiter=";"),
    "title.csv": format_csv([("Export of pairs", "", ""), (), HEADER, ("", "", ""), ROWS[0], (), ROWS[1]]),
    "no_header.tsv": format_csv(ROWS, delimiter="\t"),
    "tabs.txt": format_csv([HEADER, *ROWS], delimiter="\t", lineterminator="\r"),
    "compressed.csv.gz": gzip.compress(format_csv([HEADER, *ROWS]).encode()),
    "plain.jsonl": "\n" + JSONL,
    "lines.json": JSONL,
    "commas.jsonl": JSONL.replace("}\n", "},\n", 1),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "columns.json": json.dumps(
        {column: {str(index): record[column] for index, record in enumerate(RECORDS)} for column in HEADER}
    ),
    "types.jsonl": "\n".join(
        [json.dumps(RECORDS[0] | {"label": 1.0}), json.dumps(RECORDS[1] | {"label": 0, "x": float("nan")})]
    ),
}


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_text_format_variant_is_detected(tmp_path, file_name):
    assert read_table(tmp_path / file_name, CONTENT_BY_FILE_NAME[file_name]) == (ROWS, [])


def test_parquet_values_are_read_as_text(tmp_path):
    schema = pa.schema({"query": pa.string(), "passage": pa.string(), "label": pa.int8()})
    pq.write_table(pa.Table.from_pylist(RECORDS).cast(schema), tmp_path / "a.parquet", row_group_size=1)
    assert read_table(tmp_path / "a.parquet") == (ROWS, [])


def test_malformed_csv_rows_do_not_affect_other_rows(tmp_path):
    content = b'query,passage,label\na,"\xc3\xb3pen,1,\nb,c,1\nd,e,f,1\ng,\xff,1\nh,"two\nlines",0\n'
    assert read_table(tmp_path / "a.csv", content) == ([("b", "c", "1"), ("h", "two\nlines", "0")], [2, 4, 5])


def test_malformed_jsonl_rows_do_not_affect_other_rows(tmp_path):
    content = JSONL + '{"query": "cut\n[1]\n{"query": {"a": 1}}\n{"query": "\\ud800"}\n'
    assert read_table(tmp_path / "a.jsonl", content) == (ROWS, [3, 4, 5, 6])


def test_malformed_first_jsonl_line_is_not_read_as_an_array(tmp_path):
    assert read_table(tmp_path / "a.jsonl", "[cut off\n" + JSONL) == (ROWS, [1])


@pytest.mark.parametrize("separator", ["\t", ","])
def test_literal_quotes_do_not_merge_rows(tmp_path, separator):
    rows = [("a", '"Hello" she said', "1"), ("b", '"unclosed', "0"), ("c", "d", "1"), ("e", 'a pipe of 5"', "0")]
    content = "".join(separator.join(row) + "\n\n" for row in [HEADER, *rows])
    assert read_table(tmp_path / "a.csv", content) == (rows, [])


@given(st.lists(st.lists(st.text('ab,"\n', max_size=5), min_size=3, max_size=3), max_size=5))
def test_csv_module_output_round_trips(rows):
    lines = io.StringIO(format_csv(rows, lineterminator="\n"))
    assert [cells for _, cells in csv_reader.parse_records(lines, ",", 3)] == rows


def test_line_over_the_length_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(line_reader, "MAX_LINE_CHARACTERS", 200)
    assert read_table(tmp_path / "a.jsonl", json.dumps({"query": "x" * 1000}) + "\n" + JSONL) == (ROWS, [1])


def test_encoding_option_decodes_the_file(tmp_path):
    content = format_csv([HEADER, ROWS[0]]).encode("cp1251")
    assert read_table(tmp_path / "a.csv", content, encoding="cp1251") == (ROWS[:1], [])


@pytest.mark.parametrize(("encoding", "rows"), [("cp1251", ROWS[:1]), ("utf-16", ROWS)])
def test_wrong_encoding_raises_user_error(tmp_path, encoding, rows):
    with pytest.raises(UserError, match=r"a\.csv is not utf-8 text"):
        read_table(tmp_path / "a.csv", format_csv([HEADER, *rows]).encode(encoding))


def test_columns_option_selects_by_position(tmp_path):
    rows, _ = read_table(tmp_path / "a.tsv", "7\tq\tp\t1\n", columns={"query": 1, "passage": 2, "label": 3})
    assert rows == [("q", "p", "1")]


def test_columns_option_selects_by_name(tmp_path):
    rows, _ = read_table(tmp_path / "a.csv", "x,y,query,label\nq,p,no,1\n", columns={"query": "X", "passage": "y"})
    assert rows == [("q", "p", "1")]


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.csv", "foo,bar,baz\nq,p,1\n", "no column for query. Found: 'foo', 'bar', 'baz'"),
        ("a.csv", "query,query,passage,label\n", "2 columns are named 'query'"),
        ("a.jsonl", '{"query": "q", "label": 1}\n', "no column for passage. Found: 'query', 'label'"),
        ("a.json", '[{"query": ', "not valid JSON"),
        ("a.parquet", "not parquet", "cannot be read"),
        ("a.csv.gz", CONTENT_BY_FILE_NAME["compressed.csv.gz"][:-12], "cannot be read"),
    ],
)
def test_error_names_the_file_and_the_cause(tmp_path, file_name, content, expected_message):
    with pytest.raises(UserError, match=f"{file_name}.*{expected_message}"):
        read_table(tmp_path / file_name, content)


def test_sheet_with_the_required_columns_is_selected(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", about=[("nothing here",)], pairs=UNTIDY_SHEET)
    assert read_table(path) == (ROWS, [])


def test_sheet_without_a_header_is_read_by_position(tmp_path):
    assert read_table(write_workbook(tmp_path / "a.xlsx", no_header=TYPED_ROWS)) == (ROWS, [])


@pytest.fixture
def two_table_workbook(tmp_path):
    return write_workbook(tmp_path / "a.xlsx", ru=UNTIDY_SHEET[:4], pl=[HEADER, TYPED_ROWS[1]])


def test_several_matching_sheets_raise_user_error(two_table_workbook):
    with pytest.raises(UserError, match=r"a\.xlsx: the sheets 'ru', 'pl' could each be the table"):
        read_table(two_table_workbook)


def test_sheet_option_selects_the_sheet(two_table_workbook):
    assert read_table(two_table_workbook, sheet="pl") == (ROWS[1:], [])


def test_invalid_workbook_raises_user_error(tmp_path):
    with pytest.raises(UserError, match=r"a\.xlsx is not an \.xlsx workbook"):
        read_table(tmp_path / "a.xlsx", "query,passage")


@pytest.mark.parametrize(
    ("file_name", "content", "expected_answers"),
    [
        ("a.csv", 'question,answer\nq,"[1, 2]"\n', ["[1, 2]"]),
        ("a.jsonl", '{"question": "q", "answers": "[1, 2]"}\n', ["[1, 2]"]),
        ("b.csv", "question,answers\nq,\"['a', 'b']\"\n", ["a", "b"]),
    ],
)
def test_answer_list_literal_is_parsed_only_in_a_csv_answers_column(tmp_path, file_name, content, expected_answers):
    path = tmp_path / file_name
    path.write_text(content)
    roles = {"query": QUERY, "answer": ANSWER}
    table, column_by_role = open_table(str(path), roles, TableOptions())
    batch = next(table.get_fragments()[0].read_strict(RoleBinding(roles, column_by_role)))
    assert batch["answer"].to_pylist() == [expected_answers]
