"""Data-dependent iALS hyperparameters: from a formula, and on small data from a search.

The search holds out a tenth of the training set. Its budget counts operations and not time, so
that its result is the same on every machine.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mf_torch.backends.base import Backend
from mf_torch.data.randomness import derive_salt, draw_pairs
from mf_torch.evaluation.evaluation_set import EvaluationSet
from mf_torch.evaluation.evaluator import SEARCH_BUDGET, Evaluator
from mf_torch.evaluation.metrics import NDCG
from mf_torch.kernels.numba.vectors import pad_length
from mf_torch.parallel.communicator import Communicator
from mf_torch.scoring.candidates import Candidates
from mf_torch.scoring.factors import Factors
from mf_torch.solvers.problem import Problem

INITIAL_K = 128
_LAMBDA_TO_NOISE_RATIO = 0.38
_COST_BUDGET = 5.0  # in the units of `_Search.estimate_cost`
_MIN_RANKED_USERS = 300  # with a relevant held-out item; the NDCG of fewer is too noisy
_LAMBDA_STEP = 1.5  # the ratio of consecutive lambdas in the search
_MIN_GAIN_PER_STEP = 1.01
_MIN_GAIN_PER_DOUBLING = 1.015
_LAMBDA_FACTOR_PER_DOUBLING = 0.8  # a larger k needs less regularization


class IalsHyperparameters(NamedTuple):
    k: int
    lambda_: float
    unseen_weight: float


FitFunction = Callable[[Problem, IalsHyperparameters], Factors]


def choose_hyperparameters(
    problem: Problem,
    k: int | None,
    lambda_: float | None,
    unseen_weight: float | None,
    *,
    rms_time_decay: float,
    epochs: int,
    fit: FitFunction,
    backend: Backend,
) -> IalsHyperparameters:
    """Derive whichever of `k`, `lambda_` and `unseen_weight` are None.

    `rms_time_decay` scales the noise level, and so the initial lambda.
    """
    user_counts, item_counts = (
        counts[counts > 0] for counts in (problem.ratings.row_counts, problem.item_counts)
    )
    user_count = int(problem.communicator.sum(len(user_counts)))
    communicator = problem.communicator
    weight = unseen_weight or _round_to_two_digits(
        (problem.rating_count / user_count / len(item_counts)) ** 0.5
    )
    max_k = pad_length(1 + min(user_count, len(item_counts)) // 2)
    candidate = IalsHyperparameters(
        k or min(INITIAL_K, max_k),
        lambda_
        or _round_to_two_digits(
            _LAMBDA_TO_NOISE_RATIO
            * rms_time_decay
            * estimate_noise_level(user_counts, item_counts, weight, communicator)
        ),
        weight,
    )
    search = _Search(problem, user_count + len(item_counts), epochs, fit, backend)
    if (k and lambda_) or not search.can_try(candidate, fit_count=3):
        return candidate
    if not lambda_:
        candidate = search.search_lambda(candidate)
    return candidate if k else search.search_k(candidate, max_k, keep_lambda=bool(lambda_))


def estimate_noise_level(
    user_counts: np.ndarray,
    item_counts: np.ndarray,
    weight: float,
    communicator: Communicator = Communicator(),
) -> float:
    """Estimate the largest singular value of pure sampling noise, which lambda has to suppress.

    The matrix is that of the events, each divided by sqrt(n + w N) of its row and its column. If
    users chose items by popularity alone, an entry would have a variance of a_u b_i / events, with
    a and b = n / (n + w N). Such a matrix's norm is about a typical row's length plus a column's.
    """
    a = user_counts / (user_counts + weight * len(item_counts))
    user_count, a_sum, a_squares = communicator.sum([len(a), a.sum(), a @ a])
    b = item_counts / (item_counts + weight * user_count)
    row = a_squares / a_sum * b.sum()
    column = b @ b / b.sum() * a_sum
    return float((row**0.5 + column**0.5) / item_counts.sum() ** 0.5)


class _Search:
    def __init__(
        self, problem: Problem, row_count: int, epochs: int, fit: FitFunction, backend: Backend
    ) -> None:
        self.backend = backend
        self.problem = problem
        self.row_count = row_count
        self.epochs = epochs
        self.fit = fit
        self.budget = _COST_BUDGET
        self.scores: dict[IalsHyperparameters, float] = {}

    def estimate_cost(self, k: int) -> float:
        """Estimate a fit's steps, rotations and eigenvectors. A unit is about 1 s on 2 cores."""
        epoch_cost = (
            6e-10 * self.problem.rating_count * k + 5e-11 * self.row_count * k**2 + 5e-10 * k**3
        )
        return self.epochs * epoch_cost

    def can_try(self, candidate: IalsHyperparameters, *, fit_count: int = 1) -> bool:
        if fit_count * self.estimate_cost(candidate.k) > self.budget:
            return False
        return self.evaluator.evaluation_set.ranked_user_count >= _MIN_RANKED_USERS

    def search_lambda(self, start: IalsHyperparameters) -> IalsHyperparameters:
        """Step lambda until the maximum is bracketed, then interpolate it with a parabola."""

        def scale_lambda(exponent: float) -> IalsHyperparameters:
            return start._replace(
                lambda_=_round_to_two_digits(start.lambda_ * _LAMBDA_STEP**exponent)
            )

        def score_exponent(exponent: int) -> float:
            return self.score(scale_lambda(exponent))

        exponents = [-1, 0] if score_exponent(-1) > score_exponent(0) else [-1, 0, 1]
        while (best := max(exponents, key=score_exponent)) in (exponents[0], exponents[-1]):
            # Larger lambdas reach a narrow peak. Smaller ones reach a plateau, so steps double.
            previous, next_exponent = (
                (exponents[-2], best + 1) if best > 0 else (exponents[1], 2 * best - 1)
            )
            has_plateaued = score_exponent(best) < _MIN_GAIN_PER_STEP * score_exponent(previous)
            if has_plateaued or not self.can_try(start, fit_count=2):
                return scale_lambda(best)
            exponents = sorted([*exponents, next_exponent])
        bracket = exponents[exponents.index(best) - 1 :][:3]
        curvature, slope, _ = np.polyfit(
            bracket, [score_exponent(exponent) for exponent in bracket], 2
        )
        peak = scale_lambda(-slope / (2 * curvature))
        # An estimate of the peak's score, to compare with a larger k.
        self.scores.setdefault(peak, score_exponent(best))
        return peak

    def search_k(
        self, candidate: IalsHyperparameters, max_k: int, *, keep_lambda: bool
    ) -> IalsHyperparameters:
        while 2 * candidate.k <= max_k:
            lower_lambda = _round_to_two_digits(candidate.lambda_ * _LAMBDA_FACTOR_PER_DOUBLING)
            larger = candidate._replace(
                k=2 * candidate.k, lambda_=candidate.lambda_ if keep_lambda else lower_lambda
            )
            if not self.can_try(larger):
                break
            if self.score(larger) < _MIN_GAIN_PER_DOUBLING * self.score(candidate):
                break
            candidate = larger
        return candidate

    def score(self, candidate: IalsHyperparameters) -> float:
        if candidate not in self.scores:
            self.budget -= self.estimate_cost(candidate.k)
            factors = self.fit(
                replace(self.problem, ratings=self.evaluator.evaluation_set.trained), candidate
            )
            self.scores[candidate] = self.evaluator.evaluate(factors).measure(NDCG)
        return self.scores[candidate]

    @cached_property
    def evaluator(self) -> Evaluator:
        problem = self.problem
        ratings = self.problem.ratings
        is_held_out = (
            draw_pairs(ratings, problem.user_hashes, problem.item_hashes, derive_salt("ials"))
            < 2**32 // 10
        )
        evaluation_set = EvaluationSet(
            ratings.filter_entries(is_held_out),
            ratings.filter_entries(~is_held_out),
            problem.scale,
            communicator=problem.communicator,
        )
        candidates = Candidates.from_masks(evaluation_set.item_counts > 0)
        return Evaluator(evaluation_set, candidates, self.backend).sample_users(SEARCH_BUDGET)


def _round_to_two_digits(number: float) -> float:
    """Keep two digits, so that the printed value gives the same model when it is typed."""
    return float(f"{number:.2g}")
