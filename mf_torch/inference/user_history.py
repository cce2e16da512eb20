"""Ratings or events passed to a query, matched to the model's items."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Floats, Rows
from mf_torch.data import ids
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.duplicates import average_duplicates
from mf_torch.errors import UserError
from mf_torch.inference.catalog import Catalog
from mf_torch.inference.query_inputs import QueryReader, Table
from mf_torch.inference.saved_model import SavedModel
from mf_torch.inference.titles import append_years
from mf_torch.io import RatingRows, is_table, materialize_source
from mf_torch.io.query_tables import has_columns
from mf_torch.io.rating_rows import ITEM_JOINER, ITEM_ROLES
from mf_torch.io.schema.columns import format_missing_option, is_item_header, is_title_header
from mf_torch.option_formatting import format_setting

logger = logging.getLogger(__name__)

History: TypeAlias = Table | Mapping[Any, float] | Iterable[Any]  # a bare list is of events

NEW_USER = "new"
_MAX_PARTIAL_SEARCHES = 100  # each scans all titles, so only short, hand-typed inputs get it
_MAX_REPORTED_ITEMS = 3


class NoKnownItemsError(UserError):
    """Raised when a history is empty or contains no item that the model has factors for."""


def read_user_histories(
    model: SavedModel, source: History, reader: QueryReader
) -> tuple[pa.Array, CSRMatrix]:
    """Return the users' ids, and their ratings of the model's trained items."""
    source = materialize_source(source, model.kind)
    if model.kind == "events" and isinstance(source, pd.Series) and _is_item_series(source):
        source = source.tolist()
    if isinstance(source, Mapping | list | tuple) and not source:
        raise NoKnownItemsError(f"The {type(source).__name__} of {model.kind} is empty.")
    if isinstance(source, Mapping | pd.Series):
        rating_rows = _read_rating_mapping(source, reader)
        names = rating_rows.item_ids
        rows = _match_names(model.catalog, rating_rows.item_ids)
    elif model.kind == "events" and not (is_table(source) and has_columns(source)):
        names, are_titles = QueryReader.read_items(source)
        rating_rows = _build_single_user_rows(names, np.ones(len(names), np.float32), "the list")
        rows = model.catalog.find_each(names, are_titles=are_titles)
    else:
        rating_rows = reader.read_ratings(source, default_user=NEW_USER)
        names, rows = _match_cells(model.catalog, rating_rows)
    if model.kind == "ratings":
        check_missing_codes(rating_rows, model.scale, reader)
    hint = (
        f"\n  To go by the file's ids alone, pass {format_setting('data.columns.item', 'POSITION')}"
    )
    _report_unknown_items(model, names, rows, hint * ("title" in rating_rows.columns))

    items = model.mask_unknown_items(rows)[rating_rows.items]
    is_known = items >= 0
    low, high = model.scale
    logger.info(
        "Matched %d of the %d %s in %s.",
        is_known.sum(),
        len(is_known),
        model.kind,
        rating_rows.name,
    )
    values = rating_rows.values[is_known]
    if model.kind == "ratings" and (values.min() < low or values.max() > high):
        logger.warning("Some ratings are outside the model's scale of %g to %g.", low, high)
    shape = len(rating_rows.user_ids), len(model.item_ids)
    ratings, _ = CSRMatrix.from_coo(rating_rows.users[is_known], items[is_known], values, shape)
    ratings = average_duplicates(ratings)  # two names may resolve to one item
    return rating_rows.user_ids, model.convert_for_solver(ratings)


def merge_into_history(model: SavedModel, users: Rows, new_ratings: CSRMatrix) -> CSRMatrix:
    """Return the training ratings of `users` (none for row -1), updated with `new_ratings`."""
    trained = model.convert_for_solver(model.trained.select_rows(users))
    is_retained = ~new_ratings.contains(trained.expand_rows(), trained.indices)
    rows = np.concatenate([trained.expand_rows()[is_retained], new_ratings.expand_rows()])
    items = np.concatenate([trained.indices[is_retained], new_ratings.indices])
    values = np.concatenate([trained.data[is_retained], new_ratings.data])
    history, order = CSRMatrix.from_coo(rows, items, values, (len(users), new_ratings.column_count))
    if trained.times is None:
        return history
    now = np.full(len(new_ratings), np.iinfo(np.int64).max)
    return replace(history, times=np.concatenate([trained.times[is_retained], now])[order])


def _is_item_series(series: pd.Series) -> bool:
    """Return True for a column of items, as `frame["item"]`; False for counts indexed by item."""
    has_default_index = series.index.equals(pd.RangeIndex(len(series)))
    return series.index.name is None and (has_default_index or is_item_header([str(series.name)]))


def _read_rating_mapping(source: Mapping[Any, float], reader: QueryReader) -> RatingRows:
    """Read an {item: value} mapping. Finite numbers bypass `reader`, to save milliseconds."""
    names = [*source.keys()]
    values = [value for _, value in source.items()]
    are_finite_numbers = all(
        isinstance(value, int | float | np.number) and np.isfinite(value) for value in values
    )
    if (
        values
        and are_finite_numbers
        and not reader.missing
        and (reader.kind == "ratings" or min(values) > 0)
    ):
        return _build_single_user_rows(names, np.array(values, np.float32), "the dict")
    frame = pd.DataFrame({"item": names, "rating" if reader.kind == "ratings" else "count": values})
    return reader.read_ratings(frame, default_user=NEW_USER)


def _build_single_user_rows(names: Any, values: Floats, source: str) -> RatingRows:
    item_ids, items = ids.encode(names)
    user_ids = pa.array([NEW_USER], pa.large_string())
    return RatingRows(user_ids, item_ids, np.zeros_like(items), items, values, source)


def _match_names(catalog: Catalog, names: pa.Array) -> Rows:
    rows = catalog.find_each(names)
    if 0 < len(unmatched := np.flatnonzero(rows < 0)) <= _MAX_PARTIAL_SEARCHES:
        rows[unmatched] = [catalog.find(name) for name in names.take(unmatched).to_pylist()]
    return rows


def _match_cells(catalog: Catalog, rating_rows: RatingRows) -> tuple[pa.Array, Rows]:
    """Return the name and the row of each of a table's items, which may have a title and a year."""
    roles = [role for role in ITEM_ROLES if role in rating_rows.columns]
    joined = rating_rows.item_ids
    split = pc.split_pattern(joined, ITEM_JOINER)
    cells = {role: pc.list_element(split, index) for index, role in enumerate(roles)}
    names = append_years(cells.get("title", cells["item"]), cells.get("year"))
    if "title" in cells:
        return names, catalog.reconcile(cells["item"], cells["title"], names)
    are_titles = is_title_header(rating_rows.columns["item"])
    return names, catalog.find_each(cells["item"], are_titles=are_titles, dated_titles=names)


def check_missing_codes(
    rating_rows: RatingRows, scale: tuple[float, float], reader: QueryReader
) -> None:
    """Raise if a rating is 0 or -1 and below `scale`: exports use those codes for "not rated"."""
    values = rating_rows.values
    low, high = scale
    codes = np.unique(values[(values < low) & ((values == 0) | (values == -1))])
    if len(codes) and reader.missing is None:
        raise UserError(
            f"{rating_rows.name} has a rating of {codes[0]:g}, off the model's scale of {low:g} to "
            f'{high:g}. If that means "not rated", pass {format_missing_option(codes)} to leave '
            f"those rows out, or else {format_missing_option([])} to keep them."
        )


def _report_unknown_items(model: SavedModel, names: pa.Array, rows: Rows, hint: str) -> None:
    unknown = np.flatnonzero(model.mask_unknown_items(rows) < 0)
    shown = unknown[:_MAX_REPORTED_ITEMS]
    reasons = "\n  ".join(
        model.catalog.explain_unknown(names[index].as_py(), rows[index]) for index in shown
    )
    if len(unknown) == len(names):
        raise NoKnownItemsError(f"The model knows none of the rated items.\n  {reasons}{hint}")
    if len(unknown):
        logger.warning(
            "Left out %d of the %d rated items.\n  %s", len(unknown), len(names), reasons
        )
