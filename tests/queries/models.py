"""Hand-built recommenders, and dense reference implementations of their scores."""

import numpy as np
import pandas as pd
import pyarrow as pa

from mf_torch import Recommender
from mf_torch.data.csr import CSRMatrix
from mf_torch.fold_in.ridge import RidgeFoldIn
from mf_torch.preprocessing.attributes import build_attribute_table
from mf_torch.scoring.factors import Factors


def to_sparse(matrix):
    """Compress a dense matrix in which NaN is a missing rating."""
    users, items = np.nonzero(~np.isnan(matrix))
    indptr = np.searchsorted(users, np.arange(len(matrix) + 1))
    values = matrix[users, items].astype(np.float32)
    return CSRMatrix(indptr, items.astype(np.int32), values, matrix.shape[1])


def to_dense(ratings):
    matrix = np.full((ratings.row_count, ratings.column_count), np.nan)
    matrix[ratings.expand_rows(), ratings.indices] = ratings.data
    return matrix


def build_model(
    trained,
    *,
    held_out=None,
    k=4,
    seed=0,
    users=None,
    items=None,
    tables=None,
    titles=None,
    **fields,
):
    """Make a model of a dense matrix, with random weights except those in `tables`."""
    trained = np.array(trained, float)
    rng = np.random.default_rng(seed)
    weights = {}
    ids = {}
    for side, names, axis in [("user", users, 1), ("item", items, 0)]:
        is_trained = (~np.isnan(trained)).any(axis)
        names = names or [str(number + 1) for number in rng.permutation(len(is_trained))]
        ids[f"{side}_ids"] = pa.array(names, pa.large_string())
        for name, width in [(f"{side}_factors", k), (f"{side}_bias", 1)]:
            table = (tables or {}).get(name, rng.normal(0, 0.6, (len(is_trained), width)))
            padded = np.zeros((len(is_trained), width + 3), "f4")  # solvers return strided views
            padded[:, :width] = np.reshape(table, (-1, width)) * is_trained[:, None]
            weights[name] = padded[:, :width]
    fold_in = RidgeFoldIn(np.zeros(k + 1, "f4"), np.eye(k + 1, dtype="f4"), np.zeros(k + 1, "f4"))
    factors = weights["user_factors"], weights["item_factors"]
    biases = weights["user_bias"][:, 0], weights["item_bias"][:, 0]
    defaults = {
        "fitted": Factors(*factors, *biases, 3.5, fold_in),
        "titles": build_attribute_table(titles or {}, title=(titles or {}).values()),
        "trained": to_sparse(trained),
        "item_counts": to_sparse(trained).column_counts,
        "held_out": {} if held_out is None else {"test": to_sparse(np.array(held_out, float))},
        "scale": (1.0, 5.0),
        "predicts_ratings": True,
        "min_ratings": None,
        "metrics": {"status": "ok", "train_rmse": 0.5, "valid_rmse": None},
        "history": pd.DataFrame(
            {"epoch": [1, 2], "train_rmse": [0.9, 0.5], "valid_rmse": np.nan, "test_rmse": 1.0}
        ),
        "settings": {"k": k},
    }
    return Recommender(**ids, **defaults | fields)


def make_random_model(num_users=30, num_items=50, *, seed=0, **options):
    """A model with held-out ratings, whose first user and first item were never trained."""
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 6, (num_users, num_items))
    uniform = rng.random(values.shape)
    trained = np.where(uniform < 0.3, values, np.nan)
    trained[1, 1] = 3
    trained[0] = trained[:, 0] = np.nan
    held_out = np.where((uniform > 0.85) & np.isnan(trained), values, np.nan)
    return build_model(trained, held_out=held_out, seed=seed, **options)


def get_table(model, name):
    factors = getattr(model.factors, name.replace("_factors", "s"))
    return factors.reshape(len(factors), -1).astype(float)


def compute_all_scores(model):
    biases = get_table(model, "user_bias") + get_table(model, "item_bias").T
    return 3.5 + biases + get_table(model, "user_factors") @ get_table(model, "item_factors").T


def compute_all_cosines(model):
    factors = get_table(model, "item_factors")
    unit = factors / np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-12)
    return unit @ unit.T
