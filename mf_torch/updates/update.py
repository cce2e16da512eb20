"""The steps of an update: read the files, merge attributes and rows, refit, and report."""

import logging
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.backends.dense import limit_blas_threads
from mf_torch.data.entities import ENTITY_TYPES, EntityType
from mf_torch.data.outliers import find_full_range, find_scale
from mf_torch.data.times import Times
from mf_torch.errors import UserError
from mf_torch.inference.cold_start import add_cold_start_rows
from mf_torch.inference.query_inputs import ColumnChoice, QueryReader, Table
from mf_torch.inference.saved_model import Model, SavedModel
from mf_torch.io import (
    Columns,
    RatingRows,
    lacks_title_column,
    match_stored_columns,
    read_item_table,
    read_user_table,
)
from mf_torch.preprocessing.attributes import get_title_header, merge_attributes
from mf_torch.preprocessing.events import read_embedded_titles
from mf_torch.preprocessing.features import Features
from mf_torch.preprocessing.update_batch import UpdateBatch
from mf_torch.updates import report
from mf_torch.updates.attributes import apply_attributes, clear_unrated_rows
from mf_torch.updates.checks import inherit_reader_options, read_and_check
from mf_torch.updates.merge import ALREADY_PRESENT, Change, NewInteractions

logger = logging.getLogger(__name__)


def update_model(
    old: Model,
    ratings: Table,
    items: Table,
    users: Table,
    reader: QueryReader,
    item_columns: ColumnChoice,
) -> Model:
    if ratings is None and items is None and users is None:
        raise UserError(f"Give new {old.kind}, or the attributes of items or users.")
    start_time = time.perf_counter()
    file_rows = times = None
    if ratings is not None:
        reader = inherit_reader_options(old, ratings, reader)
        file_rows, times = read_and_check(old, ratings, reader)
    tables = {
        "user": None if users is None else read_user_table(users),
        "item": _add_embedded_titles(old, _read_items(old, items, item_columns), ratings, reader),
    }

    model = old
    features: dict[EntityType, Features] = {}
    for entity_type in ENTITY_TYPES:
        interaction_ids = (
            old.get_ids(entity_type)[:0]
            if file_rows is None
            else getattr(file_rows, f"{entity_type}_ids")
        )
        model = model.append_ids(entity_type, interaction_ids)  # a copy, even if no id is new
        model, features[entity_type] = apply_attributes(
            model, entity_type, tables[entity_type], interaction_ids
        )
    summary: dict[str, Any] = {"rows": 0, "new_ratings": 0, "left_out": {}}
    if file_rows is not None:
        model, summary = _add_rows(model, file_rows, times, features)

    summary["seconds"] = time.perf_counter() - start_time
    return replace(
        model,
        changes=report.list_changes(old, model),
        metrics=report.build_metrics(old, model, summary),
    )


def _read_items(
    model: SavedModel, items: Table, item_columns: ColumnChoice
) -> pa.RecordBatch | None:
    """Read the item table. If `model` has titles, a title column is matched by name only."""
    if items is None:
        return None
    columns = match_stored_columns(items, model.get_data_setting("item_columns", {}))
    if len(model.titles) and "title" not in columns and lacks_title_column(items):
        header = get_title_header(model.get_attributes("item"))
        columns |= {"title": "none"} | match_stored_columns(items, {"title": header})
    return read_item_table(items, **columns | dict(item_columns or {}))


def _add_embedded_titles(
    model: SavedModel, table: pa.RecordBatch | None, ratings: Table, reader: QueryReader
) -> pa.RecordBatch | None:
    """Merge into `table` the titles that an event log has for items that lack one."""
    if model.kind == "ratings" or ratings is None:
        return table
    if (titles := read_embedded_titles(ratings, Columns(**reader.get_chosen_columns()))) is None:
        return table
    titles = titles.filter(pc.invert(pc.is_in(titles["id"], model.titles["id"])))
    if not len(titles):
        return table
    return titles if table is None else merge_attributes(titles, table)


def _add_rows(
    before: Model, file_rows: RatingRows, times: Times | None, features: dict[EntityType, Features]
) -> tuple[Model, dict[str, Any]]:
    """Merge `file_rows` into the model, evaluate the old factors on the new rows, then refit."""
    summary: dict[str, Any] = {"rows": len(file_rows.values), "new_ratings": 0}
    left_out = Counter(file_rows.left_out)
    interactions = NewInteractions.from_rows(file_rows, times, before)
    if interactions.fingerprint in before.fingerprints:
        hint = "" if times else " To repeat them on purpose, give them a time column."
        logger.warning(
            "The model already contains these rows, and does not count them twice.%s", hint
        )
        return before, summary | {"left_out": {**left_out, ALREADY_PRESENT: len(file_rows.values)}}
    model, change, merge_left_out = interactions.merge_into(before)
    if not len(model.trained):
        raise UserError(f"{file_rows.name} cancels all the events that the model has.")

    model = replace(model, fingerprints=[*before.fingerprints, interactions.fingerprint])
    new_ratings = change.select_new_values(model.trained)
    no_longer_held_out = sum(map(len, before.held_out.values())) - sum(
        map(len, model.held_out.values())
    )
    summary |= {
        "new_ratings": len(new_ratings),
        "no_longer_held_out": no_longer_held_out,
        **report.compute_scores(before, new_ratings, "new"),
    }
    if len(change.users):
        model = _refit_model(replace(model, scale=_widen_scale(model, change)), change, features)
    return model, summary | {"left_out": dict(left_out + merge_left_out)}


def _widen_scale(model: SavedModel, change: Change) -> tuple[float, float]:
    """Widen the scale as far as training on all the ratings would."""
    low, high = model.scale
    if model.kind == "events" or not ((change.after < low) | (change.after > high)).any():
        return low, high
    find_range = find_scale if model.get_data_setting("detect_strays", True) else find_full_range
    lowest, highest = find_range(model.trained.data)
    return min(low, lowest), max(high, highest)


def _refit_model(model: Model, change: Change, features: dict[EntityType, Features]) -> Model:
    ratings = model.convert_for_solver(model.trained).clip_data(*model.scale)
    before = change.before.clip(*model.scale)
    after = change.after.clip(*model.scale)
    row_features = {
        entity_type: features[entity_type].select_ids(model.get_ids(entity_type))
        for entity_type in ENTITY_TYPES
    }
    batch = UpdateBatch(ratings, row_features, change.users, change.items, before, after)
    with limit_blas_threads():
        fitted = model.factors.refit(batch)
        model = replace(model, fitted=fitted, ranking=model.ranking and model.ranking.refit(batch))
    # A negative count, such as a return, may cancel a row's last event.
    for entity_type, rows in zip(ENTITY_TYPES, (change.users, change.items), strict=True):
        emptied_ids = model.get_ids(entity_type).take(
            np.unique(rows[model.get_counts(entity_type)[rows] == 0])
        )
        if len(emptied_ids):
            model = clear_unrated_rows(model, entity_type, emptied_ids)
            model = add_cold_start_rows(
                model, entity_type, features[entity_type], among=emptied_ids
            )
    return model
