import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from joblib import Parallel
from joblib.externals.loky.process_executor import TerminatedWorkerError

from mf_torch.training import job
from tests.planted import make_low_rank_ratings

pytestmark = pytest.mark.usefixtures("working_directory")
SWEEP = ("train", "-m", "data.path=ratings.csv", "epochs=1", "hydra.sweep.dir=sweep")


def read_thread_counts():
    return [
        json.loads(file.read_text())["threads"] for file in sorted(Path().glob("sweep/*/run.json"))
    ]


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr("mf_torch.parallel.resources.count_cores", lambda: 4)
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def data_loading_forbidden(monkeypatch):
    monkeypatch.setattr(job.Job, "prepare", lambda *_, **__: pytest.fail("It loaded the data."))


@pytest.fixture
def sbatch(working_directory, monkeypatch):
    """A fake sbatch that saves the submitted script and exits with an error."""
    for name in ("sbatch", "srun"):
        (working_directory / name).write_text(
            '#!/bin/sh\ncp "$1" submitted.sh\necho queue full >&2\nexit 1\n'
        )
        (working_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(working_directory), prepend=os.pathsep)
    return working_directory / "submitted.sh"


@pytest.mark.parametrize("launcher", ["joblib", "slurm hydra/launcher=submitit_local"])
def test_other_launchers_give_the_same_leaderboard_and_divide_the_cores(launcher, command):
    command(*SWEEP[:-1], "k=2,3", "hydra.sweep.dir=plain")
    four_cores = "import mf_torch.parallel.resources as r; r.count_cores = lambda: 4"
    script = f"{four_cores}; import mf_torch.cli.main as m; m.run_program()"
    program = [sys.executable, "-c", script]
    arguments = [*SWEEP, "k=2,3", *f"launcher={launcher}".split()]
    result = subprocess.run([*program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    leaderboards = (pd.read_csv(f"{directory}/leaderboard.csv") for directory in ("plain", "sweep"))
    pd.testing.assert_frame_equal(
        *(leaderboard.drop(columns="fit_seconds") for leaderboard in leaderboards)
    )
    assert read_thread_counts() == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "concurrency", "threads"),
    [
        ("k=2", [1], [4]),
        ("k=2,3,4", [3], [2, 1, 1]),
        ("k=2,3,4 hydra.launcher.n_jobs=2", [2], [2, 2, 2]),
        ("search=optuna hydra.sweeper.n_trials=2", [2], [2, 2]),
        ("search=optuna hydra.sweeper.n_trials=2 hydra.sweeper.n_jobs=1", [1, 1], [4, 4]),
    ],
)
def test_joblib_leaves_no_core_idle(arguments, concurrency, threads, command, monkeypatch):
    batches = []

    def run_in_process(self, calls):
        batches.append(self.n_jobs)
        return [function(*args) for function, args, _ in calls]

    monkeypatch.setattr(Parallel, "__call__", run_in_process)
    searched = ["lambda=interval(0.01,0.1)"] * ("optuna" in arguments)
    command(*SWEEP, "launcher=joblib", *arguments.split(), *searched)
    assert (batches, read_thread_counts()) == (concurrency, threads)


def test_a_killed_worker_is_one_clear_error(command, monkeypatch):
    def raise_worker_terminated(*_):
        raise TerminatedWorkerError("SIGKILL(-9)")

    monkeypatch.setattr(Parallel, "__call__", raise_worker_terminated)
    assert "lack of memory" in command.fails(*SWEEP, "launcher=joblib", "k=2,3")


@pytest.mark.parametrize(
    ("arguments", "requests"),
    [
        ("-m k=2,3 device=cuda", ["--gpus-per-node=1"]),
        ("device=cuda", ["--gpus-per-node=1"]),
        ("-m k=2,3 device=cuda hydra.launcher.gres=gpu:2", ["--gres=gpu:2"]),
        ("-m k=2,3", []),
    ],
)
def test_a_login_node_submits_with_no_gpu_and_no_data(
    arguments, requests, command, sbatch, data_loading_forbidden
):
    error = command.fails("train", "data.path=ratings.csv", "launcher=slurm", *arguments.split())
    assert "Slurm refused" in error and "queue full" in error
    flags = [line.split()[1] for line in sbatch.read_text().splitlines() if "#SBATCH" in line]
    assert [flag for flag in flags if flag.startswith(("--gpus", "--gres"))] == requests


def test_a_login_node_checks_a_resumed_sweep_by_its_settings(command, sbatch, request):
    command(*SWEEP, "k=2,3")
    request.getfixturevalue("data_loading_forbidden")
    assert "seed=0" in command.fails(*SWEEP, "k=2,3,4", "launcher=slurm", "seed=1")
    assert not sbatch.exists()
    assert "queue full" in command.fails(*SWEEP, "k=2,3,4", "launcher=slurm", "device=cuda")


def test_a_submitted_job_refuses_changed_data(command):
    command(*SWEEP, "k=choice(2)")
    make_low_rank_ratings(seed=1).to_csv("ratings.csv", index=False)
    local = ["launcher=slurm", "hydra/launcher=submitit_local"]
    assert "other data" in command.fails(*SWEEP, "k=choice(2)", *local)
