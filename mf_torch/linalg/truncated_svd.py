"""The truncated SVD of a centred sparse matrix, from the Gram matrix of its shorter side."""

import numpy as np

from mf_torch.arrays import Doubles
from mf_torch.backends.dense import limit_blas_threads
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.sorting import transpose
from mf_torch.kernels.numba.block_product import BLOCK, multiply_block
from mf_torch.linalg.lanczos import allocate_block, compute_largest_eigenpairs
from mf_torch.parallel import threads


def compute_truncated_svd(
    matrix: CSRMatrix, center: Doubles, k: int, seed: int
) -> tuple[Doubles, Doubles, Doubles]:
    """Return U, the singular values and V, for `matrix` minus `center` in each row.

    Components beyond its rank are zero.
    """
    ones = np.ones(matrix.row_count)
    is_wide = matrix.row_count < matrix.column_count
    sides = _CenteredMatrix(matrix, ones, center), _CenteredMatrix(transpose(matrix), center, ones)
    tall, wide = reversed(sides) if is_wide else sides
    size = len(wide.left)
    rng = np.random.default_rng(seed % 2**64)
    values = np.zeros(k)
    short_vectors = np.zeros((size, k + -k % BLOCK))
    long_vectors = np.zeros((len(tall.left), short_vectors.shape[1]))
    # One BLAS thread is the fastest on these thin products, and is deterministic.
    with limit_blas_threads():
        eigenvalues, vectors = compute_largest_eigenpairs(
            lambda x: wide.multiply(tall.multiply(x)), size, k, rng
        )
        rank = np.count_nonzero(eigenvalues > 1e-12 * max(eigenvalues[0], np.square(center).sum()))
        values[:rank] = np.sqrt(eigenvalues[:rank])
        short_vectors[:, :rank] = vectors[:rank].T
        for offset in range(0, rank, BLOCK):
            columns = slice(offset, offset + BLOCK)
            long_vectors[:, columns] = tall.multiply(short_vectors[:, columns].copy())
    long_vectors[:, :rank] /= values[:rank]
    if is_wide:
        return short_vectors[:, :k], values, long_vectors[:, :k]
    return long_vectors[:, :k], values, short_vectors[:, :k]


class _CenteredMatrix:
    """The matrix `sparse − left ⊗ right`, which is never made dense."""

    def __init__(self, sparse: CSRMatrix, left: Doubles, right: Doubles) -> None:
        self.sparse = sparse
        self.left = left
        self.right = right
        self.product = allocate_block(sparse.row_count)

    def multiply(self, block: Doubles) -> Doubles:
        """Multiply by `BLOCK` columns. The next call overwrites the result."""
        sparse = self.sparse
        shift = self.right[None] @ block

        def multiply_rows(rows: slice) -> None:
            matrix = sparse.indptr[rows.start :], sparse.indices, sparse.data
            multiply_block(*matrix, block, self.left[rows], shift, self.product[rows])

        threads.map_parallel(
            multiply_rows, threads.partition_range(sparse.row_count, work=len(sparse))
        )
        return self.product
