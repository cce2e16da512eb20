"""In-memory sources: pandas, objects with the Arrow stream interface, and sparse matrices."""

from os import PathLike
from typing import Any

import pandas as pd
import pyarrow as pa

from mf_torch.data.ids import has_stream
from mf_torch.errors import UserError
from mf_torch.io.formats.columnar import MemoryTable
from mf_torch.io.table import Table


def materialize_source(source: Any, kind: str = "ratings") -> Any:
    """Convert a single-pass stream or a sparse matrix to Arrow; return any other `source` as is.

    A sparse matrix gives one row per stored entry, including explicit zeros, with its row and
    column indices as the ids.
    """
    if hasattr(source, "tocoo"):
        entries = source.tocoo(copy=False)
        if not getattr(source, "has_canonical_format", False):
            entries = entries.tocsr().tocoo()  # which sums repeated entries
        name = "count" if kind == "events" else "value"
        return pa.table({"user": entries.row, "item": entries.col, name: entries.data})
    if not has_stream(source):
        return source
    columns = pa.chunked_array(source)
    return pa.Table.from_struct_array(columns) if pa.types.is_struct(columns.type) else columns


def is_table(source: Any) -> bool:
    """Return whether `source` is a path or a materialized table, not a collection of items."""
    return isinstance(source, str | PathLike | pa.Table | pd.DataFrame)


def open_in_memory(source: Any) -> Table:
    if isinstance(source, pd.DataFrame):
        levels = [name for name in source.index.names if name is not None and name not in source]
        series = [column for _, column in source.items()]
        series += map(source.index.get_level_values, levels)
        table = MemoryTable("the DataFrame", [column.array for column in series], 0)
        labels = [*source.columns, *levels]
    elif isinstance(source := materialize_source(source), pa.Table):
        table = MemoryTable("the table", source.columns, 0)
        labels = source.column_names
    else:
        raise UserError(
            "Expected a path, a DataFrame, a table with Arrow's stream interface or a sparse "
            f"matrix, not {type(source).__name__}."
        )
    if [*map(str, labels)] != [*map(str, range(len(labels)))]:  # labels 0, 1, ... are not names
        table.names = [str(label).strip() for label in labels]
    return table
