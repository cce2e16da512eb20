import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mf_torch
from tests.planted import make_low_rank_ratings
from tests.solvers.helpers import copy_tables


def build_dense_matrix(model):
    """Return the training matrix, with NaN for what is missing."""
    matrix = np.full((len(model.user_ids), len(model.item_ids)), np.nan)
    matrix[model.trained.expand_rows(), model.trained.indices] = model.trained.data
    return matrix


def reconstruct_matrix(model):
    p, q, b_u, b_i = copy_tables(model.module)
    return float(model.module.mean) + b_u[:, None] + b_i + p @ q.T


@given(
    st.sampled_from([(4, 9), (9, 4), (60, 35), (30, 70), (150, 125), (125, 150)]),
    st.sampled_from([1, 3, 12, 40]),
    st.sampled_from(["zero", "mean"]),
    st.sampled_from(["none", "items"]),
    st.sampled_from([0, 0.5, 1]),
)
def test_factors_and_fold_in_match_the_dense_svd(shape, k, fill, center, power):
    options = {"solver.fill": fill, "solver.center": center, "solver.item_power": power}
    model = mf_torch.train(
        make_low_rank_ratings(*shape), solver="svd", split="none", k=k, **options
    )
    matrix = build_dense_matrix(model)
    base = np.nanmean(matrix) * (fill == "mean")
    matrix = np.nan_to_num(matrix, nan=base)
    base = matrix.mean(axis=0) if center == "items" else base
    u, s, vt = np.linalg.svd(matrix - base, full_matrices=False)
    np.testing.assert_allclose(
        reconstruct_matrix(model), base + u[:, :k] * s[:k] @ vt[:k], atol=1e-4
    )
    expected_values = np.pad(s, (0, k))[:k]
    np.testing.assert_allclose(model.metrics["singular_values"], expected_values, atol=1e-4)
    np.testing.assert_allclose(
        model.metrics["explained_variance"], expected_values**2 / (s @ s), atol=1e-5
    )

    p, *_ = copy_tables(model.module)
    row = model.factors.fold_in.fit_user(model.factors, model.trained.select_rows([0]))
    np.testing.assert_allclose(row, [*p[0], 0], atol=1e-3)


def test_the_default_decomposes_the_bias_residuals():
    model = mf_torch.train(make_low_rank_ratings(), solver="svd", split="none", k=3)
    p, q, b_u, b_i = copy_tables(model.module)
    residuals = np.nan_to_num(
        build_dense_matrix(model) - float(model.module.mean) - b_u[:, None] - b_i
    )
    u, s, vt = np.linalg.svd(residuals)
    np.testing.assert_allclose(p @ q.T, u[:, :3] * s[:3] @ vt[:3], atol=1e-4)
    np.testing.assert_allclose(residuals.sum(1), 3 * b_u, atol=1e-3)  # the ridge solution


def test_pca_neighbours_match_dense_pca():
    model = mf_torch.train(make_low_rank_ratings(300, 140, density=0.2), experiment="pca")
    matrix = np.nan_to_num(build_dense_matrix(model))
    rows = np.linalg.svd(matrix - matrix.mean(axis=0))[2][:50].T
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    cosines = rows @ rows[0]
    best = np.argsort(-cosines)[1:11]
    neighbours = model.similar(model.item_ids[0].as_py())
    assert neighbours["item"].tolist() == model.item_ids.take(best).to_pylist()
    np.testing.assert_allclose(neighbours["score"], cosines[best], atol=1e-4)


def test_a_large_matrix_of_low_rank_gets_zeros_beyond_it():
    user, item = np.indices((120, 100)).reshape(2, -1)
    frame = pd.DataFrame({"user": user, "item": item, "rating": (1 + user % 2) * (1 + item % 2)})
    model = mf_torch.train(
        frame, solver="svd", split="none", k=5, missing=[], **{"solver.fill": "zero"}
    )
    assert np.count_nonzero(model.metrics["singular_values"]) == 1
    np.testing.assert_allclose(reconstruct_matrix(model), build_dense_matrix(model), atol=1e-5)


def test_zero_is_a_rating_and_not_a_missing_value():
    frame = pd.DataFrame({"user": list("aabb"), "item": list("xyxy"), "rating": [5, 0, 4, 1]})
    assert mf_torch.train(frame, solver="svd", split="none").predict("a", "y") == pytest.approx(
        0, abs=1e-5
    )
    assert mf_torch.train(frame, experiment="pca").recommend("a").empty


def test_a_ranking_model_predicts_only_with_raw():
    model = mf_torch.train(make_low_rank_ratings(), solver="ials")
    assert model.metrics["test_rmse"] is None
    with pytest.raises(mf_torch.UserError, match="raw=True"):
        model.predict(0, 0)
    assert np.isfinite(model.predict(0, 0, raw=True))
