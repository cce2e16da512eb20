"""The result of `Recommender.evaluate`: the metrics of a model and of two baselines."""

import logging

import numpy as np
import pandas as pd

from mf_torch.arrays import Rows
from mf_torch.backends.base import Backend
from mf_torch.data.csr import CSRMatrix
from mf_torch.errors import UserError
from mf_torch.evaluation.baselines import fit_bias_baseline
from mf_torch.evaluation.evaluation_set import EvaluationSet
from mf_torch.evaluation.evaluator import (
    Evaluation,
    Evaluator,
)
from mf_torch.evaluation.metrics import ERROR_METRICS, RANKING_METRICS
from mf_torch.inference.predictions import report_unknown
from mf_torch.inference.saved_model import SavedModel
from mf_torch.io import RatingRows
from mf_torch.option_formatting import format_flag
from mf_torch.scoring.candidates import Candidates

logger = logging.getLogger(__name__)


def build_evaluation_report(
    model: SavedModel,
    test_rows: RatingRows | None,
    n: int,
    candidates: Candidates,
    backend: Backend,
    *,
    threshold: float | None,
    include_seen: bool,
) -> pd.DataFrame:
    """Evaluate `model` on `test_rows`, or on its stored test set if that is None."""
    ratings = (
        _get_stored_test_set(model) if test_rows is None else _map_to_model_rows(model, test_rows)
    )
    # Held-out items are never recommended, so they are excluded from the top-k here too, except
    # for the pairs under test: `test_rows` may be the validation set itself. An event that is in
    # both is a repeat, and stays excluded.
    unfiltered_split = "valid" if test_rows is None or model.kind == "events" else None
    excluded_splits = [
        matrix
        if name == unfiltered_split
        else matrix.filter_entries(~ratings.contains(matrix.expand_rows(), matrix.indices))
        for name, matrix in model.held_out.items()
    ]
    evaluation_set = EvaluationSet(
        ratings,
        model.trained,
        model.scale,
        excluded_splits,
        threshold,
        include_seen,
        kind=model.kind,
    )
    if not len(evaluation_set.relevant_items):
        threshold_clause = (
            f" at {evaluation_set.relevance_threshold:g} or more"
            if evaluation_set.relevance_threshold
            else ""
        )
        may_repeat = model.kind == "events" and not include_seen
        hint = f" Repeats count with {format_flag('include_seen', True)}." if may_repeat else ""
        logger.warning("No known user has a new item%s: nothing to rank.%s", threshold_clause, hint)

    evaluator = Evaluator(evaluation_set, candidates, backend, n)

    def measure_column(evaluation: Evaluation, with_errors: bool) -> dict[str, float]:
        errors = {
            metric.name: evaluation.measure(metric) for metric in ERROR_METRICS if with_errors
        }
        return errors | {
            f"{metric.name}@{n}": evaluation.measure(metric) for metric in RANKING_METRICS
        }

    evaluation = evaluator.evaluate(model.predictor, model.ranking)
    columns = {
        "value": measure_column(evaluation, model.predicts_ratings) | _count_ratings(evaluation_set)
    }
    columns["biases_only"] = {}
    if model.kind == "ratings":
        evaluation = evaluator.evaluate(fit_bias_baseline(model.trained, model.scale, backend))
        columns["biases_only"] = measure_column(evaluation, model.predicts_ratings)
    columns["most_popular"] = measure_column(evaluator.evaluate_popularity(), with_errors=False)
    metrics = pd.Index(columns["value"], name="metric")
    return pd.DataFrame(columns, index=metrics, dtype=float).reset_index()


def _get_stored_test_set(model: SavedModel) -> CSRMatrix:
    if "test" not in model.held_out:
        raise UserError("This model was saved without a test set. Give a file of test ratings.")
    return model.held_out["test"]


def _map_to_model_rows(model: SavedModel, test_rows: RatingRows) -> CSRMatrix:
    """Index `test_rows` by the model's rows. Unknown ids get new rows after the model's last."""
    users = model.find_known_users(test_rows.user_ids)
    items = model.mask_unknown_items(model.catalog.index.find(test_rows.item_ids))
    report_unknown("user", test_rows.user_ids, users)
    report_unknown("item", test_rows.item_ids, items)
    pairs = users[test_rows.users], items[test_rows.items]
    overlap_count = np.count_nonzero(
        model.trained.contains(*(rows[pairs[0] >= 0] for rows in pairs))
    )
    if overlap_count and model.kind == "ratings":  # events may repeat
        message = "The model was trained on %d of these %d pairs, so the metrics are biased."
        logger.warning(message, overlap_count, len(test_rows.values))
    shape = (
        _assign_unknown_rows(users, len(model.user_ids)),
        _assign_unknown_rows(items, len(model.item_ids)),
    )
    return CSRMatrix.from_coo(
        users[test_rows.users], items[test_rows.items], test_rows.values, shape
    )[0]


def _assign_unknown_rows(rows: Rows, start: int) -> int:
    """Replace each -1 in `rows` by a new index from `start` on, and return the total row count."""
    stop = start + int(np.count_nonzero(rows < 0))
    rows[rows < 0] = np.arange(start, stop)
    return stop


def _count_ratings(evaluation_set: EvaluationSet) -> dict[str, float]:
    ratings = evaluation_set.ratings
    trained = evaluation_set.trained
    sides = [
        (ratings.expand_rows(), np.append(trained.row_counts, 0)),
        (ratings.indices, np.append(trained.column_counts, 0)),
    ]
    is_unknown = [counts.take(rows, mode="clip") == 0 for rows, counts in sides]
    users, items = (
        np.unique(rows[mask]) for (rows, _), mask in zip(sides, is_unknown, strict=True)
    )
    return {
        "ratings": len(ratings),
        "ranked_users": evaluation_set.ranked_user_count,
        "unknown_users": len(users),
        "unknown_items": len(items),
        "unknown_ratings": int(np.count_nonzero(is_unknown[0] | is_unknown[1])),
        "threshold": evaluation_set.relevance_threshold,
    }
