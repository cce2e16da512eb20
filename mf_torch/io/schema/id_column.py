"""Dictionary-encodes streamed ids into distinct ids and one index per rating."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Mask, Rows
from mf_torch.data.ids import factorize, to_text
from mf_torch.errors import UserError
from mf_torch.io.schema.numbers import match_pattern, raise_for_invalid_rows

MAX_ID_BYTES = 1000
MERGE_SIZE = 1 << 22
_MAX_DIRECT_INDEX = 1 << 24  # smaller integers index a lookup table, which is faster than hashing
_ROUNDED_ID_MESSAGE = (
    "the id {} was stored as a float, which merges long ids. Export them again as text."
)


class ParsedIds(NamedTuple):
    """A batch's ids, as indices into `text`, which may contain duplicates."""

    text: pa.Array | None  # None where the ids are small integers, and the codes are the ids
    codes: Rows

    def to_text(self) -> tuple[pa.Array, Rows]:
        if self.text is not None:
            return self.text, self.codes
        numbers, codes = factorize(pa.array(self.codes))
        return to_text(numbers), codes

    def get_id(self, row: int) -> str:
        return str(self.codes[row] if self.text is None else self.text[self.codes[row]])

    def mark_empty(self) -> Mask:
        """Mark the rows that have no id."""
        if self.text is not None and (empty := pc.binary_length(self.text).to_numpy() == 0).any():
            return empty[self.codes]
        return np.zeros(len(self.codes), np.bool_)


def parse_ids(cells: pa.Array) -> ParsedIds:
    if (numbers := _parse_small_integers(cells)) is not None:
        return ParsedIds(None, numbers)
    distinct, codes = factorize(cells)
    text = to_text(distinct)
    if pa.types.is_floating(distinct.type):
        numbers = distinct.to_numpy(zero_copy_only=False)
        raise_for_invalid_rows(np.spacing(np.abs(numbers)) > 1, text, codes, _ROUNDED_ID_MESSAGE)
    too_long = pc.binary_length(text).to_numpy() > MAX_ID_BYTES
    raise_for_invalid_rows(
        too_long, text, codes, f"the id {{}} is longer than {MAX_ID_BYTES:,} bytes."
    )
    return ParsedIds(text, codes)


class IdColumn:
    """Stores batch-local codes, and renumbers them in place when the batches are merged."""

    def __init__(self) -> None:
        self._codes = bytearray()  # grows in place; concatenating arrays would double the memory
        self._ids: pa.Array | None = None  # None for as long as the codes are the ids
        self._pending: list[tuple[pa.Array, slice]] = []  # text, and the codes that point into it
        self._pending_id_count = 0

    def add(self, ids: ParsedIds, keep: Mask | slice) -> None:
        ids = ParsedIds(ids.text, ids.codes[keep])
        if self._ids is None and ids.text is None:
            self._codes += ids.codes.data
            return
        if self._ids is None:
            self._ids = self._merge()
        text, codes = ids.to_text()
        start = len(self._codes) // codes.itemsize
        self._pending.append((text, slice(start, start + len(codes))))
        self._pending_id_count += len(text)
        self._codes += codes.data
        # A merge hashes the known ids again, so merges grow rarer as those grow in number.
        if self._pending_id_count > max(MERGE_SIZE, 4 * len(self._ids)):
            self._ids = self._merge()

    def finish(self, name: str) -> tuple[pa.Array, Rows]:
        """Return the distinct ids in use, and each row's index into them."""
        codes = np.frombuffer(self._codes, np.int32)
        are_text = self._ids is not None
        ids = self._merge()
        return strip_float_suffixes(
            ids.take(_replace_with_ranks(codes)) if are_text else ids, name
        ), codes

    def _merge(self) -> pa.Array:
        codes = np.frombuffer(self._codes, np.int32)
        if self._ids is None:
            return to_text(pa.array(_replace_with_ranks(codes)))
        ids, rows = factorize(pa.concat_arrays([self._ids, *(text for text, _ in self._pending)]))
        start = len(self._ids)
        for text, batch_slice in self._pending:
            codes[batch_slice] = rows[start : start + len(text)].take(codes[batch_slice])
            start += len(text)
        self._pending = []
        self._pending_id_count = 0
        return ids


def strip_float_suffixes(ids: pa.Array, name: str) -> pa.Array:
    """Strip ".0" if all `ids` have it: pandas saves an integer column with nulls as floats."""
    long_ids = ids.filter(match_pattern(ids, r"^-?(\d(\.\d+)?[eE]\+\d\d|\d{16,}\.0)$"))
    if rounded := [text for text in long_ids.to_pylist() if abs(float(text)) >= 2**53]:
        raise UserError(f"{name}: {_ROUNDED_ID_MESSAGE.format(repr(rounded[0]))}")
    integer_pattern = r"^-?(0|[1-9]\d*)\.0$"
    if match_pattern(ids[:1], integer_pattern).all() and match_pattern(ids, integer_pattern).all():
        return pc.utf8_slice_codeunits(ids, 0, -2)
    return ids


def _parse_small_integers(cells: pa.Array) -> Rows | None:
    """Return `cells` as int32 if all are small integers whose text round-trips, or else None."""
    is_text = pa.types.is_string(cells.type)
    if not (is_text or pa.types.is_integer(cells.type)) or cells.null_count or not len(cells):
        return None
    with suppress(pa.ArrowInvalid):
        cells[:16].cast(pa.int32())  # Arrow is slow to fail on a long array
        if is_text:  # 007, -0 and 0x7 do not round-trip
            _, offsets, data = cells.buffers()
            starts = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells)]
            first_bytes = np.frombuffer(data, np.uint8).take(starts, mode="clip")
            if pc.not_equal(cells.filter(first_bytes < ord("1")), "0").true_count:
                return None
        numbers = cells.cast(pa.int32()).to_numpy()
        return numbers if numbers.view(np.uint32).max() < _MAX_DIRECT_INDEX else None
    return None


def _replace_with_ranks(numbers: Rows) -> Rows:
    """Replace `numbers` in place by their dense ranks, and return the distinct values."""
    chunks = np.array_split(numbers, len(numbers) // 2**18 + 1)  # indexing copies them to 64 bits
    used = np.zeros(numbers.max(initial=0) + 1, np.bool_)
    for chunk in chunks:
        used[chunk.astype(np.intp)] = True
    ranks = used.cumsum(dtype=np.int32) - 1
    for chunk in chunks:
        ranks.take(chunk.astype(np.intp), out=chunk, mode="clip")  # "raise" would buffer the output
    return np.flatnonzero(used).astype(np.int32)
