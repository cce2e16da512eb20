"""The mean of many low-rank products, kept at a fixed rank."""

import numpy as np

from mf_torch.arrays import Doubles, Floats, Integers
from mf_torch.backends.dense import map_row_chunks

_GRAM_SAMPLE_SIZE = 2**15  # ratings whose rows estimate a Gram matrix


def update_low_rank_average(
    mean: tuple[Floats, Floats],
    new: tuple[Floats, Floats],
    weight: float,
    counts: tuple[Integers, Integers],
    to_bias: tuple[Floats, Floats],
) -> None:
    """Set `mean` to the best factors of the same rank for (1 − weight) · mean + weight · new.

    Each is a pair (users, items) that represents users @ items.T. Best means the least squared
    error, with rows weighted by their counts. Each side is scaled by √(singular values).

    A table's last column is a bias, which is no part of the product. It is averaged with
    `new @ to_bias` in the same pass.
    """
    rank = mean[0].shape[1] - 1
    column_weights = np.repeat([1 - weight, weight], [rank, new[0].shape[1] - 1])[:, None]
    user_root, item_root = map(_compute_gram_root, mean, new, counts)
    left, values, right = np.linalg.svd(user_root.T @ (column_weights * item_root))
    is_nonzero = values[:rank] > 1e-6 * values[0]
    inverse_root = is_nonzero / np.sqrt(np.where(is_nonzero, values[:rank], 1))
    transforms = item_root @ right[:rank].T, user_root @ left[:, :rank]
    for table, new_table, transform, bias_weights in zip(
        mean, new, transforms, to_bias, strict=True
    ):
        to_factors = np.insert(
            column_weights * transform * inverse_root, [rank, len(transform)], 0, axis=0
        )
        to_biases = np.concatenate([np.zeros(rank), [1 - weight], weight * bias_weights])
        _apply_transform(
            table, new_table, np.column_stack([to_factors, to_biases]).astype(np.float32)
        )


def _compute_gram_root(mean: Floats, new: Floats, counts: Integers) -> Doubles:
    """Return R, such that R Rᵀ is the weighted Gram matrix of both tables' factors.

    For a table with many rows it is estimated, from the rows of evenly spaced ratings.
    """
    if len(counts) > 2 * _GRAM_SAMPLE_SIZE:
        counts = np.diff(counts.cumsum() * _GRAM_SAMPLE_SIZE // counts.sum(), prepend=0)
    rows = np.flatnonzero(counts)
    roots = np.sqrt(counts[rows] / counts.sum(), dtype=np.float32)[:, None]

    def compute_gram(chunk: slice) -> Floats:
        weighted = np.hstack([mean[rows[chunk], :-1], new[rows[chunk], :-1]])
        weighted *= roots[chunk]
        return weighted.T @ weighted

    grams = map_row_chunks(compute_gram, mean[: len(rows)])
    values, vectors = np.linalg.eigh(np.sum(grams, axis=0, dtype=np.float64))
    return vectors * np.sqrt(values.clip(0))


def _apply_transform(mean: Floats, new: Floats, transform: Floats) -> None:
    def transform_chunk(rows: slice) -> None:
        np.matmul(np.hstack([mean[rows], new[rows]]), transform, out=mean[rows])

    map_row_chunks(transform_chunk, mean)
