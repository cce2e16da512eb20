"""Fold-in by projection, for the truncated SVD."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from mf_torch.arrays import Floats, Integers
from mf_torch.backends.cpu import COMPILED_CPU
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import ENTITY_TYPES
from mf_torch.scoring.factors import Factors, FoldIn

if TYPE_CHECKING:
    from mf_torch.preprocessing.update_batch import UpdateBatch


@dataclass(frozen=True, eq=False)
class SvdFoldIn(FoldIn):
    """Projects a row of ratings to a user's `[factors, bias]`, as the truncated SVD does."""

    stored_name = "Projection"

    offset: Floats  # the factors of a user with no ratings
    weights: Floats  # the inverse of the items' Gram matrix, or just its diagonal
    item_fill: Floats  # the imputed value of each item's missing ratings, before the user bias
    bias_decay: Floats  # one number; infinite if the fill has no user bias

    def fit_user(self, factors: Factors, ratings: CSRMatrix) -> Floats:
        """Return the `[factors, bias]` that the SVD gives to a user with these ratings."""
        items = ratings.indices
        residuals = ratings.data - self.item_fill[items]
        bias = residuals.sum() / (len(items) + self.bias_decay.item())
        weights = self.weights if self.weights.ndim == 2 else np.diag(self.weights)
        projected = self.offset + (residuals - bias) @ factors.items[items] @ weights
        return np.append(projected, bias).astype(np.float32)

    def append_items(self, factors: Factors, item_count: int) -> Self:
        item_fill = np.pad(self.item_fill, (0, item_count), constant_values=factors.mean)
        return replace(self, item_fill=item_fill)

    def refit(self, factors: Factors, batch: "UpdateBatch") -> Factors:
        """Project the changed rows of `ratings − fill − center` on the other table's factors."""
        from scipy.sparse import csr_array

        ratings = batch.ratings
        counts = batch.counts
        k = factors.k
        decay = self.bias_decay.item()
        users, items = (
            np.flatnonzero(batch.is_changed[entity_type]) for entity_type in ENTITY_TYPES
        )
        p = factors.copy_table("user")
        q = factors.copy_table("item")
        fill = self.item_fill.copy()
        center = (q[:, k] + np.float32(factors.mean) - fill) * (counts["item"] > 0)
        rows = ratings.expand_rows()
        centered = ratings.data - np.float64(factors.mean)
        item_sums = np.bincount(ratings.indices, centered - p[rows, k], len(q))
        fill[items] = factors.mean + item_sums[items] / (counts["item"][items] + decay)
        residuals = ratings.data - fill[ratings.indices]
        p[users, k] = ratings.sum_by_row(residuals)[users] / (counts["user"][users] + decay)
        matrix = csr_array(
            (residuals - p[rows, k], ratings.indices, ratings.indptr), (len(p), len(q))
        )
        if self.offset.any():
            center[items] = matrix.sum(axis=0)[items] / np.count_nonzero(counts["user"])
        q[items, k] = fill[items] - factors.mean + center[items]

        def project_users() -> SvdFoldIn:
            weights = _invert_gram(q[:, :k], counts["item"])
            offset = -(center @ q[:, :k]) @ weights
            p[users, :k] = offset + matrix[users] @ q[:, :k] @ weights
            return replace(self, offset=offset, weights=weights, item_fill=fill)

        project_users()
        sums = matrix.T[items] @ p[:, :k] - np.outer(
            center[items], p[counts["user"] > 0, :k].sum(0)
        )
        q[items, :k] = sums @ _invert_gram(p[:, :k], counts["user"])
        factors = replace(factors, fold_in=project_users())
        return factors.replace_table("user", p).replace_table("item", q)


def _invert_gram(table: Floats, counts: Integers) -> Floats:
    gram = COMPILED_CPU.compute_gram(table, np.flatnonzero(counts).astype(np.int32))
    return np.linalg.pinv(gram, 1e-10, hermitian=True).astype(np.float32)
