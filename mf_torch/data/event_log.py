"""The events that a model has counted, so that an update can identify its new rows."""

from typing import NamedTuple, Self

import numpy as np

from mf_torch.arrays import Floats, Integers, Mask, Rows
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.times import NO_TIME, Times


class EventLog(NamedTuple):
    users: Rows
    items: Rows
    counts: Floats
    times: Integers
    swapped_times: Integers  # as in `Times`, or empty if no date is ambiguous

    @classmethod
    def from_matrix(cls, events: CSRMatrix, times: Times | None = None) -> Self:
        times = times or Times.create_missing(len(events))
        swapped = times.values[:0] if times.swapped is None else times.swapped
        return cls(events.expand_rows(), events.indices, events.data, times.values, swapped)

    @classmethod
    def concatenate(cls, logs: list["EventLog"]) -> Self:
        joined = cls(*map(np.concatenate, zip(*logs, strict=True)))
        if not len(joined.swapped_times):
            return joined
        return joined._replace(
            swapped_times=np.concatenate([log.time_variants[-1] for log in logs])
        )

    @property
    def time_variants(self) -> list[Integers]:
        return [self.times, self.swapped_times] if len(self.swapped_times) else [self.times]

    def filter_events(self, keep: Mask) -> Self:
        return type(self)(*(column[keep] if len(column) else column for column in self))  # type: ignore[arg-type]

    def select_pairs(self, pairs: CSRMatrix) -> Self:
        keep = (pairs.row_counts > 0)[self.users] & (pairs.column_counts > 0)[self.items]
        keep[keep] = pairs.contains(self.users[keep], self.items[keep])
        return self.filter_events(keep)

    def mark_new_events(self, past: "EventLog") -> Mask:
        """Mark the events with no match in `past` by user, item, time and the sign of the count.

        Each past event matches at most once, and an untimed event never matches. Ambiguous dates
        are read in the day/month order that gives the most matches.
        """
        combined = self.concatenate([past, self])
        keys = (combined.users.astype(np.int64) << 31 | combined.items) << 1 | (combined.counts < 0)

        def mark_new(times: Integers) -> Mask:
            order = np.lexsort((times, keys))  # stable, so past events come first among ties
            is_first = np.ones(len(order), bool)
            is_first[1:] = (np.diff(keys[order]) != 0) | (np.diff(times[order]) != 0)
            groups = is_first.cumsum() - 1
            ranks = np.arange(len(order)) - np.flatnonzero(is_first)[groups]
            is_new = np.empty(len(order), bool)
            is_new[order] = ranks >= 2 * np.bincount(groups, order < len(past.users))[groups]
            return (is_new | (times == NO_TIME))[len(past.users) :]

        return min(map(mark_new, combined.time_variants), key=np.count_nonzero)
