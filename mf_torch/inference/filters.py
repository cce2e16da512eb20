"""Item filtering by attribute value, for `--where`."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_list_like

from mf_torch.arrays import Mask, Rows
from mf_torch.data.ids import IdIndex, factorize, format_id
from mf_torch.errors import UserError
from mf_torch.preprocessing.attributes import find_column, get_attribute_columns
from mf_torch.preprocessing.features import LIST_MARKS, split_entries

Where: TypeAlias = Mapping[str, Any] | str | Iterable[str] | None

_MAX_LISTED_VALUES = 12


class Filters:
    def __init__(self, table: pa.RecordBatch, item_ids: pa.Array) -> None:
        self._table = table
        self._item_ids = item_ids
        self._column_indexes: dict[str, _ColumnIndex] = {}

    def select_rows(self, where: Where) -> Rows | None:
        """Return the items that meet every condition, or None if there is no condition."""
        if not where:
            return None
        is_selected = np.ones(len(self._item_ids), bool)
        for name, values in _parse_conditions(where):
            name = find_column(self._table, self._columns, name)
            if name not in self._column_indexes:
                self._column_indexes[name] = _ColumnIndex(
                    name, self._columns[name].take(self._table_indices)
                )
            is_selected &= self._column_indexes[name].match_values(values)
        if not is_selected.any():
            raise UserError("No item meets all the conditions. For either value, write COLUMN=A,B.")
        return np.flatnonzero(is_selected).astype(np.int32)

    @cached_property
    def _columns(self) -> dict[str, pa.Array]:
        return get_attribute_columns(self._table)

    @cached_property
    def _table_indices(self) -> pa.Array:
        return pc.index_in(self._item_ids, self._table["id"])


class _ColumnIndex:
    """Matches a value against a whole cell or one entry of a list cell, ignoring case."""

    def __init__(self, name: str, cells: pa.Array) -> None:
        self._name = name
        distinct, self._codes = factorize(cells.fill_null(""))
        parents, self._entries = split_entries(distinct, LIST_MARKS)
        self._distinct_count = len(distinct)
        self._entry_cells = parents
        self._cells = np.concatenate([np.arange(len(distinct)), parents])
        keys, self._keys = factorize(_normalize_values(pa.concat_arrays([distinct, self._entries])))
        self._index = IdIndex(keys)

    def match_values(self, values: list[str]) -> Mask:
        alternatives = [
            alternative
            for value in values
            for alternative in (
                [value] if self._find_key(value) >= 0 else _split_alternatives(value)
            )
        ]
        if max(keys := [*map(self._find_key, alternatives)], default=-1) < 0:
            raise UserError(
                f"No item has {self._name}={','.join(alternatives)}. {self._format_common_values()}"
            )
        matches = np.zeros(self._distinct_count, bool)
        matches[self._cells[np.isin(self._keys, keys)]] = True
        return matches[self._codes]

    def _find_key(self, value: str) -> int:
        return self._index.find_one(_normalize_values(pa.array([value.strip()]))[0].as_py())

    def _format_common_values(self) -> str:
        entries, codes = factorize(self._entries)
        counts = np.bincount(codes, np.bincount(self._codes)[self._entry_cells], len(entries))
        most_common = entries.take(
            np.argsort(-counts, kind="stable")[:_MAX_LISTED_VALUES]
        ).to_pylist()
        return f"The most common values: {', '.join(text[:40] for text in most_common)}."


def _split_alternatives(value: str) -> list[str]:
    """`A,B` is two values, and `Fry, Stephen` is one."""
    return re.split(r",(?! )", value)


def _normalize_values(texts: pa.Array) -> pa.Array:
    """Normalize case and Unicode, and "1995.0" (pandas' integer column with nulls) to "1995"."""
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")
    return pc.utf8_lower(pc.utf8_normalize(texts, "NFC"))


def _parse_conditions(where: Any) -> Iterable[tuple[str, list[str]]]:
    if isinstance(where, Mapping):
        for name, values in where.items():
            values = values if is_list_like(values) else [values]
            yield name, [format_id(value) or "" for value in values]
        return
    for text in where if is_list_like(where) else [where]:
        if not (match := re.fullmatch(r"([^=]*[^=<>!])=(.*)", str(text), re.DOTALL)):
            raise UserError(
                f"Write a condition as COLUMN=VALUE, such as genres=Comedy, not {text}."
            )
        yield match[1].strip(), [match[2]]
