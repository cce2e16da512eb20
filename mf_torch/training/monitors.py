"""Monitors evaluate a solver on each set of the split, by rating error or by ranking quality."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from mf_torch.arrays import Integers, Mask
from mf_torch.backends.cpu import CPU
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import ENTITY_TYPES, EntityType
from mf_torch.data.randomness import derive_salt, draw_pairs
from mf_torch.errors import DivergedError, UserError
from mf_torch.evaluation.evaluation_set import EvaluationSet
from mf_torch.evaluation.evaluator import (
    CURVE_BUDGET,
    FINAL_BUDGET,
    Evaluation,
    Evaluator,
)
from mf_torch.evaluation.metrics import MAE, NDCG, RECALL, RMSE, Metric
from mf_torch.inference.cold_start import fit_cold_start_rows
from mf_torch.preprocessing.features import Features
from mf_torch.scoring.candidates import Candidates, CandidateSelector
from mf_torch.scoring.factors import Factors
from mf_torch.solvers.base import Solver
from mf_torch.training.job import Job
from mf_torch.training.settings import Settings

# Above `_MAX_UNSAMPLED_RATINGS`, the learning curve is computed on a sample.
_MAX_UNSAMPLED_RATINGS = 1_000_000
_SAMPLE_SIZE = 100_000


class Monitor(ABC):
    metric: ClassVar[Metric]
    curves: ClassVar[tuple[str, ...]]  # the sets that have a learning curve
    baseline_name: ClassVar[str]

    def __init__(self, job: Job, solver: Solver[Any], parts: dict[str, CSRMatrix]) -> None:
        self.job = job
        self.solver = solver
        self.problem = solver.problem
        self.epoch = 0  # of the current weights
        self.scorer = solver.get_scorer()
        self.parts = {
            name: self._create_evaluator(parts, name) for name in self.curves if name in parts
        }
        if "valid" in parts and job.settings.run.split.valid_on == "known":
            self.parts |= {"all_valid": self.parts["valid"], "valid": self.select_known("valid")}
            if not self.problem.communicator.sum(len(self.parts["valid"].evaluation_set.ratings)):
                raise UserError(
                    "No validation rating has a user and an item that were trained on, so model "
                    "selection is impossible. Use split=latest, or raise split.valid_fraction."
                )

    def record_epoch(self, epoch: int, *, may_be_final: bool) -> None:
        """Use the weights after `epoch`. `may_be_final` is true if they may be the saved ones."""
        self.epoch = epoch
        self.scorer = self.solver.get_scorer()

    def evaluate(self, evaluator: Evaluator) -> Evaluation:
        return evaluator.evaluate(self.scorer)

    @abstractmethod
    def evaluate_baseline(self, evaluator: Evaluator) -> Evaluation: ...

    @abstractmethod
    def sample_part(self, part: str, *, for_curve: bool) -> Evaluator:
        """Return the evaluator of the set `part`, or of a fixed sample if the set is large."""

    @abstractmethod
    def measure_details(self, test: Evaluation | None) -> dict[str, Any]:
        """Return the metrics that are reported in addition to `metric` on each set."""

    def select_known(self, part: str) -> Evaluator:
        """Return the evaluator of those ratings whose user and item were trained on."""
        return self._filter_part(
            part, self.problem.mark_known_pairs(self.parts[part].evaluation_set.ratings)
        )

    def _filter_part(self, part: str, mask: Mask) -> Evaluator:
        evaluation_set = self.parts[part].evaluation_set
        return replace(
            self.parts[part],
            evaluation_set=replace(
                evaluation_set, ratings=evaluation_set.ratings.filter_entries(mask)
            ),
        )

    @cached_property
    def _candidates(self) -> Candidates | None:
        return None

    def _create_evaluator(self, parts: dict[str, CSRMatrix], name: str) -> Evaluator:
        # Test items are never excluded, since the test set must not affect model selection.
        excluded = [parts["valid"]] if name == "test" and "valid" in parts else []
        evaluation_set = EvaluationSet(
            parts[name],
            parts["train"],
            self.problem.scale,
            excluded,
            communicator=self.job.communicator,
            kind=self.job.inputs.kind,
        )
        return Evaluator(evaluation_set, self._candidates, self.scorer.backend)

    def _create_divergence_error(self) -> DivergedError:
        hint = self.solver.options.get_divergence_hint()
        return DivergedError(f"Training diverged in epoch {self.epoch}. {hint}")


class RatingMonitor(Monitor):
    metric = RMSE
    curves = ("train", "valid", "test")
    baseline_name = "mean"

    def record_epoch(self, epoch: int, *, may_be_final: bool) -> None:
        super().record_epoch(epoch, may_be_final=may_be_final)
        if may_be_final and self._cold_start_rows:
            factors = self.solver.get_factors().to(CPU)
            for entity_type, (features, counts, is_cold) in self._cold_start_rows.items():
                factors = fit_cold_start_rows(
                    factors, entity_type, features, counts, is_cold, ranks=False
                )
            self.scorer = factors.to(self.scorer.backend)

    def evaluate(self, evaluator: Evaluator) -> Evaluation:
        evaluation = super().evaluate(evaluator)
        low, high = self.problem.scale
        if not evaluation.errors.overshoot < 1000 * max(high - low, self.problem.deviation):
            raise self._create_divergence_error()  # clipping would hide it
        return evaluation

    def evaluate_baseline(self, evaluator: Evaluator) -> Evaluation:
        return evaluator.evaluate(Factors.from_biases(np.zeros(1), np.zeros(1), self.problem.mean))

    def sample_part(self, part: str, *, for_curve: bool) -> Evaluator:
        problem = self.problem
        ratings = self.parts[part].evaluation_set.ratings
        rating_count = int(problem.communicator.sum(len(ratings)))
        is_large = self.job.inputs.counts["ratings"] > _MAX_UNSAMPLED_RATINGS
        if not (for_curve and is_large and rating_count > _SAMPLE_SIZE):
            return self.parts[part]
        draws = draw_pairs(ratings, problem.user_hashes, problem.item_hashes, derive_salt("curve"))
        return self._filter_part(part, draws < 2**32 * _SAMPLE_SIZE // rating_count)

    def measure_details(self, test: Evaluation | None) -> dict[str, Any]:
        details = {}
        counts = self.job.inputs.counts
        if "all_valid" in self.parts:
            details["valid_rmse_all"] = self.evaluate(self.parts["all_valid"]).measure(RMSE)
        if test:
            details["test_mae"] = test.measure(MAE)
            if counts["test_unknown"] < counts["test_ratings"]:
                known = self.evaluate(self.select_known("test")) if counts["test_unknown"] else test
                details["test_rmse_known"] = known.measure(RMSE)
        return details

    @cached_property
    def _cold_start_rows(self) -> dict[EntityType, tuple[Features, Integers, Mask]]:
        """The unrated rows that get their factors from their features before they are scored."""
        problem = self.problem
        rows = {}
        sides = [
            (problem.user_features, problem.ratings.row_counts),
            (problem.item_features, problem.item_counts),
        ]
        for entity_type, (features, counts) in zip(ENTITY_TYPES, sides, strict=True):
            if features:
                is_cold = (counts == 0) & features.mark_overlapping_rows(counts > 0)
                if features.communicator.sum(is_cold.sum()):
                    rows[entity_type] = features, counts, is_cold
        return rows


class RankingMonitor(Monitor):
    metric = NDCG
    curves = ("valid", "test")
    baseline_name = "popular"

    def record_epoch(self, epoch: int, *, may_be_final: bool) -> None:
        super().record_epoch(epoch, may_be_final=may_be_final)
        norms = (torch.linalg.vector_norm(weight.data) for weight in self.solver.model.parameters())
        if not all(map(torch.isfinite, norms)):
            raise self._create_divergence_error()

    def evaluate_baseline(self, evaluator: Evaluator) -> Evaluation:
        return evaluator.evaluate_popularity()

    def sample_part(self, part: str, *, for_curve: bool) -> Evaluator:
        return self.parts[part].sample_users(CURVE_BUDGET if for_curve else FINAL_BUDGET)

    def measure_details(self, test: Evaluation | None) -> dict[str, Any]:
        if not test:
            return {}
        details = {"test_recall": test.measure(RECALL)}
        if test.evaluator is not self.parts["test"]:
            details["test_sampled_users"] = test.evaluator.evaluation_set.ranked_user_count
        return details

    @cached_property
    def _candidates(self) -> Candidates:
        min_ratings = self.job.settings.run.min_ratings
        counts = self.problem.item_counts
        return CandidateSelector.create_for_recommendations(
            counts, min_ratings, self.solver.ranks_rare_items
        ).default


def select_monitor_types(settings: Settings) -> list[type[Monitor]]:
    """Return the monitor types for `settings`. Early stopping uses the metric of the last."""
    if settings.only_ranks:
        return [RankingMonitor]
    scores_recommendations = settings.metric is NDCG and not settings.ranker
    return [RatingMonitor, RankingMonitor] if scores_recommendations else [RatingMonitor]
