"""Read the input tables of queries: ratings, pairs and item lists."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from mf_torch.data import ids
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.duplicates import NOT_POSITIVE, deduplicate_interactions
from mf_torch.data.entities import Kind
from mf_torch.data.times import Times
from mf_torch.errors import UserError
from mf_torch.io import (
    Columns,
    RatingRows,
    Source,
    is_table,
    materialize_source,
    read_items,
    read_pairs,
    read_ratings,
)

logger = logging.getLogger(__name__)

Table: TypeAlias = Source
Items: TypeAlias = Table | Iterable[Any] | None
ColumnChoice: TypeAlias = Mapping[str, str | int] | None  # by role: user, item, rating, count, time
Missing: TypeAlias = Sequence[float] | None


@dataclass(frozen=True)
class QueryReader:
    """Reads a query's tables with its `columns` and `missing` options."""

    kind: Kind = "ratings"
    columns: ColumnChoice = None
    missing: Missing = None

    def read_rows(self, source: Table, *, default_user: str | None = None) -> RatingRows:
        return read_ratings(
            materialize_source(source, self.kind),
            kind=self.kind,
            columns=self._build_columns(),
            missing=self.missing,
            default_user=default_user,
        )

    def read_ratings(self, source: Table, *, default_user: str | None = None) -> RatingRows:
        """Read `source` with one row per pair: its latest rating, or its summed event count."""
        rows = self.read_rows(source, default_user=default_user)
        shape = len(rows.user_ids), len(rows.item_ids)
        matrix, positions = CSRMatrix.from_coo(rows.users, rows.items, rows.values, shape)

        def read_times() -> Times | None:
            return rows.read_times()[positions] if rows.read_times else None

        matrix, _, left_out = deduplicate_interactions(matrix, self.kind, read_times)
        if not len(matrix):
            raise UserError(f"{rows.name} holds only {NOT_POSITIVE}.")
        rows.users = matrix.expand_rows()
        rows.items = matrix.indices
        rows.values = matrix.data
        for reason, count in (Counter(rows.left_out) + left_out).items():
            logger.info("Left out %d of the rows: %s.", count, reason)
        return rows

    def read_pairs(self, source: Table) -> tuple[pa.Array, pa.Array]:
        return read_pairs(source, columns=self._build_columns())

    @staticmethod
    def read_items(source: Items) -> tuple[pa.Array, bool]:
        """Return the distinct names in a table or a collection, and whether they are titles."""
        names = materialize_source(source)
        are_titles = False
        if is_table(names):
            names, are_titles = read_items(names)
        elif not isinstance(names, pa.Array | pa.ChunkedArray):
            names = list(names) if pd.api.types.is_list_like(names) else [names]
        distinct, _ = ids.encode(names)
        return distinct, are_titles

    def get_chosen_columns(self) -> dict[str, str | int]:
        columns = vars(self._build_columns())
        return {role: column for role, column in columns.items() if column is not None}

    def _build_columns(self) -> Columns:
        try:
            return Columns(**self.columns or {})
        except TypeError:
            raise UserError(
                f"columns should map user, item, rating, count or time, not {self.columns!r}."
            ) from None
