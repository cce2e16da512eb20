"""The changed ratings of an update, and the order in which their rows are fitted again."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mf_torch.arrays import Floats, Integers, Mask, Rows
from mf_torch.data.csr import CSRMatrix, count_indices
from mf_torch.data.entities import ENTITY_TYPES, EntityType
from mf_torch.data.sorting import transpose
from mf_torch.preprocessing.features import Features

_COLD_START_STEPS = 10  # of conjugate gradients, for a row whose ratings are a quarter new or more


@dataclass(frozen=True, eq=False)
class UpdateBatch:
    ratings: CSRMatrix  # all the training ratings, the changed ones included, as solvers take them
    features: dict[EntityType, Features]  # over the model's rows
    # The changed pairs, as in `Change`
    users: Rows
    items: Rows
    old_values: Floats
    new_values: Floats

    def schedule_rounds(self, steps: int) -> Iterator[tuple[EntityType, Mask, int]]:
        """Yield a side, its rows to fit and their steps. Mostly new rows come first and last."""
        changed = self.is_changed
        mostly_new = self.is_mostly_new
        rounds: list[tuple[EntityType, Mask, int]] = [
            ("user", mostly_new["user"], _COLD_START_STEPS),
            ("item", mostly_new["item"], _COLD_START_STEPS),
            ("item", changed["item"], steps),
            ("user", changed["user"] & ~mostly_new["user"], steps),
            ("user", mostly_new["user"], _COLD_START_STEPS),
        ]
        return ((side, rows, step_count) for side, rows, step_count in rounds if rows.any())

    @staticmethod
    def select_rows(matrix: CSRMatrix, side: EntityType, rows: Mask) -> CSRMatrix:
        """Return the matrix with this side as its rows, and the ratings of these rows alone."""
        if side == "user":
            if 20 * matrix.row_counts[rows].sum() > len(matrix):
                return matrix.filter_entries(rows.repeat(matrix.row_counts))
            return matrix.select_rows(np.where(rows, np.arange(len(rows), dtype=np.int32), -1))
        return transpose(matrix.filter_entries(rows.take(matrix.indices)))

    @cached_property
    def counts(self) -> dict[EntityType, Integers]:
        return {"user": self.ratings.row_counts, "item": self.ratings.column_counts}

    @cached_property
    def change_counts(self) -> dict[EntityType, Integers]:
        sides = zip(ENTITY_TYPES, (self.users, self.items), strict=True)
        return {side: count_indices(rows, len(self.counts[side])) for side, rows in sides}

    @cached_property
    def is_changed(self) -> dict[EntityType, Mask]:
        return {
            side: (self.change_counts[side] > 0) & (self.counts[side] > 0) for side in ENTITY_TYPES
        }

    @cached_property
    def is_mostly_new(self) -> dict[EntityType, Mask]:
        return {
            side: self.is_changed[side] & (4 * self.change_counts[side] >= self.counts[side])
            for side in ENTITY_TYPES
        }
