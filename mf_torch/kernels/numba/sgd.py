"""Stochastic gradient descent on the CPU.

For each rating, with e = rating − prediction and the old values on every right-hand side:

    p += gamma (e q / scale − decay_u p)      b_u += gamma (e − bias_decay_u b_u)
    q += gamma (e p / scale − decay_i q)      b_i += gamma (e − bias_decay_i b_i)

Dividing by `scale` is the same as training on standardised ratings, but leaves the model in the
ratings' units. A group's products p·q are all computed before its updates, so that the CPU
can overlap them. A group of 1 is the textbook rule.

Heavy-tailed ratings need a guarded rule. It clips e to ±max_error, and lowers the factors' gamma
for a group until gamma Σ (‖p‖² + ‖q‖²) / scale ≤ 2, past which the steps can overshoot.
"""

from functools import cache

import numpy as np

from mf_torch.kernels.numba.jit import Floats, Ints, Kernel, Longs, compile_kernel
from mf_torch.kernels.numba.vectors import (
    LANES,
    broadcast_scalar,
    fma,
    load,
    prefetch,
    reduce_sum,
    store,
)

_PREFETCH_DISTANCE = 40  # in ratings


@cache
def build_sgd_kernel(width: int, *, guarded: bool) -> Kernel:
    """Return the kernel for rows of `width` floats, with its loops over them unrolled."""

    def update_blocks(
        users: Ints,
        items: Ints,
        values: Floats,
        blocks: Longs,
        p: Floats,
        user_bias: Floats,
        user_decay: Floats,
        q: Floats,
        item_bias: Floats,
        item_decay: Floats,
        gamma: float,
        mean: float,
        scale: float,
        max_error: float,
        group_size: int,
    ) -> None:
        """Train on each block, a (begin, end). Decays are (rows, 2): of factors, and of bias."""
        one = np.float32(1)
        step = np.float32(gamma)
        limit = np.float32(max_error)
        factor_step = step
        error_step = np.float32(gamma / scale)
        residuals = np.empty(group_size, np.float32)
        decay_u = user_decay.reshape(-1)  # one dimension is cheaper to index
        decay_i = item_decay.reshape(-1)
        for begin, end in blocks:
            for group in range(begin, end, group_size):
                # Unsigned indices avoid numba's checks for negative indices.
                first = np.uint64(group)
                size = np.uint64(min(group_size, end - group))
                prefetch_index = np.uint64(min(group + _PREFETCH_DISTANCE, len(values) - int(size)))
                squares = broadcast_scalar(0)
                for slot in range(size):
                    j = first + slot
                    u, i = np.uint32(users[j]), np.uint32(items[j])
                    prefetch_row = np.uint32(users[prefetch_index + slot])
                    products = broadcast_scalar(0)
                    for c in range(0, width, LANES):
                        prefetch(p, 0, prefetch_row * width + c)
                        p_u, q_i = load(p, 0, u * width + c), load(q, 0, i * width + c)
                        products = fma(p_u, q_i, products)
                        if guarded:
                            squares += fma(p_u, p_u, q_i * q_i)
                    residuals[slot] = values[j] - np.float32(mean) - reduce_sum(products)
                if guarded:
                    factor_step = min(step, np.float32(2 * scale) / reduce_sum(squares))
                    error_step = factor_step / np.float32(scale)
                for slot in range(size):
                    j = first + slot
                    u, i = np.uint32(users[j]), np.uint32(items[j])
                    prefetch_row = np.uint32(items[prefetch_index + slot])
                    b_u, b_i = user_bias[u], item_bias[i]
                    e = residuals[slot] - b_u - b_i
                    if guarded:
                        e = min(max(e, -limit), limit)
                    user_bias[u] = fma(step, fma(-decay_u[2 * u + 1], b_u, e), b_u)
                    item_bias[i] = fma(step, fma(-decay_i[2 * i + 1], b_i, e), b_i)
                    scaled_error = broadcast_scalar(error_step * e)
                    shrink_p = broadcast_scalar(fma(-factor_step, decay_u[2 * u], one))
                    shrink_q = broadcast_scalar(fma(-factor_step, decay_i[2 * i], one))
                    for c in range(0, width, LANES):
                        prefetch(q, 0, prefetch_row * width + c)
                        p_u, q_i = load(p, 0, u * width + c), load(q, 0, i * width + c)
                        store(p, 0, u * width + c, fma(shrink_p, p_u, scaled_error * q_i))
                        store(q, 0, i * width + c, fma(scaled_error, p_u, shrink_q * q_i))

    # Under one name, two processes compiling two widths could collide in the disk cache.
    update_blocks.__qualname__ += f"_{width}_{guarded}"
    return compile_kernel()(update_blocks)
