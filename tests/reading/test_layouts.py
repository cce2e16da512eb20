"""The layouts of public data sets and of other tools' exports."""

import re
import shlex
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mf_torch
from mf_torch.cli.main import main
from mf_torch.io import Columns, read_pairs, read_ratings
from tests.reading.helpers import format_csv, get_error_message, read, read_titles

ROWS = [(str(n // 5 + 1), str(n % 8 + 1), float(n % 5 + 1)) for n in range(60)]


def format_rows(line, header=""):
    rows = (
        line.format(n=n + 1, u=u, i=i, r=r, pair_index=int(i) // 2)
        for n, (u, i, r) in enumerate(ROWS)
    )
    return header + "".join(f"{row}\n" for row in rows)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        (",user,rating,comment,ID,name\n", "{n},{u},{r},,{i},Game {pair_index}"),
        ("id,game,user,rating\n", "{i},Game {pair_index},{u},{r}"),
        ("id,user,title,rating\n", "{n},{u},{i},{r}"),
        ("userid,itemid,rating,Time\n", "{u},{i},{r},Weekday"),
        ("userid,itemid,rating,Time\n", "{u},{i},{r},18:30"),
        ("", "{u}\t{i}\t{r}\t1"),
        ("User_Id,Place_Id,Place_Ratings\n", "{u},{i},{r}"),
        ("user,dish_id,avg_rating,dish_rating\n", "{u},{i},3.3,{r}"),
        ('"user" "item" "rating"\n', '"{n}" {u} {i} {r}'),
        ("user\titem\trating\n", "{n}\t{u}\t{i}\t{r}"),
    ],
)
def test_expected_columns_are_selected(write, header, line):
    path = write(format_rows(line, header))
    assert read(path) == ROWS
    assert read_ratings(path).read_times is None


def test_time_column_can_be_disabled(write):
    path = write(format_rows("{u},{i},{r},{n}", "user,item,rating,time\n"))
    assert read_ratings(path).read_times
    assert read_ratings(path, columns=Columns(time="none")).read_times is None


def test_column_with_constant_prefix_is_a_rating_candidate(write):
    text = format_rows("{u},{i},{r},1") * 5 + "1,1,1,2\n"
    assert "column 2 or 3" in get_error_message(write(text))


def test_layout_error_lists_columns_and_suggests_valid_option(write):
    path = write(format_rows("{u},{i},1{pair_index},50{n},{r},2004-03-11"))
    message = get_error_message(path)
    assert "2: 10, 11, 12" in message and "4: 1.0, 2.0, 3.0" in message
    assert re.findall(r"data\.columns\.\S+", message) == ["data.columns.rating=4"]
    assert read(path, columns=Columns(rating=4)) == ROWS


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_netflix_prize_blocks(write, small_batches, end):
    rows = sorted(ROWS, key=lambda row: row[1])
    text = ""
    for item in "12345678":
        text += f"{item}:\n" + "".join(f"{u},{r:g},2005-03-11\n" for u, i, r in rows if i == item)
    assert read(write(text.replace("\n", end))) == rows
    assert "line 69" in get_error_message(write(text + "7,five,2005-03-11\n"))
    users, items = read_pairs(write("1:\n30\n31\n10:\n32\n"))
    assert (users.to_pylist(), items.to_pylist()) == (["30", "31", "32"], ["1", "1", "10"])


@pytest.mark.parametrize("header", ["", "Movie_Id,Year,Name,,\n"])
def test_netflix_prize_titles(write, header):
    text = "1,2003,Tin Comet,,\n2,1974,Far Away, Long Ago,\n3,2002,Ready, Set, Bake\n4,NULL,Up,,\n"
    titles = ["Tin Comet", "Far Away, Long Ago", "Ready, Set, Bake", "Up"]
    assert list(read_titles(write(header + text)).values()) == titles


def test_titles_with_album_and_artist_columns(write):
    path = write("id,album,artist,title\n1,Blue,Band,Song\n")
    assert read_titles(path) == {"1": "Song"}
    assert read_titles(path, item="album", title=2) == {"Blue": "Band"}
    path = write("track_id,album_id,title\n1,7,Song\n")
    assert "data.item_columns.item" in get_error_message(path, read_titles)


def test_run_logs_first_row_and_accepts_item_columns(write, caplog):
    caplog.set_level("INFO", "mf_torch")
    ratings = write(format_rows("B{i},A{u},{r}"))
    titles = write("a,b,c\nx,A1,Heat\n", "t.csv")
    keys = {"data.item_columns.item": "b", "data.item_columns.title": 2}
    mf_torch.train(ratings, titles, solver="svd", k=2, **keys)
    assert "First row: user B1 gave item A1 (Heat) a rating of 1" in caplog.text


@pytest.mark.parametrize("kind", ["parquet", "csv", "json", "excel"])
def test_ids_rounded_by_floats_are_rejected(tmp_path, kind):
    frame = pd.DataFrame({"user": 7e16 + np.arange(60), "item": range(60), "rating": 4})
    path = tmp_path / "x.xlsx"
    options = {"orient": "records"} if kind == "json" else {}
    getattr(frame, f"to_{kind}")(path, **options)
    assert "stored as a float" in get_error_message(path)
    assert "stored as a float" in get_error_message(frame.assign(user=np.float32(2**24 + 2)))


def test_uuids_and_decimals(tmp_path):
    users = [uuid.UUID(int=n) for n in (1, 2)]
    numbers = [Decimal(0), Decimal(100)]
    decimals = pa.array(numbers, pa.decimal128(38, 10))
    uuids = pa.array([user.bytes for user in users], pa.uuid())
    pq.write_table(pa.table({"user": uuids, "item": decimals, "rating": decimals}), tmp_path / "x")
    expected = [(str(users[0]), "0", 0), (str(users[1]), "100", 100)]
    assert read(tmp_path / "x") == expected
    assert read(pd.DataFrame({"user": users, "item": numbers, "rating": numbers})) == expected


@pytest.mark.parametrize("kind", ["parquet", "csv", "frame"])
def test_ratings_indistinguishable_in_float32_are_rejected(tmp_path, kind):
    def make_source(ratings):
        frame = pd.DataFrame({"user": 1, "item": range(len(ratings)), "rating": ratings})
        if kind == "frame":
            return frame
        getattr(frame, f"to_{kind}")(tmp_path / "x")
        return tmp_path / "x"

    stars = np.arange(1, 6)
    assert "Subtract 1000000001 from every rating" in get_error_message(make_source(10**9 + stars))
    assert "Subtract" in get_error_message(make_source(np.append(1e9 + stars, -1)), missing=[-1])
    for valid_ratings in (stars * 1e9, stars * 1e-9, stars * np.pi, 1e6 + stars, [0.3, 0.1 + 0.2]):
        assert (
            read_ratings(make_source(valid_ratings)).values.tolist()
            == np.float32(valid_ratings).tolist()
        )


@pytest.mark.parametrize("outlier", ["1234567", "123456789", "-999.99", "1e30"])
def test_option_suggested_by_outlier_warning_is_valid(write, capsys, monkeypatch, outlier):
    path = write(format_csv([(n, n % 9, n % 5 + 1) for n in range(200)] + [(0, 1, outlier)]))
    monkeypatch.chdir(path.parent)
    command = ["train", f"data.path={path}", "solver=svd", "k=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mf_torch.io.schema.numbers.logger.warning", (warnings := []).append)
        read_ratings(path)
    option = re.search(r'Pass ("\S+") to', warnings[0])[1]  # in quotes, for zsh
    main([*command, *shlex.split(option)])
    assert "Left out 1: marked as not rated" in "".join(capsys.readouterr())


def test_comments_and_rows_above_the_header_are_counted(write):
    rows = read_ratings(write("b,y,2\nuser,item,rating\na,x,4\n#b,y\nc,x,1\nc,y,1\n"))
    assert rows.left_out == {"above the header": 1, "no rating": 1}


def test_mixed_encodings_are_rejected(write, monkeypatch):
    monkeypatch.setattr("mf_torch.io.formats.text.BLOCK_BYTES", 64)
    text = format_csv([("é", n, 1) for n in range(99)]).encode() + "é,x,1\n".encode("cp1252")
    assert "changes its encoding" in get_error_message(write(text))
