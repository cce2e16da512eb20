"""One pass over the coefficients of a sparse linear model with many outputs, a feature at a time.

Row r is x_r = Σ a_rf y_f + residual_r, summed over its features f. In dimension d the residuals
have the precision lambda_d, and the y of a group g of features the precision beta_gd. With noise
this is Gibbs sampling, and with none it is coordinate descent for a ridge regression.
"""

import numpy as np

from mf_torch.kernels.numba.jit import Floats, Ints, Longs, compile_kernel
from mf_torch.kernels.numba.vectors import LANES, broadcast_scalar, fma, load, prefetch, sqrt, store

_PREFETCH_DISTANCE = np.uint64(16)  # in matrix entries


@compile_kernel()
def pass_over_features(
    starts: Longs,
    rows: Ints,
    a: Floats,
    groups: Ints,
    lambda_: Floats,
    beta: Floats,
    noise: Floats,
    y: Floats,
    residuals: Floats,
) -> None:
    """Sample each y_f conditional on the others, and update `residuals`.

    Feature f has the values `a[starts[f]:starts[f + 1]]`, in those `rows`. `noise` has a padded row
    for each feature, or one for all.
    """
    size = len(lambda_)
    last = np.uint64(max(len(rows) - 1, 0))
    change = np.zeros((1, y.shape[1]), np.float32)
    lambdas = np.zeros((1, y.shape[1]), np.float32)
    betas = np.ones((len(beta), y.shape[1]), np.float32)  # in the padding, y then stays 0
    for d in range(size):
        lambdas[0, d] = lambda_[d]
        for g in range(len(beta)):
            betas[g, d] = beta[g, d]
    for f in range(len(y)):
        begin = np.uint64(starts[f])
        end = np.uint64(starts[f + 1])
        if begin == end:
            continue
        squares = np.float32(0)
        group = np.uint32(groups[f])
        noise_row = min(f, len(noise) - 1)
        for j in range(begin, end):
            squares += a[j] * a[j]
        for c in range(0, y.shape[1], LANES):
            sums = broadcast_scalar(0)
            for j in range(begin, end):
                prefetch(residuals, rows[min(j + _PREFETCH_DISTANCE, last)], c)
                sums = fma(broadcast_scalar(a[j]), load(residuals, rows[j], c), sums)
            old = load(y, f, c)
            lambda_vector = load(lambdas, 0, c)
            precision = lambda_vector * broadcast_scalar(squares) + load(betas, group, c)
            mean = lambda_vector * (sums + broadcast_scalar(squares) * old) / precision
            sample = mean + load(noise, noise_row, c) / sqrt(precision)
            store(change, 0, c, sample - old)
            store(y, f, c, sample)
        for j in range(begin, end):
            row = rows[j]
            weight = broadcast_scalar(-a[j])
            for c in range(0, y.shape[1], LANES):
                prefetch(residuals, rows[min(j + _PREFETCH_DISTANCE, end - np.uint64(1))], c)
                updated = fma(weight, load(change, 0, c), load(residuals, row, c))
                store(residuals, row, c, updated)


@compile_kernel()
def add_products(starts: Longs, features: Ints, a: Floats, y: Floats, out: Floats) -> None:
    """Add Σ a_rf y_f to each row of `out`. Row r has `features[starts[r]:starts[r + 1]]`."""
    for row in range(len(out)):
        for j in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            for c in range(0, y.shape[1], LANES):
                sums = fma(broadcast_scalar(a[j]), load(y, features[j], c), load(out, row, c))
                store(out, row, c, sums)
