"""Reads ratings, attributes, pairs and item lists from files and in-memory tables.

A source is opened as a `Table` (formats/), its header and columns are found (schema/), and
its rows stream through in batches (rating_rows.py, attribute_tables.py, query_tables.py).
"""

from mf_torch.io.attribute_tables import (
    find_table,
    lacks_title_column,
    read_item_table,
    read_user_table,
)
from mf_torch.io.formats.in_memory import is_table, materialize_source
from mf_torch.io.paths import Source, has_parts, list_files
from mf_torch.io.query_tables import read_items, read_pairs
from mf_torch.io.rating_rows import RatingRows, match_stored_columns, read_ratings
from mf_torch.io.schema.columns import Columns

__all__ = [
    "Columns",
    "RatingRows",
    "Source",
    "find_table",
    "has_parts",
    "is_table",
    "lacks_title_column",
    "list_files",
    "match_stored_columns",
    "materialize_source",
    "read_item_table",
    "read_items",
    "read_pairs",
    "read_ratings",
    "read_user_table",
]
