"""A compressed sparse row (CSR) matrix in host memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Floats, Integers, Mask, Rows

_MIN_ENTRIES_FOR_KERNEL = 50_000


@dataclass(frozen=True, eq=False)
class CSRMatrix:
    """A sparse matrix in CSR format, with an optional timestamp for each entry.

    Row `r` has entries in the columns `indices[indptr[r]:indptr[r + 1]]`, sorted and unique.
    """

    indptr: Integers
    indices: Rows
    data: Floats
    column_count: int
    times: Integers | None = None  # in microseconds since 1970, or NO_TIME

    @classmethod
    def from_coo(
        cls, rows: Rows, columns: Rows, values: Floats, shape: tuple[int, int]
    ) -> tuple[Self, Integers]:
        """Return the matrix of unsorted entries, and the sorting permutation. Needs no numba."""
        order = np.argsort(rows.astype(np.int64) * shape[1] + columns, kind="stable")
        indptr = np.concatenate([[0], count_indices(rows, shape[0]).cumsum()])
        return cls(indptr, columns[order], values[order], shape[1]), order

    @classmethod
    def stack_rows(cls, matrices: list[Self]) -> Self:
        """Stack `matrices` vertically. They must have no `times`."""
        indptr = np.concatenate([[0], *(matrix.row_counts for matrix in matrices)]).cumsum()
        indices = np.concatenate([matrix.indices for matrix in matrices])
        data = np.concatenate([matrix.data for matrix in matrices])
        return cls(indptr, indices, data, matrices[0].column_count)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def row_count(self) -> int:
        return len(self.indptr) - 1

    @property
    def num_users(self) -> int:
        """An alias of `row_count` for user-defined solvers, as `num_items` is of `column_count`."""
        return self.row_count

    @property
    def num_items(self) -> int:
        return self.column_count

    @cached_property
    def row_counts(self) -> Integers:
        return np.diff(self.indptr)

    @cached_property
    def column_counts(self) -> Integers:
        return count_indices(self.indices, self.column_count)

    def expand_rows(self) -> Rows:
        """Return the row index of each entry."""
        return np.repeat(np.arange(self.row_count, dtype=np.int32), self.row_counts)

    def iterate_chunks(self, size: int = 2**20) -> Iterator[tuple[Rows, Rows, Floats]]:
        """Yield row indices, column indices and values, for whole rows of about `size` entries."""
        for rows in partition_rows(self.indptr, size):
            row_indices = np.arange(rows.start, rows.stop, dtype=np.int32).repeat(
                self.row_counts[rows]
            )
            entries = slice(self.indptr[rows.start], self.indptr[rows.stop])
            yield row_indices, self.indices[entries], self.data[entries]

    def sum_by_row(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return each row's sum of `values`, which has one number per entry."""
        sums = np.zeros(self.row_count)
        is_nonempty = self.row_counts > 0
        sums[is_nonempty] = np.add.reduceat(values, self.indptr[:-1][is_nonempty], dtype=np.float64)
        return sums

    def select_rows(self, rows: Rows | slice) -> Self:
        """Return the matrix of `rows`. An index of −1 gives an empty row."""
        entries: slice | Integers
        if isinstance(rows, slice):  # the result shares this matrix's memory
            start, stop, _ = rows.indices(self.row_count)
            entries = slice(self.indptr[start], self.indptr[stop])
            indptr = self.indptr[start : stop + 1] - entries.start
        else:
            rows = np.asarray(rows)
            row_starts = self.indptr[rows]
            counts = np.where(rows < 0, 0, self.indptr[rows + 1] - row_starts)
            indptr = np.concatenate([[0], counts.cumsum()])
            entries = np.arange(indptr[-1]) + (row_starts - indptr[:-1]).repeat(counts)
        times = None if self.times is None else self.times[entries]
        return type(self)(
            indptr, self.indices[entries], self.data[entries], self.column_count, times
        )

    def contains(self, rows: Rows, columns: Rows) -> Mask:
        """Return whether each pair is an entry. The arguments broadcast; column −1 is absent."""
        return self.find_entries(rows, columns)[1]

    def find_entries(self, rows: Rows, columns: Rows) -> tuple[Integers, Mask]:
        """Return each pair's entry index or insertion point, and whether it is present."""
        rows, columns = np.broadcast_arrays(rows, columns)
        low = self.indptr[rows]
        end = self.indptr[rows + 1]
        if not len(self):
            return low, np.zeros(rows.shape, bool)
        # A binary search of every pair's row at once.
        for power in reversed(range(int((end - low).max(initial=0)).bit_length())):
            probe = low + (1 << power) - 1
            low += ((probe < end) & (self.indices.take(probe, mode="clip") < columns)) << power
        return low, (low < end) & (self.indices.take(low, mode="clip") == columns)

    def pad_shape(self, extra_rows: int, extra_columns: int) -> Self:
        """Return the matrix with `extra_rows` empty rows and `extra_columns` columns appended."""
        indptr = np.pad(self.indptr, (0, extra_rows), "edge")
        return replace(self, indptr=indptr, column_count=self.column_count + extra_columns)

    def binarize(self) -> Self:
        """Return the matrix with every entry set to 1."""
        return replace(self, data=np.ones_like(self.data))

    def clip_data(self, low: float, high: float) -> Self:
        return replace(self, data=self.data.clip(low, high))

    def filter_entries(self, keep: Mask) -> Self:
        """Return the entries where `keep` is true, in a matrix of the same shape."""
        times = None if self.times is None else self.times[keep]
        if len(self) < _MIN_ENTRIES_FOR_KERNEL:  # so that a query need not import numba
            indptr = np.concatenate([[0], keep.cumsum()])[self.indptr]
            return type(self)(indptr, self.indices[keep], self.data[keep], self.column_count, times)

        from mf_torch.kernels.numba.sorting import compress

        size = np.count_nonzero(keep) + 1
        indptr = np.empty_like(self.indptr)
        indices = np.empty(size, np.int32)
        data = np.empty(size, np.float32)
        compress(self.indptr, self.indices, self.data, keep, indptr, indices, data)
        return type(self)(indptr, indices[:-1], data[:-1], self.column_count, times)


def partition_rows(indptr: Integers, size: int) -> list[slice]:
    """Split the rows into consecutive slices of about `size` entries each."""
    ends = np.searchsorted(indptr, [*range(0, indptr[-1], size), indptr[-1]])
    return [slice(*pair) for pair in pairwise(np.unique(ends).tolist())]


def count_indices(indices: Rows, length: int) -> Integers:
    """Return how often each index in `range(length)` occurs in `indices`."""
    step = max(2**16, 4 * length)  # bincount copies its input to 64 bits
    counts = np.zeros(length, np.int64)
    for start in range(0, len(indices), step):
        counts += np.bincount(indices[start : start + step], minlength=length)
    return counts


def compute_weighted_median_count(counts: Integers) -> int:
    """Return m, such that half of all entries are in rows whose count is m or more."""
    ordered = np.sort(counts)
    return int(ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)])
