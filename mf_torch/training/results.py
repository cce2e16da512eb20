"""The results of a finished `Trainer`: its final metrics, and the model with its ids."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from statistics import stdev
from typing import Any

import pandas as pd

from mf_torch.backends.cpu import CPU
from mf_torch.evaluation.evaluator import Evaluation
from mf_torch.inference.cold_start import add_cold_start_rows
from mf_torch.inference.torch_modules import ModuleScorer
from mf_torch.preprocessing.attributes import extract_titles
from mf_torch.recommender import Recommender
from mf_torch.scoring.factors import Factors
from mf_torch.training.job import Job
from mf_torch.training.trainer import Trainer, average_scores

logger = logging.getLogger(__name__)

# Every metrics.json has these keys, with null for a missing value.
_REQUIRED_METRIC_KEYS = (
    *("ratings", "users", "items", "fit_seconds"),
    *("train_rmse", "valid_rmse", "valid_rmse_std", "test_rmse", "test_mae"),
    *("valid_ndcg", "test_ndcg", "test_recall", "test_ndcg_of_popular"),
)


def build_basic_metrics(status: str, job: Job | None = None, epochs: int = 0) -> dict[str, Any]:
    """Return the metrics that every run has, for any `status`."""
    metrics: dict[str, Any] = {"status": status, "epochs": epochs} | dict.fromkeys(
        _REQUIRED_METRIC_KEYS
    )
    if job:
        metrics |= job.inputs.counts
        metrics |= {"left_out": job.inputs.left_out, "metric": job.settings.metric.name}
    return metrics


def _build_final_metrics(trainer: Trainer) -> dict[str, Any]:
    metrics = build_basic_metrics("ok", trainer.job, len(trainer.history))
    metrics |= {"best_epoch": trainer.best_epoch, "fit_seconds": trainer.fit_seconds}
    return metrics | _compute_scores(trainer)


def _build_history(trainer: Trainer) -> pd.DataFrame:
    return pd.DataFrame(trainer.history, dtype=float).astype({"epoch": int})


def build_recommender(trainer: Trainer, fit_ranker: Callable[[Job], Trainer]) -> Recommender:
    """Release the solvers, fit any ranker, and return the model of this rank's users."""
    metrics = _build_final_metrics(trainer)
    history = _build_history(trainer)
    factors = _collect_factors(trainer)
    job = trainer.job
    ranking = None
    ranks_rare_items = trainer.solvers[0].ranks_rare_items
    uncertainty = trainer.solvers[0].get_uncertainty()
    scorer = trainer.solvers[0].get_scorer()
    custom_scorer = scorer if isinstance(scorer, ModuleScorer) else None
    del scorer, trainer.solvers, trainer.monitors  # frees the grid before the ranker starts
    if not trainer.job.shares_inputs:
        trainer.job.inputs.problem.release_layouts()
    if job.settings.ranker:
        ranker_trainer = fit_ranker(job.create_ranker_job())
        ranking = _collect_factors(ranker_trainer)
        ranks_rare_items = ranker_trainer.solvers[0].ranks_rare_items
        metrics |= _compute_scores(ranker_trainer) | {"ranker_seconds": ranker_trainer.fit_seconds}
    _warn_if_below_popularity(metrics)

    inputs = job.inputs
    attributes = job.inputs.attributes
    held_out = job.inputs.parts.named
    model = Recommender(
        fitted=factors,
        custom_scorer=custom_scorer,
        predicts_ratings=not job.settings.only_ranks,
        ranking=ranking,
        ranks_rare_items=ranks_rare_items,
        uncertainty=uncertainty,
        kind=inputs.kind,
        user_ids=inputs.users.ids,
        item_ids=inputs.items.ids,
        titles=extract_titles(attributes.items),
        trained=held_out.pop("train"),
        held_out=held_out,
        item_counts=inputs.problem.item_counts,
        scale=inputs.problem.scale,
        min_ratings=job.settings.run.min_ratings,
        metrics=metrics,
        history=history,
        settings=job.settings.to_config(),
        item_attributes=attributes.items if len(attributes.items) else None,
        user_attributes=attributes.user_features.select_feature_columns(attributes.users),
        columns=inputs.source_metadata.columns,
        date_order=inputs.source_metadata.date_order,
        fingerprints=[inputs.source_metadata.fingerprint],
        events=inputs.source_metadata.events,
    )
    user_features = attributes.user_features
    local_features = user_features.select_ids(
        user_features.ids.filter(inputs.owners(user_features.ids) == job.communicator.rank)
    )
    model = add_cold_start_rows(
        model, "user", replace(local_features, communicator=job.communicator)
    )
    return add_cold_start_rows(model, "item", attributes.item_features)


def _compute_scores(trainer: Trainer) -> dict[str, Any]:
    """Score the saved model. Under k-fold, the folds' models give the validation score."""
    scores = trainer.solvers[0].get_metrics()
    for metric, (final_monitor, *_) in trainer.monitors.items():
        evaluations: dict[str, list[Evaluation]] = {}
        for part in final_monitor.curves:
            monitors = trainer.select_monitors(metric, part, in_folds=part == "valid")
            evaluations[part] = [
                monitor.evaluate(monitor.sample_part(part, for_curve=False)) for monitor in monitors
            ]
            if not monitors:
                continue
            key = metric.format_key(part)
            values = [evaluation.measure(metric) for evaluation in evaluations[part]]
            scores[key] = average_scores(values)
            if len(values) > 1 and scores[key] is not None:
                scores[f"{key}_std"] = stdev(values)
            if part == ("test" if "test" in final_monitor.parts else "valid"):
                baselines = [
                    monitor.evaluate_baseline(evaluation.evaluator).measure(metric)
                    for monitor, evaluation in zip(monitors, evaluations[part], strict=True)
                ]
                scores[f"{key}_of_{final_monitor.baseline_name}"] = average_scores(baselines)
        details = final_monitor.measure_details(next(iter(evaluations["test"]), None))
        scores |= {name: None if math.isnan(value) else value for name, value in details.items()}
    return scores


def _collect_factors(trainer: Trainer) -> Factors:
    solver = trainer.solvers[0]
    scorer = solver.get_scorer()
    if isinstance(scorer, ModuleScorer):  # it has no factors, so this only gives the shape
        return Factors.from_biases(0 * scorer.user_counts, 0 * scorer.item_counts, 0.0)
    return replace(solver.get_factors().to(CPU), fold_in=solver.fold_in())


def _warn_if_below_popularity(metrics: dict[str, Any]) -> None:
    for part, name in [("valid", "validation"), ("test", "test")]:
        ndcg = metrics[f"{part}_ndcg"]
        popularity_ndcg = metrics.get(f"{part}_ndcg_of_popular")
        if popularity_ndcg is not None and ndcg < popularity_ndcg:
            logger.warning(
                f"Warning: on the {name} set, the recommendations (NDCG@10 {ndcg:.4f}) score "
                f"below the most popular items ({popularity_ndcg:.4f})."
            )
