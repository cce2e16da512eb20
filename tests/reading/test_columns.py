"""Assignment of columns to roles."""

import numpy as np
import pytest

from mf_torch.io import Columns, read_ratings
from tests.reading.helpers import format_csv, get_error_message, list_triples, read


@pytest.mark.parametrize(
    ("header", "expected_columns"),
    [
        ("CUSTOMER_ID,Product Id,Stars (1-5)", "CUSTOMER_ID,Product Id,Stars (1-5)"),
        ("overall,reviewerName,reviewerID,asin", "reviewerID,asin,overall"),
        ("rating,title,parent_asin,asin,user_id", "user_id,asin,rating"),
        ("Id,ProductId,UserId,ProfileName,Score", "UserId,ProductId,Score"),
        ("review_id,user_id,business_id,stars,useful", "user_id,business_id,stars"),
        ("user_id:token,item_id:token,rating:float", "user_id:token,item_id:token,rating:float"),
        ("username,anime_id,score,my_score", "username,anime_id,my_score"),
        ("order_id,user,dishId,rating,paid", "user,dishId,rating"),
        ("user,dish,rating", "user,dish,rating"),
    ],
)
def test_standard_column_names_are_recognized(write, header, expected_columns):
    names = header.split(",")
    rows = read_ratings(write(format_csv([range(len(names))], header + "\n")))
    user, item, rating = expected_columns.split(",")
    assert rows.columns == {"user": user, "item": item, "rating": rating}
    assert list_triples(rows) == [
        (str(names.index(user)), str(names.index(item)), names.index(rating))
    ]


def test_columns_are_matched_by_name_and_index_is_ignored(write):
    text = ",movieId,userId,timestamp,rating\n0,x,a,100,4.5\n1,y,a,101,2\n2,z,b,103,1\n"
    assert read(write(text)) == [("a", "x", 4.5), ("a", "y", 2), ("b", "z", 1)]


@pytest.mark.parametrize("header", ["Note;Wer;Was\n", "Bericht\n\nNote;Wer;Was\n"])
@pytest.mark.parametrize(
    "columns", [Columns("Wer", "was", "Note"), Columns(1, 2, 0), Columns("Wer", 2, 0)]
)
def test_explicit_columns(write, header, columns):
    path = write(header + "4;a;x\n2;b;y\n")
    assert read(path, columns=columns) == [("a", "x", 4), ("b", "y", 2)]
    assert "data.columns" in get_error_message(path)


@pytest.mark.parametrize(
    "columns", [Columns(user="who"), Columns(rating=3), Columns(item=-1), Columns(0, 0)]
)
def test_invalid_explicit_column_is_rejected(write, columns):
    assert "data.columns." in get_error_message(write("user,item,rating\na,x,1\n"), columns=columns)


@pytest.mark.parametrize(
    "text",
    [
        "1,4,881250949\n2,5,891717742\n",
        "1,4,1193\n2,5,661\n",
        format_csv([(n % 7, n % 5, 13 * n) for n in range(1, 50)], header=""),
        "1,4,B00X\n2,5,B00Y\n",
        "1,4,2005-09-06\n2,5,2005-05-13\n",
        "1,10,3,5\n2,11,17,4\n",
        "1,4.5,31\n2,3,17\n",
        ",101,102\na,1,2\nb,2,3\n",
        "user,brewery_id,beer_beerid,rating\na,1,2,4\n",
        "0,1,2\n5,7,3\n6,7,1\n",
        "who,what,much\na,x,1\n",
        "user,item,timestamp\na,x,100\n",
        "user,rating,timestamp,comment\na,4,100,good\n",
        "user,movieId,bookId,rating\na,x,y,1\n",
        "anime_id,name,rating\n1,Naruto,8.2\n",
    ],
)
def test_ambiguous_columns_are_rejected(write, text):
    assert "data.columns" in get_error_message(write(text))


@pytest.mark.parametrize("header", ["", "user,Heat,Up,Big,Jaws,Rio\n", "userId,1,2,3,4,5\n"])
def test_wide_matrix_is_rejected(write, header):
    cells = np.random.default_rng(0).choice(["", "1", "3.5", "99"], (20, 5))
    path = write(format_csv([(user + 1, *row) for user, row in enumerate(cells)], header))
    assert "users × items matrix" in get_error_message(path)


def test_explicit_rating_column_accepts_large_values(write):
    assert read(write("a,x,88125\n"), columns=Columns(rating=2)) == [("a", "x", 88125)]


@pytest.mark.parametrize(
    "text",
    [
        '"Game, The",4\nStar Wars 4,2\n',
        "Game, The\t4\nStar Wars 4\t2\n",
        "title;rating\nGame, The;4\nStar Wars 4;2\n",
    ],
)
def test_single_user_ratings(write, text):
    assert read(write(text), default_user="me") == [
        ("me", "Game, The", 4),
        ("me", "Star Wars 4", 2),
    ]


@pytest.mark.parametrize("header", ["", "user,item,rating\n"])
def test_user_column_overrides_default_user(write, header):
    assert read(write(header + "a,x,4\n"), default_user="me") == [("a", "x", 4)]
