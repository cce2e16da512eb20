"""Transfers, GPU memory, and the GPUs of a sweep's workers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from joblib import Parallel

import mf_torch
from benchmarks.shapes import SHAPES, make_ratings
from mf_torch import config
from mf_torch.solvers.grid import estimate_pinned_bytes
from mf_torch.solvers.ials import Ials
from mf_torch.training import devices
from mf_torch.training.job import Job
from mf_torch.training.trainer import Trainer
from tests.planted import make_low_rank_ratings, read_metrics
from tests.simulated_gpu import DeviceError, needs_real_gpu, simulate_gpu


@pytest.fixture
def simulated_gpu():
    with simulate_gpu() as gpu:
        yield gpu


@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: tensor + np.ones(4),
        lambda tensor: tensor[:2] + torch.ones(2),
        lambda tensor: tensor[np.arange(2)],
        lambda tensor: np.asarray(tensor.exp()),
        lambda tensor: torch.nn.Parameter(tensor).data.numpy(),
    ],
)
def test_the_simulated_gpu_rejects_host_arrays(operation, simulated_gpu):
    with pytest.raises(DeviceError):
        operation(torch.ones(4, device="cuda"))


def test_the_simulated_gpu_counts_transfers(simulated_gpu):
    tensor = torch.tensor(np.ones(1000, np.float32), device="cuda") * 2
    assert simulated_gpu.transferred_bytes == 4000
    assert tensor[:100].cpu().numpy().sum() == 200 and float(tensor.sum()) == 2000
    tensor[:10].copy_(torch.zeros(10))
    assert simulated_gpu.transferred_bytes == 4000 + 400 + 4 + 40


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "sgd"},
        {"solver": "sgd", "metric": "ndcg", "patience": 9},
        {"solver": "als"},
        {"solver": "als", "k": 15},
        {"solver": "ials"},
    ],
    ids=str,
)
def test_an_epoch_transfers_under_one_percent_of_the_model(settings, simulated_gpu):
    keys = {
        "data.path": make_low_rank_ratings(density=0.3),
        "device": "cuda",
        "validate": True,
        "ranker": "none",
    }
    training = Trainer(Job.prepare(config.from_keywords(keys | settings)))
    points = training.run_epochs()
    next(points)  # copies the evaluation sets
    simulated_gpu.transferred_bytes = 0
    point = next(points)
    model_bytes = sum(weight.nbytes for weight in training.solvers[0].model.parameters())
    assert None not in point.values()
    assert 0 < simulated_gpu.transferred_bytes < model_bytes / 100


@pytest.mark.parametrize(
    ("settings", "key"),
    [({"solver": "als"}, "k=80"), ({"k": 1}, "ranker.k=128"), ({"solver": "svd"}, "ranker.k=128")],
)
def test_too_little_gpu_memory_is_refused_before_training(settings, key, simulated_gpu):
    simulated_gpu.free_bytes = 600_000
    with pytest.raises(mf_torch.UserError, match=f"^{key} on .* GPU memory"):
        mf_torch.train(make_low_rank_ratings(), device="cuda", **settings)
    assert simulated_gpu.transferred_bytes == 0


def test_pinned_copies_count_as_host_memory(simulated_gpu, monkeypatch):
    assert estimate_pinned_bytes(600, 3, free_gpu_bytes=25_000) == 12 * 1024  # two of three fit
    monkeypatch.setattr("mf_torch.solvers.base.STREAMED_RATINGS", 1000)
    monkeypatch.setattr("mf_torch.parallel.resources.get_free_memory", lambda: 1_000_000)
    keys = {
        "data.path": make_low_rank_ratings(300, 200, 1),
        "k": 1,
        "device": "cuda",
        "ranker": "none",
    }
    job = Job.prepare(config.from_keywords(keys))
    job.check_size()
    simulated_gpu.free_bytes = 1_000_000
    with pytest.raises(mf_torch.UserError, match="GB more memory"):
        job.check_size()


@needs_real_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("solver", ["als", "ials"])
def test_the_memory_estimate_bounds_the_peak(solver):
    keys = {"data.path": make_ratings(SHAPES["synthetic-wide"]), "solver": solver, "epochs": 1}
    job = Job.prepare(config.from_keywords(keys | {"device": "cuda", "ranker": "none"}))
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    list(Trainer(job).run_epochs())
    peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes
    assert peak_bytes < devices.estimate_gpu_bytes(job.settings, job.inputs) < 3 * peak_bytes


@pytest.mark.gpu
def test_running_out_of_gpu_memory_keeps_the_checkpoint(
    gpu, working_directory, command, monkeypatch
):
    def exhaust_memory(solver, epoch):
        if gpu is None:
            torch.empty(2**45, device="cuda")
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with monkeypatch.context() as patch:
        patch.setattr(Ials, "run_epoch", exhaust_memory)
        output = command.fails("train", "data.path=ratings.csv", "device=cuda", "hydra.run.dir=run")
    assert "resume=run device=cpu" in output
    assert output.splitlines()[-1].startswith("Error: Out of GPU memory.")
    command("train", "resume=run", "device=cpu")
    assert "Epoch 1/20" not in command.err and read_metrics("run")["epochs"] == 20


@pytest.mark.parametrize(
    ("overrides", "worker_count", "claim_count"),
    [("device=cuda", 2, 3), ("device=cuda hydra.launcher.n_jobs=3", 3, 3), ("device=cpu", 3, 0)],
)
def test_joblib_starts_one_worker_for_each_gpu(
    overrides, worker_count, claim_count, working_directory, command, monkeypatch
):
    worker_counts = []
    claims = []

    def run_in_this_process(parallel, calls):
        worker_counts.append(parallel.n_jobs)
        return [function(*args) for function, args, _ in calls]

    monkeypatch.setattr(Parallel, "__call__", run_in_this_process)
    monkeypatch.setattr("mf_torch.parallel.resources.count_cores", lambda: 4)
    monkeypatch.setattr("mf_torch.cli.sweep_job.claim_gpu", claims.append)
    with simulate_gpu(gpu_count=2):
        sweep = ["train", "-m", "data.path=ratings.csv", "epochs=1", "k=2,3,4", "ranker=none"]
        command(*sweep, "launcher=joblib", *overrides.split())
    assert worker_counts == [worker_count] and len(claims) == claim_count


def test_workers_claim_different_gpus_and_keep_them(tmp_path, monkeypatch):
    script = """
import sys, pathlib, torch
from mf_torch.training.devices import claim_gpu
torch.cuda.device_count, torch.cuda.set_device = lambda: 2, print
claim_gpu(pathlib.Path(sys.argv[1]))
"""
    selected = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    devices.claim_gpu(tmp_path)
    devices.claim_gpu(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert selected == [0] and output.split() == ["1"]
