"""A newly compiled kernel and a cached one give bit-identical results."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2"}
ALL_KERNELS_SCRIPT = """
import zlib, mf_torch
from tests.planted import make_low_rank_ratings, read_weights
for solver, k in [("sgd", 80), ("als", 7), ("als", 40), ("bayes", 20)]:
    model = mf_torch.train(make_low_rank_ratings(), solver=solver, k=k, epochs=3)
    print([zlib.crc32(table) for table in read_weights(model).values()])
    print(model.metrics["test_rmse"])
"""


@pytest.mark.parametrize("instructions", [{}, AVX2], ids=["native", "avx2"])
def test_newly_compiled_and_cached_kernels_give_identical_weights(instructions, tmp_path):
    if instructions and platform.machine() != "x86_64":
        pytest.skip("needs an x86 processor")
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", ALL_KERNELS_SCRIPT],
            cwd=Path(__file__).parents[2],
            env=os.environ | instructions | {"NUMBA_CACHE_DIR": str(tmp_path)},
            text=True,
        )
        for _ in range(2)
    )
    assert any(tmp_path.rglob("*.nbc")) and first.count("\n") == 8 and first == second
