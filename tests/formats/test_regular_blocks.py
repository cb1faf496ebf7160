"""Arrow's readers give the same rows, line numbers and errors as the line-by-line ones."""

import random
from unittest import mock

import pytest

from rerank_ray.formats import line_reader, regular_blocks, tables
from rerank_ray.formats.tables import TableFragment, TableSource
from rerank_ray.storage import filesystem

SHAPES = {"a": "scalar", "b": "scalar"}
REGULAR_CELLS = ["word", "два слова", '"quoted, cell"', '"a ""quote"""', 'inch"', "1.0", "NULL", "trailing ", "\0"]
IRREGULAR_CELLS = ["", " ", " space", '"open', '"a"b', '"two\nlines"', "x,y", "\r", "\ufeff", "\udcff", "a", "b", '""']
REGULAR_VALUES = ['"word"', '"два \\u0441\\n\\"лова"', "null", '""']
NUMBERS = ["1", "0", "2.50", "1e-7", "-3", "null"]
IRREGULAR_VALUES = [
    *(
        "true",
        "9007199254740993",
        "1e400",
        "Infinity",
        "01",
        "-0",
        '"2024-01-01"',
        '"\\udc00"',
        '"\udcff"',
        '"\t"',
        '"\\x"',
    ),
    *('["x"]', "[]", '{"text": "x"}', '"x", "a": "y"', '"x", "late": 1', '"x"} {"a": "y"', '"x",', "\n1"),
]


def generate_csv_line(rng, irregular_share):
    cells = [rng.choice(IRREGULAR_CELLS if rng.random() < irregular_share else REGULAR_CELLS) for _ in "ab"]
    return ",".join(cells)


def generate_json_line(rng, irregular_share):
    first, second = (
        rng.choice(IRREGULAR_VALUES if rng.random() < irregular_share else values)
        for values in (REGULAR_VALUES, NUMBERS)
    )
    return f'{{"a": {first}, "b": {second}}}' if rng.random() < 0.9 else f'{{"b":{second},"c":["x", "y"]}}'


def read_rows(table):
    rows = []
    for batch in TableFragment(table).read_batches(SHAPES):
        values = zip(
            batch.line_numbers.tolist(), *(column.to_pylist() for column in batch.columns.values()), strict=True
        )
        rows += [(*row, batch.errors.get(index)) for index, row in enumerate(values)]
    return rows


@pytest.mark.parametrize("file_format", ["csv", "jsonl"])
def test_both_readers_agree(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(line_reader, "MAX_LINE_CHARACTERS", 480)
    path = tmp_path / f"table.{file_format}"
    for seed in range(200):
        rng = random.Random(seed)
        irregular_share = rng.choice([0, 0.02, 0.1, 0.5])
        generate_line = generate_csv_line if file_format == "csv" else generate_json_line
        header = ["a,b"] if file_format == "csv" and seed % 5 else []
        lines = header + [generate_line(rng, irregular_share) for _ in range(rng.randint(1, 30))]
        line_end = rng.choice(["\n", "\r\n"])
        text = rng.choice(["", "\ufeff"]) + line_end.join(lines) + rng.choice(["", line_end])
        path.write_bytes(text.encode(errors="surrogateescape"))
        column_names = ("a", "b") if file_format == "csv" else ("a", "b", "c")
        table = TableSource(str(path), file_format, column_names, header_line=len(header))

        with mock.patch.object(tables, "read_records", wraps=tables.read_records) as read_records:
            actual = read_rows(table)
        assert irregular_share or not read_records.called, text
        with mock.patch.object(tables, "_iter_regular_tables", side_effect=regular_blocks.IrregularBlockError):
            assert actual == read_rows(table), text


def test_file_in_an_object_store_is_read(bucket):
    filesystem.write_text(f"{bucket}/regular.csv", "a,b\nx,y")
    assert read_rows(TableSource(f"{bucket}/regular.csv", "csv", ("a", "b"), header_line=1)) == [(2, "x", "y", None)]
