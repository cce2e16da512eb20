"""The training target of each rating or event in a ranking model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Floats, Integers
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.times import DAY
from mf_torch.errors import UserError
from mf_torch.parallel.communicator import Communicator


class Targets(NamedTuple):
    """What iALS fits a pair's score to: 1 + z / 2, with z its rating's standard score.

    z is clipped to ±3, and is 0 for an event. The target halves with each half-life of age. Any
    rating is implicit positive feedback, unless the user's highest rating is below the mean.
    """

    mean: float
    deviation: float
    dislike: float  # the distance below `mean` at which a rating's dislike weight reaches 1
    half_life: float  # in microseconds; infinite for no time decay
    latest: float  # the time of the last training event

    @property
    def has_half_life(self) -> bool:
        return self.half_life < np.inf

    def compute_targets(self, ratings: CSRMatrix) -> Floats:
        targets = (ratings.data - np.float32(self.mean)) / np.float32(2 * self.deviation)
        targets += 1
        targets.clip(-0.5, 2.5, out=targets)
        if (user_weights := self.compute_negative_feedback_weights(ratings)).any():
            is_affected = (user_weights > 0).repeat(ratings.row_counts)
            weights = user_weights.repeat(ratings.row_counts * (user_weights > 0))
            targets[is_affected] -= weights * targets[is_affected].clip(0)
        if ratings.times is not None and self.has_half_life:
            targets *= self.compute_time_decay(ratings.times)
        return targets

    def convert_to_weights(self, ratings: CSRMatrix) -> CSRMatrix:
        """Return `ratings` with max(target, 0) as values: the pair weights of a ranking loss."""
        return replace(ratings, data=self.compute_targets(ratings).clip(0), times=None)

    def compute_time_decay(self, times: Integers) -> NDArray[np.float64]:
        return np.exp2(np.minimum(times - self.latest, 0) / self.half_life)

    def compute_rms_time_decay(
        self, ratings: CSRMatrix, communicator: Communicator = Communicator()
    ) -> float:
        """Return the root mean square decay. Raise UserError if Σ decay < √(event count) / 2."""
        if ratings.times is None or not self.has_half_life:
            return 1
        decay = self.compute_time_decay(ratings.times)
        count, total, squares = communicator.sum(np.array([len(decay), decay.sum(), decay @ decay]))
        if total < count**0.5 / 2:
            latest_date = np.datetime64(int(self.latest), "us").astype("datetime64[D]")
            raise UserError(
                f"With a half-life of {self.half_life / DAY:g} days before the last event, on "
                f"{latest_date}, the {count:,.0f} events have a total weight of {total:.3g}. "
                "Correct that date, or raise the half-life."
            )
        return float(np.sqrt(squares / count))

    def compute_dislike_weights(self, values: Floats) -> Floats:
        """Return clip((mean − value) / dislike, 0, 1) for each of `values`."""
        return ((np.float32(self.mean) - values) / np.float32(self.dislike)).clip(0, 1)

    def compute_negative_feedback_weights(self, ratings: CSRMatrix) -> Floats:
        """Return the dislike weight of each row's maximum rating; 0 for an empty row."""
        weights = np.zeros(ratings.row_count, np.float32)
        is_nonempty = ratings.row_counts > 0
        max_ratings = np.maximum.reduceat(ratings.data, ratings.indptr[:-1][is_nonempty])
        weights[is_nonempty] = self.compute_dislike_weights(max_ratings)
        return weights
