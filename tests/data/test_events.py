"""Logs of clicks, plays and purchases."""

from collections import Counter

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mf_torch
from mf_torch.io import Columns
from mf_torch.preprocessing.events import find_kind, read_embedded_titles
from tests.planted import assert_same_weights, index_by_pair, make_clicks, read_metrics
from tests.reading.helpers import index_titles

FAST_OPTIONS = {"k": 2, "epochs": 1}
ids = st.sampled_from("abc")
event_rows = st.lists(st.tuples(ids, ids, st.integers(-3, 3), st.integers(1, 9)), max_size=30)


def make_frame(rows):
    return pd.DataFrame(rows, columns=["user", "item", "quantity", "time"])


def sum_quantities(rows):
    totals = Counter()
    for user, item, quantity, _ in rows:
        totals[user, item] += quantity
    return dict(+totals)


def index_pairs(model, matrix):
    return index_by_pair(matrix, model.user_ids, model.item_ids)


def detect_kind(tmp_path, text, **columns):
    (tmp_path / "log.csv").write_text(text)
    return find_kind(tmp_path / "log.csv", Columns(**columns), None)


@pytest.mark.parametrize(
    "text",
    [
        "a,x\nb,y\n",
        "a\tx\t1706659200\nb\ty\t1706659300\n",
        "a,x,2024-01-31\nb,y,2024-02-01\n",
        "1,1,1.0,1300000\n1,2,1.0,1300000\n",
        "user,item,rating\na,x,1\nb,y,1\n",
        "user,song,plays\na,x,1\nb,y,70\n",
        "user,game,Hours Played\na,x,0.5\nb,y,70\n",
        ",user_id,item_id,event_type,timestamp\n0,a,x,view,1706659200\n1,b,y,cart,1706659300\n",
        "user,item,clicked,review_id,start\na,x,True,1,shop\nb,y,False,2,mail\n",
        "OrderNo,Customer,SKU,Qty,UnitPrice,store_id\n7,a,x,1,2.5,3\n8,b,y,4,1,4\n",
    ],
)
def test_events_are_detected(tmp_path, text):
    assert detect_kind(tmp_path, text) == "events"


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a,x,1\nb,y,2\n", {}),
        ("user,item,rating,plays\na,x,1,9\nb,y,2,8\n", {}),
        ("user,item,plays\na,x,1\nb,y,2\n", {"rating": "plays"}),
        ("user,item,rating\n" + "a,x,1\n" * 999 + "b,y,2\n", {}),
    ],
)
def test_ratings_are_detected(tmp_path, monkeypatch, text, columns):
    monkeypatch.setattr("mf_torch.io.formats.text.BLOCK_BYTES", 512)
    assert detect_kind(tmp_path, text, **columns) == "ratings"


@pytest.mark.parametrize(
    "text",
    [
        "user,item,Bewertung\na,x,4\nb,y,2\n",
        "user,item,plays,nota\na,x,9,4\nb,y,7,2\n",
        "user,item,verdict\na,x,like\nb,y,dislike\n",
        "user,item,opinion\na,x,4/5\nb,y,★★\n",
        "user,item,liked\na,x,True\nb,y,False\n",
        "user,item,mark\na,x,\nb,y,\n",
        "user,item,total_score\na,x,4\nb,y,2\n",
        "user,item,would_buy_today\na,x,1\nb,y,0\n",
        "user,item,satisfaction\na,x,sehr\nb,y,kaum\n",
        "user,item,said\na,x,Not Recommended\nb,y,4.0 out of 5 stars\n",
        "user,item,rating,nota\na,x,5,4\nb,y,5,2\n",
        "1,4,B00X\n2,5,B00Y\n",
        "1,10,3,5\n2,11,17,4\n",
    ],
)
def test_possible_rating_column_requires_explicit_option(tmp_path, text):
    with pytest.raises(mf_torch.UserError, match=r"(?s)columns=..rating.*kind=.events"):
        detect_kind(tmp_path, text)


def test_large_weight_column_requires_explicit_option(tmp_path):
    assert detect_kind(tmp_path, "user,item,weight\na,x,80\nb,y,100\n") == "ratings"
    with pytest.raises(mf_torch.UserError, match=r"count.: .weight.*kind=.ratings"):
        detect_kind(tmp_path, "user,item,weight\na,x,13883\nb,y,2\n")


def test_run_logs_unused_columns(working_directory, command):
    make_clicks().assign(urteil="gut").to_csv("log.csv", index=False)
    command("train", "data.path=log.csv", "k=2")
    assert "Not trained on: urteil\n" in command.err


def test_false_value_is_not_an_event(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,clicked\na,x,TRUE\na,y,False\nb,y,true\n")
    model = mf_torch.train(tmp_path / "log.csv", split="none", **FAST_OPTIONS)
    assert index_pairs(model, model.trained) == {("a", "x"): 1, ("b", "y"): 1}


def test_error_names_source_without_positive_counts():
    bought = make_frame([("a", "x", 1, 1)])
    returned = make_frame([("a", "x", -1, 2)])
    with pytest.raises(mf_torch.UserError, match=r"In the DataFrame, no pair has counts"):
        mf_torch.train(returned, split="none")
    with pytest.raises(mf_torch.UserError, match=r"In the test file, no pair has counts"):
        mf_torch.train(bought, test=returned)


def test_far_future_date_is_rejected_with_time_decay():
    events = make_clicks().assign(time="2024-01-31")
    events.loc[0, "time"] = "2100-01-01"
    with pytest.raises(mf_torch.UserError, match="on 2100-01-01"):
        mf_torch.train(events, split="none", **{"solver.half_life": 90})


def test_reevaluating_test_file_gives_same_metrics():
    test = make_clicks(seed=1)
    model = mf_torch.train(make_clicks(), test=test, split="temporal", validate=True)
    pd.testing.assert_frame_equal(model.evaluate(test), model.evaluate())


def test_a_series_is_a_column_of_items_or_counts_by_item():
    model = mf_torch.train(make_clicks(), k=4)
    history = pd.DataFrame({"item": [9, 3, 6]}, index=[4, 7, 8])
    for series in (history["item"], pd.Series([9, 3, 6]), history["item"].value_counts()):
        pd.testing.assert_frame_equal(
            model.recommend(ratings=series), model.recommend(ratings=[9, 3, 6])
        )


@given(event_rows)
def test_duplicates_are_summed_and_cancelled_pairs_are_counted(rows):
    rows = [*rows, ("z", "z", 1, 1)]
    model = mf_torch.train(make_frame(rows), split="none", **FAST_OPTIONS)
    assert index_pairs(model, model.trained) == sum_quantities(rows)
    assert model.metrics["ratings"] == len(sum_quantities(rows))
    assert model.metrics["users"] == len({user for user, _ in sum_quantities(rows)})
    cancelled = len({row[:2] for row in rows}) - len(sum_quantities(rows))
    assert sum(model.metrics["left_out"].values()) == cancelled


@given(event_rows, event_rows, st.booleans())
def test_later_negative_counts_do_not_change_training_set(past, future, use_test_file):
    past = [*past, ("z", "z", 1, 9)]
    future = [(*row[:3], 10 + row[3]) for row in [*future, ("z", "y", 1, 1)]]
    if use_test_file:
        model = mf_torch.train(make_frame(past), test=make_frame(future), **FAST_OPTIONS)
    else:
        split_options = {"split.test_fraction": len(future) / len(past + future)}
        model = mf_torch.train(
            make_frame(past + future), split="temporal", **split_options, **FAST_OPTIONS
        )
    assert index_pairs(model, model.trained) == sum_quantities(past)
    assert index_pairs(model, model.held_out["test"]) == sum_quantities(future)


def test_repeat_purchases_are_evaluated_only_with_include_seen():
    events = make_clicks()
    model = mf_torch.train(events, test=events[:120])
    without, including = (
        model.evaluate(include_seen=seen).set_index("metric")["value"] for seen in (False, True)
    )
    assert without["ranked_users"] == 0 and model.metrics["test_ndcg"] is None
    assert including["ranked_users"] == 10 and including["ndcg@10"] > 0.5


def test_test_file_inherits_kind_of_training_file():
    test = make_clicks(seed=1)
    models = (
        mf_torch.train(make_clicks(), test=test_events)
        for test_events in (test, test.assign(stars=test["item"] % 5))
    )
    assert len({model.metrics["test_ndcg"] for model in models}) == 1


def test_cli_selects_event_solver_and_accepts_its_options(working_directory, command):
    make_clicks().to_csv("log.csv", index=False)
    out = command("train", "data.path=log.csv", "solver.half_life=30", "k=8", "hydra.run.dir=run")
    assert "as events" in command.err and "the most popular items" in out and "RMSE" not in out
    assert_same_weights("run", mf_torch.train(make_clicks(), k=8, **{"solver.half_life": 30}))
    assert mf_torch.load("run").settings["data"]["kind"] == "events"
    command("train", "-m", "data.path=log.csv", "k=1,8", "hydra.sweep.dir=sweep")
    assert mf_torch.load("sweep").settings["k"] == 8 and read_metrics("sweep/k=8")["valid_ndcg"] > 0


def test_missing_file_is_reported_before_event_only_option(working_directory, command):
    assert "typo.csv" in command.fails("train", "data.path=typo.csv", "solver.half_life=30")


def test_a_count_can_still_be_predicted():
    plays = make_clicks().assign(plays=lambda frame: 1 + frame["item"] % 7)
    assert mf_torch.train(plays, kind="ratings").metrics["test_rmse"] < 1


def test_embedded_titles_are_read_if_consistent():
    log = pd.DataFrame({"user": range(7), "item": [*"xxxxyyz"]})
    described = log.assign(Description=["Mug", "Mug", "Mug", "damaged", "Jug", "Jug", None])
    assert index_titles(read_embedded_titles(described, Columns())) == {"x": "Mug", "y": "Jug"}
    assert (
        read_embedded_titles(log.assign(title=[f"Review {n}" for n in range(7)]), Columns()) is None
    )
