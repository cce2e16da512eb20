"""Tables whose rows are `[factors, bias]`, for solvers that fit a whole row at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from mf_torch.arrays import Array
from mf_torch.model import MatrixFactorization


def wrap_tables(users: Tensor, items: Tensor, k: int, mean: float) -> MatrixFactorization:
    """Return the model whose weights are views of these tables."""
    bias = slice(k, k + 1)
    return MatrixFactorization(users[:, :k], items[:, :k], users[:, bias], items[:, bias], mean)


@contextmanager
def use_as_features(table: Array, k: int, mean: float) -> Iterator[Array]:
    """Temporarily set the rows to `[factors, 1]`, and yield `mean` plus their biases."""
    bias = table[:, k] * 1  # a copy, in numpy and in torch
    table[:, k] = 1
    try:
        yield bias + mean
    finally:
        table[:, k] = bias
