"""Read an update's file with the options of training, and reject a file that does not match."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.data.entities import EntityType
from mf_torch.data.times import Times
from mf_torch.errors import UserError
from mf_torch.inference.query_inputs import QueryReader, Table
from mf_torch.inference.saved_model import SavedModel
from mf_torch.inference.user_history import check_missing_codes
from mf_torch.io import RatingRows, match_stored_columns
from mf_torch.option_formatting import format_setting

logger = logging.getLogger(__name__)


def inherit_reader_options(model: SavedModel, source: Table, reader: QueryReader) -> QueryReader:
    """Return `reader` with training's `columns` and `missing` options where it sets none."""
    training_columns = model.get_data_setting("columns", {})
    inherited_columns = {
        role: model.columns.get(role, column)
        for role, column in training_columns.items()
        if column is not None
    }
    columns = match_stored_columns(source, inherited_columns) | reader.get_chosen_columns()
    missing = model.get_data_setting("missing", None) if reader.missing is None else reader.missing
    return replace(reader, columns=columns, missing=missing)


def read_and_check(
    model: SavedModel, source: Table, reader: QueryReader
) -> tuple[RatingRows, Times | None]:
    file_rows = reader.read_rows(source)
    logger.info(
        "Read %s: %s", file_rows.name, ", ".join(map(" = ".join, file_rows.columns.items()))
    )
    if model.kind == "events":
        _check_event_columns(model, file_rows, reader)
    check_spelling(model, "user", file_rows.user_ids, file_rows.name)
    check_spelling(model, "item", file_rows.item_ids, file_rows.name)
    _check_item_ids(model, file_rows)
    if model.kind == "ratings":
        _check_scale(model, file_rows, reader)
    try:
        times = (
            file_rows.read_times().resolve_date_order(model.date_order)
            if file_rows.read_times
            else None
        )
    except UserError as error:
        option = format_setting("data.columns.time", "none")
        raise UserError(f"{error}\n  To ignore the times, pass {option}") from error
    return file_rows, times


def check_spelling(model: SavedModel, entity_type: EntityType, ids: pa.Array, source: str) -> None:
    """Raise UserError if most unknown `ids` match a model id except for leading zeros.

    Spreadsheets and pandas strip leading zeros, which would turn a known id into a new one.
    """
    unknown_ids = ids.filter(pc.invert(pc.is_in(ids, model.get_ids(entity_type))))
    if not len(unknown_ids):
        return
    matches = pc.index_in(
        pc.utf8_ltrim(unknown_ids, "0"), pc.utf8_ltrim(model.get_ids(entity_type), "0")
    )
    if 2 * matches.null_count < len(matches):
        file_id = unknown_ids.filter(matches.is_valid())[0]
        model_id = model.get_ids(entity_type)[matches.drop_null()[0].as_py()]
        raise UserError(
            f'{source} has the {entity_type} "{file_id}" where the model has "{model_id}". '
            "Ids are text, so write them with the same leading zeros."
        )


def _check_event_columns(model: SavedModel, file_rows: RatingRows, reader: QueryReader) -> None:
    """Raise UserError if the time or count column of training seems to be renamed.

    Without times, overlapping rows count twice. Without counts, a return counts as a purchase.
    """
    for role in ("time", "count") if file_rows.other_columns else ():
        if role in model.columns and role not in file_rows.columns | reader.get_chosen_columns():
            key = f"data.columns.{role}"
            raise UserError(
                f"The model was trained with a {role} column, {model.columns[role]!r}, and none "
                f"of {file_rows.name} is named like one. "
                f"Pass {format_setting(key, 'NAME')} with one of "
                f"{', '.join(file_rows.other_columns)}; or else {format_setting(key, 'none')}."
            )
    if file_rows.other_columns:
        logger.info("Not trained on: %s", ", ".join(file_rows.other_columns))


def _check_item_ids(model: SavedModel, file_rows: RatingRows) -> None:
    item_ids = file_rows.item_ids
    unknown_ids = item_ids.filter(pc.invert(pc.is_in(item_ids, model.item_ids)))
    unknown_ids = unknown_ids.filter(pc.invert(pc.ascii_is_decimal(unknown_ids)))
    if 2 * len(unknown_ids) <= len(item_ids):
        return
    are_titles = model.catalog.find_each(unknown_ids) != model.catalog.index.find(unknown_ids)
    if 2 * are_titles.sum() > len(item_ids):
        title = unknown_ids[are_titles.argmax()]
        raise UserError(
            f'{file_rows.name} names items by their titles, such as "{title}". '
            "An update needs their ids, because each title would be added as a new item."
        )


def _check_scale(model: SavedModel, file_rows: RatingRows, reader: QueryReader) -> None:
    check_missing_codes(file_rows, model.scale, reader)
    low, high = model.scale
    values = file_rows.values
    if not (outside_count := np.count_nonzero((values < low) | (values > high))):
        return
    message = (
        f"{outside_count:,} of the {len(values):,} ratings in {file_rows.name} are "
        f"off the model's scale of {low:g} to {high:g}."
    )
    if outside_count >= max(5, len(values) / 10):
        raise UserError(f"{message} Convert them, or train again on all the data.")
    logger.warning(message)
