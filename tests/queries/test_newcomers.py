from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from mf_torch import UserError
from tests.queries.models import build_model, get_table


def test_a_new_user_is_a_ridge_regression_on_the_item_factors(model):
    rated = [1, 2, 12, 30]
    values = np.array([5, 1, 4, 2])
    factors = get_table(model, "item_factors")
    bias = get_table(model, "item_bias")[:, 0]
    design = np.c_[factors, np.ones(50)]
    ridge = Ridge(1, fit_intercept=False).fit(design[rated], values - 3.5 - bias[rated])
    expected = pd.Series(3.5 + bias + ridge.predict(design)).drop([0, *rated]).nlargest(10)

    actual = model.recommend(
        ratings={"Star Wars": 5, "the matrix": 1, 12: 4, "30": 2}, min_ratings=1
    )
    assert actual["item"].astype(int).tolist() == expected.index.tolist()
    np.testing.assert_allclose(actual["score"], expected, atol=1e-4)
    np.testing.assert_array_equal(get_table(model, "item_factors"), factors)


def test_each_user_in_a_table_gets_recommendations(model, caplog):
    ratings = pd.DataFrame(
        {"user": [*"baac"], "item": ["1", "2", "3", "?"], "rating": [5, 1, 4, 3]}
    )
    actual = model.recommend(ratings=ratings, n=3)
    assert actual["user"].tolist() == [*"aaabbb"]
    assert actual["item"][3:].tolist() == model.recommend(ratings={1: 5}, n=3)["item"].tolist()
    assert "No recommendations for 1 of the users" in caplog.text


def test_unknown_items_are_skipped_and_logged(model, caplog):
    actual = model.recommend(ratings={"Str Warz": 5, "Lost Film": 4, "0": 1, 2: 4})
    pd.testing.assert_frame_equal(actual, model.recommend(ratings={2: 4}))
    assert "Left out 3 of the 4" in caplog.text and "Star Wars (1977)" in caplog.text
    with pytest.raises(UserError, match=r"(?s)none of the rated items.*Star Wars \(1977\)"):
        model.recommend(ratings={"Str Warz": 5})


def test_two_names_for_one_item_count_once(model):
    twice = model.recommend(ratings={1: 5, "Star Wars": 3})
    pd.testing.assert_frame_equal(twice, model.recommend(ratings={1: 4}))


def test_out_of_scale_ratings_log_a_warning(model, caplog):
    model.recommend(ratings={1: 9, 2: 7})
    assert "scale of 1 to 5" in caplog.text


FILMS = {
    "1": "Harbour Light (1958)",
    "2": "Paper Moths (1996)",
    "3": "Ninth Ferry (Neuvième Bac) (2010)",
    "4": "Tin Comet (1987)",
    "5": "Glass Orchard",
    "6": "Salt Road (1975)",
    "7": "Pump It Up Again (1990)",
    "8": "Harbour Light (1994)",
}
LETTERBOXD_HEADER = "Date,Name,Year,Letterboxd URI,Rating\n"
GOODREADS_HEADER = "Book Id,Title,Author,My Rating,Average Rating\n"


@pytest.fixture
def films(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = build_model([[1] * 8, [np.nan] * 7 + [5]], items=[*FILMS], titles=FILMS)
    model.save("outputs/run/model")
    return model


@pytest.mark.parametrize(
    ("text", "expected_ratings"),
    [
        (LETTERBOXD_HEADER + ",Harbour Light,1958,x,5\n,Paper Moths,2019,x,4\n", {1: 5}),
        (LETTERBOXD_HEADER + ",Harbour Light,1958,x,5\n,Harbour Light,1994,x,2\n", {1: 5, 8: 2}),
        (LETTERBOXD_HEADER + ",Up,2009,x,5\n,Comet,,x,4\n,7,2007,x,4\n,Salt Road,,x,1\n", {6: 1}),
        (LETTERBOXD_HEADER + ",Ninth Ferry,2010,x,5\n,Glass Orchard,2001,x,4\n", {3: 5, 5: 4}),
        ("Const,Your Rating,Title,IMDb Rating,Year\ntt1,4,Harbour Light,7.7,1958\n", {1: 4}),
        (
            GOODREADS_HEADER + "3,Glass Orchard,A,5,4.1\n91,Tin Comet,B,4,3.9\n2,Other,C,1,3\n",
            {5: 5, 4: 4},
        ),
        (
            GOODREADS_HEADER + "1,Harbour Light,A,5,4.1\n4,Tin Comet,B,4,3.9\n6,Sel,C,1,3\n",
            {1: 5, 4: 4, 6: 1},
        ),
    ],
)
def test_site_exports_are_matched_to_model_items(films, command, text, expected_ratings):
    Path("history.csv").write_text(text)
    actual = pd.DataFrame(command.rows("recommend", "--ratings", "history.csv"))
    expected = films.recommend(ratings=expected_ratings)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-6)
    assert (
        f"Matched {len(expected_ratings)} of the {len(text.splitlines()) - 1} ratings"
        in command.err
    )


def test_out_of_scale_zero_requires_the_missing_option(films, command):
    Path("history.csv").write_text(
        GOODREADS_HEADER + "3,Glass Orchard,A,5,4.1\n92,Salt Road,C,0,3.5\n"
    )
    assert "pass --missing=0 to" in command.fails("recommend", "--ratings", "history.csv")
    for flag, is_listed in [("--missing=0", True), ("--missing=none", False)]:
        rows = command.rows("recommend", "--ratings", "history.csv", flag)
        assert any(row["item"] == "6" for row in rows) == is_listed
    with pytest.raises(UserError, match=r"pass missing=\[0\] to"):
        films.recommend(ratings="history.csv")


def test_explicit_item_column_overrides_titles(films):
    goodreads_export = pd.DataFrame({"Book Id": [3], "Title": ["Neuer Titel"], "My Rating": [5]})
    with pytest.raises(UserError, match="ids alone, pass columns="):
        films.recommend(ratings=goodreads_export)
    actual = films.recommend(ratings=goodreads_export, columns={"item": "Book Id"})
    pd.testing.assert_frame_equal(actual, films.recommend(ratings={3: 5}))
