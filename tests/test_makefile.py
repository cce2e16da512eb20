"""What `make` would run, without running it."""

import os
import subprocess
from pathlib import Path


def plan_commands(*words):
    call = ["make", "--dry-run", "--always-make", "--no-print-directory", *words]
    bare = {"PATH": os.environ["PATH"]}  # without the variables of a `make` that runs this test
    return subprocess.check_output(call, cwd=Path(__file__).parents[1], env=bare, text=True)


def test_the_first_install_says_its_size_shows_progress_and_asks_only_pips_index():
    for target in ("run", "test"):
        plan = plan_commands(target)
        assert plan.index("3 GB") < plan.index("pip install")
        assert "--quiet" not in plan and "index-url" not in plan


def test_only_torch_comes_from_another_index():
    lines = plan_commands("run", "TORCH_INDEX=file:///wheels").splitlines()
    first, second = (line for line in lines if "pip install" in line)
    assert first.endswith('--no-deps --index-url "file:///wheels" torch') and "index" not in second


def test_only_test_gpu_sees_a_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert "MF_TORCH_TEST_GPU=1" in plan_commands("test-gpu") and "TEST_GPU" not in plan_commands(
        "test"
    )
