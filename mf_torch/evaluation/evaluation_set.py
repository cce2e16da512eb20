"""Held-out ratings, and which of them a top-k list should contain."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mf_torch.arrays import Integers
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import Kind
from mf_torch.parallel.communicator import Communicator


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Held-out ratings. Indices beyond the shape of `trained` are unknown users and items."""

    ratings: CSRMatrix
    trained: CSRMatrix
    scale: tuple[float, float]
    also_excluded: Sequence[CSRMatrix] = ()  # other pairs that the users are known to have rated
    threshold: float | None = None
    include_seen: bool = False  # whether a known pair may be recommended, and be relevant
    communicator: Communicator = field(default_factory=Communicator)
    kind: Kind = "ratings"

    @property
    def relevance_threshold(self) -> float:
        """By default, every event is relevant, and a rating in the top quarter of the scale."""
        if self.threshold is not None:
            return self.threshold
        low, high = self.scale
        return 0 if self.kind == "events" else low + 0.75 * (high - low)

    @property
    def excluded_items(self) -> list[CSRMatrix]:
        return [] if self.include_seen else [self.trained, *self.also_excluded]

    @cached_property
    def relevant_items(self) -> CSRMatrix:
        """The relevant, non-excluded pairs of known users. An unknown item is always a miss."""
        users = self.ratings.expand_rows()
        items = self.ratings.indices
        is_relevant = self.ratings.data >= np.float32(self.relevance_threshold)
        is_relevant &= np.append(self.trained.row_counts, 0).take(users, mode="clip") > 0
        for excluded in self.excluded_items:
            is_relevant[is_relevant] = ~excluded.contains(users[is_relevant], items[is_relevant])
        return self.ratings.filter_entries(is_relevant)

    def sample_users(self, size: int) -> "EvaluationSet":
        """Keep the first `size` users with a relevant item. Rows are in hash order, so random."""
        ranked_users = np.flatnonzero(self.relevant_items.row_counts)
        if self.ranked_user_count <= size:
            return self
        local_count = max(0, size - self.communicator.compute_prefix_sum(len(ranked_users)))
        stop = (
            ranked_users[local_count]
            if local_count < len(ranked_users)
            else self.relevant_items.row_count
        )
        return replace(
            self,
            ratings=self.relevant_items.filter_entries(self.relevant_items.expand_rows() < stop),
        )

    @cached_property
    def ranked_user_count(self) -> int:
        """The number of users with a relevant item, over all ranks."""
        return int(self.communicator.sum(np.count_nonzero(self.relevant_items.row_counts)))

    @cached_property
    def item_counts(self) -> Integers:
        """The number of training ratings of each item, over all ranks."""
        return self.communicator.sum(self.trained.column_counts)
