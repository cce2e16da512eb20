"""The torch backend: tensors on any torch device."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from mf_torch.backends.base import Backend, LeastSquaresProblem, Search, TopK, Weights
from mf_torch.backends.cpu import COMPILED_CPU
from mf_torch.backends.device_matrix import DeviceMatrix
from mf_torch.data.csr import CSRMatrix

_BATCH_SCORES = 2**27
_LIVE_CHUNKS = 9  # in a conjugate-gradient step
_MAX_GROUP_SIZE = 256  # of the scores that share a maximum in `select_top_k`


@dataclass(frozen=True)
class TorchBackend(Backend):
    device: torch.device

    xp = torch
    chunk_floats = 2**25

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array, device=self.device)

    def to_host(self, array: Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    def to_matrix(self, matrix: CSRMatrix, *, with_values: bool = True) -> DeviceMatrix:
        values = self.to_device(matrix.data) if with_values else None
        indptr = self.to_device(matrix.indptr)
        return DeviceMatrix(indptr, self.to_device(matrix.indices), values, matrix.column_count)

    def transpose(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return matrix.transpose()

    def compute_gram(self, table: Tensor, rows: Tensor) -> Tensor:
        gram = table.new_zeros(table.shape[1], table.shape[1], dtype=torch.float64)
        with self._use_full_precision():
            for indices in rows.split(self._count_chunk_rows(table)):
                chunk = table[indices]
                gram += chunk.T @ chunk
        return gram

    def rotate_rows(self, table: Tensor, rows: Tensor, axes: Tensor) -> None:
        with self._use_full_precision():
            for indices in rows.split(self._count_chunk_rows(table)):
                table[indices] = table[indices] @ axes

    def compute_row_dots(self, first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(1)

    def compute_normal_products(
        self, problem: LeastSquaresProblem, rows: slice, vectors: Tensor, *, with_targets: bool
    ) -> Tensor:
        matrix = problem.matrix.select_rows(rows)
        with self._use_full_precision():
            products = _multiply_with_sparse_tensors(problem, matrix, vectors, with_targets)
        return products.mul_(problem.row_weights[rows, None])

    def predict_pairs(self, factors: Weights, users: Tensor, items: Tensor) -> Tensor:
        scores = factors.user_bias.new_empty(len(users))
        size = self._count_chunk_rows(factors.items)
        for start in range(0, len(users), size):
            chunk = slice(start, start + size)
            p, user_bias, has_user = _gather_rows(factors.users, factors.user_bias, users[chunk])
            q, item_bias, has_item = _gather_rows(factors.items, factors.item_bias, items[chunk])
            products = self.compute_row_dots(p, q).where(has_user & has_item, 0)
            scores[chunk] = float(factors.mean) + user_bias + item_bias + products
        return scores

    def create_search(self, factors: Weights, penalty: Tensor, query_count: int) -> Search:
        bias = pad_scores(factors.item_bias + penalty)
        table = pad(factors.items, (0, 0, 0, len(bias) - len(penalty)))

        def compute_scores(queries: Tensor) -> Tensor:
            with self._use_full_precision():
                return torch.addmm(bias, queries, table.T)

        return self.search_scores(compute_scores, max(1, _BATCH_SCORES // len(bias)))

    def search_scores(self, compute_scores: Callable[[Tensor], Tensor], batch_size: int) -> Search:
        """Return the search over a function from queries to their scores, after `pad_scores`."""

        def search(queries: Tensor, n: int, excluded: Sequence[DeviceMatrix]) -> TopK:
            scores = compute_scores(queries)
            width = scores.shape[1]
            for matrix in excluded:
                indices = matrix.expand_rows().long() * width + matrix.indices.clamp(max=width - 1)
                scores.view(-1).index_fill_(0, indices, -math.inf)
            return select_top_k(scores, n)

        return partial(self.search_in_batches, search, batch_size)

    def _count_chunk_rows(self, table: Tensor) -> int:
        return max(1, self.chunk_floats // max(1, table.shape[1]))

    @contextmanager
    def _use_full_precision(self) -> Iterator[None]:
        """Multiply in float32, even if the process has enabled TF32 or autocast."""
        settings = torch.backends.cuda.matmul
        previous_precision = settings.fp32_precision
        settings.fp32_precision = "ieee"
        try:
            with torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            settings.fp32_precision = previous_precision


def get_backend(device: torch.device) -> Backend:
    """Return the backend that trains on `device`."""
    return COMPILED_CPU if device.type == "cpu" else TorchBackend(device)


def estimate_workspace_bytes(table_floats: int, score_count: int) -> int:
    """Return the peak size of the temporaries: chunks of whole-table arithmetic, or of scores."""
    chunk_floats = _LIVE_CHUNKS * min(table_floats, TorchBackend.chunk_floats)
    return 4 * max(chunk_floats, 2 * min(score_count, _BATCH_SCORES))


def pad_scores(scores: Tensor) -> Tensor:
    """Extend the last dimension to whole groups, with at least one score of minus infinity."""
    return pad(scores, (0, _MAX_GROUP_SIZE - scores.shape[-1] % _MAX_GROUP_SIZE), value=-math.inf)


def select_top_k(scores: Tensor, n: int) -> TopK:
    """Return the n highest of each row, which lie in the n groups with the highest maxima.

    Stable sorts break ties by the lowest index, which `torch.topk` does not promise.
    """
    query_count, width = scores.shape
    group_size = min(_MAX_GROUP_SIZE, 2 ** round(math.log2(width / n) / 2))
    groups = scores.view(query_count, -1, group_size)
    best_groups = groups.amax(2).argsort(descending=True, stable=True)[:, :n].sort().values
    candidates = groups.gather(1, best_groups[:, :, None].expand(-1, -1, group_size))
    top_scores, order = candidates.flatten(1).sort(descending=True, stable=True)
    top_scores = top_scores[:, :n].contiguous()
    order = order[:, :n]
    items = best_groups.gather(1, order // group_size) * group_size + order % group_size
    return items.where(top_scores > -math.inf, -1).int(), top_scores


def _gather_rows(table: Tensor, bias: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the factors, the biases and whether each index is in range. If not, its bias is 0."""
    indices = rows.clamp(0, len(table) - 1)
    in_range = indices == rows
    return table[indices], bias[indices].where(in_range, 0), in_range


def _multiply_with_sparse_tensors(
    problem: LeastSquaresProblem, matrix: DeviceMatrix, vectors: Tensor, with_targets: bool
) -> Tensor:
    """Compute the unweighted rows' normal products by an SDDMM and an SpMM."""
    assert matrix.data is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        residuals = torch.sparse_csr_tensor(
            matrix.indptr.int(),
            matrix.indices,
            matrix.data - problem.offsets[matrix.indices],
            (matrix.row_count, matrix.column_count),
            check_invariants=False,
        )
    beta = -float(with_targets)
    residuals = torch.sparse.sampled_addmm(residuals, vectors, problem.features.T, beta=beta)
    residuals.values().mul_(problem.column_weights[matrix.indices])
    return residuals @ problem.features
