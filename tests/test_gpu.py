"""Training on `cuda`: a real GPU under `make test-gpu`, and otherwise the simulated one."""

import numpy as np
import pandas as pd
import pytest
import torch

import mf_torch
from benchmarks.shapes import SHAPES, make_ratings
from mf_torch.backends.torch import TorchBackend
from mf_torch.solvers import grid, sgd
from mf_torch.training.trainer import Trainer
from tests.planted import (
    assert_same_weights,
    make_clicks,
    make_low_rank_ratings,
    make_ratings_with_attributes,
    read_metrics,
)
from tests.python.test_own_parts import Matrix
from tests.queries.models import to_dense
from tests.simulated_gpu import needs_real_gpu
from tests.solvers.helpers import build_solver
from tests.training.test_distributed import run_torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

AUTOGRAD = {"solver": "autograd", "k": 8, "epochs": 3, "solver.batch_size": 500}
SOLVERS = {
    "sgd": {"k": 8, "epochs": 4, "solver.init_std": 0.2, "solver.blocks": 8},
    "als": {"solver": "als", "k": 20, "epochs": 3},
    "als-exact": {"solver": "als", "k": 4, "epochs": 3},
    "ials": {"solver": "ials", "k": 20, "epochs": 3},
    "mse": AUTOGRAD | {"solver.init_std": 0.2},
    "bpr": AUTOGRAD | {"solver.loss": "bpr"},
    "softmax": AUTOGRAD | {"solver.loss": "softmax", "solver.negatives": 32},
}


def train_on_both_devices(frame, **settings):
    return [mf_torch.train(frame, device=device, **settings) for device in ("cpu", "cuda")]


def compute_scores(factors):
    """Return every pair's score, which unlike the factors does not depend on a rotation."""
    return factors.users @ factors.items.T + factors.user_bias[:, None] + factors.item_bias


@pytest.mark.parametrize("solver", SOLVERS)
def test_scores_and_metrics_match_the_cpu(solver, monkeypatch):
    monkeypatch.setattr(TorchBackend, "chunk_floats", 3000)  # several chunks of rows
    cpu, gpu = train_on_both_devices(make_low_rank_ratings(), validate=True, **SOLVERS[solver])
    tolerance = 0.1 if solver == "sgd" else 2e-3  # its kernels order a group's updates differently
    np.testing.assert_allclose(
        compute_scores(gpu.factors), compute_scores(cpu.factors), atol=tolerance
    )
    np.testing.assert_allclose(
        compute_scores(gpu.list_factors), compute_scores(cpu.list_factors), atol=2e-3
    )
    pd.testing.assert_frame_equal(gpu.history, cpu.history, atol=0.005)
    for name, expected in cpu.metrics.items():
        if isinstance(expected, float) and not name.endswith("seconds"):
            assert gpu.metrics[name] == pytest.approx(expected, abs=0.005), name


@needs_real_gpu
@pytest.mark.parametrize("shape", ["synthetic-100k", "synthetic-1m", "synthetic-hot"])
def test_sgd_rmse_matches_the_cpu_on_large_data(shape):
    frame = make_ratings(SHAPES[shape].scale_by(0.2) if "hot" in shape else SHAPES[shape])
    cpu, gpu = train_on_both_devices(frame, ranker="none")
    assert gpu.metrics["test_rmse"] == pytest.approx(cpu.metrics["test_rmse"], abs=0.003)


@pytest.mark.parametrize(
    "settings",
    [{"k": 1}, {"k": 300}, {"gamma": 0.1}, {"split": "kfold", "split.n": 2, "patience": 2}],
    ids=str,
)
def test_sgd_rmse_matches_the_cpu_across_settings(settings):
    cpu, gpu = train_on_both_devices(make_low_rank_ratings(300, 200), ranker="none", **settings)
    assert gpu.metrics["test_rmse"] == pytest.approx(cpu.metrics["test_rmse"], abs=0.01)


def test_the_ranker_search_chooses_the_settings_of_the_cpu(monkeypatch):
    fitted_devices = []
    run_epoch = mf_torch.solvers.ials.Ials.run_epoch

    def record_device(solver, epoch):
        fitted_devices.extend([solver.model.mean.device.type] * (epoch == 0))
        run_epoch(solver, epoch)

    monkeypatch.setattr("mf_torch.solvers.ials.Ials.run_epoch", record_device)
    cpu, gpu = train_on_both_devices(make_clicks(600, 90), epochs=2)
    assert gpu.metrics["ials"] == cpu.metrics["ials"]
    assert fitted_devices.count("cuda") == fitted_devices.count("cpu") > 3


def test_features_give_the_metrics_of_the_cpu():
    ratings, items, users = make_ratings_with_attributes()
    is_new = ratings["item"] % 10 == 0
    cpu, gpu = train_on_both_devices(
        ratings[~is_new], items=items, users=users, test=ratings[is_new], k=8
    )
    assert gpu.metrics["test_rmse"] == pytest.approx(cpu.metrics["test_rmse"], abs=0.01)
    np.testing.assert_allclose(compute_scores(gpu.ranking), compute_scores(cpu.ranking), atol=0.01)


def test_exact_als_without_regularization_interpolates_rows_with_few_ratings():
    settings = {"lambda": 0, "solver.factor_prior": 0, "solver.bias_prior": 0, "split": "none"}
    frame = make_low_rank_ratings(60, 50, density=0.08)
    model = mf_torch.train(frame, solver="als", k=12, device="cuda", ranker="none", **settings)
    residuals = compute_scores(model.factors) + model.factors.mean - to_dense(model.trained)
    assert np.nanmax(np.abs(residuals)) < 0.01


@needs_real_gpu
def test_heavy_tails_train_and_a_huge_step_is_reported():
    frame = make_ratings(SHAPES["synthetic-100k"])
    counts = np.ceil(np.random.default_rng(0).lognormal(1, 2, len(frame)))
    scores = mf_torch.train(frame.assign(rating=counts), device="cuda", missing=[]).metrics
    assert scores["test_rmse"] < 1.05 * scores["test_rmse_of_mean"]
    with pytest.raises(mf_torch.UserError, match="diverged"):
        mf_torch.train(frame, device="cuda", gamma=50)


def test_a_custom_module_trains_and_recommends():
    cpu, gpu = train_on_both_devices(make_low_rank_ratings(), module=Matrix, gamma=0.3, epochs=2)
    assert gpu.metrics["test_rmse"] == pytest.approx(cpu.metrics["test_rmse"], abs=0.001)
    pd.testing.assert_frame_equal(gpu.recommend(7, n=3), cpu.recommend(7, n=3), atol=0.01)


@pytest.mark.parametrize("solver", ["als", "ials"])
def test_autocast_does_not_change_the_weights(solver, gpu):
    settings = {"device": "cuda", "ranker": "none"} | SOLVERS[solver]
    expected = mf_torch.train(make_low_rank_ratings(), **settings)
    backend_type = "cpu" if gpu else "cuda"  # where the tensors really are
    with pytest.MonkeyPatch.context() as patch, torch.autocast(backend_type):
        patch.setattr(
            torch, "autocast", lambda _, **options: torch.amp.autocast(backend_type, **options)
        )
        actual = mf_torch.train(make_low_rank_ratings(), **settings)
    np.testing.assert_allclose(
        compute_scores(actual.factors), compute_scores(expected.factors), atol=1e-4
    )


@pytest.mark.parametrize("blocks", [1, 3, 8])
def test_the_grid_is_that_of_the_cpu(blocks):
    problem = build_solver(make_low_rank_ratings()).problem
    cpu, gpu = (problem.get_grid(blocks, torch.device(name)) for name in ("cpu", "cuda:0"))
    np.testing.assert_equal(gpu.starts, cpu.starts)
    for column, expected in zip(gpu.ratings, cpu.ratings, strict=True):
        assert column.is_cuda and torch.equal(column.cpu(), expected)


@pytest.mark.parametrize("solver", ["sgd", "mse", "softmax"])
def test_streamed_ratings_give_the_same_weights(solver, monkeypatch):
    settings = {"device": "cuda", "ranker": "none"} | SOLVERS[solver]
    resident = mf_torch.train(make_low_rank_ratings(), **settings)
    monkeypatch.setattr(grid, "get_free_gpu_memory", lambda device: 1000)
    monkeypatch.setattr(sgd, "STREAMED_RATINGS", 1000)
    assert_same_weights(resident, mf_torch.train(make_low_rank_ratings(), **settings))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_checkpoint_resumes_on_either_device(solver, working_directory, command, monkeypatch):
    def stop_after_two_epochs(training, run_epochs=Trainer.run_epochs):
        for point in run_epochs(training):
            yield point
            if point["epoch"] == 2:
                raise KeyboardInterrupt

    train = ["train", "data.path=ratings.csv", "checkpoint_seconds=0", "ranker=none"]
    train += [f"{key}={value}" for key, value in SOLVERS[solver].items()]
    command(*train, "device=cuda", "hydra.run.dir=whole")
    expected = mf_torch.load("whole")
    for first, second in [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]:
        run_directory = f"{first}-{second}"
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "run_epochs", stop_after_two_epochs)
            command.fails(*train, f"device={first}", f"hydra.run.dir={run_directory}")
        command("train", f"resume={run_directory}", f"device={second}")
        assert "Epoch 1/" not in command.err and "Epoch 3/" in command.err
        np.testing.assert_allclose(
            compute_scores(mf_torch.load(run_directory).factors),
            compute_scores(expected.factors),
            atol=0.1 if solver == "sgd" else 2e-3,
        )
    assert_same_weights("whole", "cuda-cuda")


def test_a_sweep_resumes_on_another_device(working_directory, command):
    make_low_rank_ratings(300, 200).to_csv(
        "ratings.csv", index=False
    )  # enough for the default grids to differ
    sweep = ["train", "-m", "data.path=ratings.csv", "epochs=1", "ranker=none"]
    command(*sweep, "k=2,3", "device=cuda", "hydra.sweep.dir=sweep")
    command(*sweep, "k=2,3,4", "device=cpu", "hydra.sweep.dir=sweep")
    assert "(done before)" in command.err and read_metrics("sweep/k=4")["status"] == "ok"


@needs_real_gpu
def test_a_sweep_and_torchrun_give_the_model_of_a_single_run(working_directory, command):
    train = ["train", "data.path=ratings.csv", "device=cuda", "validate=true", "ranker=none"]
    command(*train, "k=8", "hydra.run.dir=alone")
    command(*train, "-m", "k=4,8", "hydra.sweep.dir=sweep")
    assert_same_weights("alone", "sweep/k=8")
    run_torchrun(torch.cuda.device_count(), *train, "k=8", "hydra.run.dir=ranks")
    assert_same_weights("alone", "ranks")
    too_many = run_torchrun(torch.cuda.device_count() + 1, *train, fails=True)
    assert "Start one process for each" in too_many.stderr


@pytest.mark.parametrize("solver", ["bayes", "svd"])
def test_a_cpu_solver_puts_its_ranker_on_the_gpu(solver, caplog):
    devices = {}

    def record_device(training, points):
        devices[training.job.is_ranker] = training.solvers[0].model.mean.device.type
        return points

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mf_torch.api.train.show_bar", record_device)
        mf_torch.train(
            make_low_rank_ratings(40, 30), solver=solver, k=4, device="cuda", progress=True
        )
    assert devices == {False: "cpu", True: "cuda"}
    assert f"solver={solver} runs on the CPU, and its ranker on the GPU" in caplog.text
