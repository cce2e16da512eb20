"""Reads times, as microseconds since 1970."""

import re
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Integers, Mask, Rows
from mf_torch.data.ids import factorize, to_text
from mf_torch.data.times import NO_TIME, Times
from mf_torch.errors import UserError
from mf_torch.io.schema.numbers import is_value, match_pattern, raise_for_invalid_rows, to_numbers
from mf_torch.io.table import Layout, Table

_ORDERS = {"day first": r"\3-\2-\1", "month first": r"\3-\1-\2"}
_YEAR_LAST = r"^(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d{4}|\d\d)\b,?"
_GROUPED_DIGITS = r"^\d{1,3}([,.'\s\pZ]\d{3}){2,}$"
_DATE = re.compile(r"\d+([-/.,' ])\w+\1\d|\d{4}-\d\d|\d{8}|.{,30}[ ,/-](19|20)\d\d\b")
_TIMESTAMPS = [pa.timestamp("us"), pa.timestamp("us", "UTC")]
_FORMAT_HINT = "Write times as seconds, or as in 2024-01-31 18:30."


def are_times(cells: list[str]) -> bool:
    """Return whether at least half of `cells` are numbers or dates, unlike "Weekday" or "18:30"."""
    return 2 * sum(is_value(cell) or bool(_DATE.match(cell)) for cell in cells) >= len(cells)


def read_times(table: Table, layout: Layout, keep: Mask) -> Times:
    """Return the times of the rows in `keep`. Year-last dates are parsed day and month first."""
    candidates = []
    errors = {}
    date_order = None
    for order, rewrite in _ORDERS.items():
        times = bytearray()
        row_count = 0
        order_matters = False
        try:
            batches = table.map_batches(layout, ["time"], partial(_parse, rewrite))
            for batch, has_year_last in batches:
                times += batch.compress(keep[row_count : row_count + len(batch)]).data
                row_count = row_count + len(batch)
                order_matters = order_matters or has_year_last
        except UserError as error:
            errors[str(error)] = f"Read {order}, {error}"
            continue
        if row_count != len(keep):
            raise UserError(f"{table.name} changed while it was being read.")
        candidates.append(np.frombuffer(times, np.int64))
        if not order_matters:
            break
        date_order = order
    if not candidates:
        raise UserError("\n  ".join(errors.values() if len(errors) > 1 else errors))
    is_ambiguous = not np.array_equal(candidates[0], candidates[-1])
    return Times(
        candidates[0],
        candidates[1] if is_ambiguous else None,
        table.name,
        date_order if errors else None,
    )


def _parse(rewrite: str, cells: pa.Array) -> tuple[Integers, bool]:
    if pa.types.is_string(cells.type):
        cells = _cast_if_uniform(cells, [pa.int64(), *_TIMESTAMPS])
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return _from_timestamps(cells), False
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        numbers = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return _from_numbers(numbers), False
    distinct, codes = factorize(cells)
    text = to_text(distinct)
    return _from_text(text, codes, rewrite)[codes], bool(match_pattern(text, _YEAR_LAST).any())


def _cast_if_uniform(text: pa.Array, data_types: list[pa.DataType]) -> pa.Array:
    """Cast `text` to the first of `data_types` that fits every cell, or return it unchanged."""
    for data_type in data_types:
        with suppress(pa.ArrowInvalid):
            text[:1].cast(data_type)  # Arrow is slow to fail on a long array
            return text.cast(data_type)
    return text


def _from_timestamps(timestamps: pa.Array) -> Integers:
    """Convert `timestamps` to microseconds. A time without a time zone is treated as UTC."""
    microseconds = timestamps.cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64())
    return microseconds.fill_null(NO_TIME).to_numpy()


def _from_numbers(numbers: np.ndarray) -> Integers:
    """Convert to microseconds, inferring the unit by magnitude: 1e11 seconds is the year 5138."""
    magnitude = np.abs(numbers)
    unit = np.select([magnitude < 1e11, magnitude < 1e14, magnitude < 1e17], [1e6, 1e3, 1.0], 1e-3)
    return np.where(magnitude < 9e21, np.rint(numbers * unit), NO_TIME).astype(np.int64)


def _from_text(text: pa.Array, codes: Rows, rewrite: str) -> Integers:
    digits = pc.replace_substring_regex(text, r"\D", "")
    text = pc.if_else(match_pattern(text, _GROUPED_DIGITS), digits, text)
    problem = f"the date {{}} could have its year first or last. {_FORMAT_HINT}"
    raise_for_invalid_rows(match_pattern(text, r"^\d\d-\d\d-\d\d\b"), text, codes, problem)
    numbers, is_date = to_numbers(text)
    times = _from_numbers(numbers)
    dates = text.filter(is_date)
    for pattern, replacement in [  # year first, so that no parser guesses the order
        (_YEAR_LAST, rewrite),
        (r"^([7-9]\d-\d\d?-\d)", r"19\1"),
        (r"^(\d\d-\d\d?-\d)", r"20\1"),
    ]:
        dates = pc.replace_substring_regex(dates, pattern, replacement)
    # pandas would swap an impossible month with its day, and guess the order in "Mon 1/2/2024".
    unsafe = match_pattern(dates, r"^\d{4}-(1[3-9]|[2-9]\d)-|\s\d\d?[-/.]\d\d?[-/.]\d\d|^\D*$")
    dates = _cast_if_uniform(pc.if_else(unsafe, None, dates), _TIMESTAMPS)
    if not pa.types.is_timestamp(dates.type):
        from pandas import to_datetime

        dates = pa.array(to_datetime(dates.to_pandas(), format="mixed", utc=True, errors="coerce"))
    times[is_date] = _from_timestamps(dates)
    raise_for_invalid_rows(
        is_date & (times == NO_TIME), text, codes, f"the time {{}} is not a date. {_FORMAT_HINT}"
    )
    return times
