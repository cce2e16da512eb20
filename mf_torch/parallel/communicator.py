"""Collective operations between the ranks of a run, implemented for a single process.

`distributed.py` overrides them for several processes, on torch.distributed.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mf_torch.arrays import Array

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class RowTransfer(NamedTuple):
    rows: "Tensor"
    source: int
    target: int


@dataclass(frozen=True)
class Communicator:
    """This process's rank and the world size. All ranks must make the same calls, in order."""

    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def get_shard(self, count: int, rank: int | None = None) -> range:
        """Return the indices in `range(count)` that belong to `rank`, this one by default."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def sum(self, numbers: ArrayLike) -> NDArray[Any]:
        return np.array(numbers)

    def all_reduce(self, array: Array) -> Array:
        """Sum a contiguous array of any backend over the ranks in place, and return it."""
        return array

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's small value, on every rank."""
        return [value]

    def run_on_main_process(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only. All ranks get its small result or its UserError."""
        return function()

    def run_on_every_rank(self, function: Callable[[], T]) -> T:
        """Call a function on every rank. If one raises a UserError, they all raise it."""
        return function()

    def compute_prefix_sum(self, count: int) -> int:
        """Return the sum of the earlier ranks' counts."""
        return sum(self.all_gather(count)[: self.rank])

    def all_to_all(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Send each rank its flat array, and return the one that each has for this rank."""
        return arrays

    def all_to_all_objects(self, values: list[T]) -> list[T]:
        buffers = [np.frombuffer(bytearray(pickle.dumps(value)), np.uint8) for value in values]
        return [pickle.loads(buffer.data) for buffer in self.all_to_all(buffers)]

    def stream(self, chunks: Iterable[T]) -> Iterator[T]:
        """Yield all ranks' `chunks` on rank 0, one at a time and in rank order."""
        yield from chunks

    def scatter(self, build_shard: Callable[[int], T]) -> T:
        """Call `build_shard(rank)` on rank 0 for each rank in turn; return this rank's result."""
        return build_shard(0)

    def exchange(self, transfers: list[RowTransfer]) -> None:
        """Send and receive the rows of `transfers`."""
