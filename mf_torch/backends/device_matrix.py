"""A CSR matrix in the memory of a torch device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_torch.data.csr import partition_rows

BYTES_PER_ENTRY = 8
SORT_BYTES_PER_ENTRY = 40  # of a GPU's radix sort, with its 64-bit permutation and double buffers

_CHUNK_ENTRIES = 2**24


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """`CSRMatrix` in tensors: int64 `indptr`, int32 `indices` and float32 `data`."""

    indptr: Tensor
    indices: Tensor
    data: Tensor | None  # None if only the sparsity pattern is needed
    column_count: int
    _slices: dict[tuple[int, int], Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def row_count(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def row_counts(self) -> Tensor:
        return self.indptr.diff()

    def expand_rows(self) -> Tensor:
        """Return the row index of each entry."""
        return torch.repeat_interleave(self.row_counts.int(), output_size=len(self))

    def select_rows(self, rows: Tensor | slice) -> Self:
        """Return the matrix of these rows. A slice shares this matrix's memory, and is cached."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.row_count)
            if (start, stop) not in self._slices:
                indptr = self.indptr[start : stop + 1]
                entries = slice(int(indptr[0]), int(indptr[-1]))
                self._slices[start, stop] = self._select(indptr - entries.start, entries)
            return self._slices[start, stop]
        counts = self.row_counts[rows]
        indptr = pad(counts.cumsum(0), (1, 0))
        entry_count = int(indptr[-1])
        shifts = self.indptr[rows] - indptr[:-1]
        indices = shifts.repeat_interleave(counts, output_size=entry_count)
        indices += torch.arange(entry_count, device=indices.device)
        return self._select(indptr, indices)

    def iterate_chunks(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the row indices, column indices and values of consecutive whole rows."""
        for rows in partition_rows(self.indptr.cpu().numpy(), _CHUNK_ENTRIES):
            chunk = self.select_rows(rows)
            assert chunk.data is not None
            yield chunk.expand_rows() + rows.start, chunk.indices, chunk.data

    def contains(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return whether each pair is an entry. The arguments broadcast; column −1 is absent."""
        keys = self._encode_pairs(rows, columns)
        return self._keys[torch.searchsorted(self._keys, keys)] == keys

    def transpose(self) -> Self:
        assert self.data is not None
        order, indptr = group_by_key(self.indices, self.column_count)
        return type(self)(indptr, self.expand_rows()[order], self.data[order], self.row_count)

    @cached_property
    def _keys(self) -> Tensor:
        """The sorted keys of the entries, then a sentinel above every key."""
        keys = self._encode_pairs(self.expand_rows(), self.indices)
        return torch.cat([keys, keys.new_full((1,), torch.iinfo(keys.dtype).max)])

    def _encode_pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return rows.long() * (self.column_count + 1) + columns  # + 1 leaves a key for column −1

    def _select(self, indptr: Tensor, entries: Tensor | slice) -> Self:
        values = None if self.data is None else self.data[entries]
        return type(self)(indptr, self.indices[entries], values, self.column_count)


def group_by_key(keys: Tensor, key_count: int) -> tuple[Tensor, Tensor]:
    """Return the permutation that stably sorts `keys`, and the offset of each key in the result."""
    sorted_keys, order = keys.sort(stable=True)
    bounds = torch.arange(key_count + 1, dtype=keys.dtype, device=keys.device)
    return order, torch.searchsorted(sorted_keys, bounds)
