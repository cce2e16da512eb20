"""Sums over padded tables in one pass. numpy takes several, and is slow on rows this short."""

import numpy as np
from numpy.typing import NDArray

from mf_torch.kernels.numba.jit import Floats, compile_kernel
from mf_torch.kernels.numba.vectors import LANES, broadcast_scalar, fma, load, store


@compile_kernel()
def combine_tables(
    tables: tuple[Floats, ...],
    weights: Floats,
    shift: Floats,
    mask: NDArray[np.bool_],
    out: Floats,
) -> None:
    """Set `out` to `shift[0] + Σ weights[t] tables[t]` in the rows of `mask`, and 0 elsewhere."""
    for row in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            sums = load(shift, 0, c)
            for t in range(len(tables)):
                sums = fma(broadcast_scalar(weights[t]), load(tables[t], row, c), sums)
            store(out, row, c, sums * broadcast_scalar(mask[row]))


@compile_kernel()
def sum_moments(table: Floats) -> Floats:
    """Return the sum of the rows, and the sum of their squares."""
    sums = np.zeros((2, table.shape[1]), np.float32)
    for row in range(len(table)):
        for c in range(0, table.shape[1], LANES):
            vector = load(table, row, c)
            store(sums, 0, c, vector + load(sums, 0, c))
            store(sums, 1, c, fma(vector, vector, load(sums, 1, c)))
    return sums
