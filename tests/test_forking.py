"""Web servers load a model and then fork, or answer on threads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import multiprocessing, zlib
from concurrent.futures import ThreadPoolExecutor
import pandas as pd, torch, mf_torch
from mf_torch.backends import cpu
from tests.planted import make_low_rank_ratings

cpu._MIN_SCORES_FOR_KERNEL = 0
frame = make_low_rank_ratings(900, 150)
model = mf_torch.train(frame, epochs=2)

def work(solver):
    trained = mf_torch.train(frame, solver=solver, epochs=1, k=16)
    answers = [model.recommend(1), model.similar(1), *model.recommend_all(), model.evaluate(frame)]
    answers += [model.predict(pairs=frame), model.recommend(ratings=frame[:9])]
    sums = [zlib.crc32(answer.to_csv().encode()) for answer in answers]
    return round(trained.metrics["test_rmse"], 4), sums

solvers = ["sgd", "als", "autograd"]
expected = [*map(work, solvers)]
torch.ones(2000, 2000).sum()  # starts OpenMP's threads, which no child has
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(work, solvers) == expected
with ThreadPoolExecutor(3) as pool:
    assert [*pool.map(work, solvers)] == expected
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_and_threads_train_and_answer_as_their_parent_does():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"NUMBA_NUM_THREADS": "2", "NUMBA_THREADING_LAYER": "workqueue"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
