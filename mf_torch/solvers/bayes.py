"""Bayesian matrix factorization by Gibbs sampling, which needs no hyperparameter tuning."""

from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from mf_torch.backends.dense import limit_blas_threads
from mf_torch.data.randomness import derive_salt
from mf_torch.fold_in.ridge import RidgeFoldIn
from mf_torch.inference.uncertainty import Uncertainty
from mf_torch.kernels.numba.vectors import pad_length
from mf_torch.linalg.low_rank_average import update_low_rank_average
from mf_torch.model import MatrixFactorization
from mf_torch.parallel import threads
from mf_torch.scoring.factors import Factors
from mf_torch.solvers.base import MAX_K, IterativeOptions, Solver, allocate_table
from mf_torch.solvers.bayes_side import GibbsFactorState
from mf_torch.solvers.bias_tables import use_as_features, wrap_tables
from mf_torch.solvers.problem import Problem


class BayesOptions(IterativeOptions):
    saved_rank: Annotated[int, Field(ge=1, le=MAX_K)] | None
    who_rated_what: bool

    @property
    def rank(self) -> int:
        return self.saved_rank or 2 * self.k


class Bayes(Solver[BayesOptions]):
    """Each epoch samples a model from the posterior. `model` is the mean of their predictions.

    The factors of two samples differ by a rotation, so their products are averaged instead.
    `bayes_side.py` has the priors.
    """

    options_type = BayesOptions
    later_state = ("users.spread", "items.spread")

    model: MatrixFactorization

    def __init__(self, options: BayesOptions, problem: Problem, device: torch.device) -> None:
        super().__init__(options, problem, device)
        create_state = partial(
            GibbsFactorState, k=options.k, deviation=problem.deviation, seed=options.seed
        )
        self.users = create_state(
            "users",
            problem.ratings,
            problem.user_hashes,
            problem.user_features,
            degrees_of_freedom=15,
        )
        _, by_item = problem.get_matrices(self.backend)
        self.items = create_state(
            "items", by_item, problem.item_hashes, problem.item_features, degrees_of_freedom=50
        )
        self.noise_precision = torch.tensor(2 / problem.deviation**2, dtype=torch.float64)
        self.means = (
            allocate_table(len(self.users.rows), options.rank + 1),
            allocate_table(len(self.items.rows), options.rank + 1),
        )
        self.model = wrap_tables(*self.means, options.rank, problem.mean)

    @classmethod
    def count_floats_per_row(cls, options: BayesOptions) -> int:
        return 8 * pad_length(options.k + 1) + 4 * pad_length(options.rank + 1)

    def run_epoch(self, epoch: int) -> None:
        pairs = [(self.users, self.items), (self.items, self.users)]
        for side, other in pairs:
            side.sample_rows(other, self.problem.mean, float(self.noise_precision), epoch)
        threads.map_parallel(
            lambda pair: pair[0].sample_prior(
                pair[1], epoch, who_rated_what=self.options.who_rated_what
            ),
            pairs,
            work=4 * self.problem.rating_count,
        )
        self._sample_noise(epoch)
        # Later samples get larger weights, which replaces a burn-in period.
        with limit_blas_threads():
            self._update_average(weight=2 / (epoch + 2))

    def fold_in(self) -> RidgeFoldIn:
        """Return a prior for new users, from the mean and covariance of the trained users."""
        rows = self.means[0].numpy()[self.users.is_rated, : self.options.rank + 1]
        counts = self.problem.ratings.row_counts[self.users.is_rated]
        # A user with few ratings is shrunk towards the mean, so rows are weighted by count.
        covariance = np.cov(rows, rowvar=False, fweights=counts, ddof=0)
        covariance += np.diag(1e-4 * np.repeat(self.users.units[-2:], [self.options.rank, 1]))
        precision = np.linalg.inv(covariance) / float(self.noise_precision)
        fields = rows.mean(axis=0), precision, np.zeros(len(precision))
        return RidgeFoldIn(*(np.asarray(field, np.float32) for field in fields))

    def get_uncertainty(self) -> Uncertainty:
        sides = self.users.compute_spread(self.items), self.items.compute_spread(self.users)
        return Uncertainty(1 / float(self.noise_precision), *sides)

    def state_dict(self) -> dict[str, Tensor]:
        sampler_state = self.users.state_dict() | self.items.state_dict()
        return super().state_dict() | sampler_state | {"noise_precision": self.noise_precision}

    def _sample_noise(self, epoch: int) -> None:
        """Sample each user's and item's noise precision scale, then `noise_precision`."""
        ratings = self.problem.ratings
        precision = float(self.noise_precision)
        with use_as_features(self.items.rows, self.options.k, self.problem.mean) as offsets:
            zero_bias = np.zeros(ratings.row_count, np.float32)  # padded rows multiply faster
            sample = Factors(self.users.rows, self.items.rows, zero_bias, offsets, 0.0)
            squares = sample.to(self.backend).predict(ratings.expand_rows(), ratings.indices)
        squares -= ratings.data
        squares *= squares
        user_errors = ratings.sum_by_row(
            squares * self.items.noise_precision_scale.take(ratings.indices)
        )
        self.users.sample_noise_precision_scale(precision * user_errors, epoch)
        squares *= self.users.noise_precision_scale.repeat(ratings.row_counts)
        item_errors = np.bincount(ratings.indices, squares, ratings.column_count)
        self.items.sample_noise_precision_scale(precision * item_errors, epoch)
        error_sum = (item_errors * self.items.noise_precision_scale).sum()
        error_sum += self.problem.deviation**2
        rng = np.random.default_rng(derive_salt("noise", self.options.seed, epoch))
        self.noise_precision.fill_(rng.gamma((1 + len(ratings)) / 2, 2 / error_sum))

    def _update_average(self, weight: float) -> None:
        """Add this iteration's predictions to the average, in which a zero row is the prior mean.

        They come from the rows' conditional means, not their samples. Given everything else, a user
        and an item with no rating between them are independent, so that only removes noise.
        """
        k = self.options.k
        users = self.users
        items = self.items
        user_center = users.center
        item_center = items.center
        center_prediction = user_center[k] + item_center[k] + user_center[:k] @ item_center[:k]
        self.model.mean += weight * (self.problem.mean + float(center_prediction) - self.model.mean)
        user_means, item_means = (table.numpy()[:, : self.options.rank + 1] for table in self.means)
        update_low_rank_average(
            (user_means, item_means),
            (users.compute_offsets()[:, : k + 1], items.compute_offsets()[:, : k + 1]),
            weight,
            (users.ratings.row_counts, items.ratings.row_counts),
            to_bias=(np.append(item_center[:k], 1), np.append(user_center[:k], 1)),
        )
