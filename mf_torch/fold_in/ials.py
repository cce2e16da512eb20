"""Fold-in for implicit ALS."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Floats
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import ENTITY_TYPES, OTHER_ENTITY_TYPE
from mf_torch.fold_in.targets import Targets
from mf_torch.scoring.factors import Factors, FoldIn

if TYPE_CHECKING:
    from mf_torch.preprocessing.update_batch import UpdateBatch


@dataclass(frozen=True, eq=False)
class IalsFoldIn(FoldIn):
    """Fits a user with n events by solving (diag(penalty + n lambda) + QᵀCQ) p = QᵀCt.

    Q holds the factors of the user's items, C their weights and t their targets. The sum over all
    other items is in `penalty`, which is diagonal in the basis `axes`.
    """

    stored_name = "Implicit"

    axes: Floats  # the identity, until an update changes item factors
    penalty: Floats
    settings: NDArray[np.float64]  # lambda, the unseen weight and the popularity discount
    item_weights: Floats
    mean_user_factors: Floats  # its top-scoring items are the popular ones
    target_fields: NDArray[np.float64]

    @property
    def targets(self) -> Targets:
        return Targets(*self.target_fields)

    def fit_user(self, factors: Factors, ratings: CSRMatrix) -> Floats:
        identity = np.eye(factors.k, dtype=np.float32)
        contributions = self.compute_item_contributions(factors, ratings, identity)
        user_factors = self.compute_initial_factors(ratings) + contributions.sum(axis=0)
        return np.append(user_factors, 0).astype(np.float32)

    def compute_initial_factors(self, ratings: CSRMatrix) -> Floats:
        """Start from the mean user if all ratings are low, since those indicate no preference."""
        return self.mean_user_factors * self.targets.compute_negative_feedback_weights(ratings)

    def compute_item_contributions(
        self, factors: Factors, ratings: CSRMatrix, vectors: Floats
    ) -> Floats:
        """Return each rated item's additive term in `user factors · v`, for each v in `vectors`."""
        weight_roots = np.sqrt(self.item_weights[ratings.indices], dtype=np.float64)
        q = weight_roots[:, None] * (factors.items[ratings.indices] @ self.axes)
        rotated_vectors = (vectors @ self.axes).T
        diagonal = self.penalty + len(ratings) * self.settings[0]
        if len(ratings) < factors.k:  # the same by Woodbury's identity, with an n × n matrix
            scaled = q / diagonal
            contributions = np.linalg.solve(
                scaled @ q.T + np.eye(len(ratings)), scaled @ rotated_vectors
            )
        else:
            contributions = q @ np.linalg.solve(q.T @ q + np.diag(diagonal), rotated_vectors)
        weighted_targets = weight_roots * self.targets.compute_targets(ratings)
        return (contributions * weighted_targets[:, None]).astype(np.float32)

    def append_items(self, factors: Factors, item_count: int) -> Self:
        return replace(self, item_weights=np.pad(self.item_weights, (0, item_count), "maximum"))

    def refit(self, factors: Factors, batch: "UpdateBatch") -> Factors:
        """Run iALS half-epochs on copies of the tables, and rotate the changed rows back."""
        from mf_torch.backends import dense
        from mf_torch.linalg import ials

        k = factors.k
        ratings = batch.ratings
        lambda_, unseen_weight, discount = self.settings
        objective = ials.IalsObjective(k, lambda_, unseen_weight)
        targets = self.targets
        if ratings.times is not None and targets.has_half_life:
            targets = targets._replace(latest=ratings.times.max())
            targets.compute_rms_time_decay(ratings)  # raises if the decay leaves too little weight
        matrix = replace(ratings, data=targets.compute_targets(ratings), times=None)
        initial_factors = (
            targets.compute_negative_feedback_weights(ratings)[:, None] * self.mean_user_factors
        )
        weights = {
            "user": np.ones(ratings.row_count, np.float32),
            "item": ials.compute_item_weights(ratings.column_counts, discount),
        }
        tables = {
            "user": dense.pad_table(factors.users - initial_factors),
            "item": dense.pad_table(factors.items),
        }
        is_new_user = batch.is_changed["user"] & ~factors.users.any(axis=1)
        tables["user"][is_new_user, :k] = self.mean_user_factors
        states = {
            entity_type: ials.IalsFactorState(
                tables[entity_type],
                batch.counts[entity_type],
                weights[entity_type],
                batch.features[entity_type],
            )
            for entity_type in ENTITY_TYPES
        }
        rotation = np.eye(k, dtype=np.float32)
        for entity_type, rows, steps in batch.schedule_rounds(steps=2):
            row_targets = batch.select_rows(matrix, entity_type, rows)
            fixed = states[OTHER_ENTITY_TYPE[entity_type]]
            axes, _ = objective.run_half_epoch(
                states[entity_type], fixed, row_targets, steps, with_features=True
            )
            rotation = rotation @ axes

        for entity_type, is_changed in batch.is_changed.items():
            table = factors.copy_table(entity_type)
            table[is_changed, :k] = tables[entity_type][is_changed, :k] @ rotation.T
            table[is_changed, :k] += initial_factors[is_changed] if entity_type == "user" else 0
            factors = factors.replace_table(entity_type, table)
        axes, penalty = objective.diagonalize_penalty(replace(states["item"], table=factors.items))
        target_fields = np.array(targets, np.float64)
        fold_in = replace(
            self,
            axes=axes,
            penalty=penalty,
            item_weights=weights["item"],
            target_fields=target_fields,
        )
        return replace(factors, fold_in=fold_in)
