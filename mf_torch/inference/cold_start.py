"""Cold-start factors for the users and items that have attributes and no training rating."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mf_torch.arrays import Integers, Mask
from mf_torch.data.entities import EntityType
from mf_torch.data.ids import argsort_naturally
from mf_torch.inference.saved_model import Model
from mf_torch.linalg.ridge import Ridge
from mf_torch.preprocessing.features import Features
from mf_torch.scoring.factors import Factors

_RATINGS_FOR_HALF_WEIGHT = 100
_MIN_EXPLAINED_VARIANCE = 0.01  # a fraction of the total variance


def add_cold_start_rows(
    model: Model, side: EntityType, features: Features, among: pa.Array | None = None
) -> Model:
    """Fit factors for each id in `features` that has none and shares a feature with a rated id."""
    if not features:
        return model
    is_rated = features.mark_ids(model.get_ids(side).filter(model.get_counts(side) > 0))
    has_factors = model.has_factors(side, np.arange(len(model.get_ids(side)), dtype=np.int32))
    is_cold = ~features.mark_ids(model.get_ids(side).filter(has_factors))
    is_cold &= among is None or features.mark_ids(among)
    ids = features.ids.filter(is_cold & features.mark_overlapping_rows(is_rated))
    if not features.communicator.sum(len(ids)):
        return model
    ids = ids.take(argsort_naturally(ids))
    model = model.append_ids(side, ids)
    model_features = features.select_ids(model.get_ids(side))
    counts = model.get_counts(side)
    rows = model_features.mark_ids(ids)
    fitted = fit_cold_start_rows(
        model.factors, side, model_features, counts, rows, ranks=not model.predicts_ratings
    )
    ranking = model.ranking and fit_cold_start_rows(
        model.ranking, side, model_features, counts, rows, ranks=True
    )
    return replace(model, fitted=fitted, ranking=ranking)


def fit_cold_start_rows(
    factors: Factors,
    side: EntityType,
    features: Features,
    counts: Integers,
    is_cold: Mask,
    *,
    ranks: bool,
) -> Factors:
    """Return `factors` with the `is_cold` rows predicted by a ridge regression on the rated rows.

    Rating factors of rarely rated rows are shrunk towards zero, so those rows get a low weight, and
    `center` reflects the frequently rated rows. A new item may remain rarely rated, so it gets half
    of `center`. That term goes to 0 with the explained variance, since uninformative features are
    equivalent to no features.
    """
    table = factors.copy_table(side)
    rows = np.flatnonzero(is_cold).astype(np.int32)
    weights = counts > 0 if ranks else counts / (counts + _RATINGS_FOR_HALF_WEIGHT)
    center, explained_variance, estimates = Ridge(features, weights).estimate(
        table, rows, passes=14
    )
    estimates += (
        center
        if ranks
        else center / 2 * explained_variance / (explained_variance + _MIN_EXPLAINED_VARIANCE)
    )
    table[rows] = estimates
    return factors.replace_table(side, table)
