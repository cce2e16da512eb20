"""Random numbers that are functions of a seed and of ids, not draws from a stream.

They are identical in any order, on any number of threads or processes, and after a resume.
"""

import numpy as np
from numpy.typing import NDArray

from mf_torch.kernels.numba.jit import Floats, Ints, Longs, compile_kernel

Hashes = NDArray[np.uint64]


@compile_kernel(inline=True)
def mix(x: np.uint64) -> np.uint64:
    """Scramble 64 bits, as SplitMix64 does."""
    x += np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@compile_kernel()
def hash_texts(text: NDArray[np.uint8], starts: Longs, out: Hashes) -> None:
    """Hash each `text[starts[i]:starts[i + 1]]`, by FNV-1a and a final scramble."""
    for i in range(len(out)):
        state = np.uint64(0xCBF29CE484222325)
        for position in range(starts[i], starts[i + 1]):
            state = (state ^ np.uint64(text[position])) * np.uint64(0x100000001B3)
        out[i] = mix(state)


@compile_kernel()
def hash_pairs(
    starts: Longs,
    items: Ints,
    user_hashes: Hashes,
    item_hashes: Hashes,
    salt: np.uint64,
    out: NDArray[np.uint32],
) -> None:
    """Write a uniform 32-bit hash for each rating of a CSR matrix."""
    for user in range(len(user_hashes)):
        state = mix(user_hashes[user] ^ salt)
        for j in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            out[j] = mix(state ^ item_hashes[np.uint32(items[j])]) >> np.uint64(32)


@compile_kernel()
def draw_rows(
    hashes: Hashes,
    salt: np.uint64,
    quantiles: Floats,
    k: int,
    out: Floats,
) -> None:
    """Fill the first k columns of each row with draws from a table of 65,536 quantiles."""
    for row in range(len(hashes)):
        state = mix(hashes[row] ^ salt)
        for column in range(k):
            out[row, column] = quantiles[mix(state + np.uint64(column)) >> np.uint64(48)]
