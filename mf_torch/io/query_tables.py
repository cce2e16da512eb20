"""Reads query inputs: (user, item) pairs to predict, and item lists."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mf_torch.data.ids import to_text
from mf_torch.errors import UserError
from mf_torch.io.formats.delimited import DelimitedTable
from mf_torch.io.formats.detection import open_table
from mf_torch.io.formats.quoting import NO_SEPARATOR, SPACES
from mf_torch.io.paths import Source
from mf_torch.io.schema.columns import (
    ColumnRequest,
    Columns,
    is_item_header,
    is_title_header,
)
from mf_torch.io.schema.id_column import strip_float_suffixes
from mf_torch.io.schema.layout import find_layout
from mf_torch.io.schema.numbers import match_pattern
from mf_torch.io.table import Layout, Row, RowError, Table, find_modal_width

_COMMENT_PATTERN = "^(# |sep=|```)"  # with no space, #Alive is a title


def read_pairs(source: Source, *, columns: Columns = Columns()) -> tuple[pa.Array, pa.Array]:
    """Return the user and the item of each row, as text."""
    request = ColumnRequest(["user", "item"], [], vars(columns))
    table = open_table(source, request.required)
    users, items = _read_text(table, find_layout(table, request), request.required)
    return strip_float_suffixes(users, table.name), strip_float_suffixes(items, table.name)


def read_items(source: Source) -> tuple[list[str], bool]:
    """Return the ids or titles in a list or item column, and whether the header names titles."""
    table = open_table(source, ["item"])
    if isinstance(table, DelimitedTable) and not _has_separator(table):
        table = open_table(table.file, ["item"], NO_SEPARATOR)
    if table.names is None and max(row.width for row in table.head) == 1:
        layout = _find_list_layout(table.head)
    else:
        layout = find_layout(table, ColumnRequest(["item"], [], {}, None))
    (cells,) = _read_text(table, layout, ["item"]) or [to_text(pa.nulls(0))]
    items = strip_float_suffixes(cells.filter(~match_pattern(cells, _COMMENT_PATTERN)), table.name)
    return items.to_pylist(), is_title_header(table.format_label(layout, "item"))


def has_columns(source: Source) -> bool:
    """Return whether `source` is a multi-column table rather than a plain item list."""
    table = open_table(source, ["item"])
    is_list = isinstance(table, DelimitedTable) and not _has_separator(table)
    return not is_list and find_modal_width(table.head) > 1


def _has_separator(table: DelimitedTable) -> bool:
    """Return whether the separator delimits columns. Titles may contain commas and spaces."""
    if table.separator == SPACES or find_modal_width(table.head) == 1:
        return False
    if table.separator not in ",;" or all(row.width == 1 for row in table.head):
        return True
    return any(is_item_header(row.cells) for row in table.head[:5] if row.width > 1)


def _find_list_layout(head: list[Row]) -> Layout:
    """Skip any header (the first row, or one after a blank line) and the rows above it."""
    previous_line = -1
    for row in head[:10]:
        if row.line > previous_line + 1 and is_item_header(row.cells[:1]):
            return Layout({"item": 0}, row.line + 1, 1, row.cells)
        previous_line = -1 if row.is_comment else row.line
    return Layout({"item": 0}, head[0].line, 1)


def _read_text(table: Table, layout: Layout, roles: Sequence[str]) -> list[pa.Array]:
    """Return the columns of `roles` as text, without empty rows. An incomplete pair raises."""

    def parse(*cells: pa.Array) -> list[pa.Array]:
        columns = [to_text(column) for column in cells]
        empty = np.array([match_pattern(column, "^$") for column in columns])
        for row in np.flatnonzero(empty[0] != empty[-1])[:1]:
            raise RowError(int(row), f"the {'user' if empty[0, row] else 'item'} is empty.")
        return [column.filter(~empty.any(0)) for column in columns]

    batches = list(table.map_batches(layout, roles, parse))
    if len(roles) > 1 and not any(len(columns[0]) for columns in batches):
        raise UserError(f"{table.name} holds no pairs.")
    return [pa.concat_arrays(parts) for parts in zip(*batches, strict=True)]
