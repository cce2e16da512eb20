import numpy as np
import pandas as pd
import pytest

import mf_torch
from tests.planted import make_low_rank_ratings

RATINGS = make_low_rank_ratings()
IS_NOISY = RATINGS["user"] % 4 == 0
RATINGS["rating"] += IS_NOISY * np.random.default_rng(1).normal(0, 0.6, len(RATINGS))
TEST = RATINGS[::5]


@pytest.fixture(scope="module")
def model():
    return mf_torch.train(RATINGS, test=TEST, solver="bayes", k=4, epochs=40, ranker="none")


def test_std_is_calibrated_and_higher_for_noisy_users(model):
    predictions, std = model.predict(TEST["user"], TEST["item"], std=True)
    assert np.mean(((predictions - TEST["rating"]) / std) ** 2) == pytest.approx(1, abs=0.2)
    assert std[IS_NOISY[::5]].mean() > 1.7 * std[~IS_NOISY[::5]].mean()


def test_std_decreases_as_updates_add_ratings(model, tmp_path, command):
    new_ratings = RATINGS.query("user == 1").assign(user="new")
    models = model, model.update(new_ratings[:2]), model.update(new_ratings)
    unknown, few, many = (version.predict("new", 3, std=True)[1] for version in models)
    assert unknown > few > many
    models[-1].save(tmp_path / "model")
    for user in ("new", "4"):
        (row,) = command.rows("predict", user, "3", "--std", "--run", tmp_path / "model")
        table = models[-1].predict(pd.DataFrame({"user": [user], "item": [3]}), std=True)
        assert row["std"] == pytest.approx(table["std"][0])


def test_std_requires_the_bayes_solver():
    with pytest.raises(mf_torch.UserError, match='solver="bayes"'):
        mf_torch.train(RATINGS, epochs=1, ranker="none").predict(1, 1, std=True)
