"""The CPU backend: numpy arrays and numba kernels.

Importing numba takes half a second, so each kernel is imported by the method that calls it.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Doubles, Floats, Rows
from mf_torch.backends import cpu_top_k
from mf_torch.backends.base import Backend, LeastSquaresProblem, Search, Weights
from mf_torch.data.csr import CSRMatrix, partition_rows
from mf_torch.parallel import threads

if TYPE_CHECKING:
    from mf_torch.kernels.numba.least_squares import FlatLeastSquaresProblem

# For less work than this, numpy finishes before numba has been imported.
_MIN_FLOATS_FOR_KERNEL = 2**22
_MIN_SCORES_FOR_KERNEL = 2**26

_BATCH_SCORES = 2**21
_QUERIES_PER_TASK = 384  # a multiple of the kernel's group size
_ROW_TASK_COUNT = 256  # many more than threads, so that none waits long for the last


@dataclass(frozen=True)
class CpuBackend(Backend):
    always_uses_kernels: bool  # for callers that have imported numba already

    xp = np
    chunk_floats = 2**20
    device = "cpu"

    def to_device(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def to_host(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def to_matrix(self, matrix: CSRMatrix, *, with_values: bool = True) -> CSRMatrix:
        return matrix

    def transpose(self, matrix: CSRMatrix) -> CSRMatrix:
        from mf_torch.data.sorting import transpose

        return transpose(matrix)

    def compute_gram(self, table: Floats, rows: Rows) -> Doubles:
        from mf_torch.backends.dense import compute_gram

        return compute_gram(table, rows)

    def rotate_rows(self, table: Floats, rows: Rows, axes: Floats) -> None:
        from mf_torch.backends.dense import rotate_rows

        rotate_rows(table, rows, axes)

    def compute_row_dots(self, first: Floats, second: Floats) -> Floats:
        return np.einsum("ij,ij->i", first, second)

    def compute_normal_products(
        self, problem: LeastSquaresProblem, rows: slice, vectors: Floats, *, with_targets: bool
    ) -> Floats:
        from mf_torch.kernels.numba.least_squares import add_normal_products

        flat_problem = _flatten_problem(problem)
        products = np.zeros_like(vectors)
        target_scale = np.float32(with_targets)

        def add_products(part: slice) -> None:
            first_row = rows.start + part.start
            add_normal_products(
                flat_problem, first_row, vectors[part], target_scale, products[part]
            )

        entry_count = int(problem.matrix.row_counts[rows].sum())
        threads.map_parallel(add_products, threads.partition_range(len(vectors), work=entry_count))
        return products

    def solve_rows(
        self,
        problem: LeastSquaresProblem,
        x: Floats,
        steps: int | None,
        diagonal: Floats | None,
        noise: Floats | None,
    ) -> None:
        """Do `fit_rows` in fused kernels, which finish a row while its features are in cache."""
        from mf_torch.kernels.numba.least_squares import run_conjugate_gradients, solve_exactly

        flat_problem = _flatten_problem(problem)

        def solve_partition(part: slice) -> None:
            if steps is None:
                draws = x[:0] if noise is None else noise
                solve_exactly(flat_problem, part.start, part.stop, x, draws)
            else:
                run_conjugate_gradients(flat_problem, part.start, part.stop, steps, diagonal, x)

        task_size = max(10_000, len(problem.matrix) // _ROW_TASK_COUNT)
        threads.map_parallel(solve_partition, partition_rows(problem.matrix.indptr, task_size))

    def predict_pairs(self, factors: Weights, users: Rows, items: Rows) -> Floats:
        if self.always_uses_kernels or len(users) * factors.k >= _MIN_FLOATS_FOR_KERNEL:
            return _predict_with_kernel(factors, *map(np.ascontiguousarray, (users, items)))
        scores = np.full(len(users), factors.mean, np.float32)
        is_known = np.ones(len(users), bool)
        for rows, bias in [(users, factors.user_bias), (items, factors.item_bias)]:
            in_range = (rows >= 0) & (rows < len(bias))
            scores[in_range] += bias[rows[in_range]]
            is_known &= in_range
        scores[is_known] += self.compute_row_dots(
            factors.users[users[is_known]], factors.items[items[is_known]]
        )
        return scores

    def create_search(self, factors: Weights, penalty: Floats, query_count: int) -> Search:
        if self.always_uses_kernels or query_count * len(penalty) >= _MIN_SCORES_FOR_KERNEL:
            search = cpu_top_k.create_kernel_search(factors, penalty)
            return partial(self.search_in_batches, search, _QUERIES_PER_TASK, on_threads=True)
        search = cpu_top_k.create_numpy_search(factors, penalty)
        return partial(self.search_in_batches, search, max(1, _BATCH_SCORES // len(penalty)))


CPU = CpuBackend(always_uses_kernels=False)
COMPILED_CPU = CpuBackend(always_uses_kernels=True)


def _flatten_problem(problem: LeastSquaresProblem) -> "FlatLeastSquaresProblem":
    from mf_torch.kernels.numba.least_squares import FlatLeastSquaresProblem

    matrix, *arrays, means = problem
    if means is None:
        means = np.zeros((1, problem.features.shape[1]), np.float32)
    return FlatLeastSquaresProblem._make(
        [matrix.indptr, matrix.indices, matrix.data, *arrays, means]
    )


def _predict_with_kernel(factors: Weights, users: Rows, items: Rows) -> Floats:
    from mf_torch.kernels.numba.predict import predict_pairs

    weights = factors.users, factors.user_bias, factors.items, factors.item_bias, factors.mean
    scores = np.empty(len(users), np.float32)
    threads.map_parallel(
        lambda part: predict_pairs(users[part], items[part], *weights, scores[part]),
        threads.partition_range(len(scores), work=8 * len(scores)),
    )
    return scores
