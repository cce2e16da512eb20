"""Sorting ratings by user or by item."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Floats, Integers, Rows
from mf_torch.data.csr import CSRMatrix, count_indices, partition_rows
from mf_torch.kernels.numba.sorting import scatter, sort_by_item
from mf_torch.parallel import threads

_MIN_CHUNK_SIZE = 2**16  # ratings; small enough for the CPU cache


def group_by_key_order(
    groups: Rows, order: Rows, first: NDArray[Any], second: NDArray[Any]
) -> tuple[Integers, NDArray[Any], NDArray[Any]]:
    """Stably sort two arrays of 32-bit numbers by `groups`, with the groups in `order`.

    Returns the start offset of each group, and the sorted arrays.
    """
    chunks = threads.partition_range(len(groups))
    counts = np.array(
        threads.map_parallel(lambda chunk: count_indices(groups[chunk], len(order)), chunks)
    )
    starts = np.concatenate([[0], counts.sum(0)[order].cumsum()])
    cursors = counts.cumsum(0) - counts  # within a group, chunks keep their order
    cursors[:, order] += starts[:-1]
    outputs = np.empty_like(first), np.empty_like(second)

    def scatter_chunk(index: int) -> None:
        chunk = chunks[index]
        arrays = (first[chunk], second[chunk], *outputs)
        scatter(groups[chunk], cursors[index], *(array.view(np.int32) for array in arrays))

    threads.map_parallel(scatter_chunk, range(len(chunks)))
    return starts, *outputs


def sort_rows(
    starts: Integers, items: Rows, positions: Rows, order: Rows, values: Floats
) -> Floats:
    """Renumber `items` by `order`, and stably sort each user's row by item, in place.

    Returns `values` at the sorted positions.
    """
    rows = order.argsort().astype(np.int32)
    sorted_values = np.empty_like(values)
    chunk_size = max(_MIN_CHUNK_SIZE, 2 * len(order))  # each chunk allocates a count per item

    def sort_chunk(users: slice) -> None:
        row_starts = starts[users.start : users.stop + 1]
        sort_by_item(row_starts, items, positions, rows, values, sorted_values)

    threads.map_parallel(sort_chunk, partition_rows(starts, chunk_size), work=len(items))
    return sorted_values


def transpose(ratings: CSRMatrix) -> CSRMatrix:
    """Return the items × users matrix."""
    items = np.arange(ratings.column_count, dtype=np.int32)
    by_item = group_by_key_order(ratings.indices, items, ratings.expand_rows(), ratings.data)
    return CSRMatrix(*by_item, ratings.row_count)
