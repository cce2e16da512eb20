import logging
import math
from collections import Counter

import pandas as pd
import pytest

import mf_torch
from mf_torch import config
from mf_torch.training.job import Job
from tests.planted import collect_held_out, index_by_pair, make_low_rank_ratings

FRAME = make_low_rank_ratings()
TIMES = {(str(u), str(i)): t for u, i, t in FRAME[["user", "item", "timestamp"]].to_numpy()}


def make_split(name, frame=FRAME, **settings):
    inputs = Job.prepare(
        config.from_keywords({"data.path": frame, "split": name} | settings)
    ).inputs

    def collect_pairs(part):
        return (
            set() if part is None else set(index_by_pair(part, inputs.users.ids, inputs.items.ids))
        )

    subsets = {
        name: collect_pairs(getattr(inputs.parts, name)) for name in ("train", "valid", "test")
    }
    return subsets | {"folds": [tuple(map(collect_pairs, fold)) for fold in inputs.parts.folds]}


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("name", ["random", "per_user", "temporal", "latest", "none"])
def test_every_rating_is_in_exactly_one_subset(name, validate):
    parts = make_split(name, validate=validate)
    assert Counter([*parts["train"], *parts["valid"], *parts["test"]]) == Counter(TIMES.keys())
    assert (bool(parts["valid"]), bool(parts["test"])) == (validate, name != "none")


def test_random_split_holds_out_ten_percent_using_split_seed():
    test = make_split("random")["test"]
    assert len(test) / len(FRAME) == pytest.approx(0.1, abs=0.015)
    assert make_split("random", seed=5, validate=True)["test"] == test
    assert len(make_split("random", **{"split.seed": 5})["test"] & test) < len(test) / 5


def test_per_user_split_trains_on_all_ratings_of_sparse_users_and_logs_it(caplog):
    sparse_user = pd.DataFrame({"user": 999, "item": range(10), "rating": 3, "timestamp": 10**9})
    with caplog.at_level(logging.INFO, "mf_torch"):
        parts = make_split("per_user", pd.concat([FRAME, sparse_user]))
    assert Counter(user for user, _ in parts["test"]) == {str(user): 10 for user in range(150)}
    assert sum(user == "999" for user, _ in parts["train"]) == 10
    assert "Users with 10 ratings or fewer, who train on them all: 1" in caplog.text


def test_temporal_split_is_chronological():
    parts = make_split("temporal", validate=True)
    times = [sorted(TIMES[pair] for pair in parts[name]) for name in ("train", "valid", "test")]
    assert times[0] + times[1] + times[2] == sorted(TIMES.values())
    assert len(times[2]) == round(len(FRAME) / 10)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (FRAME.drop(columns="timestamp"), 'columns={"time'),
        (FRAME.assign(timestamp=10**9), "all the same"),
        (FRAME.assign(timestamp=FRAME["timestamp"].where(FRAME.index > 2)), "3 ratings"),
        (
            FRAME.assign(timestamp=[f"0{n % 9 + 1}/0{9 - n % 9}/2024" for n in FRAME.index]),
            "day first",
        ),
    ],
)
def test_temporal_split_rejects_times_that_cannot_order_ratings(frame, cause):
    with pytest.raises(mf_torch.UserError, match=cause):
        make_split("temporal", frame)


def test_latest_holds_out_the_end_of_each_users_history():
    parts = make_split("latest", validate=True, **{"split.n": 3})
    for user, rows in FRAME.sort_values("timestamp").groupby("user"):
        history = [(str(user), str(item)) for item in rows["item"]]
        past = history[:-3]
        assert set(history[-3:]) == parts["test"] & set(history)
        assert set(past[-math.ceil(len(past) / 10) :]) == parts["valid"] & set(history)


def test_latest_tie_breaking_ignores_row_order_and_duplicates():
    tied = FRAME.assign(timestamp=FRAME["timestamp"] // 2000)
    test = make_split("latest", tied)["test"]
    assert len(test) == 10 * 150
    assert make_split("latest", pd.concat([tied, tied[::3]])[::-1])["test"] == test


@pytest.mark.parametrize("name", ["temporal", "latest"])
@pytest.mark.parametrize("validate", [False, True])
def test_later_duplicates_do_not_change_training_set(name, validate):
    """Each user's last rating is of a new item, or else it replaces their first."""
    first = FRAME.sort_values("timestamp").groupby("user").head(1)
    later_ratings = first.assign(rating=9, timestamp=2 * 10**9)
    new, repeated = (
        mf_torch.train(pd.concat([FRAME, last]), split=name, validate=validate, missing=[], k=4)
        for last in (later_ratings.assign(item=FRAME["item"].max() + 1), later_ratings)
    )
    pairs = FRAME["user"], FRAME["item"]
    assert (new.predict(*pairs) == repeated.predict(*pairs)).all()
    assert repeated.metrics["ratings"] == len(FRAME) + 150 and not repeated.metrics["left_out"]


def test_duplicates_within_a_period_are_dropped_and_counted():
    earlier = FRAME.nsmallest(7, "timestamp").assign(rating=9, timestamp=10**9 - 1)
    model = mf_torch.train(pd.concat([FRAME, earlier]), split="temporal", missing=[], epochs=1)
    assert model.trained.data.max() < 9 and sum(model.metrics["left_out"].values()) == 7


def test_temporal_split_keeps_training_pairs_earlier_than_test_file():
    test = FRAME[:10].assign(timestamp=FRAME["timestamp"][:10].add([1] * 6 + [0, 0, -1, -1]))
    model = mf_torch.train(FRAME, test=test, split="temporal", epochs=1)
    assert model.metrics["left_out"] == {"training pairs that are in the test file too": 4}


def test_folds_partition_training_set_and_exclude_test_set():
    parts = make_split("kfold", validate=True, **{"split.test_fraction": 0.2})
    assert len(parts["folds"]) == 5 and parts["test"] and not parts["valid"]
    assert Counter(pair for _, valid in parts["folds"] for pair in valid) == Counter(parts["train"])
    assert all(train == parts["train"] - valid for train, valid in parts["folds"])


def test_temporal_split_validates_on_known_users_and_reports_both_rmses():
    """Most held-out ratings are extreme values from users who are not in the training set."""
    late = make_low_rank_ratings(60, 80, seed=1)
    late = late.assign(user=late["user"] + 1000, timestamp=late["timestamp"] + 5000)
    late["user"] += 100 * (late["timestamp"] // 50 % 1000)
    frame = pd.concat([FRAME, late.assign(rating=3 + 3 * (-1) ** late["item"])])
    frame = frame.assign(timestamp=frame["timestamp"] + 1400 * (frame["item"] % 9 == 0))
    model = mf_torch.train(frame, split="temporal", patience=2, missing=[])
    metrics = model.metrics
    held_out = collect_held_out(model)
    predictions = model.predict(pairs=pd.DataFrame(list(held_out), columns=["user", "item"]))
    squared_errors = (predictions["prediction"] - list(held_out.values())) ** 2
    known_counts = {
        part: metrics[f"{part}_ratings"] - metrics[f"{part}_unknown"] for part in ("valid", "test")
    }
    assert squared_errors[
        predictions["known_user"] & predictions["known_item"]
    ].sum() == pytest.approx(
        known_counts["valid"] * metrics["valid_rmse"] ** 2
        + known_counts["test"] * metrics["test_rmse_known"] ** 2
    )
    assert squared_errors.sum() == pytest.approx(
        metrics["valid_ratings"] * metrics["valid_rmse_all"] ** 2
        + metrics["test_ratings"] * metrics["test_rmse"] ** 2
    )
    assert model.history["valid_rmse"].min() == pytest.approx(metrics["valid_rmse"])
    assert metrics["valid_unknown"] > metrics["valid_ratings"] / 2
