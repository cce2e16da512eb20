"""The users of a recommendation query: trained, folded in from new ratings, or unknown."""

import logging
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from pandas.api.types import is_list_like

from mf_torch.arrays import Integers, Rows
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.ids import IdIndex, argsort_naturally, encode, format_single_id
from mf_torch.errors import UserError
from mf_torch.fold_in.ials import IalsFoldIn
from mf_torch.inference.query_inputs import QueryReader
from mf_torch.inference.saved_model import SavedModel
from mf_torch.inference.user_history import (
    NEW_USER,
    History,
    NoKnownItemsError,
    merge_into_history,
    read_user_histories,
)
from mf_torch.option_formatting import format_flag
from mf_torch.scoring.factors import Factors, Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class UserBatch:
    """Users that are scored with one factor table. `ids` and `seen` are indexed by its rows."""

    model: SavedModel
    factors: Factors
    ids: pa.Array
    users: Rows  # the rows to score, in output order; -1 for an unknown user
    seen: list[CSRMatrix]  # excluded items; seen[0] is the history that `factors` was fitted to
    scorer: Scorer | None = None  # replaces `factors` for a custom module

    def get_history(self, user: int) -> CSRMatrix:
        return self.model.convert_for_solver(self.seen[0].select_rows(slice(user, user + 1)))


def build_user_batches(
    model: SavedModel,
    user: Any,
    ratings: History | None,
    reader: QueryReader,
    *,
    fallback: bool = False,
    new: bool = False,
) -> list[UserBatch]:
    """Return batches whose concatenation lists the users in input order."""
    names = (
        None
        if user is None
        else encode(user if is_list_like(user) else [format_single_id(user)])[0]
    )
    if names is not None and not len(names):
        raise UserError("The list of users is empty.")
    if ratings is None:
        user_batch = build_trained_user_batch(model, model.find_known_users(names))
    else:
        try:
            user_batch = _build_fold_in_batch(
                model, names, *read_user_histories(model, ratings, reader)
            )
        except NoKnownItemsError:
            if not fallback:
                raise
            if names is None:
                return [_build_unknown_user_batch(model, encode([NEW_USER])[0], new=new)]
            user_batch = build_trained_user_batch(model, model.find_known_users(names))
    rows = user_batch.users
    if names is None or rows.min() >= 0:
        return [user_batch]
    if not fallback:
        hint = (
            " To recommend to a new user, give their items with "
            f"{format_flag('ratings', 'FILE')}, or "
            f"list popular ones with {format_flag('fallback', True)}."
        )
        raise create_unknown_user_error(model, names[rows.argmin()], hint)
    groups = groupby(range(len(rows)), lambda index: rows[index] >= 0)
    runs = [(is_known, list(indices)) for is_known, indices in groups]
    return [
        replace(user_batch, users=rows[indices])
        if is_known
        else _build_unknown_user_batch(model, names.take(indices), new=new)
        for is_known, indices in runs
    ]


def build_trained_user_batch(model: SavedModel, rows: Rows) -> UserBatch:
    return UserBatch(
        model, model.list_factors, model.user_ids, rows, model.rated, model.custom_scorer
    )


def create_unknown_user_error(model: SavedModel, name: object, hint: str = "") -> UserError:
    closest = model.catalog.format_closest_titles(str(name))
    returns_clause = ", or returned all that it bought" if model.kind == "events" else ""
    return UserError(
        f'The user "{name}" is unknown: it has no training {model.kind}{returns_clause}.{hint}'
        + (closest and f" If you meant an item, `similar` takes the closest titles:{closest}")
    )


def sort_rated_rows(ids: pa.Array, counts: Integers) -> Rows:
    """Return the rows with `counts` > 0, in natural sort order of `ids`."""
    order = argsort_naturally(ids)
    return order[counts[order] > 0]


def _build_fold_in_batch(
    model: SavedModel, names: pa.Array | None, ids: pa.Array, new_ratings: CSRMatrix
) -> UserBatch:
    """Fold in `new_ratings`: merged with the training ratings of `names`, or alone if None."""
    if model.custom_scorer:
        raise UserError("A custom module cannot fold in ratings: it scores only its trained users.")
    if names is None:
        if skipped_count := np.count_nonzero(new_ratings.row_counts == 0):
            logger.warning(
                "No recommendations for %d of the users: they rated no known item.", skipped_count
            )
        factors = model.list_factors.fold_in_users(new_ratings)
        return UserBatch(
            model, factors, ids, sort_rated_rows(ids, new_ratings.row_counts), [new_ratings]
        )

    is_anonymous = ids.to_pylist() == [NEW_USER]
    if is_anonymous and len(names) > 1:
        raise UserError("Ratings for several users require a user column.")
    input_rows = np.zeros(1, np.int32) if is_anonymous else IdIndex(ids).find(names)
    if input_rows.max() < 0:
        raise UserError(f'The ratings have a user column, and no row of the user "{names[0]}".')
    history = merge_into_history(
        model, model.find_known_users(names), new_ratings.select_rows(input_rows)
    )
    held_out = [
        matrix.select_rows(model.user_index.find(names)) for matrix in model.held_out.values()
    ]
    factors = model.list_factors.fold_in_users(history)
    users = np.where(history.row_counts, np.arange(len(names), dtype=np.int32), -1)
    return UserBatch(model, factors, names, users, [history, *held_out])


def _build_unknown_user_batch(model: SavedModel, names: pa.Array, *, new: bool) -> UserBatch:
    """Score items by rating count, or with the mean user's factors where counts do not apply.

    Counts do not apply to `new` items, which have none, or with a half-life, which they ignore.
    """
    logger.info("Listing the most popular items for %d unknown user(s).", len(names))
    rows = model.user_index.find(names)  # they may still have held-out ratings
    if new or model.has_half_life:
        fold_in = model.list_factors.fold_in
        mean_user = (
            np.append(fold_in.mean_user_factors, 0) if isinstance(fold_in, IalsFoldIn) else 0
        )
        table = np.zeros((len(names), model.list_factors.k + 1), np.float32)
        table[:] = mean_user
        factors = model.list_factors.replace_table("user", table)
    else:
        factors = Factors.from_biases(np.zeros(len(names)), model.item_counts, 0.0)
    seen = [matrix.select_rows(rows) for matrix in model.rated]
    return UserBatch(model, factors, names, np.arange(len(names), dtype=np.int32), seen)
