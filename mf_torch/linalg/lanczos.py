"""The largest eigenvalues of a positive semidefinite G, by block Lanczos with thick restarts.

scipy's solvers multiply G by one vector at a time, and so pass over a sparse matrix up to four
times as often.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from mf_torch.arrays import Doubles
from mf_torch.backends.dense import allocate_padded
from mf_torch.kernels.numba.block_product import BLOCK
from mf_torch.parallel import threads

T = TypeVar("T")

_TOLERANCE = 1e-9  # of ‖G v − λ v‖ / λ
_ROUNDING_ERROR = 1e-15
_CHUNK_SIZE = 4096  # coordinates; it is fixed, so that any number of threads gives the same bits


def compute_largest_eigenpairs(
    multiply: Callable[[Doubles], Doubles], size: int, k: int, rng: np.random.Generator
) -> tuple[Doubles, Doubles]:
    """Return up to k eigenvalues in descending order, and a row for each eigenvector.

    `multiply` multiplies G by a block of columns, and may reuse the memory of its result.
    """
    restart_size = BLOCK * (2 + k // 7)  # basis vectors after a restart
    basis_size = restart_size + BLOCK * max(6, k // 7)  # before a restart
    if size < basis_size + 2 * BLOCK:  # the basis would span nearly the whole space
        column_blocks = [
            multiply(np.eye(size, BLOCK, -offset)).copy() for offset in range(0, size, BLOCK)
        ]
        values, vectors = _compute_descending_eigenpairs(np.hstack(column_blocks)[:, :size])
        return values[:k], vectors[:k]

    basis = np.empty((basis_size, size))  # V
    projected = np.zeros((basis_size, basis_size))  # V G Vᵀ
    block = rng.standard_normal(out=allocate_block(size))
    start = 0
    _orthonormalize(block, basis[:0], rng)
    while True:
        for offset in range(start, basis_size, BLOCK):
            # G · block is in the span of the block, its two neighbours and the restart's vectors.
            current = slice(offset, offset + BLOCK)
            coupled = slice(0 if offset == start else offset - BLOCK, offset + BLOCK)
            basis[current] = block.T
            residual = multiply(block)
            projected[coupled, current] = _project_out(residual, basis[coupled])
            block[:] = residual
            _orthonormalize(block, basis[: current.stop], rng)
        values, vectors = _compute_descending_eigenpairs(projected)
        errors = np.linalg.norm(vectors[:k, -BLOCK:] @ (residual.T @ block), axis=1)
        _combine_rows(basis, vectors[:restart_size])
        if (errors <= _TOLERANCE * abs(values[:k]) + _ROUNDING_ERROR * abs(values[0])).all():
            return values[:k], basis[:k]
        projected = np.diag(np.pad(values[:restart_size], (0, basis_size - restart_size)))
        start = restart_size


def allocate_block(size: int) -> Doubles:
    """Return zeros of shape (size, BLOCK), each row in one cache line for sparse products."""
    return allocate_padded(size, 2 * BLOCK).view(np.float64)


def _compute_descending_eigenpairs(upper_triangle: Doubles) -> tuple[Doubles, Doubles]:
    values, vectors = np.linalg.eigh(upper_triangle, "U")
    return values[::-1], vectors.T[::-1].copy()


def _orthonormalize(block: Doubles, basis: Doubles, rng: np.random.Generator) -> None:
    """Make the columns of `block` orthonormal, and orthogonal to the rows of `basis`.

    A linearly dependent column, as when G's rank is low, is replaced by a random direction.
    """
    while True:
        coordinates = _project_out(block, basis)
        squares, axes = np.linalg.eigh(block.T @ block)
        largest = squares[-1] + np.square(coordinates).sum()
        floor = _ROUNDING_ERROR * largest or 1.0
        _combine_rows(block.T, (axes / np.sqrt(squares.clip(floor))).T)
        if squares[0] > 1e-3 * largest:  # otherwise the division amplified rounding errors
            return
        dependent_count = np.count_nonzero(squares < floor)
        noise_std = np.sqrt(_ROUNDING_ERROR / len(block))
        block[:, :dependent_count] += rng.normal(0, noise_std, (len(block), dependent_count))


def _project_out(block: Doubles, basis: Doubles) -> Doubles:
    """Subtract from `block` its projection on the rows of `basis`, and return the coordinates."""
    partial_sums = _map_chunks(lambda chunk: basis[:, chunk] @ block[chunk], len(block))
    coordinates = np.sum(partial_sums, axis=0)

    def subtract_projection(chunk: slice) -> None:
        block[chunk] -= basis[:, chunk].T @ coordinates

    _map_chunks(subtract_projection, len(block))
    return coordinates


def _combine_rows(rows: Doubles, coefficients: Doubles) -> None:
    """Set `rows[: len(coefficients)]` to `coefficients @ rows`."""

    def combine_chunk(chunk: slice) -> None:
        np.matmul(coefficients, rows[:, chunk], out=rows[: len(coefficients), chunk])

    _map_chunks(combine_chunk, rows.shape[1])


def _map_chunks(function: Callable[[slice], T], size: int) -> list[T]:
    chunks = [slice(offset, offset + _CHUNK_SIZE) for offset in range(0, size, _CHUNK_SIZE)]
    return threads.map_parallel(function, chunks)
