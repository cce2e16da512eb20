"""A directory of part files is read as one table."""

import gzip

import pandas as pd
import pytest

from mf_torch.io import list_files, read_ratings
from tests.reading.helpers import format_csv, get_error_message, read

ROWS = [(f"0{n // 5}", f"a/{n % 8}", float(n % 5 + 1)) for n in range(60)]
FRAME = pd.DataFrame(ROWS, columns=["user", "item", "rating"])


def test_spark_parquet_directory(write):
    parts = [write(FRAME[n : n + 5].to_parquet(), f"t/part-{n}.parquet") for n in range(0, 60, 5)]
    write("", "t/_SUCCESS")
    directory = write("x", "t/.part-0.parquet.crc").parent
    assert read(directory) == ROWS
    assert list_files(directory) == parts


@pytest.mark.parametrize("keys", [["user"], ["item", "rating"], ["day"]])
def test_partition_keys_are_columns(tmp_path, keys):
    FRAME.assign(day="2024-01-31").rename(columns={"day": "date"}).to_parquet(
        tmp_path, partition_cols=[key.replace("day", "date") for key in keys]
    )
    assert sorted(read(tmp_path)) == sorted(ROWS)
    assert set(read_ratings(tmp_path).read_times().values) == {1706659200 * 10**6}


@pytest.mark.parametrize("header", ["item,rating\n", ""])
def test_partitioned_text_files(tmp_path, write, header):
    for user, rows in FRAME.groupby("user"):
        write(format_csv(rows[["item", "rating"]].values, header), f"user={user}/ratings.csv")
    assert sorted(read(tmp_path)) == sorted(ROWS)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (format_csv(ROWS[:30]), format_csv(ROWS[30:])),
        (format_csv(ROWS[:30]), format_csv(ROWS[30:], "")),
        (format_csv(ROWS[:30], ""), format_csv(ROWS[30:], "")),
        (format_csv(ROWS[:30]), format_csv([row[::-1] for row in ROWS[30:]], "rating,item,user\n")),
        ("user,item,rating\n", format_csv(ROWS)),
    ],
    ids=range(5),
)
def test_csv_part_files(tmp_path, write, first, second):
    write("", "part-0.csv")
    write(first, "part-1.csv")
    write(gzip.compress(second.encode()), "part-2.csv.gz")
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("part-2.csv", "user,item,tag\na,x,fun\n", "part-2.csv lacks the column 'rating'"),
        ("part-2.csv", "user,item,rating\na,x,five\n", "part-2.csv, line 2"),
        ("test.csv", "user,item,rating\na,x,4\n", "nor a table's parts"),
    ],
)
def test_incompatible_part_is_rejected(tmp_path, write, name, text, expected_message):
    write(format_csv(ROWS), "part-1.csv")
    write(text, name)
    assert expected_message in get_error_message(tmp_path)
