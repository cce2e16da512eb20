"""Least squares for many rows at once, in whole-table arithmetic around the normal product.

This serves any backend and any number of ranks. Every rank has all the rows and some of each row's
entries, so each normal product is summed over the ranks, and no rank needs another's features.
"""

from collections.abc import Iterator
from typing import Any

from mf_torch.arrays import Array
from mf_torch.backends.base import Backend, LeastSquaresProblem
from mf_torch.parallel.communicator import Communicator

_MIN_DENOMINATOR = 1e-37
_DAMPING = 1e-6  # relative to the diagonal of A; it makes a singular A invertible


class _RowChunk:
    """The normal equations A x = b of a range of rows."""

    def __init__(
        self,
        problem: LeastSquaresProblem,
        rows: slice,
        x: Array,
        backend: Backend,
        communicator: Communicator,
    ) -> None:
        xp = backend.xp
        self.problem = problem
        self.rows = rows
        self.backend = backend
        self.communicator = communicator
        self.x = x[rows]
        counts = communicator.all_reduce(xp.asarray(problem.matrix.row_counts[rows], copy=True))
        self.counts = xp.asarray(counts[:, None], dtype=xp.float32)
        self.penalty = self.counts * self.pad(problem.per_rating, 0)
        self.penalty += self.pad(problem.penalty, 0)
        self.penalty *= self.counts > 0

    def pad(self, vector: Array, value: float) -> Array:
        """Extend a vector over the unknowns to the width of x."""
        padding = self.backend.fill_array(self.x.shape[1] - len(vector), value)
        return self.backend.xp.concatenate([vector, padding])

    def compute_gradient(self) -> Array:
        """Return A x − b."""
        means = self.problem.means
        gradient = self._compute_products(self.x, with_targets=True)
        gradient += self.penalty * (self.x if means is None else self.x - means[self.rows])
        return gradient

    def multiply(self, vectors: Array) -> Array:
        """Return A v for each row's v."""
        products = self._compute_products(vectors, with_targets=False)
        products += self.penalty * vectors
        return products

    def _compute_products(self, vectors: Array, *, with_targets: bool) -> Array:
        products = self.backend.compute_normal_products(
            self.problem, self.rows, vectors, with_targets=with_targets
        )
        return self.communicator.all_reduce(products)


def run_conjugate_gradients(
    problem: LeastSquaresProblem,
    x: Array,
    steps: int,
    diagonal: Array,
    backend: Backend,
    communicator: Communicator,
) -> None:
    """Update x in place. A row with n entries is preconditioned by diagonal[0] + n diagonal[1]."""
    xp = backend.xp
    for rows in _split_rows(len(x), x.shape[1], backend):
        chunk = _RowChunk(problem, rows, x, backend, communicator)
        scaling = chunk.counts * chunk.pad(diagonal[1], 0)
        scaling += chunk.pad(diagonal[0], 1)
        xp.reciprocal(scaling, out=scaling)
        gradient = chunk.compute_gradient()
        direction: Any = None
        previous_norm: Any = None
        for step in range(steps):
            scaled_gradient = scaling * gradient
            norm = backend.compute_row_dots(gradient, scaled_gradient)[:, None]
            if step:
                scaled_gradient += norm / previous_norm * direction
            direction = scaled_gradient
            product = chunk.multiply(direction)
            curvature = backend.compute_row_dots(direction, product)[:, None]
            is_active = xp.minimum(norm, curvature) > _MIN_DENOMINATOR
            step_size = -norm * is_active / xp.where(is_active, curvature, 1)
            chunk.x += step_size * direction
            if step < steps - 1:
                gradient += step_size * product
                previous_norm = xp.where(is_active, norm, xp.inf)


def solve_normal_equations(
    problem: LeastSquaresProblem, x: Array, backend: Backend, communicator: Communicator
) -> None:
    """Set x to the exact solutions. Column d of every A is the product with unit vector d."""
    xp = backend.xp
    size = len(problem.penalty)
    identity = xp.eye(size, x.shape[1], dtype=xp.float32, device=backend.device)
    for rows in _split_rows(len(x), size * x.shape[1], backend):
        chunk = _RowChunk(problem, rows, x, backend, communicator)
        columns = [chunk.multiply(xp.zeros_like(chunk.x) + unit)[:, :size] for unit in identity]
        for index, column in enumerate(columns):
            column[:, index] += _DAMPING * column[:, index] + 1e-30
        gradient = chunk.compute_gradient()[:, :size, None]
        chunk.x[:, :size] -= xp.linalg.solve(xp.stack(columns, axis=2), gradient)[:, :, 0]


def _split_rows(row_count: int, floats_per_row: int, backend: Backend) -> Iterator[slice]:
    size = max(1, backend.chunk_floats // floats_per_row)
    return (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))
