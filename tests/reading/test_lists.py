"""Titles, pairs and lists of items."""

import pandas as pd
import pytest

from mf_torch.io import Columns, read_items, read_pairs
from tests.reading.helpers import get_error_message, read_titles

TITLES = {"07": "Amélie à Noël, señor (2016)", "8": "=SUM(1,2) (1999)"}


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{}::{}::Drama|War"),
        ("", "{}|{}|01-Jan-1995||0|1"),
        ("", "{}\t{}"),
        ("", '{},"{}",Drama|War'),
        ("movieId,title,genres\n", '{},"{}",Drama|War'),
        ("movieId,title\n", "{},{}"),
        ("movieId;movie\n", "{};{}"),
        ("code;name\n", "{};{}"),
        ("Title;Year;ID\n", "{1};1999;{0}"),
        ("dish_id;name;price\n", "{};{};3"),
    ],
)
def test_titles(write, encoding, header, row):
    text = header + "".join(row.format(*entry) + "\n" for entry in TITLES.items())
    assert read_titles(write(text.encode(encoding))) == TITLES


@pytest.mark.parametrize(
    "title", ['"Great Performances" Cats', '"Unclosed', "Star Trek: The Movie", "Movie", "1917"]
)
@pytest.mark.parametrize("separator", ["::", "|", "\t"])
def test_titles_with_quotes_or_header_like_text(write, separator, title):
    titles = {"1": title, "2": "Big Daddy (1999)", "3": "Top Gun (1986)"}
    text = "".join(f"{item}{separator}{name}{separator}War\n" for item, name in titles.items())
    assert read_titles(write(text)) == titles


def test_titles_after_a_space(write):
    assert read_titles(write("1 Big Daddy\n2 Top Gun\n")) == {"1": "Big Daddy", "2": "Top Gun"}


def test_titles_after_a_year(write):
    text = "1,2003,Game, The\n2,NULL,Up\n3,1988,Big\n"
    assert read_titles(write(text)) == {"1": "Game, The", "2": "Up", "3": "Big"}


def test_titles_from_a_data_frame():
    frame = pd.DataFrame({"title": ["Heat", None], "movieId": [7.0, 8.0]})
    assert read_titles(frame) == read_titles(frame.set_index("movieId")) == {"7": "Heat"}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("id,book_id,title\n1,2767052,Dune\n", "could both be the item"),
        ("movieId,title,genres\n1,Heat,War\n2,Game, The,War\n3,Up,War\n", "line 3"),
        ("movieId,title\n", "no titles"),
        ("1\t50\t4\n2\t51\t3\n", "no titles"),
    ],
)
def test_invalid_title_tables_are_rejected(write, text, expected_message):
    assert expected_message in get_error_message(write(text), read_titles)


@pytest.mark.parametrize(
    "text",
    ["1,07\n\n2,x\n", "1\t07\t4\t100\n2\tx\t5\t101\n", "rating,item,user\n4,07,1\n,,\n,x,2\n"],
)
def test_pairs(write, text):
    users, items = read_pairs(write(text))
    assert (users.to_pylist(), items.to_pylist()) == (["1", "2"], ["07", "x"])


def test_incomplete_or_ambiguous_pairs_are_rejected(write):
    assert "line 3" in get_error_message(write("user,item\n1,2\n3,\n"), read_pairs)
    path = write("wer,was\n1,2\n3,4\n")
    assert "line 1" in get_error_message(path, read_pairs)
    assert read_pairs(path, columns=Columns(user=1, item=0))[0].to_pylist() == ["2", "4"]


@pytest.mark.parametrize(
    "text",
    [
        "Game, The (1997)\nFly, The\n",
        'title\r\n"Game, The (1997)"\r\n\r\n"Fly, The"',
        "# seen\nMy list\n\nMovie\nGame, The (1997)\n Fly, The \n",
        '"Game, The (1997)",\n"Fly, The",\n,\n',
        'score,title\n1,"Game, The (1997)"\n2,"Fly, The"\n',
        'title,remarks\n"Game, The (1997)",good\n"Fly, The",\n',
    ],
)
def test_a_list_of_titles(write, text):
    assert read_items(write(text))[0] == ["Game, The (1997)", "Fly, The"]


@pytest.mark.parametrize(
    "text",
    ["07\n8\n", "movieId\n07\n8\n", "query,item,title\n1,07,Up\n1,8,Big\n", "07::Up::A\n8::Big::B"],
)
def test_a_list_of_ids(write, text):
    assert read_items(write(text))[0] == ["07", "8"]


def test_a_list_from_a_data_frame():
    assert read_items(pd.DataFrame({"anything": [7, 8]})) == (["7", "8"], False)
