"""The predictions for many pairs, without gathering their rows into copies."""

import numpy as np

from mf_torch.kernels.numba.jit import Floats, Ints, compile_kernel
from mf_torch.kernels.numba.vectors import LANES, broadcast_scalar, fma, load, prefetch, reduce_sum

_PREFETCH_DISTANCE = 16  # in pairs


@compile_kernel()
def predict_pairs(
    users: Ints,
    items: Ints,
    p: Floats,
    user_bias: Floats,
    q: Floats,
    item_bias: Floats,
    mean: float,
    out: Floats,
) -> None:
    """Write each pair's prediction. A row outside its table adds nothing.

    The factors of a row must be contiguous in memory.
    """
    k = p.shape[1]
    vectorized_width = k - k % LANES
    for j in range(len(out)):
        u, i = np.uint32(users[j]), np.uint32(items[j])
        prediction = np.float32(mean)
        if u < len(p):
            prediction += user_bias[u]
        if i < len(q):
            prediction += item_bias[i]
        if u < len(p) and i < len(q):
            prefetch_index = np.uint64(min(j + _PREFETCH_DISTANCE, len(out) - 1))
            products = broadcast_scalar(0)
            for c in range(0, vectorized_width, LANES):
                prefetch(p, users[prefetch_index], c)
                prefetch(q, items[prefetch_index], c)
                products = fma(load(p, u, c), load(q, i, c), products)
            prediction += reduce_sum(products)
            for c in range(vectorized_width, k):
                prediction = fma(p[u, np.uint64(c)], q[i, np.uint64(c)], prediction)
        out[j] = prediction
