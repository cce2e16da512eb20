"""Top-k recommendations from the ranking factors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mf_torch
from tests.planted import collect_held_out, make_clicks

RATINGS = make_clicks().drop_duplicates(["user", "item"]).drop(columns="time")
RATINGS["rating"] = np.where(RATINGS["user"] % 3 == RATINGS["item"] % 3, 4 + RATINGS.index % 2, 1)
TITLES = pd.DataFrame({"item": range(90), "title": [f"Group {n % 3} no {n}" for n in range(90)]})


@pytest.fixture(scope="module")
def model():
    return mf_torch.train(RATINGS, items=TITLES, k=4)


@pytest.fixture
def saved(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("outputs/run/model")


def get_item_groups(frame):
    return set(frame["item"].astype(int) % 3)


def compute_cosines(table):
    unit = table / np.linalg.norm(table, axis=1, keepdims=True)
    return unit @ unit.T


def test_known_and_unknown_users_keep_input_order(model, saved, command):
    assert "--fallback" in command.fails("recommend", 7, "nobody")
    actual = pd.DataFrame(command.rows("recommend", 7, "nobody", 2, "--fallback", "-n", 3))
    assert actual["user"].tolist() == ["7"] * 3 + ["nobody"] * 3 + ["2"] * 3
    assert actual["item"][6:].tolist() == model.recommend(2, 3)["item"].tolist()
    assert actual["ratings"][3:6].tolist() == sorted(model.item_counts, reverse=True)[:3]
    assert model.recommend([7, 2], 3)["item"].tolist() == [*actual["item"][:3], *actual["item"][6:]]


def test_include_seen_recommends_rated_items(model):
    rated_items = set(RATINGS.loc[RATINGS["user"] == 3, "item"].astype(str))
    assert not rated_items & set(model.recommend(3, 90)["item"])
    assert rated_items <= set(model.recommend(3, 90, include_seen=True)["item"])


def test_new_ratings_extend_and_override_the_history(model, saved, command):
    rows = RATINGS[RATINGS["user"] == 3]
    held_out_items = {item for user, item in collect_held_out(model) if user == "3"}
    training_ratings = (
        rows[~rows["item"].astype(str).isin(held_out_items)].set_index("item")["rating"].to_dict()
    )
    new_ratings = {next(iter(training_ratings)): 1, 1: 5, 4: 5}
    expected = model.recommend(ratings=training_ratings | new_ratings, exclude=held_out_items)
    pd.Series(new_ratings, name="rating").rename_axis("item").to_csv("new_ratings.csv")
    actual = pd.DataFrame(command.rows("recommend", 3, "--ratings", "new_ratings.csv"))
    assert set(actual["user"]) == {"3"} and actual["item"].tolist() == expected["item"].tolist()
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-5)
    assert "require a user column" in command.fails(
        "recommend", 3, 4, "--ratings", "new_ratings.csv"
    )


def test_new_ratings_are_assigned_by_user_column(model):
    new_ratings = pd.DataFrame({"user": [3, "new one", 5], "item": [1, 2, 0], "rating": 5})
    actual = model.recommend(["new one", 4, 3], ratings=new_ratings)
    separate_results = model.recommend(3, ratings={1: 5}), model.recommend(ratings={2: 5})
    assert actual["item"][20:].tolist() == separate_results[0]["item"].tolist()
    assert actual["item"][:10].tolist() == separate_results[1]["item"].tolist()
    np.testing.assert_allclose(actual["score"][10:20], model.recommend(4)["score"], atol=0.01)


def test_dislike_lowers_the_scores_of_similar_items(model):
    assert get_item_groups(model.recommend(ratings={0: 5, 3: 5, 1: 1, 4: 1}, n=5)) == {0}
    assert get_item_groups(model.recommend(ratings={0: 1, 3: 1, 1: 5, 4: 5}, n=5)) == {1}


def test_user_with_only_dislikes_gets_popular_items():
    dislikes = pd.DataFrame({"user": "only dislikes", "item": [60, 63], "rating": 1})
    model = mf_torch.train(pd.concat([RATINGS, dislikes]), split="none", k=4)
    for actual in (
        model.recommend("only dislikes", 5),
        model.recommend(ratings={60: 1, 63: 1}, n=5),
    ):
        assert actual["ratings"].min() >= np.sort(model.item_counts)[-15]


@pytest.mark.parametrize("history", [{0: 0, 3: 0, 6: 0}, {0: 0, 3: 0, 6: 0.05}])
def test_binary_zero_is_a_dislike_even_as_the_majority_rating(history):
    binary_ratings = RATINGS.assign(rating=(RATINGS["rating"] == 5).astype(int))
    model = mf_torch.train(binary_ratings, split="none", k=4)
    actual = model.recommend(ratings=history, n=5, explain=True)
    assert get_item_groups(actual) != {0} and set(actual["because"]) == {""}


def test_fallback_applies_to_unknown_users_without_new_ratings(model):
    new_ratings = pd.DataFrame({"user": "new user", "item": [0, 3], "rating": 5})
    actual = model.recommend(["unknown user", "new user"], 3, ratings=new_ratings, fallback=True)
    separate_results = [
        model.recommend("unknown user", 3, fallback=True),
        model.recommend(ratings=new_ratings, n=3),
    ]
    pd.testing.assert_frame_equal(actual, pd.concat(separate_results, ignore_index=True))
    with pytest.raises(mf_torch.UserError, match=r"unknown user.*fallback=True"):
        model.recommend(["new user", "unknown user"], ratings=new_ratings)


@pytest.mark.parametrize("basket", [{}, {"no such item": 5}])
def test_fallback_applies_to_a_history_without_known_items(model, basket):
    popular = model.recommend("new", fallback=True)
    pd.testing.assert_frame_equal(model.recommend(ratings=basket, fallback=True), popular)
    actual = model.recommend(7, ratings=basket, fallback=True)
    pd.testing.assert_frame_equal(actual, model.recommend(7))
    with pytest.raises(mf_torch.UserError, match=r"is empty|knows none"):
        model.recommend(ratings=basket)


def test_fallback_applies_time_decay():
    year = 365 * 86_400
    rows = [(user, "old", year) for user in range(60)]
    rows += [(user, "recent", 2 * year) for user in range(30)]
    rows += [(user, f"rare {user % 20}", 2 * year) for user in range(60)]
    log = pd.DataFrame(rows, columns=["user", "item", "timestamp"])
    for half_life, first in [(None, "old"), (30, "recent")]:
        model = mf_torch.train(log, split="none", k=4, **{"solver.half_life": half_life})
        assert model.recommend("unknown user", fallback=True)["item"][0] == first


def test_an_explanations_contributions_add_up_to_the_score(model, saved, command):
    for row in command.rows("recommend", 3, 4, "--explain", "-n", 2):
        contributions = model.explain(row["user"], row["item"])
        assert contributions["contribution"].sum() == pytest.approx(row["score"], abs=1e-5)
        assert row["because"] == "; ".join(contributions["title"][:3])
        assert get_item_groups(contributions[:1]) == {int(row["item"]) % 3}
    because = model.recommend(ratings={0: 5, 1: 5}, explain=True).set_index("item")["because"]
    assert all(text.startswith(f"Group {int(item) % 3}") for item, text in because.items())


@pytest.mark.parametrize("side", ["items", "users"])
def test_similar_takes_the_mean_of_both_cosines(model, side):
    ids = (model.user_ids if side == "users" else model.item_ids).to_pylist()
    by = {"ratings": model.factors, "ranking": model.ranking}
    by = {
        name: compute_cosines(getattr(factors, side))[ids.index("7")]
        for name, factors in by.items()
    }
    for name, scores in (by | {"both": (by["ratings"] + by["ranking"]) / 2}).items():
        actual = model.similar(7, by=name, user=side == "users", min_ratings=1)
        expected = pd.Series(scores, ids).drop("7").nlargest(10)
        assert actual[side[:-1]].tolist() == expected.index.tolist()
        np.testing.assert_allclose(actual["score"], expected, atol=1e-5)


def test_export_includes_ranking_factors(model, tmp_path):
    model.export(tmp_path / "a.npz"), model.export(tmp_path / "a.parquet")
    best = model.recommend(7, 1).iloc[0]
    with np.load(tmp_path / "a.npz") as file:
        score = file["ranking_user_factors"][7] @ file["ranking_item_factors"][int(best["item"])]
    rows = pd.read_parquet(tmp_path / "a.parquet").set_index(["kind", "id"]).filter(like="ranking_")
    assert score == pytest.approx(best["score"], abs=1e-5)
    assert rows.loc["user", "7"] @ rows.loc["item", best["item"]] == pytest.approx(score, abs=1e-5)


def test_new_user_events_are_accepted_in_every_input_form(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    model = mf_torch.train(make_clicks(), items=TITLES, folder="outputs/run")
    expected = model.recommend(ratings=[1, "Group 1 no 4"])["item"].tolist()
    assert get_item_groups(model.recommend(ratings={1: 70, 4: 1, 5: -2}, n=5)) == {1}
    for text in [
        "1\n4\n",
        "title\nGroup 1 no 1\nGroup 1 no 4\n",
        "item,qty\n1,2\n4,9\n5,1\n5,-1\n",
    ]:
        Path("basket.csv").write_text(text)
        assert [
            row["item"] for row in command.rows("recommend", "--ratings", "basket.csv")
        ] == expected
    assert "gives scores" in command.fails("predict", 1, 1)
