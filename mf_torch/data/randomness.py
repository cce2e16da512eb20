"""Hash-based random numbers, which depend only on a seed and on ids."""

import hashlib
from functools import cache
from statistics import NormalDist
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_torch.arrays import Floats, Hashes
from mf_torch.data.csr import CSRMatrix
from mf_torch.kernels.numba import hashing
from mf_torch.parallel import threads
from mf_torch.parallel.communicator import Communicator

Distribution = Literal["normal", "uniform"]


def derive_salt(*purpose: str | int) -> np.uint64:
    """Return a 64-bit key that makes one use of the hashes, e.g. `("test", seed)`, independent."""
    return np.frombuffer(hashlib.sha256(repr(purpose).encode()).digest(), "<u8")[0]


def hash_ids(ids: pa.Array) -> Hashes:
    hashes = np.empty(len(ids), np.uint64)
    if len(ids):
        ids = ids.cast(pa.large_string())
        _, starts, text = ids.buffers()
        starts = np.frombuffer(starts, np.int64)[ids.offset : ids.offset + len(ids) + 1]
        hashing.hash_texts(np.frombuffer(text, np.uint8).copy(), starts.copy(), hashes)
    return hashes


def draw_pairs(
    ratings: CSRMatrix, users: Hashes, items: Hashes, key: np.uint64
) -> NDArray[np.uint32]:
    """Return 32 uniform bits for each rating."""
    draws = np.empty(len(ratings), np.uint32)

    def draw_chunk(rows: slice) -> None:
        hashing.hash_pairs(
            ratings.indptr[rows.start :], ratings.indices, users[rows], items, key, draws
        )

    threads.map_parallel(draw_chunk, threads.partition_range(ratings.row_count, work=len(ratings)))
    return draws


def compute_digest(ratings: CSRMatrix, users: Hashes, items: Hashes) -> int:
    """Return a 64-bit checksum of ids, values and times. Shards' checksums add modulo 2⁶⁴."""
    draws = draw_pairs(ratings, users, items, derive_salt("fingerprint"))
    total = int(draws.sum(dtype=np.uint64))
    total += int(np.einsum("i,i", draws, ratings.data.view(np.uint32), dtype=np.uint64))
    if ratings.times is not None:
        total += int(np.einsum("i,i", draws, ratings.times.view(np.uint64), dtype=np.uint64))
    return total % 2**64


def compute_fingerprint(
    rows: CSRMatrix,
    user_hashes: Hashes,
    item_hashes: Hashes,
    communicator: Communicator = Communicator(),
) -> str:
    """Return 16 hex digits that identify a file's `rows`, before deduplication.

    The value is independent of the file format, the row order, the numbering of ids and the number
    of ranks. Models store it to detect a resent file, so it must stay stable across versions.
    """
    checksum = sum(communicator.all_gather(compute_digest(rows, user_hashes, item_hashes))) % 2**64
    return f"{checksum:016x}"


def draw_rows(
    out: Floats,
    k: int,
    hashes: Hashes,
    key: np.uint64,
    distribution: Distribution = "normal",
    scale: float = 1.0,
) -> None:
    """Fill the first `k` columns of `out` with random values, seeded by each row's hash."""
    quantiles = _compute_quantiles(distribution) * np.float32(scale)
    threads.map_parallel(
        lambda rows: hashing.draw_rows(hashes[rows], key, quantiles, k, out[rows]),
        threads.partition_range(len(out), work=out.size // 4),
    )


@cache
def _compute_quantiles(distribution: Distribution) -> Floats:
    levels = ((np.arange(2**16) + 0.5) / 2**16).tolist()
    return np.fromiter(
        map(NormalDist().inv_cdf, levels) if distribution == "normal" else levels, "f4"
    )
