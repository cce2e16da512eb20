"""Bulk queries with `device`."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mf_torch import UserError
from mf_torch.backends.torch import TorchBackend
from tests.queries.models import build_model, compute_all_scores, make_random_model, to_sparse
from tests.simulated_gpu import needs_real_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize(
    "arguments",
    [
        "recommend --all -n 3",
        "recommend --all --include-seen --min-ratings 10",
        "similar --all",
        "similar --all --user",
        "evaluate -n 5",
    ],
)
def test_cuda_output_matches_cpu(arguments, saved, command, gpu):
    expected = pd.DataFrame(command.rows(*arguments.split()))
    actual = pd.DataFrame(command.rows(*arguments.split(), "--device", "cuda"))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    assert gpu is None or gpu.transferred_bytes > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("recommend 1 --device cuda", "--device needs --all"),
        ("similar 1 --device cuda", "--device needs --all"),
        ("evaluate --device gpu", "cpu, cuda or cuda:INDEX, not 'gpu'"),
        ("evaluate --device cuda:99", "highest GPU index"),
    ],
)
def test_an_unusable_device_is_a_clear_error(arguments, message, saved, command):
    assert message in command.fails(*arguments.split())


def test_a_missing_gpu_is_reported_before_the_stream_starts(model):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="finds no GPU"):
        patch.setattr(torch.cuda, "is_available", lambda: False)
        model.recommend_all(device="cuda")


def test_the_default_device_is_that_of_the_module(model):
    expected = pd.concat(model.recommend_all())
    model.module.cuda()
    assert isinstance(model.select_backend(None), TorchBackend)
    pd.testing.assert_frame_equal(pd.concat(model.recommend_all()), expected, atol=1e-5)


def test_empty_recommendations_fall_back_to_rare_items():
    ratings = np.full((201, 3), np.nan)
    ratings[0, 0] = 5
    ratings[:200, 1] = 4
    ratings[:, 2] = 3
    model = build_model(ratings, items=["rare", "popular", "universal"])
    actual = pd.concat(model.recommend_all(device="cuda"))
    assert actual["item"].value_counts().to_dict() == {"rare": 199, "popular": 1}


@pytest.mark.parametrize("n", [1, 10, 300])
def test_cuda_tie_order_matches_cpu(n):
    item_factors = np.random.default_rng(0).integers(0, 2, (2000, 2))
    tables = {"item_factors": item_factors, "item_bias": np.ones(2000)}
    model = make_random_model(8, 2000, k=2, tables=tables)
    expected, actual = (
        pd.concat(model.recommend_all(n, min_ratings=1, device=name)) for name in ("cpu", "cuda")
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


def test_products_ignore_the_tf32_setting_and_restore_it(model, monkeypatch):
    settings = torch.backends.cuda.matmul
    precisions = []

    def record_precision(*arguments, addmm=torch.addmm):
        precisions.append(settings.fp32_precision)
        return addmm(*arguments)

    monkeypatch.setattr(torch, "addmm", record_precision)
    previous_precision = settings.fp32_precision
    settings.fp32_precision = "tf32"
    try:
        list(model.recommend_all(device="cuda"))
        assert set(precisions) == {"ieee"} and settings.fp32_precision == "tf32"
    finally:
        settings.fp32_precision = previous_precision


@needs_real_gpu
def test_scores_are_exact_under_tf32_and_autocast():
    model = make_random_model(300, 2000, k=128)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            recommendations = pd.concat(model.recommend_all(device="cuda"))
    finally:
        torch.set_float32_matmul_precision("highest")
    users = model.user_index.find(recommendations["user"])
    items = model.catalog.index.find(recommendations["item"])
    np.testing.assert_allclose(
        recommendations["score"], compute_all_scores(model)[users, items], atol=5e-5
    )


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0, 1), st.integers(0, 99))
def test_a_device_matrix_agrees_with_the_dense_one(row_count, column_count, density, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 6, (row_count, column_count))
    values *= rng.random(values.shape) < density
    backend = TorchBackend(torch.device("cuda", 0))
    matrix = backend.to_matrix(to_sparse(np.where(values, values, np.nan)))

    def to_dense(matrix):
        result = np.zeros((matrix.row_count, matrix.column_count))
        for chunk in matrix.iterate_chunks():
            rows, columns, entries = map(backend.to_host, chunk)
            result[rows, columns] = entries
        return result

    rows = rng.integers(0, row_count, 5)
    np.testing.assert_equal(to_dense(matrix.transpose()), values.T)
    np.testing.assert_equal(to_dense(matrix.select_rows(backend.to_device(rows))), values[rows])
    np.testing.assert_equal(to_dense(matrix.select_rows(slice(1, 4))), values[1:4])
    pairs = map(backend.to_device, (rows[:, None], np.arange(-1, column_count)))
    expected = np.pad(values[rows] > 0, [(0, 0), (1, 0)])
    np.testing.assert_equal(backend.to_host(matrix.contains(*pairs)), expected)
