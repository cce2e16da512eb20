"""The predictive standard deviation of a `bayes` model.

    variance(u, i) = noise · spread_u · spread_i + factor_variance_u + factor_variance_i

A row's spread is its noise variance multiplier, the posterior mean of 1 / tau. Its factor variance
is the predictive variance due to the uncertainty of its factors. With n its rating count, and s_d
the mean square of the other side's factor d, that is the fixed point of

    factor_variance = Σ_d s_d / (precision_d + n s_d / (noise · spread + factor_variance))

which holds for a ridge regression on n random rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Floats, Integers, Rows

_FIXED_POINT_ITERATIONS = 4


class PosteriorSummary(NamedTuple):
    """Posterior statistics of the users or of the items."""

    row_spreads: Floats
    default_spread: Floats  # a scalar, for rows that were not sampled
    precision: Floats
    squares: Floats

    def compute_variance_terms(
        self, rows: Rows, counts: Integers, noise: float
    ) -> NDArray[np.float64]:
        """Return the spread and the factor variance of each of `rows`; -1 is an unknown row."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        spread = _take_or_default(self.row_spreads, distinct, self.default_spread.item())
        n = _take_or_default(counts, distinct, 0)
        factor_variance = np.zeros(len(distinct))
        for _ in range(_FIXED_POINT_ITERATIONS):
            data_precision = (n / (noise * spread + factor_variance))[:, None] * self.squares
            factor_variance = (self.squares / (self.precision + data_precision)).sum(axis=1)
        return np.stack([spread, factor_variance])[:, inverse]


class Uncertainty(NamedTuple):
    noise: float
    users: PosteriorSummary
    items: PosteriorSummary

    def predict_std(self, users: Rows, items: Rows, counts: tuple[Integers, Integers]) -> Floats:
        user_spread, user_variance = self.users.compute_variance_terms(users, counts[0], self.noise)
        item_spread, item_variance = self.items.compute_variance_terms(items, counts[1], self.noise)
        variance = self.noise * user_spread * item_spread + user_variance + item_variance
        return np.sqrt(variance).astype(np.float32)


def _take_or_default(values: Floats | Integers, rows: Rows, default: float) -> NDArray[np.float64]:
    result = np.full(len(rows), float(default))
    is_in_range = (rows >= 0) & (rows < len(values))
    result[is_in_range] = values[rows[is_in_range]]
    return result
