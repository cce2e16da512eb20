"""Dense products that are bit-identical for any number of threads.

BLAS partitions a product differently for each thread count. So BLAS is limited to one thread, and
the rows are split into fixed chunks for `threads.map_parallel`.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from mf_torch.arrays import Floats, Rows
from mf_torch.kernels.numba.vectors import LANES, pad_length
from mf_torch.parallel import threads

T = TypeVar("T")

_CHUNK_FLOATS = 2**18  # fits in the CPU cache
_GROUP_COUNT = 16  # each group of chunks accumulates one partial Gram matrix

_lock = threading.Lock()
_blas_limit = ExitStack()
_active_callers: list[None] = []


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, until the last concurrent caller exits."""
    with _lock:
        if not _active_callers:
            _blas_limit.enter_context(
                _get_controller(len(sys.modules)).limit(limits=1, user_api="blas")
            )
        _active_callers.append(None)
    try:
        yield
    finally:
        with _lock:
            _active_callers.pop()
            if not _active_callers:
                _blas_limit.close()


def allocate_padded(row_count: int, column_count: int) -> Floats:
    """Return zeros whose rows are padded to whole vectors, and start on cache lines.

    numpy requests huge pages from Linux and torch does not, which matters for random row access.
    """
    size = row_count * pad_length(column_count)
    memory = np.zeros(size + LANES, np.float32)
    start = -(memory.ctypes.data // memory.itemsize) % LANES
    return memory[start : start + size].reshape(row_count, pad_length(column_count))


def pad_table(table: Floats) -> Floats:
    """Return a copy of `table` with padded rows."""
    copy = allocate_padded(*table.shape)
    copy[:, : table.shape[1]] = table
    return copy


def compute_gram(table: Floats, rows: Rows) -> NDArray[np.float64]:
    """Return `table[rows].T @ table[rows]`."""
    chunks = _split_rows(table, rows)

    def sum_group(group: int) -> NDArray[np.float64]:
        total = np.zeros((table.shape[1],) * 2)
        for chunk in map(table.__getitem__, chunks[group::_GROUP_COUNT]):
            total += chunk.T @ chunk
        return total

    return np.sum(threads.map_parallel(sum_group, range(min(_GROUP_COUNT, len(chunks)))), axis=0)


def rotate_rows(table: Floats, rows: Rows, axes: Floats) -> None:
    """Set `table[rows]` to `table[rows] @ axes`."""

    def rotate_chunk(chunk: Rows) -> None:
        table[chunk] = table[chunk] @ axes

    threads.map_parallel(rotate_chunk, _split_rows(table, rows))


def map_row_chunks(function: Callable[[slice], T], table: Floats) -> list[T]:
    """Call `function` in parallel on slices of `table`'s rows that fit in the CPU cache."""
    size = max(1, _CHUNK_FLOATS // 4 // table.shape[1])
    chunks = [slice(start, start + size) for start in range(0, len(table), size)]
    return threads.map_parallel(function, chunks, work=table.size // 4)


def _split_rows(table: Floats, rows: Rows) -> list[Rows]:
    size = max(_CHUNK_FLOATS // table.shape[1], 2 * table.shape[1])
    return np.split(rows, range(size, len(rows), size))


@lru_cache(maxsize=1)
def _get_controller(module_count: int) -> ThreadpoolController:
    """Finding BLAS libraries is slow, so repeat it only when `module_count` shows an import."""
    return ThreadpoolController()
