"""Fold-in by ridge regression, for the solvers that minimize squared errors."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mf_torch.arrays import Floats
from mf_torch.backends.cpu import COMPILED_CPU
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import ENTITY_TYPES, OTHER_ENTITY_TYPE
from mf_torch.scoring.factors import Factors, FoldIn

if TYPE_CHECKING:
    from mf_torch.preprocessing.update_batch import UpdateBatch


@dataclass(frozen=True, eq=False)
class RidgeFoldIn(FoldIn):
    """A normal prior over a user's `[factors, bias]`, relative to a noise variance of 1.

    For a user with n ratings, its precision is `precision + n · diag(precision_per_rating)`.
    """

    stored_name = "Prior"

    mean: Floats
    precision: Floats
    precision_per_rating: Floats

    def fit_user(self, factors: Factors, ratings: CSRMatrix) -> Floats:
        """Return the most probable `[factors, bias]` of a user who gave these ratings."""
        items = ratings.indices
        design = np.column_stack([factors.items[items], np.ones(len(items))])
        errors = ratings.data - (design @ self.mean + factors.item_bias[items] + factors.mean)
        normal_matrix = design.T @ design + self.precision
        diagonal = normal_matrix.diagonal() + len(items) * self.precision_per_rating
        # The jitter keeps the matrix invertible when the prior precision is 0.
        np.fill_diagonal(normal_matrix, diagonal * (1 + 1e-9) + 1e-100)
        return (self.mean + np.linalg.solve(normal_matrix, errors @ design)).astype(np.float32)

    def refit(self, factors: Factors, batch: "UpdateBatch") -> Factors:
        """Recursive least squares: a row moves by A⁻¹ Σ e a, over the errors e of changed ratings.

        A is the row's precision given all of its ratings. Refitting from scratch would lose the
        solver's own regularization: early stopping in SGD, or the priors of the Bayesian model.
        """
        from mf_torch.backends import dense
        from mf_torch.linalg.least_squares import fit_rows

        k = factors.k
        predict_changed = partial(COMPILED_CPU.predict_pairs, users=batch.users, items=batch.items)
        initial_tables = {
            entity_type: factors.copy_table(entity_type) for entity_type in ENTITY_TYPES
        }
        is_new_user = batch.is_changed["user"] & ~initial_tables["user"].any(axis=1)
        initial_tables["user"][is_new_user] = self.mean
        # The fit already includes a replaced rating, so its error is new value − old value.
        targets = batch.new_values + np.nan_to_num(predict_changed(factors) - batch.old_values)
        penalty = self.precision.diagonal().copy()
        per_rating = self.precision_per_rating
        for entity_type, rows, steps in batch.schedule_rounds(steps=1):
            table = factors.copy_table(entity_type)
            table[rows] = initial_tables[entity_type][rows]
            errors = targets - predict_changed(factors.replace_table(entity_type, table))
            matrix = batch.select_rows(replace(batch.ratings, times=None), entity_type, rows)
            matrix = replace(matrix, data=np.zeros_like(matrix.data))
            pairs = (
                (batch.users, batch.items) if entity_type == "user" else (batch.items, batch.users)
            )
            indices, is_present = matrix.find_entries(*pairs)
            matrix.data[indices[is_present]] = errors[is_present]

            fixed_table = dense.pad_table(factors.copy_table(OTHER_ENTITY_TYPE[entity_type]))
            fixed_table[:, k] = 1
            squares = np.square(fixed_table[matrix.indices[:: 1 + len(matrix) // 1024], : k + 1])
            diagonal = np.stack([penalty, per_rating + squares.mean(axis=0)]) + np.float32(1e-12)
            deltas = dense.allocate_padded(*table.shape)
            fit_rows(
                deltas,
                matrix,
                fixed_table,
                np.zeros(len(fixed_table), np.float32),
                penalty=penalty,
                per_rating=per_rating,
                steps=steps,
                diagonal=diagonal,
            )
            factors = factors.replace_table(entity_type, table + deltas[:, : k + 1])
        return factors
