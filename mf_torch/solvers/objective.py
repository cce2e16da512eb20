"""The objective that `sgd`, `autograd`, `als` and the ridge fold-in share.

On standardised ratings it is, with a row for each user and item and n that row's ratings,

    Σ e² + Σ over rows of [ (lambda·n + factor_prior) ‖factors‖² + bias_prior · bias² ]

The model stays in the ratings' units, where the factors' penalty is `scale` times as large.
"""

from typing import Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from mf_torch.arrays import Floats, Integers
from mf_torch.data.randomness import Distribution, derive_salt, draw_rows
from mf_torch.fold_in.ridge import RidgeFoldIn
from mf_torch.option_formatting import format_setting
from mf_torch.solvers.base import IterativeOptions, NotNegative, Positive, allocate_table
from mf_torch.solvers.problem import Problem


class Objective(IterativeOptions):
    lambda_: NotNegative = Field(alias="lambda")
    factor_prior: NotNegative
    bias_prior: NotNegative
    lambda_on_biases: bool
    standardize: bool
    init: Distribution
    init_std: Positive

    def get_scale(self, problem: Problem) -> float:
        return problem.deviation if self.standardize else 1.0

    def compute_decays(self, counts: Integers) -> Floats:
        """Return each row's weight decay for one rating: of its factors, and of its bias."""
        divisors = np.maximum(counts, 1).astype(np.float32)[:, None]
        return self._get_rating_penalties() + self._get_row_penalties() / divisors

    def compute_penalties(self, problem: Problem) -> tuple[Floats, Floats]:
        """Return the penalty on each of a row's `[factors, bias]`: per row, and per rating."""
        penalties = self._get_row_penalties(), self._get_rating_penalties()
        per_row, per_rating = (
            penalty.repeat([self.k, 1]) * self.compute_penalty_units(problem)
            for penalty in penalties
        )
        return per_row, per_rating

    def compute_penalty_units(self, problem: Problem) -> Floats:
        """Convert a penalty of 1 on standardised ratings to rating units: `[factors, bias]`."""
        return np.array([self.get_scale(problem)] * self.k + [1], np.float32)

    def prior(self, problem: Problem) -> RidgeFoldIn:
        per_row, per_rating = self.compute_penalties(problem)
        return RidgeFoldIn(np.zeros_like(per_row), np.diag(per_row), per_rating)

    def initialize_factors(
        self, problem: Problem, *, extra_columns: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return padded user and item tables, with `extra_columns` after the k factors."""
        scale = np.sqrt(self.get_scale(problem)) * (self.init_std if self.init == "normal" else 1)
        tables = []
        for side, hashes, counts in [
            ("users", problem.user_hashes, problem.ratings.row_counts),
            ("items", problem.item_hashes, problem.item_counts),
        ]:
            table = allocate_table(len(hashes), self.k + extra_columns)
            draw_rows(table.numpy(), self.k, hashes, derive_salt(side, self.seed), self.init, scale)
            table.numpy()[counts == 0] = 0
            tables.append(table)
        return tables[0], tables[1]

    def _get_row_penalties(self) -> Floats:
        return np.array([self.factor_prior, self.bias_prior], np.float32)

    def _get_rating_penalties(self) -> Floats:
        return np.array([self.lambda_, self.lambda_ * self.lambda_on_biases], np.float32)


class DescentOptions(Objective):
    """The objective, with the learning rate and its schedule."""

    gamma: Positive
    schedule: Literal["linear", "constant"]
    max_error: Positive | None = None

    def get_error_limit(self, problem: Problem) -> float | None:
        """Return the error clipping threshold, or None if no rating is that far from the mean."""
        limit = (self.max_error or np.inf) * problem.deviation
        return limit if max(abs(bound - problem.mean) for bound in problem.scale) > limit else None

    def compute_gamma(self, epoch: int) -> float:
        return self.gamma * (1 - epoch / self.epochs if self.schedule == "linear" else 1)

    def get_divergence_hint(self) -> str:
        if self.lambda_ > 1:
            return f"Lower lambda: try {format_setting('lambda', 0.04)}."
        advice = f"Lower gamma: try gamma={min(self.gamma / 5, 0.05):g}."
        return advice + " Or the cause may be solver.init=uniform." * (self.init == "uniform")
