"""Ids are text, mapped to rows: 7, 7.0 and "7" are one id, and "007" is another."""

from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Rows
from mf_torch.errors import UserError

_MAX_DICT_LOOKUPS = 10_000
_DICT_LOOKUP_TYPES = (pa.string(), pa.large_string(), pa.int64(), pa.int32(), pa.float64())


def encode(values: Any) -> tuple[pa.Array, Rows]:
    """Return the distinct ids as text, in order of first use, and the row of each value.

    `values` is a list, a numpy array, a pandas Series or an Arrow array. An absent value (None or
    NaN) has the id "".
    """
    distinct, codes = factorize(to_arrow(values))
    ids, rows = factorize(to_text(distinct))
    return ids, rows[codes]


class IdIndex:
    """Maps texts to rows. Duplicates map to the first row, and a null matches nothing."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts

    def find(self, values: Any) -> Rows:
        """Return the row of each value, or -1 where it is absent."""
        values = to_arrow(values)
        if len(values) <= _MAX_DICT_LOOKUPS and values.type in _DICT_LOOKUP_TYPES:
            return np.array([self.find_one(text) for text in to_text(values).to_pylist()], np.int32)
        distinct, codes = factorize(values)
        rows = pc.index_in(to_text(distinct), value_set=self.texts, skip_nulls=True)
        return rows.fill_null(-1).to_numpy()[codes]

    def find_one(self, text: str) -> int:
        return self._row_by_text.get(text, -1)

    @cached_property
    def _row_by_text(self) -> dict[str, int]:
        """A cached hash table: Arrow would rebuild its table for every query."""
        return dict(
            zip(self.texts.to_pylist()[::-1], reversed(range(len(self.texts))), strict=True)
        )


def has_stream(values: object) -> bool:
    """Return whether to use the Arrow stream protocol. In pandas it rejects mixed types."""
    return hasattr(values, "__arrow_c_stream__") and not isinstance(
        values, pd.DataFrame | pd.Series
    )


def to_arrow(values: Any) -> pa.Array:
    """Return `values` as one Arrow array, of their type, or of text if the types are mixed."""
    if has_stream(values):
        values = pa.chunked_array(values)
    elif not isinstance(values, pa.Array):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            values = pa.array([format_id(value) for value in values], pa.large_string())
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if pa.types.is_string_view(values.type):  # from polars; few Arrow kernels support it
        return values.cast(pa.string())
    if pa.types.is_dictionary(values.type):
        return pa.DictionaryArray.from_arrays(values.indices, to_arrow(values.dictionary))
    return values.storage if values.type == pa.uuid() else values


def factorize(values: pa.Array) -> tuple[pa.Array, Rows]:
    """Return the distinct values in order of first use, and each value's index into them."""
    if pa.types.is_dictionary(values.type):  # a categorical may list values that it never uses
        used, codes = factorize(values.indices)
        return values.dictionary.take(used), codes
    if pa.types.is_nested(values.type):
        raise UserError(f"Expected text or numbers, but found values of type {values.type}.")
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def to_text(values: pa.Array) -> pa.Array:
    """Format `values` as trimmed text: whole numbers as integers, and missing values as ""."""
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        is_integer = (numbers == np.trunc(numbers)) & (np.abs(numbers) < np.float64(2**53))
        integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64))
        non_integers = pa.array(numbers, mask=is_integer | np.isnan(numbers))
        values = pc.if_else(is_integer, integers.cast(pa.string()), non_integers.cast(pa.string()))
    elif pa.types.is_decimal(values.type):
        values = pa.array(map(format_id, values.to_pylist()), pa.large_string())
    elif values.type == pa.binary(16):
        values = pa.array([raw and str(UUID(bytes=raw)) for raw in values.to_pylist()], pa.string())
    return pc.utf8_trim_whitespace(values.cast(pa.large_string())).fill_null("")


def format_id(value: object) -> str | None:
    """Format one Python value as an id, or return None for a missing value."""
    if isinstance(value, float | np.floating):
        is_exact = value.is_integer() and abs(float(value)) < 2**53
        return None if np.isnan(value) else str(int(value) if is_exact else value)
    if isinstance(value, Decimal) and value.is_finite():
        return str(int(value)) if value == int(value) else f"{value:f}".rstrip("0")
    return None if value is None or type(value).__name__ in ("NAType", "NaTType") else str(value)


def format_single_id(name: Any) -> str:
    """Return one id as text, so that 7, 7.0 and "7" are the same."""
    if isinstance(name, list | tuple | dict | set):
        raise UserError(f"Expected one id or title, not a {type(name).__name__}.")
    return name if isinstance(name, str) else encode([name])[0][0].as_py()


def argsort_naturally(texts: pa.Array) -> Rows:
    """Return the indices that sort `texts` naturally: 2 before 10, and u2 before u10."""
    stems = pc.utf8_rtrim(texts, "0123456789")
    keys = pa.table({"stem": stems, "length": pc.binary_length(texts), "text": texts})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
    return order.to_numpy().astype(np.int32)
