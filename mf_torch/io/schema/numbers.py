"""Parses ratings in common number formats, and validates the rating scale."""

import logging
import re
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Floats, Integers, Mask, Rows
from mf_torch.data.ids import factorize, to_text
from mf_torch.errors import UserError
from mf_torch.io.schema.columns import format_missing_option, format_rating
from mf_torch.io.table import RowError

_NULL_STRINGS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n")
_NUMBER = r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?$"
_THOUSANDS = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_REPLACEMENTS = {"−": "-", "(?i)^true$": "1", "(?i)^false$": "0"}
logger = logging.getLogger(__name__)

_TAIL_VALUE_COUNT = 2048
_MIN_RATING_COUNT = 100  # in fewer, a step of the scale may be absent by chance
_FREQUENT_COUNT = 10
_FREQUENT_FRACTION = 0.002


def is_number(cell: str) -> bool:
    return re.match(_NUMBER, cell) is not None


def is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in _NULL_STRINGS


def match_pattern(text: pa.Array, pattern: str) -> Mask:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def is_absent(text: pa.Array) -> Mask:
    return pc.is_in(pc.ascii_lower(text), pa.array(_NULL_STRINGS)).to_numpy(zero_copy_only=False)


def to_numbers(text: pa.Array) -> tuple[np.ndarray, Mask]:
    """Return each cell's number or NaN, and mark the cells that hold something else."""
    numeric = match_pattern(text, _NUMBER)
    numbers = pc.if_else(numeric, pc.replace_substring(text, ",", "."), None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), ~(numeric | is_absent(text))


def raise_for_invalid_rows(is_invalid: Mask, distinct: pa.Array, codes: Rows, problem: str) -> None:
    """Raise RowError for the first row whose `distinct` value is marked in `is_invalid`."""
    if is_invalid.any():
        row = int(is_invalid[codes].argmax())
        value = str(distinct[codes[row]].as_py())
        raise RowError(row, problem.format(repr(value[:60] + "…" * (len(value) > 60))))


def parse_ratings(cells: pa.Array, missing: Floats, role: str = "rating") -> Floats:
    """Return the rating or the count in each cell, or NaN where it holds none."""
    data_type = cells.type
    codes = None
    if (
        pa.types.is_decimal(data_type)
        or pa.types.is_floating(data_type)
        or data_type in (pa.bool_(), pa.int64())
    ):
        exact = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        distinct, codes = factorize(cells)
        text = to_text(distinct)
        for pattern, replacement in _REPLACEMENTS.items():
            text = pc.replace_substring_regex(text, pattern, replacement)
        exact, is_invalid = to_numbers(text)
        raise_for_invalid_rows(is_invalid, text, codes, f"the {role} {{}} is not a number.")
        problem = f"the {role} {{}} could be a decimal or thousands. Drop any thousands separators."
        raise_for_invalid_rows(_may_be_thousands(text, exact), text, codes, problem)
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    ratings = rounded if codes is None else rounded.take(codes)
    for row in np.flatnonzero(np.isinf(ratings))[:1]:
        raise RowError(int(row), f"the {role} '{cells[row]}' is not a finite 32-bit number.")
    exact = exact[~np.isin(rounded, missing)] if len(missing) else exact
    low = np.fmin.reduce(exact, initial=np.nan)
    high = np.fmax.reduce(exact, initial=np.nan)
    is_narrow = 4 * np.spacing(abs(high)) < high - low < 50 * np.spacing(np.float32(abs(high)))
    if is_narrow and len(np.unique(exact.astype(np.float32))) < len(np.unique(exact)):
        problem = f"32-bit floats cannot tell apart the ratings from {low:.17g} to {high:.17g}."
        raise RowError(0, f"{problem} Subtract {low:.17g} from every rating.")
    return ratings


def _may_be_thousands(text: pa.Array, numbers: np.ndarray) -> Mask:
    """Mark cells such as 1,234, unless another cell shows that the separator is decimal."""
    is_grouped = match_pattern(text, _THOUSANDS)
    if not is_grouped.any():
        return is_grouped
    commas = match_pattern(text, ",")
    points = match_pattern(text, r"\.")
    is_ambiguous = commas & ~(commas & ~is_grouped).any()
    # A point is taken as a decimal point unless the other cells have commas, or run to hundreds.
    if commas.any() or (np.abs(numbers) >= 100)[~points].any():
        is_ambiguous |= points & ~(points & ~is_grouped).any()
    return is_ambiguous


class RatingStatistics:
    """The distinct ratings and their counts. For a continuous scale, only the two tails."""

    def __init__(self) -> None:
        self.values = np.empty(0, np.float32)
        self.counts = np.empty(0, np.int64)
        self.total = 0

    def add(self, values: Floats, counts: Integers) -> None:
        self.total += int(counts.sum())
        self.values, inverse = np.unique(np.append(self.values, values), return_inverse=True)
        self.counts = np.bincount(inverse, np.append(self.counts, counts)).astype(np.int64)
        middle = slice(_TAIL_VALUE_COUNT, -_TAIL_VALUE_COUNT)
        self.values = np.delete(self.values, middle)
        self.counts = np.delete(self.counts, middle)

    @classmethod
    def merge(cls, shards: list[Self]) -> Self:
        merged = cls()
        for shard in shards:
            merged.add(shard.values, shard.counts)
        merged.total = sum(shard.total for shard in shards)
        return merged

    def check(self, name: str, missing: list[float] | None) -> None:
        """Raise for a frequent outlier, such as 99, and warn about a rare, distant one."""
        for ends in ([0], [-1], [0, -1]) if self.total >= _MIN_RATING_COUNT else ():
            outliers = self.values[ends]
            inliers = np.delete(self.values, ends).astype(np.float64)
            if missing == [] or not all(_is_outlier(value, inliers) for value in outliers):
                continue
            values = " or ".join(map(format_rating, outliers))
            inlier_range = f"{inliers[0]:g} to {inliers[-1]:g}"
            option = format_missing_option([*(missing or ()), *outliers])
            is_frequent = self.counts[ends] >= max(_FREQUENT_COUNT, _FREQUENT_FRACTION * self.total)
            if missing is None and is_frequent.all():
                raise UserError(
                    f"{name}: {self.counts[ends].sum():,} ratings are {values}, while the others "
                    f'run from {inlier_range}. If that means "not rated", pass {option} to leave '
                    f"them out, or else {format_missing_option([])} to keep them."
                )
            if np.abs(outliers - inliers[ends]).max() > inliers[-1] - inliers[0]:
                logger.warning(
                    f"Warning: {name} has a rating of {values}, while the others run from "
                    f"{inlier_range}. Pass {option} to leave it out."
                )

    def may_be_ids_or_times(self) -> bool:
        low, high = self.values[[0, -1]]
        if high > 10_000 or low < 0 or (self.values % 1).any():
            return high > 10_000
        round_numbers = np.gcd.reduce(self.values.astype(np.int64)) % 5 == 0
        return not round_numbers and high > (100 if len(self.values) > 20 else 1000)


def _is_outlier(value: float, scale: np.ndarray) -> bool:
    if len(scale) < 3:
        return False
    steps = np.diff(scale)
    distance = max(scale[0] - value, value - scale[-1])
    if np.allclose(steps, steps[0], rtol=0.01, atol=0):
        return bool(distance > 1.5 * steps[0])
    # A fine scale, such as a slider's, is also uniform, but a file may lack some of its steps.
    # The widest may be the middle that `RatingStatistics` dropped.
    typical_step = np.sort(steps)[-2]
    return len(scale) > 20 and bool(distance > max(5 * typical_step, (scale[-1] - scale[0]) / 10))
