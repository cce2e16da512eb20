"""The training data of a solver."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import torch

from mf_torch.arrays import Hashes, Integers, Mask
from mf_torch.backends.base import Backend, Matrix
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.outliers import find_full_range, find_scale
from mf_torch.errors import UserError
from mf_torch.parallel.communicator import Communicator
from mf_torch.preprocessing.features import Features
from mf_torch.solvers.grid import Grid, build_block_grid

Layout = TypeVar("Layout")

_MAX_DEVIATION = 1e12  # above it, sums of squared errors overflow float32


@dataclass(frozen=True, eq=False)
class Problem:
    """Training ratings, and statistics derived from them. The jobs of a sweep share one.

    `ratings` are those of this process's users, while the statistics cover all processes.
    """

    ratings: CSRMatrix
    user_hashes: Hashes
    item_hashes: Hashes
    communicator: Communicator = field(default_factory=Communicator)
    detects_outliers: bool = True
    user_features: Features | None = None
    item_features: Features | None = None
    resolved_options: dict[Any, Any] = field(default_factory=dict, init=False)  # a solver's cache
    _layouts: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @cached_property
    def item_counts(self) -> Integers:
        return self.communicator.sum(self.ratings.column_counts)

    @cached_property
    def rating_count(self) -> int:
        return int(self.item_counts.sum())

    @cached_property
    def mean(self) -> float:
        total = self.communicator.sum(self.ratings.data.sum(dtype=np.float64))
        return float(np.float32(total / self.rating_count))  # rounding hides the order of the sum

    @cached_property
    def deviation(self) -> float:
        """The ratings' standard deviation, or 1 if they are all the same."""
        values = self.ratings.data
        squared_error_sum = 0.0
        for start in range(0, len(values), 2**16):
            squared_error_sum += np.square(
                values[start : start + 2**16] - np.float64(self.mean)
            ).sum()
        deviation = (
            float(np.float32(np.sqrt(self.communicator.sum(squared_error_sum) / self.rating_count)))
            or 1.0
        )
        if not 1 / _MAX_DEVIATION < deviation < _MAX_DEVIATION:
            raise UserError(
                f"The ratings have a standard deviation of {deviation:.3g}, and the limits are "
                f"{1 / _MAX_DEVIATION:g} and {_MAX_DEVIATION:g}. Express them in another unit."
            )
        return deviation

    @cached_property
    def scale(self) -> tuple[float, float]:
        """The lowest and the highest rating, excluding outliers."""
        return (find_scale if self.detects_outliers else find_full_range)(
            self.ratings.data, self.communicator
        )

    @cached_property
    def outlier_count(self) -> int:
        low, high = self.scale
        values = self.ratings.data
        return int(
            self.communicator.sum(np.count_nonzero(values < low) + np.count_nonzero(values > high))
        )

    def clip_outliers(self) -> Self:
        """Return the problem with its outliers clipped to `scale`."""
        return self._clipped if self.outlier_count else self

    @cached_property
    def _clipped(self) -> Self:
        return replace(self, ratings=self.ratings.clip_data(*self.scale))

    def mark_known_pairs(self, ratings: CSRMatrix) -> Mask:
        """Mark the ratings whose user and item both have a training rating."""
        has_user = (self.ratings.row_counts > 0).repeat(ratings.row_counts)
        return has_user & (self.item_counts > 0)[ratings.indices]

    def get_matrices(self, backend: Backend) -> tuple[Any, Any]:
        """Return the ratings on `backend`, by user and by item."""

        def build() -> tuple[Matrix, Matrix]:
            by_user = backend.to_matrix(self.ratings)
            return by_user, backend.transpose(by_user)

        return self._get_layout(("matrices", backend.device), build)

    def get_grid(self, blocks: int, device: torch.device) -> Grid:
        """Return the ratings as a grid, for training on `device`."""
        arguments = self.ratings, self.user_hashes, self.item_counts, device
        build = partial(
            build_block_grid,
            *arguments,
            blocks=blocks,
            local_blocks=self.communicator.get_shard(blocks),
        )
        return self._get_layout(("grid", blocks, device), build)

    def release_layouts(self) -> None:
        """Free the cached layouts and the clipped ratings. Call it if no job will follow."""
        self._layouts.clear()
        vars(self).pop("_clipped", None)

    def _get_layout(self, key: Hashable, build: Callable[[], Layout]) -> Layout:
        """Cache the latest layout of the ratings for a sweep's next job."""
        if key not in self._layouts:
            self._layouts.clear()
            self._layouts[key] = build()
        return self._layouts[key]
