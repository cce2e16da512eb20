"""Fold-in from mean embeddings, for the ranking losses."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Floats
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import ENTITY_TYPES, OTHER_ENTITY_TYPE
from mf_torch.fold_in.targets import Targets
from mf_torch.scoring.factors import Factors, FoldIn, normalize_rows

if TYPE_CHECKING:
    from mf_torch.preprocessing.update_batch import UpdateBatch

_MAX_REGRESSION_ROWS = 50_000
_RIDGE_PENALTY = 1.0


@dataclass(frozen=True, eq=False)
class MeanEmbeddingFoldIn(FoldIn):
    """Regresses a row on the mean embedding of its interactions, for losses with no closed form.

    The regressors are the normalized mean, the logarithm of the interaction count, and 1. The mean
    weights each interaction as training does.
    """

    stored_name = "Averaging"

    weights: Floats
    length: Floats  # one number: the norm of every row, or 0 if the norms differ
    target_fields: NDArray[np.float64]

    @property
    def targets(self) -> Targets:
        return Targets(*self.target_fields)

    @classmethod
    def fit(
        cls,
        ratings: CSRMatrix,
        fixed_table: Floats,
        rows: Floats,
        targets: Targets,
        *,
        is_unit: bool,
    ) -> Self:
        """Fit the regression. As in `fit_rows`, `ratings` comes from `convert_to_weights`."""
        trained = np.flatnonzero(ratings.row_counts).astype(np.int32)
        trained = trained[:: 1 + len(trained) // _MAX_REGRESSION_ROWS]
        sample = ratings.select_rows(trained)
        design = cls._build_design_matrix(sample, fixed_table).astype(np.float64)
        normal_matrix = design.T @ design + _RIDGE_PENALTY * np.eye(design.shape[1])
        # With few training rows, the prediction shrinks to the normalized mean times the mean norm.
        mean_norm = np.linalg.norm(rows[trained], axis=1).mean()
        prior_weights = np.eye(len(normal_matrix), rows.shape[1]) * mean_norm
        residuals = rows[trained] - design @ prior_weights
        weights = prior_weights + np.linalg.solve(normal_matrix, design.T @ residuals)
        return cls(
            weights.astype(np.float32), np.array([is_unit], np.float32), np.array(targets, "f8")
        )

    def fit_user(self, factors: Factors, ratings: CSRMatrix) -> Floats:
        rows = self.fit_rows(self.targets.convert_to_weights(ratings), factors.items)
        return np.append(rows[0], np.float32(0))

    def fit_rows(self, ratings: CSRMatrix, fixed_table: Floats) -> Floats:
        return self.rescale_rows(self._build_design_matrix(ratings, fixed_table) @ self.weights)

    def rescale_rows(self, rows: Floats) -> Floats:
        return normalize_rows([rows]) if self.length.item() else rows

    @staticmethod
    def _build_design_matrix(ratings: CSRMatrix, fixed_table: Floats) -> Floats:
        from scipy.sparse import csr_array

        shape = (ratings.row_count, len(fixed_table))
        matrix = csr_array((ratings.data, ratings.indices, ratings.indptr), shape)
        log_counts = np.log(np.maximum(ratings.row_counts, 1), dtype=np.float32)
        return np.column_stack(
            [normalize_rows([matrix @ fixed_table]), log_counts, np.ones_like(log_counts)]
        )

    def refit(self, factors: Factors, batch: "UpdateBatch") -> Factors:
        """Interpolate each row towards its fold-in, by the fraction of its events that are new."""
        from mf_torch.data.sorting import transpose

        by_user = self.targets.convert_to_weights(batch.ratings)
        by_item = transpose(by_user)
        initial_tables = {
            entity_type: factors.copy_table(entity_type) for entity_type in ENTITY_TYPES
        }
        is_established = ~batch.is_mostly_new["item"] & factors.items.any(axis=1)
        established_ratings = by_item.select_rows(
            np.where(is_established, np.arange(len(is_established), dtype=np.int32), -1)
        )
        fold_ins = {"user": self, "item": self}
        if len(established_ratings):
            is_unit = bool(self.length.item())
            fold_ins["item"] = MeanEmbeddingFoldIn.fit(
                established_ratings, factors.users, factors.items, self.targets, is_unit=is_unit
            )
        for entity_type, row_mask, _ in batch.schedule_rounds(steps=1):
            rows = np.flatnonzero(row_mask).astype(np.int32)
            table = factors.copy_table(entity_type)
            ratings = (by_user if entity_type == "user" else by_item).select_rows(rows)
            change_counts = batch.change_counts[entity_type][rows]
            new_fractions = np.minimum(change_counts / ratings.row_counts, 1)[:, None]
            fixed_table, _ = factors.get_weights(OTHER_ENTITY_TYPE[entity_type])
            fitted = fold_ins[entity_type].fit_rows(ratings, fixed_table)
            table[rows, :-1] = self.rescale_rows(
                (1 - new_fractions) * initial_tables[entity_type][rows, :-1]
                + new_fractions * fitted
            )
            factors = factors.replace_table(entity_type, table)
        return factors
