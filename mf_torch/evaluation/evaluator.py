"""The evaluator, shared by training curves, the ranker's search, `evaluate` and updates."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mf_torch.arrays import Array
from mf_torch.backends.base import Backend, Matrix
from mf_torch.backends.cpu import CPU
from mf_torch.evaluation.evaluation_set import EvaluationSet
from mf_torch.evaluation.metrics import LIST_LENGTH, Metric
from mf_torch.scoring.candidates import Candidates
from mf_torch.scoring.factors import Factors, Scorer
from mf_torch.scoring.top_k import find_top_items

_MAX_CACHED_PAIRS = 2**21  # a larger set is expanded again for each pass, to save memory


class SampleBudget(NamedTuple):
    """Top-k metrics sample max(`min_users`, `score_count` / candidate count) users."""

    score_count: int
    min_users: int


CURVE_BUDGET = SampleBudget(5 * 10**7, 500)
FINAL_BUDGET = SampleBudget(3 * 10**8, 2000)
UPDATE_BUDGET = SampleBudget(10**7, 500)
SEARCH_BUDGET = SampleBudget(0, 3000)


class ErrorMetrics(NamedTuple):
    rmse: float
    mae: float
    overshoot: float  # how far unclipped predictions exceed the scale; NaN if any is NaN


class RankingMetrics(NamedTuple):
    precision: float
    recall: float
    ndcg: float
    coverage: float


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Scores models on one evaluation set, whose arrays it copies to `backend` once.

    Only sums are copied back.
    """

    evaluation_set: EvaluationSet
    candidates: Candidates | None = None  # for the top-k metrics
    backend: Backend = CPU
    n: int = LIST_LENGTH

    def evaluate(self, predictor: Scorer, ranker: Scorer | None = None) -> "Evaluation":
        """Measure errors with `predictor`, and top-k metrics with `ranker` if it is given."""
        return Evaluation(self, predictor, ranker or predictor)

    def evaluate_popularity(self) -> "Evaluation":
        """Evaluate the baseline that scores each item by its number of training ratings."""
        user_bias = np.zeros(self.evaluation_set.trained.row_count)
        return self.evaluate(Factors.from_biases(user_bias, self.evaluation_set.item_counts, 0.0))

    def sample_users(self, budget: SampleBudget) -> Self:
        """Return an evaluator of a fixed sample of the users, or this one if all fit `budget`."""
        assert self.candidates
        evaluation_set = self.evaluation_set.sample_users(
            max(budget.min_users, budget.score_count // self.candidates.stop)
        )
        if evaluation_set is self.evaluation_set:
            return self
        return replace(self, evaluation_set=evaluation_set)

    def compute_errors(self, scorer: Scorer) -> ErrorMetrics:
        """Return the errors of predictions that are clipped to the scale."""
        scorer = scorer.to(self.backend)
        xp = self.backend.xp
        low, high = self.evaluation_set.scale
        sums = np.zeros(3)
        overshoot = 0.0
        for users, items, values in self._iterate_pairs():
            predictions = scorer.predict(users, items)
            extremes = [predictions.max() - high, low - predictions.min()]
            errors = xp.clip(predictions, low, high, out=predictions)
            errors -= values
            totals = [xp.abs(errors, out=errors).sum(), xp.square(errors, out=errors).sum()]
            statistics = self.backend.to_host(xp.stack([*totals, *extremes]))
            sums += len(errors), *statistics[:2]
            overshoot = np.max([overshoot, *statistics[2:]])
        count, absolute, squared, overshoot = self.evaluation_set.communicator.sum(
            [*sums, overshoot]
        ).tolist()
        return ErrorMetrics((squared / count) ** 0.5, absolute / count, overshoot)

    def compute_ranking_metrics(self, scorer: Scorer) -> RankingMetrics:
        """Return means over the users with a relevant item. A hit gains 1 / log₂(1 + rank)."""
        scorer = scorer.to(self.backend)
        evaluation_set = self.evaluation_set
        if not evaluation_set.ranked_user_count:
            return RankingMetrics(*[np.nan] * 4)
        xp = self.backend.xp
        device = self.backend.device
        max_length = min(self.n, evaluation_set.relevant_items.column_count)
        gains = 1 / xp.log2(xp.arange(2, 2 + max_length, dtype=xp.float64, device=device))
        sums = xp.zeros(3, dtype=xp.float64, device=device)
        # The extra entry absorbs the index −1 that pads a short result.
        is_listed = xp.zeros(evaluation_set.trained.column_count + 1, dtype=xp.int32, device=device)
        blocks = find_top_items(
            scorer, self._candidates, self._ranked_users, self.n, self._excluded
        )
        for users, items, _ in blocks:
            is_hit = xp.asarray(self._relevant.contains(users[:, None], items), dtype=xp.float64)
            relevant_counts = self._relevant.row_counts[users]
            ideal_gains = gains.cumsum(0)[relevant_counts.clip(max=max_length) - 1]
            recalls = is_hit.sum(1) / relevant_counts
            ndcgs = (is_hit * gains[: is_hit.shape[1]]).sum(1) / ideal_gains
            sums += xp.stack([is_hit.sum() / self.n, recalls.sum(), ndcgs.sum()])
            is_listed[items] = 1
        listed_count = int(xp.count_nonzero(evaluation_set.communicator.all_reduce(is_listed)[:-1]))
        precision, recall, ndcg = (
            evaluation_set.communicator.all_reduce(sums) / evaluation_set.ranked_user_count
        ).tolist()
        coverage = listed_count / np.count_nonzero(evaluation_set.item_counts)
        return RankingMetrics(precision, recall, ndcg, float(coverage))

    def _iterate_pairs(self) -> Iterable[tuple[Array, ...]]:
        if len(self.evaluation_set.ratings) <= _MAX_CACHED_PAIRS:
            return self._pairs
        return self._copy_pairs()

    @cached_property
    def _candidates(self) -> Candidates:
        assert self.candidates
        return self.candidates.to(self.backend)

    @cached_property
    def _ranked_users(self) -> Array:
        return self.backend.to_device(
            np.flatnonzero(self.evaluation_set.relevant_items.row_counts).astype(np.int32)
        )

    @cached_property
    def _relevant(self) -> Matrix:
        return self.backend.to_matrix(self.evaluation_set.relevant_items, with_values=False)

    @cached_property
    def _excluded(self) -> list[Matrix]:
        """`excluded_items` on the backend. For a small user sample, the other rows are empty."""
        matrices = self.evaluation_set.excluded_items
        is_ranked = self.evaluation_set.relevant_items.row_counts > 0
        if 8 * np.count_nonzero(is_ranked) < len(is_ranked):
            rows = np.where(is_ranked, np.arange(len(is_ranked), dtype=np.int32), -1)
            matrices = [matrix.select_rows(rows) for matrix in matrices]
        return [self.backend.to_matrix(matrix, with_values=False) for matrix in matrices]

    @cached_property
    def _pairs(self) -> list[tuple[Array, ...]]:
        return list(self._copy_pairs())

    def _copy_pairs(self) -> Iterator[tuple[Array, ...]]:
        return (
            tuple(map(self.backend.to_device, chunk))
            for chunk in self.evaluation_set.ratings.iterate_chunks()
        )


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The results of one model. Each pass is made once, when a metric first needs it."""

    evaluator: Evaluator
    predictor: Scorer
    ranker: Scorer

    def measure(self, metric: Metric) -> float:
        """Return the metric, or NaN if there is nothing to measure."""
        return getattr(self.ranking if metric.scores_lists else self.errors, metric.name)

    @cached_property
    def errors(self) -> ErrorMetrics:
        return self.evaluator.compute_errors(self.predictor)

    @cached_property
    def ranking(self) -> RankingMetrics:
        return self.evaluator.compute_ranking_metrics(self.ranker)
