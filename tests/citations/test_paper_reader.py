import datetime

import pytest

from rerank_ray.citations.paper_reader import UNDATED, parse_date_range


@pytest.mark.parametrize(
    ("date", "expected_first", "expected_last"),
    [
        ("2020", "2020-01-01", "2020-12-31"),
        ("2020-02", "2020-02-01", "2020-02-29"),
        ("2020-03-04 10:00:00", "2020-03-04", "2020-03-04"),
        ("01/02/2020", "2020-01-01", "2020-12-31"),
    ],
)
def test_date_range_covers_every_possible_day(date, expected_first, expected_last):
    actual = [datetime.date.fromordinal(ordinal).isoformat() for ordinal in parse_date_range(date)]
    assert actual == [expected_first, expected_last]


def test_date_without_a_year_is_undated():
    _, last_day = parse_date_range("n.d.")
    assert last_day == UNDATED
