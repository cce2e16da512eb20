"""Attribution of a recommendation's score to the items in the user's history."""

from functools import cache

import numpy as np
import pyarrow as pa

from mf_torch.arrays import Floats, Rows
from mf_torch.data.csr import CSRMatrix
from mf_torch.errors import UserError
from mf_torch.fold_in.ials import IalsFoldIn
from mf_torch.inference.catalog import Catalog
from mf_torch.inference.users import UserBatch
from mf_torch.scoring.factors import Factors

_MAX_NAMED_ITEMS = 3
_DISLIKE_THRESHOLD = 0.8  # on MovieLens, 2.5 stars or fewer


def compute_contributions(factors: Factors, user: int, history: CSRMatrix, items: Rows) -> Floats:
    """Return the contribution of each item in `history` (rows) to the score of `items` (columns).

    A column sums to the score, minus the mean user's score if the user has only dislikes.
    """
    fold_in = _get_fold_in(factors)
    item_factors = factors.items[items]
    contributions = fold_in.compute_item_contributions(factors, history, item_factors)
    # Training does not reach the user's exact solution, so distribute the residual by magnitude.
    learned_factors = factors.users[user] - fold_in.compute_initial_factors(history)
    residual = item_factors @ learned_factors - contributions.sum(axis=0)
    magnitudes = np.abs(contributions) + 1e-30
    return (contributions + residual * magnitudes / magnitudes.sum(axis=0)).astype(np.float32)


def format_explanations(
    catalog: Catalog, user_batch: UserBatch, users: Rows, top_items: Rows
) -> pa.Array:
    """For each of `top_items`, name the history items that contribute most, except dislikes."""
    texts = []
    get_name = cache(catalog.get_name)
    for user, row in zip(users.tolist(), top_items, strict=True):
        history = user_batch.get_history(user)
        items = row[row >= 0]
        if not len(history):  # an unknown user
            texts += [""] * len(items)
            continue
        targets = _get_fold_in(user_batch.factors).targets
        is_liked = targets.compute_dislike_weights(history.data) < _DISLIKE_THRESHOLD
        contributions = compute_contributions(user_batch.factors, user, history, items).T * is_liked
        order = np.argsort(-contributions, kind="stable")[:, :_MAX_NAMED_ITEMS]
        named_items = np.where(
            np.take_along_axis(contributions, order, 1) > 0, history.indices[order], -1
        )
        texts += [
            "; ".join(get_name(item) for item in row if item >= 0) for row in named_items.tolist()
        ]
    return pa.array(texts, pa.large_string())


def _get_fold_in(factors: Factors) -> IalsFoldIn:
    if not isinstance(factors.fold_in, IalsFoldIn):
        raise UserError("Explanations require a model trained with solver=ials or ranker=ials.")
    return factors.fold_in
