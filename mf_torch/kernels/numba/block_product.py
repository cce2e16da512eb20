"""A sparse matrix times a block of eight vectors of doubles, which costs little more than one."""

import numpy as np

from mf_torch.kernels.numba.jit import Doubles, Floats, Ints, Longs, compile_kernel
from mf_torch.kernels.numba.vectors import (
    LANES,
    broadcast_scalar,
    fma_doubles,
    load,
    prefetch,
    store,
)

BLOCK = LANES // 2

_ONE = np.uint64(1)
_TWO = np.uint64(2)
_PREFETCH_DISTANCE = np.uint64(32)  # in matrix entries
_ROWS_IN_CACHE = 2**14


@compile_kernel()
def multiply_block(
    starts: Longs,
    columns: Ints,
    values: Floats,
    x: Doubles,
    left: Doubles,
    right: Doubles,
    out: Doubles,
) -> None:
    """Set `out` to A X − left ⊗ right. A is in CSR form, and `right` has one row."""
    last = np.uint64(len(columns) - 1)
    for row in range(len(out)):
        j = np.uint64(starts[row])
        end = np.uint64(starts[row + 1])
        # Two accumulators halve the dependency chain.
        even = fma_doubles(-left[row], load(right, 0, 0), broadcast_scalar(0))
        odd = broadcast_scalar(0)
        while j + _ONE < end:
            if len(x) > _ROWS_IN_CACHE:
                prefetch(x, np.uint32(columns[min(j + _PREFETCH_DISTANCE, last)]), 0)
                prefetch(x, np.uint32(columns[min(j + _PREFETCH_DISTANCE + _ONE, last)]), 0)
            even = fma_doubles(values[j], load(x, np.uint32(columns[j]), 0), even)
            odd = fma_doubles(values[j + _ONE], load(x, np.uint32(columns[j + _ONE]), 0), odd)
            j += _TWO
        if j < end:
            even = fma_doubles(values[j], load(x, np.uint32(columns[j]), 0), even)
        store(out, row, 0, fma_doubles(1, even, odd))
