"""Deduplication of (user, item) pairs: the latest rating is kept, and event counts are summed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mf_torch.arrays import Integers, Mask
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import Kind
from mf_torch.data.times import NO_TIME, Times

REPEATED = "repeats of a pair (the latest rating wins)"
NOT_POSITIVE = "pairs whose counts do not add up to more than 0"


class Deduplicated(NamedTuple):
    pairs: CSRMatrix  # one entry per (user, item) pair
    used_rows: Mask  # the input rows that were summed, or selected as the latest
    left_out: Counter[str]  # counts by reason


def deduplicate_interactions(
    rows: CSRMatrix, kind: Kind, get_times: Callable[[], Times | None], mask: Mask | None = None
) -> Deduplicated:
    """Reduce `rows` to one entry per (user, item) pair.

    A pair keeps its latest rating; at equal or absent times, its last row. Event counts are
    summed, and a pair whose sum is not positive is dropped.

    Args:
        rows: Interactions sorted by user and item, with each pair's rows in file order.
        kind: Whether the values are ratings or event counts.
        get_times: Returns the time of each row, or None. It may have to parse a file, so it is
            called only if a pair has several ratings.
        mask: The rows to include; all by default.
    """
    mask = np.ones(len(rows), bool) if mask is None else mask
    row_count = int(np.count_nonzero(mask))
    if kind == "ratings" and (duplicates := Duplicates.find(rows)):
        mask = duplicates.select_latest(mask, get_times() or Times.create_missing(len(rows)))
    pairs = rows if mask.all() else rows.filter_entries(mask)
    if kind == "ratings":
        return Deduplicated(pairs, mask, Counter({REPEATED: row_count - len(pairs)}))
    pairs, cancelled_count = _sum_events(pairs)
    return Deduplicated(pairs, mask, Counter({NOT_POSITIVE: cancelled_count}))


@dataclass(frozen=True, eq=False)
class Duplicates:
    """The rows whose (user, item) pair occurs more than once, in file order within a pair."""

    ratings: CSRMatrix
    indices: Integers  # into `ratings`
    pairs: Integers  # the pair number of each index

    @classmethod
    def find(cls, ratings: CSRMatrix) -> Self:
        is_repeat = _mark_repeats(ratings)
        indices = np.flatnonzero(is_repeat[:-1] | is_repeat[1:])
        return cls(ratings, indices, np.cumsum(~is_repeat[indices]))

    def __len__(self) -> int:
        return len(self.indices)

    def select_latest(self, mask: Mask, times: Times, *, per_time: bool = False) -> Mask:
        """Narrow `mask` to the latest rating of each pair; at equal times, to its last row.

        With `per_time`, a pair keeps one rating for each distinct time.
        """
        indices = self.indices[mask[self.indices]]
        pairs = self.pairs[mask[self.indices]]

        def find_latest(timestamps: Integers) -> Integers:
            order = np.lexsort((timestamps, pairs))
            is_last = np.diff(pairs, append=-1) != 0
            if per_time:
                is_last[:-1] |= timestamps[order][1:] != timestamps[order][:-1]
            return np.sort(indices[order[is_last]])

        subject = "which rating of a repeated pair is the latest"
        latest = times[indices].evaluate_unambiguously(subject, find_latest, self.ratings.data.take)
        selected = mask.copy()
        selected[indices] = False
        selected[latest] = True
        return selected

    def find_leaks(self, test: Mask, times: Times | None) -> Integers:
        """Return the indices of training rows whose pair is also in `test`.

        With `times`, rows earlier than the pair's first test row do not leak, and are omitted.
        """
        in_test = test[self.indices]

        def find_overlap(timestamps: Integers) -> Integers:
            first_test_time = np.full(len(self) + 1, np.iinfo(np.int64).max)
            np.minimum.at(first_test_time, self.pairs[in_test], timestamps[in_test])
            return self.indices[~in_test & (timestamps >= first_test_time[self.pairs])]

        if times is None:
            return find_overlap(np.zeros(len(self), np.int64))
        return times[self.indices].evaluate_unambiguously(
            "which ratings come before the test file's", find_overlap
        )


def average_duplicates(ratings: CSRMatrix) -> CSRMatrix:
    """Return one entry per pair, with the mean of its ratings."""
    sums, row_counts = _aggregate_pairs(ratings)
    return replace(sums, data=(sums.data / row_counts).astype(np.float32))


def _sum_events(events: CSRMatrix) -> tuple[CSRMatrix, int]:
    """Return the pairs whose summed count is positive, and the number of other pairs.

    A pair's time is that of its last positive event, so a return does not raise its recency.
    """
    if events.times is not None:
        events = replace(events, times=np.where(events.data > 0, events.times, NO_TIME))
    sums, _ = _aggregate_pairs(events)
    # The tolerance absorbs the rounding error of counts that cancel, such as 0.1 + 0.2 − 0.3.
    magnitudes, _ = _aggregate_pairs(replace(events, data=np.abs(events.data), times=None))
    positive = sums.data > 1e-6 * magnitudes.data
    return sums.filter_entries(positive), len(sums) - int(np.count_nonzero(positive))


def _aggregate_pairs(ratings: CSRMatrix) -> tuple[CSRMatrix, Integers]:
    """Return each pair's sum and latest time, and its row count."""
    first_rows = np.flatnonzero(~_mark_repeats(ratings)[:-1])
    if len(first_rows) == len(ratings):
        return ratings, np.ones(1, np.int64)
    sums = np.add.reduceat(ratings.data, first_rows, dtype=np.float64).astype(np.float32)
    times = None if ratings.times is None else np.maximum.reduceat(ratings.times, first_rows)
    indptr = np.searchsorted(first_rows, ratings.indptr)
    pairs = CSRMatrix(indptr, ratings.indices[first_rows], sums, ratings.column_count, times)
    return pairs, np.diff(first_rows, append=len(ratings))


def _mark_repeats(ratings: CSRMatrix) -> Mask:
    """Mark the rows with the same pair as the previous row. A trailing False is appended."""
    is_repeat = np.zeros(len(ratings) + 1, bool)
    is_repeat[1:-1] = ratings.indices[1:] == ratings.indices[:-1]
    is_repeat[ratings.indptr] = False
    return is_repeat
