import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mf_torch
from mf_torch.data.outliers import find_scale
from tests.planted import make_low_rank_ratings

RNG = np.random.default_rng(0)
STARS = [1, 2, 3, 3, 4, 4, 4, 5, 5, 5]


def infer_scale(values):
    return find_scale(np.array(values, np.float32))


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (STARS * 6 + [55], (1, 5)),
        (STARS * 1000 + [7], (1, 5)),
        (STARS * 1000 + [-1, 45, 45, 55, 999], (1, 5)),
        ([0, 1] * 500 + [55], (0, 1)),
        ([*np.linspace(-10, 10, 5000), 99], (-10, 10)),
    ],
)
def test_scale_excludes_outliers(values, scale):
    assert infer_scale(values) == scale


@pytest.mark.parametrize(
    "values",
    [
        [4],
        [4] * 5000,
        [1] * 5000 + [2],
        [1, 200, 1, 650, 1, 400],
        [4, 5] * 50 + [1],
        STARS * 1000 + [0],
        STARS * 1000 + [50] * 100,
        RNG.normal(size=10_000),
        RNG.poisson(3, 10_000),
        np.ceil(RNG.lognormal(1, 2, 10_000)),
    ],
)
def test_scale_includes_rare_values_and_long_tails(values):
    assert infer_scale(values) == (np.float32(min(values)), np.float32(max(values)))


@given(st.lists(st.integers(-5, 5) | st.integers(-(10**6), 10**6), min_size=20, max_size=300))
def test_outliers_are_rare_and_clipping_removes_them(values):
    low, high = infer_scale(values)
    assert sum(value > high for value in values) <= len(values) // 20
    assert infer_scale(np.clip(values, low, high)) == (low, high) == infer_scale(values[::-1])


def test_ranking_sweep_has_valid_metrics_with_an_outlier(working_directory, command):
    frame = make_low_rank_ratings().assign(rating=lambda frame: frame["rating"].round().clip(1, 5))
    frame.loc[0, "rating"] = 55
    frame.to_csv("ratings.csv", index=False)
    command("train", "-m", "data.path=ratings.csv", "solver=ials", "k=2,8", "split=none")
    (sweep,) = working_directory.glob("outputs/*")
    model = mf_torch.load(sweep)
    assert model.trained.data.max() == 55 and model.scale == (1, 5)
    assert model.metrics["valid_ndcg"] > 0 and "Stray training ratings" in command.err


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_ratings_whose_squares_exceed_float32_range_are_rejected(unit):
    with pytest.raises(mf_torch.UserError, match="another unit"):
        mf_torch.train(make_low_rank_ratings().assign(rating=lambda frame: frame["rating"] * unit))


def test_scale_includes_outlier_when_detection_is_disabled():
    frame = make_low_rank_ratings().assign(rating=lambda frame: frame["rating"].round().clip(1, 5))
    frame.loc[0, "rating"] = 55
    model = mf_torch.train(frame, epochs=1, split="none", **{"data.detect_strays": False})
    assert model.scale == (1, 55)
