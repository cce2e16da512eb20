"""Factor tables and biases, for both the rating model and the ranking model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Array, Floats
from mf_torch.backends.base import Backend, Matrix, Search, TopK, Weights
from mf_torch.backends.cpu import CPU
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import EntityType

if TYPE_CHECKING:  # it imports numba, which would slow the startup of a query
    from mf_torch.preprocessing.update_batch import UpdateBatch


class Scorer(Protocol):
    """The interface for evaluation and top-k: `Factors`, or a user-defined torch module."""

    @property
    def backend(self) -> Backend:
        """The backend of the arguments and the results."""

    def to(self, backend: Backend) -> Self: ...

    def predict(self, users: Array, items: Array) -> Array:
        """Return each pair's unclipped score. An index out of range, such as −1, is unknown."""

    def create_search(self, penalty: Array, query_count: int) -> Search:
        """Return the top-k search over the first `len(penalty)` items. Queries are user indices."""


class FoldIn(ABC):
    """Fits new users and changed ratings to a solver's factors without retraining.

    `refit` imports its kernels lazily, so that a query does not import numba.
    """

    stored_name: ClassVar[str]  # in about.json

    @abstractmethod
    def fit_user(self, factors: "Factors", ratings: CSRMatrix) -> Floats:
        """Return the `[factors, bias]` of a user whose ratings are the one row of `ratings`."""

    @abstractmethod
    def refit(self, factors: "Factors", batch: "UpdateBatch") -> "Factors":
        """Return `factors` with the rows that `batch` changes refitted."""

    def append_items(self, factors: "Factors", item_count: int) -> Self:
        """Return the fold-in for a model with `item_count` more items, which have no ratings."""
        return self


@dataclass(frozen=True, eq=False)
class Factors(Weights):
    """A model's weights on a backend. A saved model's are in host memory.

    The rows of an unknown user or item are zero.
    """

    fold_in: FoldIn | None = None
    backend: Backend = CPU

    @classmethod
    def from_biases(cls, user_bias: NDArray[Any], item_bias: NDArray[Any], mean: float) -> Self:
        """Return a model with k = 0."""
        users, items = (bias.astype(np.float32) for bias in (user_bias, item_bias))
        return cls(users[:, None][:, :0], items[:, None][:, :0], users, items, mean)

    @classmethod
    def from_vectors(cls, vectors: Floats) -> Self:
        """Return the factors whose scores are the pairwise dot products of `vectors`."""
        zeros = np.zeros(len(vectors), np.float32)
        return cls(vectors, vectors, zeros, zeros, 0.0)

    def to(self, backend: Backend) -> Self:
        """Return the factors on `backend`. They share memory if it has the same device."""
        if backend == self.backend:
            return self
        if backend.device == self.backend.device:
            return replace(self, backend=backend)
        tables = {
            name: backend.to_device(self.backend.to_host(getattr(self, name)))
            for name in ("users", "items", "user_bias", "item_bias")
        }
        return replace(self, **tables, backend=backend)

    def get_weights(self, entity_type: EntityType) -> tuple[Floats, Floats]:
        """Return the factors and the biases of the users, or of the items."""
        return (
            (self.users, self.user_bias) if entity_type == "user" else (self.items, self.item_bias)
        )

    def copy_table(self, entity_type: EntityType) -> Floats:
        """Return a copy of the user or item table, whose rows are `[factors, bias]`."""
        return np.column_stack(self.get_weights(entity_type))

    def replace_table(self, entity_type: EntityType, table: Floats) -> Self:
        factors = table[:, : self.k]
        bias = table[:, self.k].copy()
        if entity_type == "user":
            return replace(self, users=factors, user_bias=bias)
        return replace(self, items=factors, item_bias=bias)

    def predict(self, users: Array, items: Array) -> Array:
        return self.backend.predict_pairs(self, users, items)

    def create_search(self, penalty: Array, query_count: int) -> Search:
        rows = slice(len(penalty))
        weights = Weights(self.users, self.items[rows], self.user_bias, self.item_bias[rows], 0)
        search_vectors = self.backend.create_search(weights, penalty, query_count)

        def search(users: Array, n: int, excluded: Sequence[Matrix]) -> TopK:
            items, scores = search_vectors(self.users[users], n, excluded)
            return items, scores + (self.user_bias[users, None] + float(self.mean))

        return search

    def fold_in_users(self, ratings: CSRMatrix) -> Self:
        """Return factors with the same items, and one folded-in user for each row of `ratings`."""
        assert self.fold_in
        table = np.zeros((ratings.row_count, self.k + 1), np.float32)
        for user in np.flatnonzero(ratings.row_counts):
            table[user] = self.fold_in.fit_user(self, ratings.select_rows(slice(user, user + 1)))
        return self.replace_table("user", table)

    def refit(self, batch: "UpdateBatch") -> "Factors":
        assert self.fold_in
        return self.fold_in.refit(self, batch)


def normalize_rows(tables: list[Floats]) -> Floats:
    """Concatenate normalized `tables`, so that a dot product is the mean of their cosines."""
    ends = np.cumsum([table.shape[1] for table in tables])
    joined = np.empty((len(tables[0]), ends[-1]), np.float32)
    for table, part in zip(tables, np.split(joined, ends[:-1], axis=1), strict=True):
        norms = np.sqrt(len(tables) * np.einsum("ij,ij->i", table, table))
        np.divide(table, np.maximum(norms, np.float32(1e-30))[:, None], out=part)
    return joined
