"""Counting sorts and filters of ratings, in linear time."""

import numpy as np
from numpy.typing import NDArray

from mf_torch.kernels.numba.jit import Floats, Ints, Longs, compile_kernel


@compile_kernel()
def scatter(
    groups: Ints, cursors: Longs, first: Ints, second: Ints, first_out: Ints, second_out: Ints
) -> None:
    """Append each `first[j]` and `second[j]` at the cursor of their group: a counting sort."""
    for j in range(len(groups)):
        group = np.uint32(groups[j])
        index = np.uint64(cursors[group])
        cursors[group] += 1
        first_out[index] = first[j]
        second_out[index] = second[j]


@compile_kernel()
def sort_by_item(
    starts: Longs, items: Ints, positions: Ints, rows: Ints, values: Floats, values_out: Floats
) -> None:
    """Sort some users' ratings by `rows[item]`: a counting sort by that, then one by user."""
    cursors = np.zeros(len(rows) + 1, np.uint32)
    for j in range(np.uint64(starts[0]), np.uint64(starts[-1])):
        items[j] = rows[np.uint32(items[j])]
        cursors[np.uint32(items[j] + 1)] += 1
    for row in range(len(rows)):
        cursors[row + 1] += cursors[row]
    by_item = np.empty((cursors[-1], 3), np.int32)
    ends = np.empty(len(starts), np.uint64)
    for user in range(len(starts) - 1):
        ends[user] = starts[user]
        for j in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            index = cursors[np.uint32(items[j])]
            cursors[np.uint32(items[j])] += 1
            by_item[index, 0] = user
            by_item[index, 1] = items[j]
            by_item[index, 2] = positions[j]
    for index in range(len(by_item)):
        j = ends[np.uint32(by_item[index, 0])]
        ends[np.uint32(by_item[index, 0])] += np.uint64(1)
        items[j] = by_item[index, 1]
        positions[j] = by_item[index, 2]
    for j in range(np.uint64(starts[0]), np.uint64(starts[-1])):
        values_out[j] = values[np.uint32(positions[j])]


@compile_kernel()
def compress(
    starts: Longs,
    items: Ints,
    values: Floats,
    keep: NDArray[np.bool_],
    starts_out: Longs,
    items_out: Ints,
    values_out: Floats,
) -> None:
    """Copy the entries of a CSR matrix where `keep` is true. The outputs need one extra element."""
    index = np.uint64(0)
    for user in range(len(starts) - 1):
        starts_out[user] = index
        for j in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            items_out[index] = items[j]
            values_out[index] = values[j]
            index += np.uint64(keep[j])  # a branch here would be mispredicted
    starts_out[-1] = index


@compile_kernel()
def scatter_to_blocks(
    starts: Longs,
    items: Ints,
    values: Floats,
    first_user: int,
    last_user: int,
    item_blocks: Ints,
    cursors: Longs,
    users_out: Ints,
    items_out: Ints,
    values_out: Floats,
) -> None:
    """Append the ratings of a range of users at the cursors of their items' blocks."""
    for user in range(first_user, last_user):
        for j in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            block = np.uint32(item_blocks[np.uint32(items[j])])
            index = np.uint64(cursors[block])
            cursors[block] += 1
            users_out[index] = user
            items_out[index] = items[j]
            values_out[index] = values[j]
