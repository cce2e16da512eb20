import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mf_torch
from mf_torch.training import progress
from tests.planted import assert_same_weights, make_low_rank_ratings

RATINGS = make_low_rank_ratings()
X = RATINGS[["user", "item"]]
Y = RATINGS["rating"]
FOLDS = {"cv": KFold(3, shuffle=True, random_state=0), "scoring": "neg_root_mean_squared_error"}


def test_sweep_leaderboard_matches_the_cli(working_directory, command):
    command("train", "data.path=ratings.csv", "-m", "k=2,4", "gamma=0.05,50", "ranker=none")
    expected = pd.read_csv(next(working_directory.glob("outputs/*/leaderboard.csv"))).drop(
        columns="fit_seconds"
    )
    result = mf_torch.sweep(
        RATINGS, k=np.array([2, 4]), gamma=[0.05, 50], ranker="none", folder="sweep"
    )
    actual = result.leaderboard.drop(columns="fit_seconds")
    actual["best_epoch"] = actual["best_epoch"].astype(float)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
    assert [*actual["status"]] == ["ok", "ok", "diverged", "diverged"]
    retrained = mf_torch.train(RATINGS, validate=True, ranker="none", **result.best_settings)
    for model in (mf_torch.load("sweep"), retrained):
        assert_same_weights(result.best, model)
    with pytest.raises(mf_torch.UserError, match="holds a sweep"):
        mf_torch.sweep(RATINGS, k=[2], folder="sweep")


def test_sweep_writes_no_files_by_default_and_validates_settings(working_directory):
    result = mf_torch.sweep(
        RATINGS, solver=["svd", "als"], lambda_=0.1, missing=[99], ranker="none"
    )
    assert len(result.leaderboard) == 2 and len(result.best.recommend(1)) == 10
    assert [path.name for path in working_directory.iterdir()] == ["ratings.csv"]
    with pytest.raises(mf_torch.UserError, match="k=0"):
        mf_torch.sweep(RATINGS, k=[2, 0])
    with pytest.raises(mf_torch.UserError, match="no winner"):
        _ = mf_torch.sweep(RATINGS, gamma=[50], ranker="none").best


def test_a_notebook_gets_progress_and_a_script_does_not(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_BAR", 0)
    mf_torch.train(RATINGS, epochs=2, ranker="none")
    assert not capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    mf_torch.train(RATINGS, epochs=2, ranker="none")
    mf_torch.sweep(RATINGS, epochs=[1, 2], ranker="none")
    assert "Epoch 0/2" in (stderr := capsys.readouterr().err) and "2/2" in stderr


@pytest.mark.parametrize("jobs", [1, 2])
def test_scikit_learn_searches_and_cross_validates(jobs):
    search = GridSearchCV(mf_torch.RatingRegressor(), {"k": [1, 4]}, n_jobs=jobs, **FOLDS).fit(X, Y)
    scores = cross_val_score(search.best_estimator_, X, Y, n_jobs=jobs, **FOLDS)
    assert search.best_params_ == {"k": 4} and scores.mean() == pytest.approx(search.best_score_)
    train, test = next(FOLDS["cv"].split(X))
    model = mf_torch.train(RATINGS.iloc[train], test=RATINGS.iloc[test], k=4, ranker="none")
    assert -scores[0] == pytest.approx(model.metrics["test_rmse"], abs=1e-5)


def test_the_estimator_takes_any_x_and_can_be_pickled():
    estimator = mf_torch.RatingRegressor(3, lambda_=0.02, settings={"solver.bias_prior": 1})
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    expected = estimator.fit(X, Y).predict(X)
    for other in (
        X.to_numpy(),
        X.set_axis(["a", "b"], axis=1),
        RATINGS[["timestamp", "item", "user"]],
    ):
        pipeline = make_pipeline(FunctionTransformer(), estimator).fit(other, [*Y])
        np.testing.assert_equal(pickle.loads(pickle.dumps(pipeline)).predict(other), expected)


def test_the_factors_are_arrays_in_the_order_of_the_ids():
    model = mf_torch.train(RATINGS, solver="ials", k=4, lambda_=0.02)
    user = model.user_ids.to_pylist().index("7")
    item = model.item_ids.to_pylist().index("3")
    score = model.user_factors[user] @ model.item_factors[item]
    assert score == pytest.approx(model.predict(7, 3, raw=True), abs=1e-6)
    assert not model.item_factors.flags.writeable
