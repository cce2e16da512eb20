import numpy as np
import pandas as pd
import pytest

import mf_torch
from mf_torch.kernels.numba.coordinates import pass_over_features
from mf_torch.linalg.low_rank_average import update_low_rank_average
from tests.planted import NOISE, make_low_rank_ratings
from tests.solvers.helpers import assert_close, build_solver


def assert_drawn_from(draws, mean, covariance):
    scale = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(np.mean(draws, axis=0) / scale, mean / scale, atol=0.08)
    scales = np.outer(scale, scale)
    np.testing.assert_allclose(np.cov(draws, rowvar=False) / scales, covariance / scales, atol=0.12)


def test_a_users_draws_follow_the_posterior_in_closed_form():
    solver = build_solver(make_low_rank_ratings(6, 12, density=0.8), solver="bayes", k=2)
    users = solver.users
    items = solver.items
    ratings = solver.problem.ratings
    rng = np.random.default_rng(0)
    items.rows[:, :3] = rng.normal(size=(12, 3))
    items.noise_precision_scale[:] = rng.uniform(0.5, 2, 12)
    users.center[:3] = 0.3
    users.implicit[0, :3] = -0.5
    users.noise_precision_scale[0] = 1.5
    draws = []
    for sweep in range(5000):
        users.sample_rows(items, 3.0, 2.0, sweep)
        draws.append(users.rows[0, :3].copy())

    entries = slice(*ratings.indptr[:2])
    rated = items.rows[ratings.indices[entries]]
    design = np.column_stack([rated[:, :2], np.ones(len(rated))])
    weighted = design.T * (2.0 * 1.5 * items.noise_precision_scale[ratings.indices[entries]])
    covariance = np.linalg.inv(weighted @ design + np.diag(users.precision))
    right_hand_side = weighted @ (ratings.data[entries] - 3.0 - rated[:, 2]) + users.precision * (
        0.3 - 0.5
    )
    assert_drawn_from(draws, covariance @ right_hand_side, covariance)


def test_the_who_rated_what_terms_follow_their_posterior_in_closed_form():
    rng = np.random.default_rng(0)
    rated = np.array([[1, 1, 0], [1, 0, 1], [0, 1, 1], [1, 1, 1], [1, 0, 0]])
    weights = rated.sum(1) ** -0.5
    targets = rng.normal(size=5)
    y = np.zeros((3, 16), "f4")
    residuals = np.zeros((5, 16), "f4")
    residuals[:, 0] = targets
    matrix = (
        np.r_[0, rated.sum(0).cumsum()],
        np.nonzero(rated.T)[1].astype("i4"),
        weights.astype("f4")[np.nonzero(rated.T)[1]],
        np.zeros(3, "i4"),
    )
    draws = []
    for noise in rng.standard_normal((8000, 3, 16), "f4"):
        pass_over_features(*matrix, np.array([4], "f4"), np.array([[2]], "f4"), noise, y, residuals)
        draws.append(y[:, 0].copy())
    design = rated * weights[:, None]
    covariance = np.linalg.inv(4 * design.T @ design + 2 * np.eye(3))
    assert_drawn_from(draws, covariance @ (4 * design.T @ targets), covariance)


def test_bayes_estimates_the_noise_level():
    solver = build_solver(make_low_rank_ratings(300, 150), solver="bayes", k=6)
    for epoch in range(60):
        solver.run_epoch(epoch)
    scale = solver.users.noise_precision_scale.mean() * solver.items.noise_precision_scale.mean()
    assert (float(solver.noise_precision) * scale) ** -0.5 == pytest.approx(NOISE, rel=0.1)


def compute_averages(sizes, rank):
    """Return the product after the update, the exact mean, and the weights of their entries."""
    rng = np.random.default_rng(0)
    mean, new = ([rng.standard_normal((n, r + 1), "f4") for n in sizes] for r in (rank, 3))
    counts = [rng.integers(1, 9, n) for n in sizes]
    to_bias = rng.standard_normal((2, 4), "f4")
    exact = 0.7 * mean[0][:, :-1] @ mean[1][:, :-1].T + 0.3 * new[0][:, :-1] @ new[1][:, :-1].T
    biases = [0.7 * mean[side][:, -1] + 0.3 * new[side] @ to_bias[side] for side in (0, 1)]
    update_low_rank_average(mean, new, 0.3, counts, to_bias)
    assert_close([table[:, -1] for table in mean], biases)
    return mean[0][:, :-1] @ mean[1][:, :-1].T, exact, np.sqrt(np.outer(*counts))


@pytest.mark.parametrize("rank", [2, 6])
def test_low_rank_average_is_the_best_approximation_of_its_rank(rank):
    actual, exact, weights = compute_averages((9, 6), rank)
    u, s, vt = np.linalg.svd(exact * weights)
    np.testing.assert_allclose(actual, u[:, :rank] * s[:rank] @ vt[:rank] / weights, atol=1e-3)


def test_low_rank_average_from_sampled_rows_is_nearly_optimal():
    actual, exact, weights = compute_averages((100_000, 6), 2)
    min_error = np.linalg.norm(np.linalg.svd(exact * weights, compute_uv=False)[2:])
    assert np.linalg.norm((actual - exact) * weights) == pytest.approx(min_error, rel=1e-3)


def test_who_rated_what_lowers_rmse_when_item_choice_predicts_ratings():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(1500), 4)
    item = 2 * rng.integers(20, size=len(user)) + user % 2  # two groups with disjoint items
    shared = pd.DataFrame(
        {"user": np.arange(1500), "item": 99, "rating": 2 + 2 * (np.arange(1500) % 2)}
    )
    frame = pd.concat([pd.DataFrame({"user": user, "item": item, "rating": 3}), shared[:1000]])
    frame["rating"] += rng.normal(0, 0.3, len(frame))
    errors = [
        mf_torch.train(
            frame, test=shared[1000:], solver="bayes", k=3, **{"solver.who_rated_what": enabled}
        ).metrics["test_rmse"]
        for enabled in (True, False)
    ]
    assert errors[0] < 0.6 * errors[1]
