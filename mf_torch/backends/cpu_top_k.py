"""Exact top-k on the CPU: a numpy product for a few queries, and a numba kernel for many."""

from collections.abc import Sequence

import numpy as np

from mf_torch.arrays import Floats
from mf_torch.backends.base import Search, TopK, Weights
from mf_torch.data.csr import CSRMatrix


def create_numpy_search(factors: Weights, penalty: Floats) -> Search:
    def search(queries: Floats, n: int, excluded: Sequence[CSRMatrix]) -> TopK:
        scores = queries @ factors.items.T
        scores += factors.item_bias
        scores += penalty
        for matrix in excluded:
            in_range = matrix.indices < len(penalty)
            scores[matrix.expand_rows()[in_range], matrix.indices[in_range]] = -np.inf
        return _select_top_k(scores, n)

    return search


def create_kernel_search(factors: Weights, penalty: Floats) -> Search:
    from mf_torch.kernels.numba.top_k import GROUP, Panels, Vectors, compute_norms, fill_lists

    mean_norm = float(compute_norms(factors.users[:1000]).mean())
    panels = Panels.pack(factors.items, factors.item_bias + penalty, mean_norm)

    def search(queries: Floats, n: int, excluded: Sequence[CSRMatrix]) -> TopK:
        query_count = len(queries)
        padding = -query_count % GROUP
        starts = np.zeros((len(excluded), query_count + padding + 1), np.int64)
        offset = 0
        for row, matrix in zip(starts, excluded, strict=True):
            row[:] = offset + np.pad(matrix.indptr, (0, padding), "edge")
            offset += len(matrix)
        indices = np.concatenate([np.empty(0, np.int32), *(matrix.indices for matrix in excluded)])
        items, scores = _allocate_results(query_count + padding, n)
        fill_lists(panels, Vectors.quantize(queries), starts, indices, items, scores)
        order = np.lexsort((items[:query_count], -scores[:query_count]))
        sorted_indices = np.arange(query_count)[:, None], order
        return items[sorted_indices], scores[sorted_indices]

    return search


def _select_top_k(scores: Floats, n: int) -> TopK:
    """Sort only the scores that reach a lower bound: the nth highest of some groups' maxima."""
    query_count, width = scores.shape
    group_count = min(width, max(4 * n, round(width**0.5)))
    groups = scores[:, : width - width % group_count].reshape(query_count, -1, group_count)
    lower_bound = np.partition(groups.max(axis=1), -n, axis=1)[:, -n]
    indices = np.flatnonzero(scores >= lower_bound.clip(np.finfo(np.float32).min)[:, None])
    indices = indices[np.lexsort((-scores.take(indices), indices // width))]
    queries, columns = np.divmod(indices, width)
    ranks = np.arange(len(indices)) - np.searchsorted(queries, queries)
    items, top_scores = _allocate_results(query_count, n)
    is_kept = ranks < n
    destination = queries[is_kept], ranks[is_kept]
    items[destination] = columns[is_kept]
    top_scores[destination] = scores.take(indices[is_kept])
    return items, top_scores


def _allocate_results(query_count: int, n: int) -> TopK:
    shape = query_count, n
    return np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32)
