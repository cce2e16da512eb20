"""Formats other than plain text, and source path resolution."""

import bz2
import gzip
import io
import lzma
import zipfile
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest

from mf_torch.io import Columns, list_files, read_ratings
from tests.reading.helpers import find_titles, get_error_message, list_triples, read

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "stars": RNG.integers(0, 11, 230) / 2,
        "userId": RNG.integers(0, 40, 230),
        "note": 'say "hi",\nthen go',
        "asin": [f"0{n}é" for n in RNG.integers(0, 90, 230)],
        "date": pd.Timestamp("2024-01-31") + pd.to_timedelta(np.arange(230), "h"),
    }
)
ROWS = list(zip(FRAME.userId.astype(str), FRAME.asin, FRAME.stars, strict=True))
WRITERS = {
    "csv": FRAME.to_csv,
    "parquet": lambda path: FRAME.to_parquet(path, row_group_size=70),
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
    "json": lambda path: FRAME.to_json(path, orient="records", indent=1, date_format="iso"),
    "xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
}


def make_zip(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def assert_matches_frame(source):
    rows = read_ratings(source)
    assert list_triples(rows) == ROWS
    assert rows.read_times().values.tolist() == [
        (1706659200 + 3600 * n) * 10**6 for n in range(230)
    ]


@pytest.mark.parametrize("kind", WRITERS)
def test_format_is_detected_by_content_with_any_compression(tmp_path, write, small_batches, kind):
    path = tmp_path / f"clean.{kind}"
    WRITERS[kind](path)
    for compress in (
        bytes,
        gzip.compress,
        partial(bz2.compress, compresslevel=1),
        lzma.compress,
        lambda b: make_zip({"x": b}),
    ):
        assert_matches_frame(str(write(compress(path.read_bytes()), "my é, [1]/data.bin")))


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.astype({"userId": float, "asin": object, "stars": str}),
        FRAME.astype({"userId": "category", "asin": "category", "stars": "category"}),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.assign(userId=[user if user % 2 else str(user) for user in FRAME.userId]),
        FRAME.set_index(["userId", "asin"]),
        FRAME[["userId", "asin", "stars", "date"]].set_axis(range(4), axis=1),
    ],
)
def test_data_frames(small_batches, frame):
    assert_matches_frame(frame)


def test_data_frame_with_nulls_and_invalid_values():
    frame = pd.DataFrame({"who": [1, None, 3, 4], "item": 7, "rating": [4, 3, None, np.inf]})
    assert "row 3" in get_error_message(frame, columns=Columns(user="who"))
    assert read(frame[:3], columns=Columns(user="who")) == [("1", "7", 4)]
    assert "no ratings" in get_error_message(frame[:0], columns=Columns(user="who"))
    assert "cannot read" in get_error_message(
        pd.DataFrame({"user": [b"\xff"], "item": 7, "rating": 1})
    )
    assert "DataFrame" in get_error_message([(1, 2, 3)])


def test_json_values_may_change_type(write, small_batches):
    text = '{"user": 1, "item": "x", "rating": 4, "tags": [{}]}\n' * 30 + (
        '\n{"rating": 4.5, "item": 9007199254740993, "user": "007"}\n'
        '{"user": 1.0, "item": "x", "rating": "2"}\n{"user": 1, "item": "x"}\n'
    )
    last = [("007", "9007199254740993", 4.5), ("1", "x", 2)]
    assert read(write(text)) == [("1", "x", 4)] * 30 + last
    assert "line 35" in get_error_message(
        write(text + '{"user": 1, "item": "x", "rating": "five"}')
    )
    assert "line 35" in get_error_message(write(text + '{"user": 1, "item": ["x"], "rating": 1}'))
    assert "line 35" in get_error_message(write(text + '{"user": 1, "it'))


def test_sheet_with_ratings_is_selected(tmp_path):
    workbook = openpyxl.Workbook()
    path = tmp_path / "book.xlsx"
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("2023")
    for row in [(), ("user", "item", "rating"), (7, "007", 4)]:
        sheet.append(row)
    workbook.save(path)
    assert read(path) == [("7", "007", 4)]
    sheet.append((7, "x", "five"))
    workbook.save(path)
    assert "sheet 2023, row 4" in get_error_message(path)
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    assert "several sheets" in get_error_message(path)


@pytest.mark.parametrize(
    "files",
    [
        {
            "u.data": "1\t2\t3\t881250949\n",
            "u.item": "2|Été (1995)|01-Jan-1995||0|1\n".encode("latin-1"),
        },
        {"ratings.dat": "1::2::3::881250949\n", "movies.dat": "2::Été (1995)::War|Drama\n"},
        {
            "ratings.csv": "userId,movieId,rating\n1,2,3\n",
            "movies.csv": "movieId,title\n2,Été (1995)",
        },
        {
            "m.inter": "user_id:token\titem_id:token\trating:float\n1\t2\t3\n",
            "m.item": "item_id:token\tmovie_title:token_seq\n2\tÉté (1995)\n",
        },
    ],
)
def test_titles_are_found_in_directories_and_zips(write, files):
    paths = [write(content, f"ml/{name}") for name, content in files.items()]
    write("hello", "ml/README")
    members = {f"ml/{name}": content for name, content in files.items()} | {"ml/README": "hello"}
    archive = write(make_zip(members), "ml.zip")
    for source in (paths[0], paths[0].parent, archive):
        assert read(source) == [("1", "2", 3)]
        assert find_titles(source) == {"2": "Été (1995)"}
        assert list_files(source) == ([archive] if source == archive else paths)


def test_sibling_titles_require_standard_file_names(write, caplog):
    write("2|Heat\n", "u.item")
    write("2::Jaws\n", "movies.dat")
    write("nothing\n", "movies.csv")
    assert find_titles(write("1 2 3\n", "u1.base")) == {"2": "Heat"}
    assert find_titles(write("1 2 3\n", "ratings.dat")) == {"2": "Jaws"}
    assert find_titles(write("1 2 3\n", "books.csv")) == find_titles(FRAME) == {}
    assert find_titles(write("1 2 3\n", "ratings.csv")) == {}
    assert "movies.csv" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("user,item,rating\n", "holds no ratings"),
        ("user,item,rating", "holds no ratings"),
        ("user,item,rating\na,x,\n", "holds no ratings"),
        ("a,x\nb,y\n", "needs columns"),
        ("%PDF-1.7\n", "PDF"),
        ("<!DOCTYPE html>\n", "web page"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "binary"),
        ('[{"user": 1, "item": 2, "rating": 3},', "record 2"),
        ('[{"user": 1, "item": 2, "rating": 3}', "record 2"),
        ("[[1, 2, 3]]", "not a whole JSON object"),
        (gzip.compress(b"a,x,1\n" * 999, mtime=0)[:-12], "truncated"),
        (make_zip({"ratings.csv": "a,x,1\n"})[:-30], "truncated"),
        (FRAME.to_parquet()[:-30], "truncated"),
        (make_zip({"a.csv": "", "b.csv": ""}), "holds no ratings file"),
        (make_zip({"a/u.data": "", "b/u.data": ""}), "several"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_files_without_ratings_table_are_rejected(write, content, expected_message):
    message = get_error_message(write(content))
    assert "data.csv" in message
    assert expected_message in message


def test_missing_file_and_empty_directory_are_rejected(tmp_path):
    assert "does not exist" in get_error_message(tmp_path / "absent.csv")
    assert "holds no ratings file" in get_error_message(tmp_path)
