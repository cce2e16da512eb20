"""The sparse SVD against LAPACK's dense one, on spectra that are hard for Lanczos."""

import numpy as np
import pytest

from mf_torch.data.csr import CSRMatrix
from mf_torch.linalg import lanczos
from mf_torch.linalg.truncated_svd import compute_truncated_svd
from mf_torch.parallel import threads

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(400, 300)) * (RNG.random((400, 300)) < 0.1)
MATRICES = {
    "flat": NOISE,
    "wide": NOISE.T,
    "steep": NOISE * 0.8 ** np.arange(300),
    "far from centred": 10 + NOISE,
    "rank 11": np.tile(NOISE[:, :11], 20),
    "few columns in use": NOISE * (np.arange(300) < 20),
    "equal rows": np.tile(NOISE[0], (400, 1)),
    "zeros": np.zeros((300, 200)),
    "each value six times": np.kron(np.eye(6), NOISE[:60, :50]),
    "identity": np.eye(300),
}


def to_csr(matrix):
    rows, columns = (indices.astype(np.int32) for indices in matrix.nonzero())
    return CSRMatrix.from_coo(rows, columns, matrix[rows, columns], matrix.shape)[0]


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("k", [1, 10, 30])
@pytest.mark.parametrize("name", MATRICES)
def test_truncated_svd_gives_the_leading_singular_triplets(name, k, centred):
    matrix = MATRICES[name].astype(np.float32)
    center = matrix.mean(axis=0, dtype=float) * centred
    left, values, right = compute_truncated_svd(to_csr(matrix), center, k, seed=0)
    expected = np.linalg.svd(matrix - center, compute_uv=False)[:k]
    np.testing.assert_allclose(values, expected, rtol=1e-9, atol=1e-9 * max(1, expected[0]))
    for vectors in (left, right):
        np.testing.assert_allclose(vectors.T @ vectors, np.diag(values > 0), atol=1e-7)
    np.testing.assert_allclose((matrix - center) @ right, left * values, atol=1e-7)
    np.testing.assert_allclose((matrix - center).T @ left, right * values, atol=1e-6)


def test_truncated_svd_is_bit_identical_across_thread_counts(monkeypatch):
    monkeypatch.setattr(lanczos, "_CHUNK_SIZE", 64)
    monkeypatch.setattr(threads, "_RATINGS_PER_THREAD", 1)
    results = []
    for thread_count in (1, 3):
        with threads.limit_threads(thread_count):
            results.append(
                compute_truncated_svd(to_csr(NOISE.astype("f4")), NOISE.mean(0), 5, seed=0)
            )
    np.testing.assert_equal(*results)
