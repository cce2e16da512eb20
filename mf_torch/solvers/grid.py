"""Ratings sorted into a grid of user blocks × item blocks, and the DataLoader over it."""

import sys
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from mf_torch.arrays import Hashes, Integers, Rows
from mf_torch.backends.cuda import get_free_gpu_memory
from mf_torch.backends.device_matrix import SORT_BYTES_PER_ENTRY, group_by_key
from mf_torch.backends.torch import TorchBackend
from mf_torch.data.csr import CSRMatrix, count_indices
from mf_torch.kernels.numba.sorting import scatter_to_blocks
from mf_torch.parallel import threads

MAX_BLOCKS = 2048
BYTES_PER_RATING = 12  # in a `Batch`
STREAMED_RATINGS = 2**23  # in one transfer to a GPU that cannot hold them all


class Batch(NamedTuple):
    users: Tensor
    items: Tensor
    values: Tensor

    def to(self, device: torch.device) -> Self:
        return type(self)(*(column.to(device, non_blocking=True) for column in self))

    def move_or_pin(self, device: torch.device) -> Self:
        """Copy the batch to `device` if it fits, or else pin it in host memory for streaming."""
        if self.values.device == device:
            return self
        if _fits_on_gpu(len(self.values), get_free_gpu_memory(device)):
            return self.to(device)
        return type(self)(*(column.pin_memory() for column in self))

    def create_minibatch_loader(self, size: int) -> DataLoader[Self]:
        return _create_loader(_Slices(self, size))

    def slice_ratings(self, start: int, stop: int) -> Self:
        return type(self)(*(column[start:stop] for column in self))


class Strata(NamedTuple):
    """Consecutive strata, during which no item block passes from one thread to another."""

    ratings: Batch
    starts: Tensor  # of each block's ratings, stratum by stratum, and the end of the last
    sort_keys: Integers  # (strata, this process's user blocks): see `compute_z_order`
    last: int  # the index of the last stratum

    def get_block_bounds(self, block_range: slice) -> Integers:
        """Return (start, stop) of each block of the user blocks `block_range`, in order."""
        block_indices = np.arange(self.sort_keys.size).reshape(self.sort_keys.shape)[:, block_range]
        block_indices = block_indices.take(self.sort_keys[:, block_range].argsort(axis=None))
        return self.starts.numpy()[np.column_stack([block_indices, block_indices + 1])]


@dataclass(frozen=True, eq=False)
class Grid:
    """Ratings sorted by stratum. A stratum has a block per user block, and no two share a row."""

    ratings: Batch
    starts: Integers  # as in `Strata`
    item_blocks: Integers  # (strata, this process's user blocks)
    item_starts: Integers  # the first row of each item block

    def create_loader(
        self, block_ranges: list[slice], device: torch.device, *, batch_ratings: int = sys.maxsize
    ) -> DataLoader[Strata]:
        """Batch the strata for threads that each own one of `block_ranges` of the user blocks.

        A batch has about `batch_ratings` at most, unless one stratum has more.
        """
        thread_item_blocks = np.hstack(
            [np.sort(self.item_blocks[:, block_range]) for block_range in block_ranges]
        )
        stratum_size = thread_item_blocks.shape[1]
        ratings = self.ratings.move_or_pin(device)
        batches = []
        changes_thread = np.diff(thread_item_blocks, axis=0).any(axis=1)
        is_full = np.diff(self.starts[:-1:stratum_size] // batch_ratings) > 0
        sort_keys = compute_z_order(self.item_blocks)
        breaks = np.flatnonzero(changes_thread | is_full) + 1
        for first, stop in pairwise([0, *breaks.tolist(), len(thread_item_blocks)]):
            starts = self.starts[first * stratum_size : stop * stratum_size + 1]
            offsets = torch.tensor(starts - starts[0], device=device)
            batch = ratings.slice_ratings(starts[0], starts[-1])
            batches.append(Strata(batch, offsets, sort_keys[first:stop], last=stop - 1))
        return _create_loader(batches)


def estimate_pinned_bytes(rating_count: int, batch_count: int, free_gpu_bytes: int) -> int:
    """Return the host memory that `move_or_pin` takes for `batch_count` batches of this size.

    Pinning makes a copy, whose size torch rounds up to a power of two.
    """
    while batch_count and _fits_on_gpu(rating_count, free_gpu_bytes):
        batch_count -= 1
        free_gpu_bytes -= BYTES_PER_RATING * rating_count
    return batch_count * BYTES_PER_RATING * 2 ** (rating_count - 1).bit_length()


def _fits_on_gpu(rating_count: int, free_bytes: int) -> bool:
    return BYTES_PER_RATING * rating_count < free_bytes // 2


def choose_block_count(rating_count: int, device: torch.device) -> int:
    """Return the largest block count at which a block's ratings amortize its overhead.

    A CPU needs a block's item rows to fit in cache. A GPU needs a block for each of its programs.
    """
    min_block_ratings, max_blocks = (64, 512) if device.type == "cuda" else (4096, 32)
    blocks = 4
    while blocks < max_blocks and (2 * blocks) ** 2 * min_block_ratings <= rating_count:
        blocks *= 2
    return blocks


def build_block_schedule(blocks: int) -> Integers:
    """Return the item block paired with user block b in stratum s, at [s, b].

    For a power of two that is b XOR s. Adjacent user blocks then exhaust each other's item blocks
    before they need others, so threads and processes rarely exchange any.
    """
    power = blocks & -blocks
    high, low = np.divmod(np.arange(blocks), power)
    return (high[:, None] + high) % (blocks // power) * power + (low[:, None] ^ low)


def compute_z_order(item_blocks: Integers) -> Integers:
    """Return a sort key for each block of the schedule `item_blocks`: the order within a thread.

    It interleaves the bits of the stratum and of the item block. So a thread finishes a small
    square of the grid, whose rows stay in its cache, before it starts another. Blocks that share a
    row keep their order, which leaves the weights as they would be stratum by stratum.
    """
    blocks = len(item_blocks)
    power = blocks & -blocks
    strata = np.arange(blocks)[:, None]
    keys = strata // power * blocks + item_blocks // power
    for bit in reversed(range(power.bit_length() - 1)):
        keys = 4 * keys + 2 * (strata >> bit & 1) + (item_blocks >> bit & 1)
    return keys


def assign_user_blocks(hashes: Hashes, blocks: int) -> Integers:
    """Return each user's block. It depends only on the id, so a rank can skip others' ratings."""
    return (hashes >> np.uint64(32)).astype(np.int64) * blocks >> 32


def build_block_grid(
    ratings: CSRMatrix,
    user_hashes: Hashes,
    item_counts: Integers,
    device: torch.device,
    *,
    blocks: int,
    local_blocks: range,
) -> Grid:
    """Sort `ratings`, whose users are all in `local_blocks`, into a grid: on `device` if it fits.

    Item blocks hold about equal numbers of ratings. Inside a block the ratings are sorted by user,
    so that user rows are accessed sequentially. Rows are in the order of their ids' hashes, and
    further shuffling does not change the RMSE.
    """
    doubled_midpoints = 2 * item_counts.cumsum() - item_counts
    item_blocks = (doubled_midpoints * blocks // (2 * item_counts.sum() + 1)).astype(np.int32)
    bounds = np.searchsorted(
        assign_user_blocks(user_hashes, blocks), range(local_blocks.start, local_blocks.stop + 1)
    )
    block_schedule = build_block_schedule(blocks)[:, local_blocks.start : local_blocks.stop]
    # The index in the grid of each (user block, item block).
    block_indices = (
        block_schedule.argsort(axis=0).T * len(local_blocks) + np.arange(len(local_blocks))[:, None]
    )
    arguments = ratings, bounds, item_blocks, block_indices
    sort_bytes = len(ratings) * (BYTES_PER_RATING + SORT_BYTES_PER_ENTRY)
    if device.type == "cuda" and sort_bytes < get_free_gpu_memory(device):
        batch, starts = _sort_on_device(*arguments, TorchBackend(device))
    else:
        batch, starts = _sort_on_cpu(*arguments)
    return Grid(batch, starts, block_schedule, np.searchsorted(item_blocks, range(blocks + 1)))


def _sort_on_cpu(
    ratings: CSRMatrix, user_bounds: Integers, item_blocks: Rows, block_indices: Integers
) -> tuple[Batch, Integers]:
    """Stably sort the ratings by their block's index, and return where each block starts."""
    user_ranges = [*pairwise(user_bounds)]
    sizes = np.empty(block_indices.size, np.int64)

    def count_ratings(block: int) -> None:
        first, stop = user_ranges[block]
        items = ratings.indices[ratings.indptr[first] : ratings.indptr[stop]]
        sizes[block_indices[block]] = count_indices(item_blocks.take(items), block_indices.shape[1])

    threads.map_parallel(count_ratings, range(len(user_ranges)), work=len(ratings))
    starts = np.append(0, sizes.cumsum())
    columns = [np.empty_like(column) for column in (ratings.indices, ratings.indices, ratings.data)]

    def scatter_ratings(block: int) -> None:
        matrix = ratings.indptr, ratings.indices, ratings.data
        scatter_to_blocks(
            *matrix, *user_ranges[block], item_blocks, starts[block_indices[block]], *columns
        )

    threads.map_parallel(scatter_ratings, range(len(user_ranges)), work=len(ratings))
    return Batch(*map(torch.from_numpy, columns)), starts


def _sort_on_device(
    ratings: CSRMatrix,
    user_bounds: Integers,
    item_blocks: Rows,
    block_indices: Integers,
    backend: TorchBackend,
) -> tuple[Batch, Integers]:
    """Return the result of `_sort_on_cpu`, with the ratings on the device."""
    matrix = backend.to_matrix(ratings)
    assert matrix.data is not None
    columns = matrix.expand_rows(), matrix.indices, matrix.data
    row_offsets = np.arange(0, block_indices.size, block_indices.shape[1], dtype=np.int32)
    keys = backend.to_device(row_offsets.repeat(np.diff(user_bounds)))[columns[0]]
    keys += backend.to_device(item_blocks)[matrix.indices]
    keys = backend.to_device(block_indices.astype(np.int32).ravel())[keys]
    order, starts = group_by_key(keys, block_indices.size)
    return Batch(*(column[order] for column in columns)), backend.to_host(starts)


@dataclass(frozen=True)
class _Slices:
    ratings: Batch
    size: int

    def __len__(self) -> int:
        return -(-len(self.ratings.values) // self.size)

    def __getitem__(self, index: int) -> Batch:
        return self.ratings.slice_ratings(index * self.size, (index + 1) * self.size)


def _create_loader(batches: Any) -> DataLoader[Any]:
    # A separate generator keeps the DataLoader from advancing the caller's random state.
    return DataLoader(batches, None, collate_fn=lambda batch: batch, generator=torch.Generator())
