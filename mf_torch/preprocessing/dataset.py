"""Load interactions into a CSR matrix, with id vocabularies for its rows and columns."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from mf_torch.arrays import Hashes, Mask, Rows
from mf_torch.data import ids
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.duplicates import REPEATED, Duplicates, deduplicate_interactions
from mf_torch.data.entities import Kind
from mf_torch.data.event_log import EventLog
from mf_torch.data.randomness import compute_fingerprint, hash_ids
from mf_torch.data.sorting import group_by_key_order, sort_rows
from mf_torch.data.times import NO_TIME, Times
from mf_torch.errors import UserError
from mf_torch.io import Columns, RatingRows, Source, read_ratings
from mf_torch.option_formatting import format_setting
from mf_torch.parallel.communicator import Communicator
from mf_torch.preprocessing.sharding import Owners, read_shard


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The user or item ids, sorted by hash.

    This order is independent of the file's row order, and makes each block a range of rows.
    """

    ids: pa.Array
    hashes: Hashes

    def __len__(self) -> int:
        return len(self.hashes)


@dataclass(frozen=True, eq=False)
class SourceMetadata:
    """Metadata of the training file that a later update needs."""

    columns: dict[str, str]  # column label by role
    date_order: str | None
    fingerprint: str  # of the rows before deduplication
    events: EventLog | None  # only for events with times or non-positive counts


@dataclass(frozen=True, eq=False)
class Dataset:
    """All interactions, before the split.

    Pairs are unique unless the split is by time, where a later row must not alter an earlier part,
    or events come with a test file. `select_pairs` then deduplicates each part separately.
    """

    kind: Kind
    users: Vocabulary
    items: Vocabulary
    ratings: CSRMatrix
    test_file_mask: Mask | None  # the rows that came from a test file
    times: Times | None
    name: str
    origin: SourceMetadata
    other_columns: list[str]
    first_row: dict[str, str]
    skipped_counts: Counter[str]  # file rows skipped while reading, by reason
    dropped_counts: Counter[str]  # this rank's rows dropped as duplicates or leaks, by reason

    def select_pairs(self, mask: Mask) -> tuple[CSRMatrix, Counter[str]]:
        """Return the deduplicated rows in `mask`, and the counts left out by reason."""
        if self.kind == "ratings" and self.times is None:  # deduplicated by `load_ratings`
            return self.ratings if mask.all() else self.ratings.filter_entries(mask), Counter()
        result = deduplicate_interactions(self.ratings, self.kind, lambda: self.times, mask)
        return result.pairs, result.left_out

    def require_times(self, needed_by: str, mask: Mask, communicator: Communicator) -> Times:
        """Return the times. Raise UserError if a row in `mask` has none."""
        if self.times is None or "time" not in self.origin.columns:
            raise UserError(
                f"{needed_by} needs times, and no column of {self.name} looks like them. "
                f"Name it with {format_setting('data.columns.time')}."
            )
        if untimed_count := int(
            communicator.sum(np.count_nonzero(self.times.values[mask] == NO_TIME))
        ):
            raise UserError(
                f"{needed_by} needs times: {untimed_count:,} {self.kind} in {self.name} have none."
            )
        return self.times


def load_ratings(
    source: Source,
    *,
    kind: Kind = "ratings",
    test: Source | None = None,
    columns: Columns = Columns(),
    missing: Sequence[float] | None = None,
    keep_history: bool = False,
    with_ages: bool = False,
    owners: Owners = lambda users: np.zeros(len(users), np.int64),
    communicator: Communicator = Communicator(),
) -> Dataset:
    """Read ratings or events, and an optional `test` file. Every rank gets all item ids.

    `keep_history` keeps one rating per pair and time, for a split by time. `with_ages` requires
    a time on every training row, for a half-life. Ratings keep their times in either case, so that
    an update can select the later of two.
    """
    read = partial(read_ratings, kind=kind, columns=columns, missing=missing)
    files = [
        read_shard(read, path, owners, communicator) for path in (source, test) if path is not None
    ]
    row_counts = [len(file.values) for file in files]
    rows = _merge_files(files, communicator)
    users, user_order = _build_vocabulary(rows.user_ids)
    items, item_order = _build_vocabulary(rows.item_ids)
    ratings, positions = _build_matrix(rows, user_order, item_order)
    in_test = positions >= row_counts[0]
    repeats = Duplicates.find(ratings) if kind == "ratings" else None
    dropped_counts = Counter[str]()
    needs_times = keep_history or with_ages
    times = _read_times(
        files, row_counts, needed=needs_times or any(communicator.all_gather(bool(repeats)))
    )
    times = times and times[positions]
    date_order = times.order if times else None
    del positions
    source_rows = replace(ratings, times=times.values if times and rows.read_times else None)
    fingerprint = compute_fingerprint(
        source_rows if test is None else source_rows.filter_entries(~in_test),
        users.hashes,
        items.hashes,
        communicator,
    )
    keeps_log = kind == "events" and (
        times is not None or any(communicator.all_gather((ratings.data <= 0).any()))
    )
    events = EventLog.from_matrix(ratings, times) if keeps_log else None
    if times is not None and repeats:
        keep, dropped_counts = _drop_duplicates_and_leaks(
            repeats, in_test, times, keep_history=keep_history
        )
        ratings = ratings.filter_entries(keep)
        in_test = in_test[keep]
        times = times[keep]
    dataset = Dataset(
        kind,
        users,
        items,
        ratings,
        test_file_mask=None if test is None else in_test,
        times=times if needs_times else None,
        name=rows.name,
        origin=SourceMetadata(rows.columns, date_order, fingerprint, events),
        other_columns=rows.other_columns,
        first_row=rows.first_row,
        skipped_counts=sum((Counter(file.left_out) for file in files), Counter()),
        dropped_counts=dropped_counts,
    )
    if with_ages:
        ages = dataset.require_times("half_life", ~in_test, communicator).get_unambiguous_times()
        dataset = replace(dataset, ratings=replace(ratings, times=ages))
    elif kind == "ratings" and times is not None and rows.read_times:
        dataset = replace(dataset, ratings=replace(ratings, times=times.earliest))
    if kind == "events" and test is None and not keep_history:
        ratings, dropped_counts = dataset.select_pairs(np.ones(len(ratings), bool))
        dataset = replace(dataset, ratings=ratings, times=None, dropped_counts=+dropped_counts)
    return dataset


def _drop_duplicates_and_leaks(
    repeats: Duplicates, in_test: Mask, times: Times, *, keep_history: bool
) -> tuple[Mask, Counter[str]]:
    """Return the mask of ratings to keep, and the counts left out by reason."""
    keep = repeats.select_latest(~in_test, times, per_time=keep_history)
    keep |= repeats.select_latest(in_test, times)
    leaks = repeats.find_leaks(in_test, times if keep_history else None)
    left_out = {
        REPEATED: len(keep) - int(np.count_nonzero(keep)),
        "training pairs that are in the test file too": int(np.count_nonzero(keep[leaks])),
    }
    keep[leaks] = False
    return keep, +Counter(left_out)


def _read_times(files: list[RatingRows], row_counts: list[int], *, needed: bool) -> Times | None:
    """Return the times of all `files`. Unless `needed`, absent or invalid times give None."""
    if not (needed or any(file.read_times for file in files)):
        return None
    with suppress(*[] if needed else [UserError]):
        return Times.concatenate(
            [
                file.read_times() if file.read_times else Times.create_missing(row_count)
                for file, row_count in zip(files, row_counts, strict=True)
            ]
        )
    return None


def _merge_files(files: list[RatingRows], communicator: Communicator) -> RatingRows:
    """Append the test file's rows to the first file's, and add the item ids of other ranks."""
    rows, *others = files
    for other in others:
        rows.user_ids, users = _extend_ids(rows.user_ids, other.user_ids)
        rows.item_ids, items = _extend_ids(rows.item_ids, other.item_ids)
        rows.users = np.concatenate([rows.users, users[other.users]])
        rows.items = np.concatenate([rows.items, items[other.items]])
        rows.values = np.concatenate([rows.values, other.values])
    if communicator.size > 1:
        rows.item_ids, _ = _extend_ids(
            rows.item_ids, pa.concat_arrays(communicator.all_gather(rows.item_ids))
        )
    return rows


def _extend_ids(known_ids: pa.Array, added_ids: pa.Array) -> tuple[pa.Array, Rows]:
    """Return `known_ids` followed by the unseen `added_ids`, and the row of each added id."""
    distinct, codes = ids.encode(pa.concat_arrays([known_ids, added_ids]))
    return distinct, codes[len(known_ids) :]


def _build_vocabulary(distinct: pa.Array) -> tuple[Vocabulary, Rows]:
    hashes = hash_ids(distinct)
    order = hashes.argsort().astype(np.int32)
    return Vocabulary(distinct.take(order), hashes[order]), order


def _build_matrix(rows: RatingRows, user_order: Rows, item_order: Rows) -> tuple[CSRMatrix, Rows]:
    """Sort by user and then by item, and return each rating's position in the file.

    The arrays of `rows` are deleted as they are consumed, to lower the peak memory.
    """
    positions = np.arange(len(rows.values), dtype=np.int32)
    starts, items, positions = group_by_key_order(rows.users, user_order, rows.items, positions)
    del rows.users, rows.items
    values = sort_rows(starts, items, positions, item_order, rows.values)
    del rows.values
    return CSRMatrix(starts, items, values, len(item_order)), positions
