"""Reads item and user attribute tables: an id and its attributes on each row.

Both are returned as string columns, with one row per id and null for an empty cell. The first
column is `id`, and item titles are in `title`.
"""

import logging
import unicodedata
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.data.ids import format_id, to_text
from mf_torch.errors import UserError
from mf_torch.io.formats.delimited import DelimitedTable
from mf_torch.io.formats.detection import open_table
from mf_torch.io.formats.quoting import SPACES
from mf_torch.io.paths import File, Source, find_sibling_file
from mf_torch.io.schema import movielens
from mf_torch.io.schema.columns import ColumnRequest, find_best_columns
from mf_torch.io.schema.id_column import strip_float_suffixes
from mf_torch.io.schema.layout import find_header, find_layout
from mf_torch.io.table import Layout, Table

# As in [{"id": 35, "name": "Comedy"}], with either kind of quotes.
_NAMED_RECORD_PATTERNS = [
    rf"""\{{[^{{}}]*['"]name['"]: ?({q}[^{q}]*{q})[^{{}}]*\}}""" for q in "\"'"
]
_MAX_ROWS_PER_ID = 1.2  # above this mean, repeated ids are one row per tag, not corrections


def read_item_table(source: Source | File, **columns: str | int | None) -> pa.RecordBatch:
    roles = ["item"] if columns.get("title") == "none" else ["item", "title"]
    table = open_table(source, ["item", "title"], kind="items")
    layout = find_layout(table, ColumnRequest(roles, [], columns, "data.item_columns"))
    is_space_separated = isinstance(table, DelimitedTable) and table.separator == SPACES
    if is_space_separated and not (layout.header or any(columns.values())):
        # The title is the rest of the line.
        layout = Layout({"item": 0, "title": 1}, layout.first_line, 2)
    attributes = _read_columns(table, layout, "item")
    label = table.format_label(layout, "title") if "title" in attributes else "title"
    attributes = attributes if layout.header else movielens.name_item_columns(attributes)
    return group_by_id(attributes, table.name).replace_schema_metadata({"title": label})


def lacks_title_column(source: Source) -> bool:
    """Return whether `source` has a header in which no name matches the title role."""
    header = find_header(open_table(source, ["item", "title"], kind="items"), [])
    return header is not None and not find_best_columns("title", dict(enumerate(header.cells)))


def read_user_table(source: Source | File) -> pa.RecordBatch:
    """Read user attributes. The id column is the one named like a user, else `id`, else 0."""
    table = open_table(source, ["user", "attribute"], kind="users")
    for column in (None, "id"):
        with suppress(UserError):
            layout = find_layout(table, ColumnRequest(["user"], [], {"user": column}, None))
            break
    else:
        layout = find_layout(table, ColumnRequest(["user"], [], {"user": 0}, None))
    attributes = _read_columns(table, layout, "user")
    attributes = attributes if layout.header else movielens.name_user_columns(attributes)
    return group_by_id(attributes, table.name)


def find_table(ratings: Source, side: str, **columns: str | int | None) -> pa.RecordBatch | None:
    """Return the sibling table of `ratings` for `side` ("items" or "users"), or None."""
    if not (file := find_sibling_file(ratings, side)):
        return None
    try:
        return read_item_table(file, **columns) if side == "items" else read_user_table(file)
    except UserError as error:  # the file was auto-detected, so an error in it is not fatal
        logging.getLogger(__name__).warning("Continuing without the %s' file. %s", side, error)
        return None


def group_by_id(columns: Mapping[str, pa.Array], name: str) -> pa.RecordBatch:
    """Return one row per id, with each column's last non-empty value.

    If ids average more than `_MAX_ROWS_PER_ID` rows, join the distinct values instead, except in
    the title column.
    """
    rows = pa.table(
        {key: pc.if_else(pc.equal(cells, ""), None, cells) for key, cells in columns.items()}
    )
    rows = rows.filter(rows["id"].is_valid()).combine_chunks()
    if all(column.null_count == len(rows) for column in rows.columns[1:]):
        raise UserError(f"{name} holds no titles, and no other attributes.")
    table = rows.to_batches()[0]
    ids = pc.dictionary_encode(strip_float_suffixes(table["id"], name))
    has_row_per_tag = len(table) > _MAX_ROWS_PER_ID * len(ids.dictionary)
    grouped = {
        key: _join_values(table[key], ids)
        if has_row_per_tag and key != "title"
        else _keep_last(table[key], ids)
        for key in table.column_names[1:]
    }
    if "title" in grouped:
        titles = (
            title and unicodedata.normalize("NFC", title) for title in grouped["title"].to_pylist()
        )
        grouped["title"] = pa.array(titles, pa.large_string())
    return pa.record_batch({"id": ids.dictionary, **grouped})


def _keep_last(cells: pa.Array, ids: pa.DictionaryArray) -> pa.Array:
    valid_rows = pc.indices_nonzero(cells.is_valid())
    last_rows = np.full(len(ids.dictionary), -1)
    np.maximum.at(
        last_rows, ids.indices.take(valid_rows).to_numpy(), valid_rows.to_numpy().astype(np.int64)
    )
    return cells.take(pa.array(last_rows, mask=last_rows < 0))


def _join_values(cells: pa.Array, ids: pa.DictionaryArray) -> pa.Array:
    rows = pa.table({"id": ids.indices, "cell": cells})
    rows = rows.group_by("id", use_threads=False).aggregate([("cell", "distinct")])
    texts = _cast_to_text(rows.sort_by("id")["cell_distinct"].combine_chunks())
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _read_columns(table: Table, layout: Layout, id_role: str) -> dict[str, pa.Array]:
    """Return every column, keyed by its header name or else by its position."""
    roles = [role for role in (id_role, "title") if role in layout.positions]
    other_positions = [
        position for position in range(layout.width) if position not in layout.positions.values()
    ]
    names = ["id", *roles[1:]]
    for position in other_positions:
        label = layout.header[position] if layout.header and position < len(layout.header) else ""
        names.append(label if label not in ("", "title", *names) else f"{label} {position}".strip())
    role_count = len(roles)

    def parse(*cells: pa.Array) -> list[pa.Array]:
        return [*map(to_text, cells[:role_count]), *map(_cast_to_text, cells[role_count:])]

    batches = list(table.map_batches(layout, roles, parse, extra_positions=other_positions))
    batches = batches or [[to_text(pa.nulls(0))] * len(names)]
    return dict(zip(names, map(pa.concat_arrays, zip(*batches, strict=True)), strict=True))


def _cast_to_text(cells: pa.Array) -> pa.Array:
    """Cast `cells` to strings. A list becomes `Action|Comedy`; a non-text type becomes empty."""
    if pa.types.is_nested(cells.type):
        cells = pa.array(map(_format_nested, cells.to_pylist()), pa.large_string())
    try:
        text = to_text(cells)
    except pa.ArrowException:
        return to_text(pa.nulls(len(cells)))
    if pa.types.is_timestamp(cells.type):
        return pc.replace_substring_regex(text, r" 00:00:00(\.0+)?$", "")
    for pattern in _NAMED_RECORD_PATTERNS if pc.starts_with(text, "[{").true_count else ():
        text = pc.replace_substring_regex(text, pattern, r"\1")
    return text


def _format_nested(cell: object) -> str | None:
    if not isinstance(cell, list):
        return format_id(cell)
    entries = (entry.get("name") if isinstance(entry, dict) else entry for entry in cell)
    return "|".join(filter(None, map(format_id, entries)))
