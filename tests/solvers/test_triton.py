"""The Triton kernel of `sgd`: compiled on a real GPU, and interpreted on the simulated one."""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mf_torch
from tests.planted import make_low_rank_ratings
from tests.simulated_gpu import needs_real_gpu, use_device
from tests.solvers.helpers import assert_close, build_solver, copy_tables

pytestmark = pytest.mark.skipif(
    not (find_spec("triton") or os.environ.get("CI")), reason="needs Triton: pip install triton"
)


@pytest.fixture
def triton_gpu():
    with use_device("cuda", interprets_triton=True) as simulated_gpu:
        yield simulated_gpu


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "k", "blocks"),
    [
        ((20, 15, 0.9), 17, 3),
        *(
            pytest.param((500, 400), k, blocks, marks=needs_real_gpu)
            for k, blocks in [(1, 1), (17, 3), (80, 64), (128, 200), (300, 16)]
        ),
    ],
)
def test_an_epoch_matches_the_rule_in_numpy(shape, k, blocks, triton_gpu):
    """The oracle takes one block after another, and sums a group's updates to a row."""
    options = {"solver.blocks": blocks, "solver.init_std": 0.1, "solver.standardize": False}
    solver = build_solver(
        make_low_rank_ratings(*shape), device="cuda", k=k, **options, **{"solver.max_error": None}
    )
    grid = solver.problem.get_grid(blocks, solver.device)
    p, q, b_u, b_i = copy_tables(solver.model)
    users, items, values = (column.cpu().numpy() for column in grid.ratings)
    n_u = np.bincount(users)
    n_i = np.bincount(items)
    for start, end in pairwise(grid.starts):
        for first in range(start, end, 16):
            group = slice(first, min(first + 16, end))
            u = users[group]
            i = items[group]
            p_u = p[u]
            q_i = q[i]
            e = values[group] - (values.mean() + b_u[u] + b_i[i] + (p_u * q_i).sum(1))
            np.add.at(p, u, 0.05 * (e[:, None] * q_i - (0.04 + 4 / n_u[u, None]) * p_u))
            np.add.at(q, i, 0.05 * (e[:, None] * p_u - (0.04 + 4 / n_i[i, None]) * q_i))
            np.add.at(b_u, u, 0.05 * (e - 3 / n_u[u] * b_u[u]))
            np.add.at(b_i, i, 0.05 * (e - 3 / n_i[i] * b_i[i]))
    solver.run_epoch(0)
    assert_close(copy_tables(solver.model), [p, q, b_u, b_i], atol=1e-5 if triton_gpu else 5e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "group_size"), [(1, 16), (17, 16), (80, 16), (128, 16), (150, 16), (17, 1)]
)
def test_groups_without_a_repeated_row_match_the_cpu_kernel(k, group_size, triton_gpu):
    values = np.random.default_rng(0).normal(30, 9, 70)
    diagonal = pd.DataFrame({"user": range(70), "item": range(70), "rating": values})
    options = {"solver.blocks": 2, "solver.init_std": 0.2, "solver.group_size": group_size}
    options["solver.max_error"] = 1 if k < 100 else None
    results = []
    for device in ("cpu", "cuda"):
        solver = build_solver(
            make_low_rank_ratings(6, 5) if group_size == 1 else diagonal,
            k=k,
            device=device,
            **options,
        )
        for epoch in range(2):
            solver.run_epoch(epoch)
        results.append(copy_tables(solver.model))
    assert_close(*results, atol=1e-5 if triton_gpu else 2e-3)


@pytest.mark.gpu
def test_triton_converges_like_the_cpu_kernel_when_every_group_repeats_a_row(triton_gpu):
    frame = make_low_rank_ratings(50, 30, density=0.9)
    options = {"solver.blocks": 2, "solver.init_std": 0.2, "solver.factor_prior": 0, "gamma": 0.06}
    options |= {"solver.schedule": "constant", "lambda": 0.01, "ranker": "none"}
    cpu, gpu = (
        mf_torch.train(frame, k=8, epochs=8, device=device, **options).metrics
        for device in ("cpu", "cuda")
    )
    assert gpu["test_rmse"] == pytest.approx(cpu["test_rmse"], abs=0.02)
    assert gpu["test_rmse"] < 0.6 * gpu["test_rmse_of_mean"]


def test_the_kernel_compiles_without_a_gpu(tmp_path):
    """A process either interprets Triton or compiles it, so this needs a subprocess."""
    subprocess.run(
        [sys.executable, "-m", "tests.solvers.compile_triton"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        check=True,
    )
