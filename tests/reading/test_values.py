"""Parsing of rating values, and dropped rows."""

import numpy as np
import pytest

from mf_torch.io import rating_rows, read_ratings
from tests.reading.helpers import format_csv, get_error_message, list_triples, read


def make_rows(values):
    return [(f"u{n % 17}", f"i{n}", float(value)) for n, value in enumerate(values)]


def test_duplicates_and_zeros_are_kept_in_order(write):
    rows = read_ratings(write("user,item,rating,timestamp\na,x,5,200\na,x,2,100\na,y,0,100\n"))
    assert list_triples(rows) == [("a", "x", 5), ("a", "x", 2), ("a", "y", 0)]
    assert rows.read_times().values.tolist() == [200e6, 100e6, 100e6]


@pytest.mark.parametrize("header", ["user,item,rating\n", ""])
@pytest.mark.parametrize(
    "values",
    [
        [1, 200, 1, 650, 1, 400],
        [4, 4],
        [4] * 200,
        [0, 1] * 100,
        [*range(11)] * 30,
        [*range(50, 501, 50)] * 30,
        [*range(-1000, 1001, 7)],
        np.arange(-10, 10.1, 0.25),
        [1, 2, 3, 4, 5] * 100 + [99],
        [1, 2, 3, 4, 5, -1] * 3,
    ],
)
def test_any_scale(write, header, values):
    assert read(write(format_csv(make_rows(values), header))) == make_rows(values)


def test_dropped_rows_are_counted(write):
    text = "user,item,rating\na,x,4\nb,y,\nc,y,NaN\nc,y,n/a\n,z,3\nd,z,-1\n,,\nTotal,z,6\n"
    rows = read_ratings(write(text), missing=[-1])
    assert list_triples(rows) == [("a", "x", 4)]
    assert rows.left_out == {
        "no rating": 3,
        "no user or no item": 1,
        "marked as not rated": 1,
        "a row of totals": 1,
    }


@pytest.mark.parametrize(
    ("scale", "sentinels"),
    [
        (range(1, 11), [-1]),
        (range(1, 6), [99]),
        (range(1, 6), [-1, 99]),
        (np.random.default_rng(0).uniform(-10, 10, 300).round(2), [99]),
        (np.random.default_rng(0).uniform(-10, 10, 6000), [99]),
    ],
)
def test_missing_value_sentinels(write, scale, sentinels):
    valid_ratings = np.resize(np.array(scale, np.float32), max(300, len(scale))).tolist()
    path = write(format_csv(make_rows(valid_ratings + sentinels * 40)))
    assert f"data.missing=[{','.join(map(str, sentinels))}]" in get_error_message(path)
    assert read(path, missing=sentinels) == make_rows(valid_ratings)
    assert read(path, missing=[]) == make_rows(valid_ratings + sentinels * 40)


@pytest.mark.parametrize(
    ("cells", "values"),
    [(["1,250", "2,5"], [1.25, 2.5]), (["1.250", "4"], [1.25, 4]), (["−2", "+.5"], [-2, 0.5])],
)
def test_number_formats(write, cells, values):
    text = "user;item;rating\n" + "".join(f"a;x;{cell}\n" for cell in cells)
    assert read_ratings(write(text)).values.tolist() == values


def test_ambiguous_thousands_separator_is_rejected(write):
    assert "thousands" in get_error_message(write("user;item;plays\na;x;1.250\nb;x;980\n"))


@pytest.mark.parametrize("prefix", ["", "u"])
def test_keep_users_partitions_rows(write, small_batches, prefix):
    rng = np.random.default_rng(0)
    rows = [
        (f"{prefix}{rng.integers(200)}", str(rng.integers(300)), float(n % 5) if n % 9 else "", n)
        for n in range(600)
    ]
    path = write(format_csv(rows, "user,item,rating,timestamp\n"))
    for digits in ("02468", "13579", ""):
        part = read_ratings(
            path, keep_users=lambda ids, d=digits: np.array([i[-1] in d for i in ids.to_pylist()])
        )
        expected = [row for row in rows if row[0][-1] in digits and row[2] != ""]
        assert list_triples(part) == [row[:3] for row in expected]
        assert part.read_times().values.tolist() == [row[3] * 10**6 for row in expected]
        assert part.left_out == {"no rating": 67}


def test_validation_covers_users_that_are_not_kept(write):
    path = write(format_csv(make_rows([1, 2, 3, 99] * 50)))
    assert "data.missing" in get_error_message(
        path, keep_users=lambda ids: np.zeros(len(ids), bool)
    )


def test_ids_that_alternate_between_integers_and_text(write, small_batches):
    users = [*range(300, 0, -1), "007", "x", 2**40, *range(400)]
    rows = [(str(user), "1", 3) for user in users]
    assert read(write(format_csv(rows))) == rows


def test_max_ratings_is_enforced(write, monkeypatch):
    monkeypatch.setattr(rating_rows, "MAX_RATINGS", 3)
    assert "limit" in get_error_message(write(format_csv(make_rows([1, 2, 3, 4]))))


def test_single_outlier_logs_warning(write, caplog):
    rows = "".join(f"{n},x,{n % 5 + 1}\n" for n in range(200))
    assert read_ratings(write(f"user,item,rating\n{rows}a,x,50\n")).values.max() == 50
    assert "a rating of 50, while the others run from 1 to 5" in caplog.text
