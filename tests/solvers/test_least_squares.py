import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mf_torch
from mf_torch.backends.torch import get_backend
from mf_torch.data.csr import CSRMatrix
from mf_torch.kernels.numba.vectors import pad_length
from mf_torch.linalg.least_squares import fit_rows
from tests.planted import make_low_rank_ratings
from tests.solvers.helpers import build_solver, compute_objective, copy_tables


def pad_table(values):
    return np.pad(values, [(0, 0), (0, pad_length(values.shape[1]) - values.shape[1])]).astype("f4")


def make_regression(size, count, rows=1, seed=0):
    """Return the same random regression for each row, and its A and b."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, size))
    offsets, values = rng.normal(size=(2, count))
    penalty, per_rating, mean = rng.uniform(0.5, 2, (3, size))
    weights = rng.uniform(0.5, 2, count)
    prior = penalty + count * per_rating
    a = 1.5 * (features.T * weights) @ features + np.diag(prior)
    b = 1.5 * (features.T * weights) @ (values - offsets) + prior * mean
    columns = np.tile(np.arange(count, dtype="i4"), rows)
    ratings = CSRMatrix(
        np.arange(rows + 1) * count, columns, np.tile(values, rows).astype("f4"), count
    )
    options = {"penalty": penalty, "per_rating": per_rating, "column_weights": weights}
    options |= {"row_weights": np.full(rows, 1.5), "means": pad_table(mean[None])}
    options = {name: array.astype("f4") for name, array in options.items()}
    return (ratings, pad_table(features), offsets.astype("f4")), options, a, b


@given(st.sampled_from([1, 2, 15, 16, 17, 33, 81]), st.integers(1, 90), st.sampled_from([None, 60]))
def test_fit_rows_matches_numpy_solve(device, size, count, steps):
    (ratings, *arguments), options, a, b = make_regression(size, count)
    backend = get_backend(torch.device(device))
    options["diagonal"] = np.ones((2, size), "f4")
    options = {name: backend.to_device(array) for name, array in options.items()}
    arguments = backend.to_matrix(ratings), *map(backend.to_device, arguments)
    x = backend.to_device(pad_table(np.ones((1, size))))
    fit_rows(x, *arguments, **options, steps=steps, backend=backend)
    np.testing.assert_allclose(
        backend.to_host(x), pad_table(np.linalg.solve(a, b)[None]), atol=2e-4
    )


@pytest.mark.parametrize(("size", "count"), [(3, 7), (18, 1), (18, 9), (18, 10), (32, 16)])
def test_noise_gets_exactly_the_posterior_covariance(size, count):
    arguments, options, a, b = make_regression(size, count, rows=size)
    noise = pad_table(
        np.eye(size)
    )  # its rows become the columns of a square root of the covariance
    fit_rows(x := np.zeros_like(noise), *arguments, **options, noise=noise)
    np.testing.assert_allclose(x[-1, :size], np.linalg.solve(a, b), atol=1e-4)
    np.testing.assert_allclose((noise.T @ noise)[:size, :size], np.linalg.inv(a), atol=1e-6)


@pytest.mark.parametrize("k", [4, 40])
def test_the_objective_of_als_never_increases(k, device):
    frame = make_low_rank_ratings().assign(rating=lambda frame: 3 * frame["rating"])
    solver = build_solver(frame, solver="als", k=k, device=device)
    values = [compute_objective(solver)]
    for epoch in range(12):
        solver.run_epoch(epoch)
        values.append(compute_objective(solver))
    assert (np.diff(values) < 1e-7 * values[0]).all() and values[-1] < values[0] / 2


def test_als_and_sgd_minimize_the_same_objective():
    final_objectives = []
    for name, epochs in [("als", 30), ("sgd", 300)]:
        solver = build_solver(make_low_rank_ratings(), solver=name, k=4, epochs=epochs)
        for epoch in range(epochs):
            solver.run_epoch(epoch)
        final_objectives.append(compute_objective(solver))
    assert final_objectives[0] == pytest.approx(final_objectives[1], rel=0.002)


def test_fold_in_minimizes_the_training_objective():
    model = mf_torch.train(
        make_low_rank_ratings().assign(rating=lambda f: 3 * f["rating"]),
        solver="als",
        k=4,
        epochs=60,
    )
    p, _, b_u, _ = copy_tables(model.module)
    row = model.factors.fold_in.fit_user(model.factors, model.trained.select_rows([0]))
    np.testing.assert_allclose(row, [*p[0], b_u[0]], atol=0.005)


def test_zero_regularization_gives_finite_scores():
    zero_penalties = {"lambda": 0, "solver.factor_prior": 0, "solver.bias_prior": 0}
    model = mf_torch.train(make_low_rank_ratings(), k=8, epochs=2, **zero_penalties)
    assert np.isfinite(model.recommend(ratings={"1": 5})["score"]).all()
