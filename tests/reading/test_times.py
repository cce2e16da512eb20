from datetime import UTC, date, datetime

import pandas as pd
import pytest

from mf_torch.data.times import NO_TIME
from mf_torch.io import read_ratings
from tests.reading.helpers import get_error_message


def to_microseconds(*date_fields):
    return int(datetime(*date_fields, tzinfo=UTC).timestamp()) * 10**6


def read_time_lists(source):
    times = read_ratings(source).read_times()
    return [values.tolist() for values in (times.values, times.swapped) if values is not None]


def format_dated_rows(*cells):
    return "user|item|rating|date\n" + "".join(f"a|x|1|{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    "cell",
    [
        "1706659200",
        "1706659200.0",
        "1706659200000",
        "1706659200000000000",
        "1,706,659,200",
        "2024-01-31",
        "2024/1/31",
        "2024-01-31T05:30:00+05:30",
        "2024-01-31 00:00:00Z",
        "31.01.2024",
        "1/31/24 12:00 AM",
        "01 31, 2024",
        "31 Jan 2024",
        "20240131T000000",
        "2024/1/31 0:00",
        "January 31st, 2024",
        "Tue Jan 30 17:00:00 -0700 2024",
    ],
)
def test_formats_of_one_timestamp(write, cell):
    assert read_time_lists(write(format_dated_rows(cell, cell))) == [
        [to_microseconds(2024, 1, 31)] * 2
    ]
    assert read_time_lists(write(format_dated_rows("", cell))) == [
        [NO_TIME, to_microseconds(2024, 1, 31)]
    ]


@pytest.mark.parametrize(
    "cell",
    [
        1706659200,
        date(2024, 1, 31),
        pd.Timestamp("2024-01-31"),
        pd.Timestamp("2024-01-31 01:00", tz="Europe/Paris"),
    ],
)
def test_typed_times(cell):
    frame = pd.DataFrame({"user": 1, "item": 2, "rating": 3, "time": [cell, None]})
    assert read_time_lists(frame) == [[to_microseconds(2024, 1, 31), NO_TIME]]


def test_day_and_month_are_not_guessed(write, small_batches):
    symmetric = ["03/03/2024"] * 60
    ambiguous = ["01/02/2024"] * 60
    march = [to_microseconds(2024, 3, 3)] * 60
    day_first = march + [to_microseconds(2024, 2, 1)] * 60
    month_first = march + [to_microseconds(2024, 1, 2)] * 60
    last = to_microseconds(2024, 1, 31)
    assert read_time_lists(write(format_dated_rows(*symmetric))) == [march]
    assert read_time_lists(write(format_dated_rows(*symmetric, *ambiguous))) == [
        day_first,
        month_first,
    ]
    assert read_time_lists(write(format_dated_rows(*symmetric, *ambiguous, "31/01/2024"))) == [
        [*day_first, last]
    ]
    assert read_time_lists(write(format_dated_rows(*symmetric, *ambiguous, "01/31/2024"))) == [
        [*month_first, last]
    ]
    assert "Read month first" in get_error_message(
        write(format_dated_rows("31/01/2024", *ambiguous, "01/31/2024")), read_time_lists
    )
    assert "line 3" in get_error_message(
        write(format_dated_rows("31/01/2024", "01/31/2024")), read_time_lists
    )


@pytest.mark.parametrize("cell", ["soon", "now", "31/31/2024", "24-01-02", "Thu 01/02/2024"])
def test_invalid_time_raises_only_when_times_are_read(write, cell):
    rows = read_ratings(write(format_dated_rows("2024-01-31", cell)))
    assert len(rows.values) == 2
    message = get_error_message(rows, lambda rows: rows.read_times())
    assert "line 3" in message
    assert repr(cell) in message


def test_a_fourth_column_is_the_time_only_if_it_looks_like_one(write):
    assert read_time_lists(write("a,x,4,2024-01-31\n")) == [[to_microseconds(2024, 1, 31)]]
    assert read_time_lists(write("a::x::4::1706659200\n")) == [[to_microseconds(2024, 1, 31)]]
    assert read_ratings(write("a,x,4,good\n")).read_times is None


def test_a_file_that_changes_before_its_times_are_read(write):
    rows = read_ratings(write(format_dated_rows(1, 2)))
    write(format_dated_rows(1, 2, 3))
    assert "changed" in get_error_message(rows, lambda rows: rows.read_times())


@pytest.mark.parametrize("cell", ["2024/1/2", "Jan 2024", "5-Jan-24"])
def test_short_dates_are_times(write, cell):
    assert read_ratings(write(format_dated_rows(cell))).columns["time"] == "date"
