"""Damaged and untidy CSV files: every line is read correctly or reported, and the header is the right line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_ray.formats.column_mapping import CONTEXT, LABEL, PASSAGE, QUERY, apply_column_overrides, make_role
from rerank_ray.formats.schema_detection import MissingColumnError, open_table
from rerank_ray.formats.settings import TableOptions
from rerank_ray.formats.tables import read_records

QA_ROLES = {"query": QUERY, "passage": PASSAGE}
PAIR_ROLES = QA_ROLES | {"label": LABEL}
MARKDOWN_TABLE = "In short:\n\n| Question | Answer |\n|---|---|\n| Towels? | Provided |"


def open_content(tmp_path, content, roles=QA_ROLES, **option_values):
    (tmp_path / "a.csv").write_text(content)
    options = TableOptions(**option_values)
    try:
        return open_table(str(tmp_path / "a.csv"), apply_column_overrides(roles, options.columns), options)
    except MissingColumnError as error:
        return error.table, {}


def read_content(tmp_path, content, roles=QA_ROLES, **option_values):
    """Return the first two cells of each valid row, and the line numbers of the malformed ones."""
    records = list(read_records(open_content(tmp_path, content, roles, **option_values)[0]))
    rows = [tuple(cells[:2]) for _, cells in records if isinstance(cells, list)]
    return rows, [line_number for line_number, cells in records if isinstance(cells, str)]


@pytest.mark.parametrize("header", ["question,answer\n", "Frage,Antwort\n", "FAQ\n\nquestion,answer\n", ""])
@pytest.mark.parametrize(
    "cell", [MARKDOWN_TABLE, "| Question | Answer |", "Columns:\nquestion;answer\nand so on", "x\nquestion\tanswer\ny"]
)
def test_text_inside_a_cell_is_not_a_header(tmp_path, header, cell):
    content = f'{header}Open?,At nine\nRules?,"{cell}"\nWhere?,Here\n'
    assert read_content(tmp_path, content) == ([("Open?", "At nine"), ("Rules?", cell), ("Where?", "Here")], [])


def test_header_below_a_title_is_found_although_every_row_has_a_comma(tmp_path):
    content = "FAQ, 2024\nquestion;answer\n" + "Open?;Yes, at nine\n" * 9
    assert read_content(tmp_path, content) == ([("Open?", "Yes, at nine")] * 9, [])


@pytest.mark.parametrize(
    ("preamble", "expected_malformed_lines"),
    [("Open?,At nine\nWhere?,Here\n", [1, 2]), ("Exported,2024\n", []), ("Exported,2024\nAuthor,Anna\n\n", [])],
)
def test_data_rows_above_the_header_are_malformed(tmp_path, preamble, expected_malformed_lines):
    assert read_content(tmp_path, preamble + "question,answer\nq,a\n") == ([("q", "a")], expected_malformed_lines)


def test_unquoted_separator_before_an_empty_last_cell_is_malformed(tmp_path):
    content = "question,answer,topic\nBring?,Passport, ticket and photo,\nOpen?,At nine,hours\n"
    assert read_content(tmp_path, content) == ([("Open?", "At nine")], [2])


def test_separator_at_the_end_of_every_row_is_accepted(tmp_path):
    content = "question,answer,topic\n" + "q,a,t,\n" * 10 + "Bring?,Passport, ticket,,\n"
    assert read_content(tmp_path, content) == ([("q", "a")] * 10, [12])


@pytest.mark.parametrize("rows", ["q,a\nq,a\n", "q,a,t\nq,a\nq,a,t\n", "q,a\nq,a,t\nq,a\nq,a,t\nq,a\nq,a\n"])
def test_omitted_optional_cells_are_accepted(tmp_path, rows):
    assert read_content(tmp_path, "question,answer,topic\n" + rows) == ([("q", "a")] * rows.count("\n"), [])


def test_row_without_a_required_cell_is_malformed(tmp_path):
    roles = QA_ROLES | {"negative": make_role("negative")}
    content = "q\tp\tn\nq\tn\nq\tp\t\nq\tp\tn\n"
    rows = read_content(tmp_path, content, roles, columns={"query": 0, "passage": 1, "negative": 2})
    assert rows == ([("q", "p")] * 3, [2])


@given(data=st.data(), column_count=st.integers(3, 6), separator=st.sampled_from("\t,;"), row_index=st.integers(0, 60))
def test_line_break_in_an_inner_cell_rejects_only_its_row(tmp_path_factory, data, column_count, separator, row_index):
    header = ["question", "answer", *"cdef"][:column_count]
    rows = [[f"cell {index}"] * column_count for index in range(61)]
    expected_rows = [tuple(row[:2]) for row in rows if row is not rows[row_index]]
    break_count = data.draw(st.integers(1, 3))
    rows[row_index][data.draw(st.integers(1, column_count - 2))] += "\nmore" * break_count
    content = "".join(separator.join(row) + "\n" for row in [header, *rows])
    expected_lines = list(range(row_index + 2, row_index + 3 + break_count))
    assert read_content(tmp_path_factory.mktemp("broken"), content) == (expected_rows, expected_lines)


@pytest.mark.parametrize("separator", ",;|")
@pytest.mark.parametrize("inner_row_count", [0, 2])
def test_rows_between_unmatched_quotes_are_malformed(tmp_path, separator, inner_row_count):
    lines = ["question#answer", 'Cable?#"Use the long one', *["Open?#Yes, at 9"] * inner_row_count, 'Size?#27"', "q#a"]
    content = "\n".join(lines).replace("#", separator)
    assert read_content(tmp_path, content) == ([("q", "a")], list(range(2, 4 + inner_row_count)))


@pytest.mark.parametrize(
    "cell", ["Hello\nThanks, Bob", "Price:\n1,000 USD", "Call\nf(a,b)", "Dear\nBob,\nAnna,", 'Type\n"a",b']
)
def test_multiline_cell_with_punctuation_is_one_row(tmp_path, cell):
    content = 'question,answer\nq,"{}"\n'.format(cell.replace('"', '""'))
    assert read_content(tmp_path, content) == ([("q", cell)], [])


def test_two_lines_are_one_row_in_a_file_that_quotes_line_breaks(tmp_path):
    content = 'question,answer\nq,"one\ntwo"\nq,"Hello\nYes,please"\n'
    assert read_content(tmp_path, content) == ([("q", "one\ntwo"), ("q", "Hello\nYes,please")], [])


@pytest.mark.parametrize(
    ("content", "expected_columns"),
    [
        ("Reset,Use the link,\nOpen,At nine,1\nWhere,Here,0\n", ["0", "1", "2"]),
        ("Reset\t\tUse the link\t1\nOpen\t\tAt nine\t0\n", ["0", "2", "3"]),
    ],
)
def test_file_without_a_header_may_have_empty_cells(tmp_path, content, expected_columns):
    table, column_by_role = open_content(tmp_path, content, PAIR_ROLES)
    assert (table.header_line, list(column_by_role.values())) == (0, expected_columns)


@pytest.mark.parametrize(
    ("content", "expected_header_line"),
    [
        ("Reset\t\tUse the link\t1\nOpen\tHours\tAt nine\t0\n", 0),
        ("How to reset?,Use the link\nOpen?,At nine\n", 0),
        ("怎么退货,联系客服。\n几点开门,九点。\n", 0),
        (",Frage,Antwort\n0,Reset,Use the link\n1,Open,At nine\n", 1),
        ("Frage,Antwort,Is it helpful?\nReset,Use the link,1\nOpen,At nine,0\n", 1),
        ("question,What would you reply?\nReset,Use the link\n", 1),
    ],
)
def test_header_is_recognized_by_the_values_below_it(tmp_path, content, expected_header_line):
    table, _ = open_content(tmp_path, content, {"query": QUERY, "passage": CONTEXT})
    assert table.header_line == expected_header_line
