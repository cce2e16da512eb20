import random

import numba
import numpy as np
import pyarrow as pa
import pytest
import torch
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from torch import nn

import mf_torch
from tests.planted import assert_same_weights, make_low_rank_ratings, read_metrics


class Towers(nn.Module):
    def __init__(self, num_users, num_items):
        super().__init__()
        self.users = nn.Embedding(num_users, 4)
        self.items = nn.Embedding(num_items, 4)
        self.head = nn.Sequential(nn.Dropout(0.01), nn.Linear(4, 1))

    def forward(self, users, items):
        return 3 + self.head(self.users(users) * self.items(items))


def get_global_state():
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        torch.get_rng_state().tolist(),
    )
    counts = numba.get_num_threads(), torch.get_num_threads(), pa.cpu_count()
    return generators, counts, GlobalHydra.instance().is_initialized()


@pytest.mark.parametrize(
    "options", [{}, {"solver": "bayes"}, {"solver": "autograd"}, {"module": Towers}]
)
def test_training_preserves_global_state(options, working_directory):
    before = get_global_state()
    mf_torch.train(make_low_rank_ratings(), epochs=1, threads=1, **options)
    assert get_global_state() == before
    assert [path.name for path in working_directory.iterdir()] == ["ratings.csv"]


def test_training_works_inside_hydra_and_no_grad(tmp_path):
    with initialize_config_dir(str(tmp_path), version_base=None), torch.no_grad():
        model = mf_torch.train(
            make_low_rank_ratings(), solver="autograd", split="per_user", epochs=2
        )
    assert model.history["train_rmse"].is_monotonic_decreasing


def test_run_is_written_to_the_output_directory(working_directory):
    model = mf_torch.train("ratings.csv", epochs=2, folder="run")
    assert_same_weights(model, "run")
    assert read_metrics("run") == model.metrics


def test_keywords_are_checked_and_may_be_numpy_numbers():
    frame = make_low_rank_ratings().rename(columns={"user": "a", "item": "b"})
    model = mf_torch.train(
        frame, columns={"user": "a", "item": 1}, k=np.int64(3), gamma=np.float32(0.04)
    )
    assert model.module.k == 3
    with pytest.raises(mf_torch.UserError, match="Did you mean epochs"):
        mf_torch.train(make_low_rank_ratings(), epoch=3)
    with pytest.raises(mf_torch.UserError, match="no use for lambda"):
        mf_torch.train(make_low_rank_ratings(), solver="bayes", lambda_=0.1)


def test_custom_module_reports_history_and_metrics():
    result, repeated = (
        mf_torch.train(make_low_rank_ratings(), module=Towers, gamma=0.3, lambda_=0.002)
        for _ in range(2)
    )
    assert isinstance(result.module, Towers) and len(result.history) == 20
    assert result.metrics["test_rmse"] < 0.7 * result.metrics["test_rmse_of_mean"]
    assert_same_weights(result, repeated)
    assert sorted(result.user_ids, key=int) == [str(user) for user in range(150)]


def test_kfold_with_a_module_instance_does_not_leak_validation_ratings():
    noise = make_low_rank_ratings(30, 20).assign(
        rating=lambda f: np.random.default_rng(0).normal(3, 1, len(f))
    )
    column_major_factors = (torch.ones(32, rows).normal_(0, 0.1).T for rows in (30, 20))
    module = mf_torch.MatrixFactorization.without_biases(*column_major_factors, mean=3.0)
    scores = mf_torch.train(noise, module=module, split="kfold", gamma=0.2, lambda_=0).metrics
    assert scores["train_rmse"] < 0.2 and scores["valid_rmse"] > 0.9


@pytest.mark.parametrize("solver", ["sgd", "bayes", "svd", "autograd"])
def test_torchs_default_dtype_changes_nothing(solver, tmp_path):
    settings = {"solver": solver, "k": 3} | ({} if solver == "svd" else {"epochs": 2})
    expected = mf_torch.train(make_low_rank_ratings(), **settings)
    torch.set_default_dtype(torch.float64)
    try:
        mf_torch.train(make_low_rank_ratings(), **settings, folder=tmp_path / "run")
        assert mf_torch.load(tmp_path / "run").recommend(1).equals(expected.recommend(1))
    finally:
        torch.set_default_dtype(torch.float32)


def test_custom_module_does_not_reseed_unused_gpus(monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    mf_torch.train(make_low_rank_ratings(), module=Towers, epochs=1, device="cpu")
    assert not seeded
