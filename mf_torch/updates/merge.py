"""Merge the rows of an update into a model's interactions."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Floats, Hashes, Integers, Mask, Rows
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.duplicates import average_duplicates, deduplicate_interactions
from mf_torch.data.event_log import EventLog
from mf_torch.data.randomness import compute_fingerprint, hash_ids
from mf_torch.data.times import NO_TIME, Times
from mf_torch.inference.saved_model import Model, SavedModel
from mf_torch.io import RatingRows
from mf_torch.parallel import threads

ALREADY_PRESENT = "rows that the model has already"
OUTDATED = "ratings that are older than the model's"


class Change(NamedTuple):
    """The training pairs whose input to the solver changed, in CSR order."""

    users: Rows
    items: Rows
    before: Floats  # NaN for a pair that is added
    after: Floats  # NaN for a pair that is removed

    def select_new_values(self, trained: CSRMatrix) -> CSRMatrix:
        """Return the entries of `trained` that were added or changed."""
        indices, is_present = trained.find_entries(self.users, self.items)
        shape = (trained.row_count, trained.column_count)
        values = trained.data[indices[is_present]]
        return CSRMatrix.from_coo(self.users[is_present], self.items[is_present], values, shape)[0]


@dataclass(frozen=True, eq=False)
class NewInteractions:
    """The rows of a file before deduplication, indexed by the model's row numbers."""

    rows: CSRMatrix
    times: Times | None
    fingerprint: str

    @classmethod
    def from_rows(cls, file_rows: RatingRows, times: Times | None, model: SavedModel) -> Self:
        users, user_hashes = _index_ids(file_rows.user_ids, model.user_ids)
        items, item_hashes = _index_ids(file_rows.item_ids, model.item_ids)
        shape = len(model.user_ids), len(model.item_ids)
        rows, order = CSRMatrix.from_coo(
            users[file_rows.users], items[file_rows.items], file_rows.values, shape
        )
        times = times and times[order]
        timed_rows = replace(rows, times=times.values if times else None)
        return cls(rows, times, compute_fingerprint(timed_rows, user_hashes, item_hashes))

    def merge_into(self, model: Model) -> tuple[Model, Change, Counter[str]]:
        """Return `model` with the rows in its training set, the change, and skipped row counts."""
        pairs = average_duplicates(self.rows)
        if model.kind == "events":
            merged, events, left_out = self._merge_events(model, pairs)
        else:
            merged, left_out = self._merge_ratings(model)
            events = None
        trained = _insert_pairs(_remove_pairs(model.trained, pairs), merged)
        held_out = {name: _remove_pairs(part, pairs) for name, part in model.held_out.items()}
        counts = trained.column_counts
        updated = replace(
            model, trained=trained, held_out=held_out, item_counts=counts, events=events
        )
        return updated, _compute_change(model, pairs, merged), +left_out

    def _merge_ratings(self, model: SavedModel) -> tuple[CSRMatrix, Counter[str]]:
        """Return each pair's new rating, or the model's if that has a later time."""
        times = self.times or Times.create_missing(len(self.rows))
        new_rows, is_latest, left_out = deduplicate_interactions(
            self.rows, "ratings", lambda: times
        )
        times = times[is_latest]
        old_values, old_times = _look_up_pairs(model.rated, new_rows)

        def select_values(timestamps: Integers) -> Floats:
            return np.where(
                (timestamps != NO_TIME) & (timestamps < old_times), old_values, new_rows.data
            )

        values = times.evaluate_unambiguously(
            "whether they are newer than the model's", select_values
        )
        timestamps = times.get_unambiguous_times() if model.has_half_life else times.earliest
        timestamps = np.maximum(
            _fill_missing_times(timestamps, model, mask=values != old_values), old_times
        )
        left_out[OUTDATED] = int((values != new_rows.data).sum())
        left_out[ALREADY_PRESENT] = int(
            (_look_up_pairs([model.trained], new_rows)[0] == new_rows.data).sum()
        )
        merged = replace(
            new_rows, data=values, times=timestamps if (timestamps != NO_TIME).any() else None
        )
        return merged, left_out

    def _merge_events(
        self, model: SavedModel, pairs: CSRMatrix
    ) -> tuple[CSRMatrix, EventLog, Counter[str]]:
        """Sum each pair's stored and new events, skipping the events already in the log."""
        log = model.events or EventLog.concatenate(
            [EventLog.from_matrix(part) for part in model.rated]
        )
        past = log.select_pairs(pairs)
        new_rows = EventLog.from_matrix(self.rows, self.times)
        new_rows = new_rows.filter_events(new_rows.mark_new_events(past))
        if model.has_half_life:
            if self.times:
                self.times.get_unambiguous_times()  # raises if a date is ambiguous
            new_rows = new_rows._replace(times=_fill_missing_times(new_rows.times, model))
        combined = EventLog.concatenate([past, new_rows])
        shape = pairs.row_count, pairs.column_count
        events, order = CSRMatrix.from_coo(combined.users, combined.items, combined.counts, shape)
        events = replace(events, times=combined.times[order] if model.has_half_life else None)
        merged, _, cancelled = deduplicate_interactions(events, "events", lambda: None)
        left_out = Counter({ALREADY_PRESENT: len(self.rows) - len(new_rows.users)}) + cancelled
        return merged, EventLog.concatenate([log, new_rows]), left_out


def _index_ids(ids: pa.Array, model_ids: pa.Array) -> tuple[Rows, Hashes]:
    """Return the model rows of `ids`, and their hashes by model row. Other rows are not hashed."""
    rows = pc.index_in(ids, model_ids).to_numpy()
    hashes = np.zeros(len(model_ids), np.uint64)
    hashes[rows] = hash_ids(ids)
    return rows, hashes


def _fill_missing_times(times: Integers, model: SavedModel, mask: Mask | bool = True) -> Integers:
    """Replace NO_TIME with the latest known time, in the rows of `mask`."""
    if model.trained.times is None or not (is_missing := (times == NO_TIME) & mask).any():
        return times
    return np.where(is_missing, max(model.trained.times.max(), times.max()), times)


def _look_up_pairs(parts: list[CSRMatrix], pairs: CSRMatrix) -> tuple[Floats, Integers]:
    """Return each pair's value and time in the last of `parts` with it, or NaN and NO_TIME."""
    values = np.full(len(pairs), np.nan, np.float32)
    times = np.full(len(pairs), NO_TIME)
    for part in parts:
        indices, is_present = part.find_entries(pairs.expand_rows(), pairs.indices)
        values[is_present] = part.data[indices[is_present]]
        if part.times is not None:
            times[is_present] = part.times[indices[is_present]]
    return values, times


def _compute_change(model: SavedModel, pairs: CSRMatrix, merged: CSRMatrix) -> Change:
    before, old_times = _look_up_pairs([model.trained], pairs)
    after, new_times = _look_up_pairs([merged], pairs)
    if model.kind == "events":  # solvers see only whether a pair is present
        before = np.sign(before)
        after = np.sign(after)
    differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
    if model.has_half_life:
        differs |= old_times != new_times
    return Change(
        *(column[differs] for column in (pairs.expand_rows(), pairs.indices, before, after))
    )


def _remove_pairs(matrix: CSRMatrix, pairs: CSRMatrix) -> CSRMatrix:
    indices, is_present = matrix.find_entries(pairs.expand_rows(), pairs.indices)
    if not is_present.any():
        return matrix
    keep = np.ones(len(matrix), bool)
    keep[indices[is_present]] = False
    return matrix.filter_entries(keep)


def _insert_pairs(matrix: CSRMatrix, added: CSRMatrix) -> CSRMatrix:
    """Insert the entries of `added`, whose pairs must be absent from `matrix`."""
    indices, _ = matrix.find_entries(added.expand_rows(), added.indices)
    columns: list[Any] = [(matrix.indices, added.indices), (matrix.data, added.data)]
    if matrix.times is not None or added.times is not None:
        times = np.full(len(matrix), NO_TIME) if matrix.times is None else matrix.times
        columns.append((times, NO_TIME if added.times is None else added.times))
    items, values, *optional_times = threads.map_parallel(
        lambda pair: np.insert(pair[0], indices, pair[1]), columns
    )
    return CSRMatrix(
        matrix.indptr + added.indptr, items, values, matrix.column_count, *optional_times
    )
