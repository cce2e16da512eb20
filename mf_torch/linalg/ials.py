"""Half an epoch of implicit ALS, which training and updates share.

`solvers/ials.py` has the objective. Both tables are first rotated so that the fixed side's Gram
matrix is diagonal. No score changes, and the sum over all pairs becomes a penalty on each
dimension. A conjugate-gradient step for a row then costs n·k, with no k² term.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mf_torch.arrays import Array, Floats, Integers, Rows
from mf_torch.backends.base import Backend, Matrix
from mf_torch.backends.cpu import CPU
from mf_torch.data.csr import compute_weighted_median_count
from mf_torch.linalg.least_squares import fit_rows
from mf_torch.linalg.ridge import Ridge
from mf_torch.parallel.communicator import Communicator
from mf_torch.preprocessing.features import Features

_FEATURE_PRIOR_WEIGHT = 0.6  # more gained a little on dense data, and lost on very sparse data


@dataclass(frozen=True, eq=False)
class IalsFactorState:
    """The user or the item factors, with statistics. `table` and `weights` are on `backend`."""

    table: Array  # the factors, padded
    counts: Integers  # of each row's events
    weights: Array  # of each row's events
    features: Features | None
    # Has several ranks if the rows are sharded.
    communicator: Communicator = field(default_factory=Communicator)
    backend: Backend = CPU

    @cached_property
    def trained_count(self) -> int:
        return int(self.communicator.sum(len(self.trained)))

    @cached_property
    def trained(self) -> Rows:
        return np.flatnonzero(self.counts).astype(np.int32)

    @cached_property
    def trained_on_device(self) -> Array:
        return self.backend.to_device(self.trained)

    @cached_property
    def ridge(self) -> Ridge | None:
        return Ridge(self.features, self.counts > 0) if self.features else None

    def estimate_mean_squares(self) -> Array:
        """Estimate the mean square of each factor over all events."""
        backend = self.backend
        sample = self.table[self._sample]
        if self.communicator.size > 1:
            sample = backend.to_device(
                np.concatenate(self.communicator.all_gather(backend.to_host(sample)))
            )
        return backend.xp.square(sample).mean(axis=0)

    @cached_property
    def _sample(self) -> Array:
        """The rows of about a thousand evenly spaced events."""
        local_count = int(self.counts.sum())
        ends = self.counts.cumsum()
        step = 1 + int(self.communicator.sum(local_count)) // 1024
        events = np.arange(
            -self.communicator.compute_prefix_sum(local_count) % step, local_count, step
        )
        return self.backend.to_device(np.searchsorted(ends, events, "right"))


class IalsObjective(NamedTuple):
    k: int
    lambda_: float
    unseen_weight: float

    def diagonalize_penalty(self, fixed: IalsFactorState) -> tuple[Array, Array]:
        """Return the basis that diagonalizes a row's penalty, and the diagonal for 0 events."""
        xp = fixed.backend.xp
        gram = fixed.backend.compute_gram(fixed.table[:, : self.k], fixed.trained_on_device)
        squares, axes = xp.linalg.eigh(fixed.communicator.all_reduce(gram))
        penalty = self.unseen_weight * (squares.clip(0) + self.lambda_ * fixed.trained_count)
        return xp.asarray(axes, dtype=xp.float32), xp.asarray(penalty, dtype=xp.float32)

    def run_half_epoch(
        self,
        state: IalsFactorState,
        fixed: IalsFactorState,
        targets: Matrix,
        steps: int,
        *,
        with_features: bool,
    ) -> tuple[Array, Array]:
        """Rotate both tables, and fit the rows that have `targets`. Return the axes and penalty."""
        k = self.k
        backend = state.backend
        axes, penalty = self.diagonalize_penalty(fixed)
        for rotated in (state, fixed):
            backend.rotate_rows(rotated.table[:, :k], rotated.trained_on_device, axes)
        per_event = backend.fill_array(k, self.lambda_)
        fit_rows(
            state.table,
            targets,
            fixed.table,
            backend.fill_array(len(fixed.table), 0),
            penalty=penalty,
            per_rating=per_event,
            means=self._compute_prior_means(state, fixed, penalty) if with_features else None,
            row_weights=state.weights,
            column_weights=fixed.weights,
            steps=steps,
            diagonal=backend.xp.stack([penalty, per_event + fixed.estimate_mean_squares()[:k]]),
            backend=backend,
            communicator=fixed.communicator,
        )
        return axes, penalty

    def _compute_prior_means(
        self, state: IalsFactorState, fixed: IalsFactorState, penalty: Array
    ) -> Array | None:
        """Return means from the features. Only regularization shrinks to them, not unseen pairs."""
        if state.ridge is None:
            return None
        table = state.backend.to_host(state.table)  # the regression on features runs on the CPU
        added = state.ridge.estimate(table[:, : self.k], state.trained, passes=6).added
        event_penalty = self.lambda_ * state.counts[state.trained, None].astype(np.float32)
        added *= _FEATURE_PRIOR_WEIGHT * (
            event_penalty + self.lambda_ * self.unseen_weight * fixed.trained_count
        )
        added /= event_penalty + state.backend.to_host(penalty)
        means = np.zeros_like(table)
        means[state.trained, : self.k] = added
        return state.backend.to_device(means)


def compute_item_weights(counts: Integers, popularity_discount: float) -> Floats:
    relative_rarity = compute_weighted_median_count(counts) / np.maximum(counts, 1)
    return (relative_rarity**popularity_discount).astype("f4")
