"""The exact top n of `user · item + bias`, for all recommendation and similarity queries."""

from collections.abc import Iterator, Sequence

from mf_torch.arrays import Array, Floats, Rows
from mf_torch.backends.base import Backend, Matrix
from mf_torch.data.csr import CSRMatrix
from mf_torch.scoring.candidates import Candidates
from mf_torch.scoring.factors import Scorer

_BLOCK_ENTRIES = 2**17  # the number of result entries in memory at once


def find_top_items(
    scorer: Scorer, candidates: Candidates, users: Array, n: int, excluded: Sequence[Matrix]
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield blocks of users with their top items and scores. Short rows are padded with item −1.

    A user never gets an item that is in their row of an `excluded` matrix. The arguments and the
    results are on `scorer.backend`.
    """
    n = min(n, candidates.stop)
    search = scorer.create_search(candidates.penalty[: candidates.stop], len(users))
    block_size = max(1, _BLOCK_ENTRIES // n)
    for start in range(0, len(users), block_size):
        block = users[start : start + block_size]
        items, scores = search(block, n, [matrix.select_rows(block) for matrix in excluded])
        if candidates.fallback is not None and (is_empty := items[:, 0] < 0).any():
            rows = block[is_empty]
            fallback = scorer.create_search(candidates.fallback[: candidates.stop], len(rows))
            matrices = [matrix.select_rows(rows) for matrix in excluded]
            items[is_empty], scores[is_empty] = fallback(rows, n, matrices)
        yield block, items, scores


def stream_top_items(
    scorer: Scorer,
    candidates: Candidates,
    users: Rows,
    n: int,
    excluded: Sequence[CSRMatrix],
    backend: Backend,
) -> Iterator[tuple[Rows, Rows, Floats]]:
    """Run `find_top_items` on `backend`, with the arguments and the results in host memory."""
    matrices = [backend.to_matrix(ratings, with_values=False) for ratings in excluded]
    users = backend.to_device(users)
    blocks = find_top_items(scorer.to(backend), candidates.to(backend), users, n, matrices)
    for block, items, scores in blocks:
        yield backend.to_host(block), backend.to_host(items), backend.to_host(scores)
