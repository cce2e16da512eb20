"""The exact top n of `query · factors + bias`, without ever storing the scores.

A score is ‖query‖ ‖factors‖ cosine + bias, and three tests of rising cost rule candidates out:

1. A panel of 16 candidates is skipped if even a cosine of 1 would enter no top n of a query group.
2. Their cosines are computed in 16-bit integers, which is twice as fast as in floats.
3. A candidate that might enter a top n, allowing for that rounding, gets its exact score.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mf_torch.kernels.numba.jit import Floats, Ints, Longs, compile_kernel, has_avx512
from mf_torch.kernels.numba.vectors import (
    LANES,
    add_pair_products,
    broadcast_scalar,
    convert_to_floats,
    find_first_lane,
    fma,
    load,
    mask_lanes_above,
    pad_length,
    reduce_sum,
    store,
)

GROUP = 12 if has_avx512() else 6  # queries, whose sums fill twelve registers
_MIN_PENDING = 16  # candidates whose exact scores are computed together
_TILE_FLOATS = 2**15  # of panels, which stay in the cache while all queries are scored
_QUANTIZATION_SCALE = 32_000  # the norm of a unit vector quantized to int16


class Vectors(NamedTuple):
    exact: Floats  # padded
    lengths: Floats
    directions: Floats  # each float's bits are two int16

    @classmethod
    def quantize(cls, table: Floats) -> Self:
        """Add rows of zeros, up to whole groups."""
        count, k = table.shape
        exact = np.zeros((count + -count % GROUP, pad_length(k)), np.float32)
        exact[:count, :k] = table
        return cls(exact, *_quantize_rows(exact, np.arange(count), k, GROUP))


class Panels(NamedTuple):
    items: Ints  # the item in each lane
    exact: Floats  # a padded row for each item
    directions: Floats  # a row for each panel: all its first pairs, then all its second, ...
    lengths: Floats  # (panels, 16)
    bias: Floats  # (panels, 16); minus infinity in a lane that is padding

    @classmethod
    def pack(cls, factors: Floats, bias: Floats, query_length: float) -> Self:
        """Pack the items whose bias is finite, by descending upper bound on their score."""
        order = np.argsort(-(query_length * compute_norms(factors) + bias), kind="stable")
        order = order[: np.count_nonzero(bias > -np.inf)]
        k = factors.shape[1]
        exact = np.pad(factors, [(0, 0), (0, -k % LANES)]) if k % LANES else factors
        exact = np.require(exact, np.float32, ["C", "W"])  # most tables need no copy
        lengths, directions = _quantize_rows(exact, order, k, LANES)
        items = np.pad(order, (0, len(lengths) - len(order))).astype(np.int32)
        bias = bias[items]
        count = len(items) // LANES
        pairs = directions.shape[1]
        bias[len(order) :] = -np.inf
        transposed = directions.reshape(count, LANES * pairs)
        for part in np.array_split(transposed, 1 + count // 256):  # in place, to save memory
            part[:] = part.reshape(len(part), LANES, pairs).swapaxes(1, 2).reshape(part.shape)
        lengths = lengths.reshape(count, LANES)
        return cls(items, exact, transposed, lengths, bias.reshape(count, LANES))


def compute_norms(rows: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _quantize_rows(table: Floats, rows: Longs, k: int, multiple: int) -> tuple[Floats, Floats]:
    """Return the norms and quantized directions of `rows`, zero-padded to `multiple` rows."""
    lengths = np.zeros(len(rows) + -len(rows) % multiple, np.float32)
    directions = np.zeros((len(lengths), k + k % 2), np.int16)
    _write_quantized_rows(table, rows, lengths, directions)
    return lengths, directions.view(np.float32)


@compile_kernel()
def _write_quantized_rows(
    table: Floats, rows: Longs, lengths: Floats, directions: NDArray[np.int16]
) -> None:
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        squares = 0.0
        for d in range(np.uint64(directions.shape[1])):
            squares += np.float64(table[row, d]) ** 2
        lengths[index] = np.sqrt(squares)
        scale = _QUANTIZATION_SCALE / max(np.sqrt(squares), 1e-300)
        for d in range(np.uint64(directions.shape[1])):
            directions[index, d] = np.int16(np.rint(table[row, d] * scale))


@compile_kernel()
def fill_lists(
    panels: Panels, queries: Vectors, starts: Longs, excluded: Ints, items: Ints, scores: Floats
) -> None:
    """Keep each query's top n in its rows of `items` and `scores`, as a min-heap.

    The queries fill whole groups. For each row s of `starts`, query q never gets one of the sorted
    items `excluded[s[q]:s[q + 1]]`.
    """
    # Rounding moves each of k coordinates of two directions by up to a half. Floats add a little.
    margin = np.float32(np.sqrt(queries.exact.shape[1]) / _QUANTIZATION_SCALE + 1e-4)
    tile = 1 + _TILE_FLOATS // (1 + panels.directions.shape[1])
    products = np.empty((GROUP, LANES), np.float32)
    capacity = _MIN_PENDING + GROUP * LANES
    pending = np.empty((capacity, 2), np.uint64)
    exact = np.empty(capacity, np.float32)
    count = 0
    for first in range(0, len(panels.bias), tile):
        for group in range(0, len(queries.lengths), GROUP):
            begin = np.uint64(group)
            end = np.uint64(group + GROUP)
            for panel in range(np.uint64(first), np.uint64(min(first + tile, len(panels.bias)))):
                bias = load(panels.bias, panel, 0)
                lengths = load(panels.lengths, panel, 0)
                for q in range(begin, end):
                    max_length = broadcast_scalar(queries.lengths[q] * (np.float32(1) + margin))
                    bounds = fma(max_length, lengths, bias)
                    if mask_lanes_above(bounds, broadcast_scalar(scores[q, 0])):
                        break
                else:
                    continue
                _multiply_panel(queries.directions, begin, panels.directions, panel, products)
                for q in range(begin, end):
                    sums = convert_to_floats(load(products, q - begin, 0))
                    inverse_scale = broadcast_scalar(1 / _QUANTIZATION_SCALE**2)
                    cosines = fma(sums, inverse_scale, broadcast_scalar(margin))
                    bounds = fma(cosines * broadcast_scalar(queries.lengths[q]), lengths, bias)
                    lanes = mask_lanes_above(bounds, broadcast_scalar(scores[q, 0]))
                    while lanes:
                        pending[count, 0] = q
                        pending[count, 1] = np.int64(panel) * LANES + find_first_lane(lanes)
                        lanes &= lanes - 1
                        count += 1
                if count >= _MIN_PENDING:
                    _score_pending(
                        panels, queries, pending, count, exact, starts, excluded, items, scores
                    )
                    count = 0
    _score_pending(panels, queries, pending, count, exact, starts, excluded, items, scores)


@compile_kernel(inline=True)
def _multiply_panel(
    queries: Floats, q: np.uint64, directions: Floats, panel: int, out: Floats
) -> None:
    """Write the integer products of a group of queries, from row q, with the items of a panel."""
    zero = broadcast_scalar(0)
    first = second = zero, zero, zero, zero, zero, zero
    for d in range(np.uint64(queries.shape[1])):
        lanes = load(directions, panel, d * np.uint64(LANES))
        first = _accumulate_six_queries(queries, q, d, lanes, first)
        if GROUP > 6:
            second = _accumulate_six_queries(queries, q + np.uint64(6), d, lanes, second)
    for slot in range(6):
        store(out, slot, 0, first[slot])
        if GROUP > 6:
            store(out, slot + 6, 0, second[slot])


@compile_kernel(inline=True)
def _accumulate_six_queries(
    queries: Floats, q: np.uint64, d: np.uint64, lanes: Any, sums: Any
) -> Any:
    return (
        add_pair_products(broadcast_scalar(queries[q, d]), lanes, sums[0]),
        add_pair_products(broadcast_scalar(queries[q + np.uint64(1), d]), lanes, sums[1]),
        add_pair_products(broadcast_scalar(queries[q + np.uint64(2), d]), lanes, sums[2]),
        add_pair_products(broadcast_scalar(queries[q + np.uint64(3), d]), lanes, sums[3]),
        add_pair_products(broadcast_scalar(queries[q + np.uint64(4), d]), lanes, sums[4]),
        add_pair_products(broadcast_scalar(queries[q + np.uint64(5), d]), lanes, sums[5]),
    )


@compile_kernel(inline=True)
def _score_pending(
    panels: Panels,
    queries: Vectors,
    pending: NDArray[np.uint64],
    count: int,
    exact: Floats,
    starts: Longs,
    excluded: Ints,
    items: Ints,
    scores: Floats,
) -> None:
    """Score `count` pairs of a query and a row of the panels, and update the heaps."""
    # The scores come first, with no branch between them, so that their cache misses overlap.
    for index in range(np.uint64(count)):
        q = pending[index, 0]
        row = pending[index, 1]
        panel, lane = divmod(row, np.uint64(LANES))
        product = _compute_exact_product(queries.exact, q, panels.exact, panels.items[row])
        exact[index] = product + panels.bias[panel, lane]
    for index in range(np.uint64(count)):
        q = pending[index, 0]
        item = panels.items[pending[index, 1]]
        if exact[index] > scores[q, 0] and not _is_excluded(starts, excluded, q, item):
            _replace_heap_root(items, scores, q, item, exact[index])


@compile_kernel(inline=True)
def _compute_exact_product(
    queries: Floats, q: np.uint64, candidates: Floats, row: int
) -> np.float32:
    sums = broadcast_scalar(0)
    for c in range(0, queries.shape[1], LANES):
        sums = fma(load(queries, q, c), load(candidates, row, c), sums)
    return reduce_sum(sums)


@compile_kernel(inline=True)
def _is_excluded(starts: Longs, excluded: Ints, q: np.uint64, item: int) -> bool:
    for part in range(len(starts)):
        low = starts[part, q]
        count = starts[part, q + np.uint64(1)] - low
        while count > 1:  # a binary search with no branch to mispredict
            half = count >> 1
            low += half * (excluded[np.uint64(low + half)] <= item)
            count -= half
        if count and excluded[np.uint64(low)] == item:
            return True
    return False


@compile_kernel(inline=True)
def _replace_heap_root(items: Ints, scores: Floats, q: np.uint64, item: int, score: float) -> None:
    parent = 0
    child = 1
    n = scores.shape[1]
    while child < n:
        if child + 1 < n and scores[q, child + 1] < scores[q, child]:
            child += 1
        if scores[q, child] >= score:
            break
        items[q, parent] = items[q, child]
        scores[q, parent] = scores[q, child]
        parent = child
        child = 2 * child + 1
    items[q, parent] = item
    scores[q, parent] = score
