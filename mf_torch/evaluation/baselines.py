"""The baseline for rating prediction: a global mean and biases, with no factors."""

import numpy as np
from numpy.typing import NDArray

from mf_torch.backends.base import Backend
from mf_torch.backends.cpu import CPU
from mf_torch.data.csr import CSRMatrix
from mf_torch.scoring.factors import Factors

_ITERATION_COUNT = 5


def fit_bias_baseline(ratings: CSRMatrix, scale: tuple[float, float], backend: Backend) -> Factors:
    """Fit the mean and biases from scratch, since a model's biases depend on its factors."""
    ratings = ratings.clip_data(*scale)
    mean = float(ratings.data.mean(dtype=np.float64))
    biases = fit_biases(ratings, mean, prior=3, backend=backend)  # the solvers' default prior
    return Factors.from_biases(*biases, mean)


def fit_biases(
    ratings: CSRMatrix, mean: float, *, prior: float, backend: Backend = CPU
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the users' and the items' biases, each shrunk as if by `prior` ratings of `mean`."""
    bincount = backend.xp.bincount
    matrix = backend.to_matrix(ratings)
    user_divisors, item_divisors = (
        backend.to_device(np.maximum(counts, 1) + np.float64(prior))
        for counts in (ratings.row_counts, ratings.column_counts)
    )
    user_bias, item_bias = map(backend.xp.zeros_like, (user_divisors, item_divisors))
    for _ in range(_ITERATION_COUNT):
        item_bias[:] = 0
        for users, items, values in matrix.iterate_chunks():
            item_bias += bincount(items, values - mean - user_bias[users], ratings.column_count)
        item_bias /= item_divisors
        user_bias[:] = 0
        for users, items, values in matrix.iterate_chunks():
            user_bias += bincount(users, values - mean - item_bias[items], ratings.row_count)
        user_bias /= user_divisors
    return backend.to_host(user_bias), backend.to_host(item_bias)
