"""Accuracy on real ratings. MF_TORCH_DATA names a folder of the data sets that are used here."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mf_torch
from tests.planted import read_curve, read_metrics

DATA = Path(os.environ.get("MF_TORCH_DATA", "")).absolute()
ML_100K = DATA / "ml-100k"

pytestmark = pytest.mark.skipif(
    "MF_TORCH_DATA" not in os.environ, reason="MF_TORCH_DATA is not set"
)


def train_on(name, **settings):
    """Use ML-100K's published fold of this name, or else test on every tenth row of a file."""
    if "/" not in name:
        return mf_torch.train(ML_100K / f"{name}.base", test=ML_100K / f"{name}.test", **settings)
    if name.endswith(".csv"):
        frame = pd.read_csv(DATA / name)
    else:
        frame = pd.read_csv(DATA / name, sep=":", header=None, usecols=[0, 2, 4], dtype=str)
        frame.columns = ["user", "item", "rating"]
    return mf_torch.train(frame[frame.index % 10 != 9], test=frame[9::10], **settings)


@pytest.mark.parametrize(
    ("name", "solver", "most"),
    [
        ("u1", "sgd", 0.918),
        ("ml-latest-small/ratings.csv", "sgd", 0.834),
        ("movietweetings-100k/ratings.dat", "sgd", 1.539),
        ("u1", "autograd", 0.925),
        ("u1", "als", 0.93),
        ("ml-latest-small/ratings.csv", "bayes", 0.8264),
        ("movietweetings-100k/ratings.dat", "bayes", 1.5322),
    ],
)
def test_the_defaults_are_accurate(name, solver, most):
    assert train_on(name, solver=solver, ranker="none").metrics["test_rmse"] <= most


def test_attributes_help_bayes_where_many_test_items_are_unrated():
    films = DATA / "movietweetings-100k/movies.dat"
    model = train_on("movietweetings-100k/ratings.dat", items=films, solver="bayes", ranker="none")
    assert max(model.history["test_rmse"].tail(2)) < 1.5085  # its score without them


def test_funk_on_ua(working_directory, command):
    files = f"data.path={ML_100K}/ua.base", f"data.test_path={ML_100K}/ua.test"
    command("train", "experiment=funk", *files, "hydra.run.dir=run")
    assert read_metrics("run")["test_rmse"] <= 0.94
    assert len(read_curve("run", "rmse/train")) == len(read_curve("run", "rmse/test")) == 200


@pytest.mark.parametrize("solver", ["sgd", "als", "bayes"])
def test_star_wars_is_like_its_sequels(solver):
    model = mf_torch.train(ML_100K, solver=solver)
    for by in ("ratings", "both"):
        titles = set(model.similar("Star Wars", n=5, by=by)["title"])
        assert {"Empire Strikes Back, The (1980)", "Return of the Jedi (1983)"} <= titles


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("u1", 0.46),
        ("ml-latest-small/ratings.csv", 0.26),
        ("movietweetings-100k/ratings.dat", 0.135),
    ],
)
def test_the_default_lists_are_good(name, least):
    assert train_on(name).metrics["test_ndcg"] >= least


def test_a_shops_log_trains_as_it_is():
    model = mf_torch.train(DATA / "online-retail/transactions.csv.gz", k=32, lambda_=0.01)
    scores = model.metrics
    assert (scores["ratings"], scores["users"], scores["items"]) == (265_220, 4326, 3649)
    assert scores["test_ndcg"] > 3 * scores["test_ndcg_of_popular"]
    assert "REGENCY" in model.similar("ROSES REGENCY TEACUP AND SAUCER")["title"][0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ml-100k", "online-retail/transactions.csv.gz"])
def test_the_default_run_on_a_gpu_matches_the_cpu(name, gpu):
    settings = {"k": 64} if gpu and "retail" in name else {}  # simulating its k=512 takes long
    cpu_metrics, gpu_metrics = (
        mf_torch.train(DATA / name, device=device, **settings).metrics for device in ("cpu", "cuda")
    )
    assert gpu_metrics["test_rmse"] == pytest.approx(cpu_metrics["test_rmse"], abs=0.003)
    assert gpu_metrics["test_ndcg"] == pytest.approx(cpu_metrics["test_ndcg"], rel=0.02)


@pytest.mark.parametrize(
    ("solver", "gap"), [("sgd", 0.01), ("als", 0.01), ("svd", 0.01), ("bayes", 0.03)]
)
def test_adding_users_comes_close_to_retraining(solver, gap):
    frame = pd.read_csv(ML_100K / "u.data", sep="\t", names=["user", "item", "rating", "time"])
    rng = np.random.default_rng(0)
    is_new = frame["user"].isin(rng.choice(frame["user"].unique(), 100, replace=False))
    is_test = is_new & (frame.groupby("user").cumcount() % 2 == 1)
    retrained = mf_torch.train(frame[~is_test], split="none", solver=solver, ranker="none")
    model = mf_torch.train(frame[~is_new], split="none", solver=solver, ranker="none")

    scores = model.recommend(ratings=frame[is_new & ~is_test], n=2000, min_ratings=0)
    test = frame[is_test].merge(scores.astype({"user": int, "item": int}), on=["user", "item"])
    assert len(test) > 0.99 * is_test.sum()
    added, again = (
        np.sqrt(np.mean((test["rating"] - guesses) ** 2))
        for guesses in (test["score"].clip(1, 5), retrained.predict(test["user"], test["item"]))
    )
    assert added - again < gap


@pytest.mark.parametrize("kind", ["heavy tails", "a stray"])
def test_wild_values_train_with_the_defaults(kind):
    frame = pd.read_csv(ML_100K / "u.data", sep="\t", names=["user", "item", "rating", "time"])
    if kind == "a stray":
        frame.loc[5, "rating"] = 999
    else:
        frame["rating"] = np.ceil(np.random.default_rng(0).lognormal(1, 2, len(frame)))
    scores = mf_torch.train(frame).metrics
    assert scores["test_rmse"] < (0.81 if kind == "a stray" else 1.05) * scores["test_rmse_of_mean"]
    with pytest.raises(mf_torch.UserError, match="diverged"):
        mf_torch.train(frame, gamma=50)


def test_attributes_place_every_fifth_film():
    frame = pd.read_csv(DATA / "ml-latest-small/ratings.csv")
    is_new = frame["movieId"].isin(np.unique(frame["movieId"])[4::5])
    films = DATA / "ml-latest-small/movies.csv"
    model = mf_torch.train(frame[~is_new], films, frame[is_new], ranker="none")
    assert model.metrics["test_rmse"] <= 0.93


def test_the_deviations_are_calibrated():
    model = train_on("u1", solver="bayes", ranker="none")
    test = pd.read_csv(ML_100K / "u1.test", sep="\t", names=["user", "item", "rating", "time"])
    guesses, std = model.predict(test["user"], test["item"], std=True)
    squares = ((guesses - test["rating"].to_numpy()) ** 2)[np.argsort(std)]
    assert model.metrics["test_rmse"] <= 0.89
    assert 0.9 < np.mean(squares / np.sort(std) ** 2) < 1.1
    assert squares[-4000:].mean() > 1.4**2 * squares[:4000].mean()
