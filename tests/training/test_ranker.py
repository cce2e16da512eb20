"""The ranking factors that a run of a rating solver also fits."""

import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mf_torch
from mf_torch.evaluation.evaluator import SampleBudget
from mf_torch.solvers.ials import Ials
from mf_torch.training import monitors
from tests.planted import (
    assert_same_weights,
    make_clicks,
    make_low_rank_ratings,
    read_curve,
    read_metrics,
    read_weights,
)

pytestmark = pytest.mark.usefixtures("working_directory")
TRAIN = ("train", "data.path=ratings.csv", "k=4", "epochs=3")


@pytest.fixture
def ranker_epochs(monkeypatch):
    epochs = []
    run_epoch = Ials.run_epoch
    monkeypatch.setattr(Ials, "run_epoch", lambda *args: epochs.append(args[1]) or run_epoch(*args))
    return epochs


def test_a_run_with_a_ranker_matches_two_separate_runs(command):
    out = command(*TRAIN, "hydra.run.dir=run")
    both = read_weights("run")
    scores = read_metrics("run")
    rating_model = mf_torch.train(make_low_rank_ratings(), k=4, epochs=3, ranker="none")
    ranker = mf_torch.train(make_low_rank_ratings(), solver="ials")
    expected = read_weights(rating_model) | {
        f"ranking.{name}": x for name, x in read_weights(ranker).items()
    }
    np.testing.assert_equal(both, expected)

    model = mf_torch.load("run")
    assert model.predict(1, 2) == rating_model.predict(1, 2)
    pd.testing.assert_frame_equal(model.recommend(1), ranker.recommend(1))
    assert scores["test_ndcg"] == pytest.approx(read_curve("run", "ndcg/test")[-1][1])
    assert f"(the most popular items: {scores['test_ndcg_of_popular']:.4f})" in out
    assert scores["ranker_seconds"] > 0 and len(model.history) == 3


@pytest.mark.parametrize("settings", [{}, {"validate": True}, {"split": "latest"}])
def test_evaluate_with_no_file_gives_the_runs_own_scores(settings):
    model = mf_torch.train(make_low_rank_ratings(), k=4, **settings)
    evaluation = model.evaluate().set_index("metric")
    for metric_name, key in [
        ("rmse", "test_rmse"),
        ("ndcg@10", "test_ndcg"),
        ("recall@10", "test_recall"),
    ]:
        assert evaluation.loc[metric_name, "value"] == pytest.approx(model.metrics[key])
    popular = evaluation.loc["ndcg@10", "most_popular"]
    assert popular == pytest.approx(model.metrics["test_ndcg_of_popular"], abs=0.01)  # has ties


def test_evaluate_needs_a_file_if_the_model_has_no_test_set():
    old = mf_torch.load(Path(__file__).parents[1] / "queries/format-1")
    for model in (old, mf_torch.train(make_low_rank_ratings(), split="none", epochs=1)):
        with pytest.raises(mf_torch.UserError, match="Give a file"):
            model.evaluate()


def test_a_sweep_fits_each_ranker_once(command, ranker_epochs):
    command(*TRAIN[:2], "-m", "k=2,3,4", "ranker.k=4,8", "epochs=1", "hydra.sweep.dir=sweep")
    assert ranker_epochs == [*range(6)] * 2
    assert not Path("sweep/.rankers").exists()
    rating_model = mf_torch.train(
        make_low_rank_ratings(), k=4, epochs=1, validate=True, **{"ranker.k": 8}
    )
    assert_same_weights("sweep/k=4,ranker.k=8", rating_model)
    assert len(read_curve("sweep/k=4,ranker.k=8", "ndcg/valid")) == 6


@pytest.mark.parametrize("split", ["split=random", "split=kfold"])
def test_metric_ndcg_chooses_among_rankers(command, split):
    sweep = "-m", "ranker.lambda=0.02,9", "metric=ndcg", split, "hydra.sweep.dir=sweep"
    assert "winner by valid_ndcg is ranker.lambda=0.02" in command(*TRAIN, *sweep)
    assert pd.read_csv("sweep/leaderboard.csv")["valid_ndcg"].is_monotonic_decreasing


def test_with_no_ranker_metric_ndcg_scores_the_rating_factors():
    model = mf_torch.train(
        make_low_rank_ratings(), k=4, ranker="none", metric="ndcg", patience=2, epochs=40
    )
    history = model.history.set_index("epoch")
    scores = model.metrics
    assert (
        history["valid_ndcg"].idxmax() == scores["best_epoch"]
        and history["test_rmse"].notna().all()
    )
    evaluation = model.evaluate().set_index("metric").loc["ndcg@10", "value"]
    assert evaluation == pytest.approx(scores["test_ndcg"])


def test_a_stop_during_the_ranker_repeats_no_epoch(command, ranker_epochs, monkeypatch):
    command(*TRAIN, "hydra.run.dir=uninterrupted")
    with monkeypatch.context() as patch:

        def interrupt_ranker(*_, **__):
            if len(ranker_epochs) == 8:
                signal.raise_signal(signal.SIGINT)

        patch.setattr(monitors.RankingMonitor, "record_epoch", interrupt_ranker)
        assert "resume=interrupted" in command.fails(*TRAIN, "hydra.run.dir=interrupted")
    command("train", "resume=interrupted")
    assert ranker_epochs == [*range(6)] * 2 and "Epoch" not in command.err
    assert_same_weights("uninterrupted", "interrupted")
    for tag in ("rmse/test", "ndcg/test"):
        assert read_curve("interrupted", tag) == read_curve("uninterrupted", tag)
    assert not list(Path("interrupted").glob("*checkpoint*"))


def test_the_summary_reports_user_sampling(command, monkeypatch):
    monkeypatch.setattr(monitors, "FINAL_BUDGET", SampleBudget(0, 20))
    assert "a fixed sample of 20 users" in command(*TRAIN, "hydra.run.dir=run")


def test_ndcg_below_popularity_logs_a_warning(caplog):
    mf_torch.train(make_clicks())
    assert "below the most popular" not in caplog.text
    shuffled_clicks = make_clicks().assign(
        item=lambda frame: frame["item"].sample(frac=1, random_state=0).array
    )
    mf_torch.train(shuffled_clicks, lambda_=1e-5, k=32)
    assert "below the most popular" in caplog.text
    mf_torch.train(shuffled_clicks, lambda_=1e-5, k=32, split="kfold", **{"split.test_fraction": 0})
    assert "on the validation set, the recommendations" in caplog.text


def test_jobs_that_share_a_ranker_are_rejected_or_ranked_by_rmse(command):
    assert "does not affect" in command.fails(*TRAIN, "-m", "solver=sgd,als", "metric=ndcg")
    command(
        *TRAIN, "-m", "lambda=9e-1,0.05", "ranker.k=4,8", "metric=ndcg", "hydra.sweep.dir=sweep"
    )
    leaderboard = pd.read_csv("sweep/leaderboard.csv")
    assert leaderboard["lambda"].tolist() == [0.05, 0.9] * 2
    assert leaderboard["valid_rmse"][0] < leaderboard["valid_rmse"][1]
