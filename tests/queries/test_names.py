import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mf_torch import UserError
from mf_torch.data.ids import argsort_naturally
from tests.queries.models import build_model


@pytest.mark.parametrize(
    ("name", "item"),
    [
        (7, "7"),
        (7.0, "7"),
        (np.int64(7), "7"),
        ("7", "7"),
        ("Star Wars (1977)", "1"),
        ("star wars", "1"),
        ("wars star", "1"),
        ("tar Wa", "1"),
        ("The Matrix", "2"),
        ("matrix", "2"),
        ("The Matrix (1999)", "2"),
        ("reloaded", "3"),
        ("amelie a noel", "4"),
        ("=SUM(1,2)", "5"),
        ("千と千尋の神隠し", "9"),
        ("神隠し", "9"),
    ],
)
def test_an_item_is_an_id_a_title_or_part_of_one(model, name, item):
    assert set(model.similar(name)["query"]) == {item}


def test_id_takes_precedence_unless_title_is_set(saved, command):
    assert command.rows("similar", 7)[0]["query"] == "7"
    assert "Space Odyssey" in command.err and "6: 7 (2007)" in command.err
    assert command.rows("similar", "--title", 7)[0]["query"] == "6"


def test_unknown_number_does_not_match_a_partial_title(model):
    with pytest.raises(UserError, match="Space Odyssey"):
        model.similar(2001)
    assert model.similar(2001, title=True)["query"][0] in {"7", "9"}


def test_ambiguous_title_selects_the_most_rated_and_logs_the_others(caplog):
    titles = {"a": "Heat (1972)", "b": "Heat (1995)", "c": "Heat Wave (1990)"}
    model = build_model(
        [[1, 2, 3], [np.nan, 4, 5], [np.nan, np.nan, 1]], items=[*titles], titles=titles
    )
    assert model.similar("heat")["query"][0] == "b"
    assert "Heat (1972)" in caplog.text
    assert model.similar("Heat (1972)")["query"][0] == "a"


@pytest.mark.parametrize("name", ["Str Warz", "9999", "", "(.*"])
def test_an_unknown_item_gets_the_closest_titles(model, name):
    with pytest.raises(UserError, match=r"closest titles:\n  \S") as error:
        model.similar(name)
    assert name != "Str Warz" or "1: Star Wars (1977)" in str(error.value)


def test_unknown_user_error_lists_matching_titles(model):
    with pytest.raises(UserError, match=r"Star Wars \(1977\)"):
        model.recommend("star wars")


def test_unrated_title_does_not_match_another_item(model):
    with pytest.raises(UserError, match=r"Lost Film \(1927\) has no training ratings"):
        model.similar("Lost Film")


def test_unknown_item_error_shows_example_ids_without_titles():
    with pytest.raises(UserError, match="no titles, and ids like x, y"):
        build_model([[1, 2]], items=["x", "y"]).similar("Toy Story")


def test_natural_order():
    expected = ["2", "10", "007", "a", "u2", "u10"]
    shuffled = pa.array(sorted(expected), pa.large_string())
    assert shuffled.take(argsort_naturally(shuffled)).to_pylist() == expected


def test_column_header_disambiguates_id_and_title(model, caplog):
    """Item 6 has the title "7"."""
    for column, expected in [("title", "6"), ("item", "7")]:
        item_table = pd.DataFrame({column: ["7"]})
        assert model.similar("1", only=item_table)["item"].tolist() == [expected]
        assert expected not in set(
            model.recommend(ratings=item_table.assign(rating=5), n=99, min_ratings=0)["item"]
        )
        assert ('Interpreted "7" as an id' in caplog.text) == (column == "item")


def test_item_matches_by_main_title_or_alias():
    titles = {"a": "Seven (a.k.a. Se7en) (1995)", "b": "Up (Oben) (2009)", "c": "Mug (red)"}
    model = build_model([[1, 2, 3]], items=[*titles], titles=titles)
    names = ["Seven", "se7en", "Se7en (1995)", "Up", "Seven (1979)", "Mug", "red"]
    actual = model.predict(pairs=pd.DataFrame({"user": model.user_ids[0].as_py(), "item": names}))
    assert actual["item"].tolist() == [*"aaab", *names[4:]]


def test_unspaced_scripts_have_no_minimum_substring_length():
    titles = {"a": "となりのトトロ (1988)", "b": "Heathers (1989)"}
    model = build_model([[1, 2]], items=[*titles], titles=titles)
    assert model.similar("トトロ")["query"][0] == "a"
    with pytest.raises(UserError, match="No item"):
        model.similar("eat")
