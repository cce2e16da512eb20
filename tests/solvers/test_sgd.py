import sys

import numpy as np
import pandas as pd
import pytest
import torch

import mf_torch
from mf_torch.solvers.grid import Batch, Strata
from tests.planted import assert_same_weights, make_low_rank_ratings, read_weights
from tests.solvers.helpers import assert_close, build_solver, copy_tables

FRAME = make_low_rank_ratings(20, 15).assign(rating=lambda frame: 7 * frame["rating"])
IN_FILE_ORDER = {"solver.blocks": 1, "solver.group_size": 1, "solver.init_std": 0.1}


def get_triples(solver):
    ratings = solver.problem.ratings
    return ratings.expand_rows(), ratings.indices, ratings.data.astype(float)


@pytest.mark.parametrize("k", [1, 17, 80])
def test_funk_is_the_textbook_rule(k):
    frame = FRAME.assign(rating=FRAME["rating"].mask(FRAME.index == 0, 150))  # 10 deviations
    solver = build_solver(frame, experiment="funk", k=k, gamma=0.005, **IN_FILE_ORDER)
    p, q, b_u, b_i = copy_tables(solver.model)
    mean = frame["rating"].mean()
    for epoch in range(2):
        solver.run_epoch(epoch)
        for u, i, rating in zip(*get_triples(solver), strict=True):
            e = rating - (mean + b_u[u] + b_i[i] + p[u] @ q[i])
            p[u], q[i] = (
                p[u] + 0.005 * (e * q[i] - 0.01 * p[u]),
                q[i] + 0.005 * (e * p[u] - 0.01 * q[i]),
            )
            b_u[u] += 0.005 * (e - 0.01 * b_u[u])
            b_i[i] += 0.005 * (e - 0.01 * b_i[i])
    assert_close(copy_tables(solver.model), [p, q, b_u, b_i])


@pytest.mark.parametrize("k", [1, 17, 80])
def test_the_default_update_is_funk_on_standardised_ratings_with_count_terms(k):
    solver = build_solver(FRAME, k=k, epochs=2, **IN_FILE_ORDER)
    users, items, values = get_triples(solver)
    units = [values.std() ** 0.5] * 2 + [values.std()] * 2
    p, q, b_u, b_i = (
        table / unit for table, unit in zip(copy_tables(solver.model), units, strict=True)
    )
    n_u = np.bincount(users)
    n_i = np.bincount(items)
    for epoch, gamma in enumerate([0.05, 0.025]):
        solver.run_epoch(epoch)
        for u, i, rating in zip(users, items, (values - values.mean()) / values.std(), strict=True):
            e = rating - (b_u[u] + b_i[i] + p[u] @ q[i])
            p[u], q[i] = (
                p[u] + gamma * (e * q[i] - (0.04 + 4 / n_u[u]) * p[u]),
                q[i] + gamma * (e * p[u] - (0.04 + 4 / n_i[i]) * q[i]),
            )
            b_u[u] += gamma * (e - 3 / n_u[u] * b_u[u])
            b_i[i] += gamma * (e - 3 / n_i[i] * b_i[i])
    expected = [table * unit for table, unit in zip([p, q, b_u, b_i], units, strict=True)]
    assert_close(copy_tables(solver.model), expected)


@pytest.mark.parametrize("k", [1, 17, 80])
def test_the_kernel_matches_autograd_at_batch_size_one(k):
    unbatched_options = {"solver.batch_size": 1, "solver.shuffle": False, "solver.init_std": 0.1}
    clipping_options = {"k": k, "solver.max_error": 1}
    solvers = (
        build_solver(FRAME, **clipping_options, **IN_FILE_ORDER),
        build_solver(FRAME, solver="autograd", **clipping_options, **unbatched_options),
    )
    for solver in solvers:
        solver.run_epoch(0)
    assert_close(*(copy_tables(solver.model) for solver in solvers))


@pytest.mark.parametrize("name", ["sgd", "autograd"])
def test_a_step_on_one_user_does_not_change_other_users(name):
    frame = pd.DataFrame({"user": list("abc"), "item": list("xyz"), "rating": [5, 3, 1]})
    plain = {"solver.factor_prior": 0, "solver.standardize": False, "solver.init_std": 0.5}
    solver = build_solver(frame, solver=name, k=4, gamma=0.1, **{"lambda": 0.5}, **plain)
    batch = Batch(*torch.zeros(2, 1, dtype=torch.int32), torch.tensor([5.0]))
    strata = Strata(batch, torch.tensor([0, 1]), np.array([[0]]), last=0)
    solver.loader = [strata if name == "sgd" else batch]
    p, q, *_ = copy_tables(solver.model)
    solver.run_epoch(0)
    after = copy_tables(solver.model)[0]
    assert np.array_equal(after[1:], p[1:])
    np.testing.assert_allclose(
        after[0], p[0] + 0.1 * ((5 - 3 - p[0] @ q[0]) * q[0] - 0.5 * p[0]), atol=1e-6
    )


def test_group_size_has_little_effect_on_rmse():
    plain, grouped = (
        mf_torch.train(make_low_rank_ratings(), **{"solver.group_size": size}) for size in (1, 16)
    )
    assert grouped.metrics["test_rmse"] == pytest.approx(plain.metrics["test_rmse"], abs=0.003)


@pytest.mark.parametrize("seed", [0, 7])
def test_a_seed_gives_the_same_weights_on_any_number_of_threads(seed):
    frame = make_low_rank_ratings(600, 300)
    one, two = (mf_torch.train(frame, seed=seed, threads=threads, epochs=3) for threads in (1, 2))
    assert_same_weights(one, two)
    other = read_weights(mf_torch.train(frame, seed=seed + 1, epochs=3))
    assert not np.allclose(read_weights(one)["item_factors.weight"], other["item_factors.weight"])


def test_uniform_initialization_draws_from_the_unit_interval():
    p, *_ = copy_tables(
        build_solver(make_low_rank_ratings(), experiment="funk", **{"solver.init": "uniform"}).model
    )
    assert 0 <= p.min() < 0.01 and 0.99 < p.max() < 1 and p.mean() == pytest.approx(0.5, abs=0.02)


def test_funk_does_not_clip_outliers():
    frame = make_low_rank_ratings()
    frame.loc[0, "rating"] = 999
    model = mf_torch.train(frame, experiment="funk", split="none", epochs=1)
    assert read_weights(model)["mean"] == pytest.approx(frame["rating"].mean())


def test_a_gpu_without_triton_is_a_clear_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    solver = build_solver(FRAME)
    with pytest.raises(mf_torch.UserError, match="needs Triton, a C compiler"):
        type(solver)(solver.options, solver.problem, torch.device("cuda"))


def test_a_block_of_huge_values_in_dense_data_is_learnt():
    users, items = np.indices((600, 500)).reshape(2, -1)
    values = np.where((users < 60) & (items < 50), 1000, 0) + (users * 7 + items) % 5
    scores = mf_torch.train(
        pd.DataFrame({"user": users, "item": items, "rating": values}), missing=[]
    )
    assert scores.metrics["test_rmse"] < 0.2 * scores.metrics["test_rmse_of_mean"]
