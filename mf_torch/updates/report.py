"""What an update reports: the old model's scores on the new rows, and what has changed."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import ENTITY_TYPES, EntityType
from mf_torch.evaluation.evaluation_set import EvaluationSet
from mf_torch.evaluation.evaluator import (
    UPDATE_BUDGET,
    Evaluator,
)
from mf_torch.evaluation.metrics import MAE, NDCG, RECALL, RMSE
from mf_torch.inference.saved_model import SavedModel


def compute_scores(model: SavedModel, ratings: CSRMatrix, split: str) -> dict[str, float | None]:
    """Return the metrics of `model` on unseen `ratings`, with keys such as `{split}_rmse`."""
    if not len(ratings):
        return {}
    excluded = [model.held_out["valid"]] if "valid" in model.held_out else []
    evaluation_set = EvaluationSet(ratings, model.trained, model.scale, excluded, kind=model.kind)
    evaluator = Evaluator(evaluation_set, model.recommendation_selector.default)
    metrics: dict[str, float] = {}
    if model.predicts_ratings:
        evaluation = evaluator.evaluate(model.factors)
        metrics |= {metric.format_key(split): evaluation.measure(metric) for metric in (RMSE, MAE)}
    if model.ranking or not model.predicts_ratings:
        evaluator = evaluator.sample_users(UPDATE_BUDGET)
        evaluation = evaluator.evaluate(model.list_factors)
        metrics |= {
            metric.format_key(split): evaluation.measure(metric) for metric in (NDCG, RECALL)
        }
        metrics[f"{NDCG.format_key(split)}_of_popular"] = evaluator.evaluate_popularity().measure(
            NDCG
        )
    return {key: None if math.isnan(score) else score for key, score in metrics.items()}


def list_changes(old: SavedModel, new: SavedModel) -> pa.RecordBatch:
    """Return a row for each user and item whose factors differ; `new` if it had none in `old`."""
    parts = []
    for entity_type in ENTITY_TYPES:
        rows = _find_changed_rows(old, new, entity_type)
        ids = new.get_ids(entity_type).take(rows)
        kinds = pa.repeat(entity_type, len(rows))
        parts.append(
            pa.record_batch({"kind": kinds, "id": ids, "new": ~old.has_factors(entity_type, rows)})
        )
    return pa.concat_batches(parts)


def build_metrics(old: SavedModel, new: SavedModel, update: dict[str, Any]) -> dict[str, Any]:
    """Return the new model's `metrics.json`. `training` keeps that of the last full training."""
    metrics = {"status": "ok", "ratings": sum(map(len, new.rated))}
    metrics |= {
        f"{entity_type}s": int(np.count_nonzero(new.get_counts(entity_type)))
        for entity_type in ENTITY_TYPES
    }
    parts = {"train": new.trained, **new.held_out}
    metrics |= {f"{name}_ratings": len(part) for name, part in parts.items()}
    metrics |= {"test_rmse": None, "test_ndcg": None}
    metrics |= compute_scores(new, new.held_out["test"], "test") if "test" in new.held_out else {}
    return metrics | {"update": update, "training": old.metrics.get("training", old.metrics)}


def _find_changed_rows(old: SavedModel, new: SavedModel, entity_type: EntityType) -> np.ndarray:
    is_changed = np.zeros(len(new.get_ids(entity_type)), bool)
    for before, after in [(old.factors, new.factors), (old.ranking, new.ranking)]:
        if before and after:
            old_factors, old_bias = before.get_weights(entity_type)
            new_factors, new_bias = after.get_weights(entity_type)
            existing = slice(len(old_factors))
            is_changed[existing] |= (old_factors != new_factors[existing]).any(1)
            is_changed[existing] |= old_bias != new_bias[existing]
            appended = slice(len(old_factors), None)
            is_changed[appended] |= new_factors[appended].any(1) | (new_bias[appended] != 0)
    return np.flatnonzero(is_changed).astype(np.int32)
