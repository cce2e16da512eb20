"""Queries on trained, rather than hand-built, models."""

import numpy as np
import pandas as pd
import pytest
import torch

import mf_torch

TITLES = pd.DataFrame(
    {
        "item": range(16),
        "title": [f"{genre} {n}" for genre in ("Horror", "Comedy") for n in range(8)],
    }
)


@pytest.fixture(scope="module")
def ratings():
    """Even users rate horror 5 and comedy 1, and odd users the reverse."""
    users, items = np.nonzero(np.random.default_rng(0).random((120, 16)) < 0.7)
    values = np.where(users % 2 == items // 8, 5, 1)
    return pd.DataFrame({"user": users, "item": items, "rating": values})


@pytest.mark.parametrize("solver", ["sgd", "svd"])
def test_fold_in_recommends_the_highly_rated_genre(ratings, solver):
    model = mf_torch.train(ratings, items=TITLES, split="none", k=4, solver=solver)
    initial_factors = model.module.item_factors.weight.clone()
    recommendations = model.recommend(ratings={"Horror 0": 5, "Horror 1": 5, "Comedy 0": 1}, n=3)
    assert [title.split()[0] for title in recommendations["title"]] == ["Horror"] * 3
    assert torch.equal(initial_factors, model.module.item_factors.weight)


def test_loaded_model_excludes_rated_items_of_every_split(ratings, tmp_path):
    mf_torch.train(ratings, items=TITLES, k=4).save(tmp_path)
    model = mf_torch.load(tmp_path)
    recommendations = pd.concat(model.recommend_all(16))[["user", "item"]].astype(int)
    assert len(model.held_out["test"]) and recommendations.merge(ratings).empty
    assert len(recommendations) + len(ratings) == 120 * 16
    assert model.predict(7, 7) == model.predict("7", "7")
