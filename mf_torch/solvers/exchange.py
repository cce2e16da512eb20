"""Transfers of item blocks between the processes of a distributed SGD run."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch.distributed as dist
from torch import Tensor

from mf_torch.arrays import Integers
from mf_torch.parallel.communicator import Communicator, RowTransfer
from mf_torch.solvers.grid import build_block_schedule


class ItemExchange:
    """Sends each block of the item tables to the process that updates it next.

    After a stratum, an item block is sent if its next owner is another process. After the last,
    every process receives every block, for evaluation.
    """

    def __init__(
        self, communicator: Communicator, item_starts: Integers, tables: list[Tensor]
    ) -> None:
        self.communicator = communicator
        self.item_starts = item_starts
        self.tables = tables
        block_count = len(item_starts) - 1
        ranks = range(communicator.size)
        self.moves: list[list[RowTransfer]] = [[] for _ in range(block_count)]
        if communicator.size == 1:
            return
        # NCCL needs every rank in its first operation, and an exchange may involve only some.
        dist.all_reduce(tables[0].new_zeros(1))
        blocks_per_rank = [len(communicator.get_shard(block_count, rank)) for rank in ranks]
        user_block_owners = np.repeat(ranks, blocks_per_rank)
        # The rank that has each item block, by stratum.
        owners = user_block_owners[build_block_schedule(block_count).argsort(axis=1)]
        for stratum in range(block_count - 1):
            self.moves[stratum] += self._plan_moves(owners[stratum], owners[stratum + 1])
        for rank in ranks:
            self.moves[-1] += self._plan_moves(owners[-1], np.full(block_count, rank))

    def exchange_after_stratum(self, stratum: int) -> None:
        if self.moves[stratum]:
            self.communicator.exchange(self.moves[stratum])

    def _plan_moves(self, sources: Integers, targets: Integers) -> Iterator[RowTransfer]:
        """Yield this process's moves, merging adjacent blocks with equal source and target."""
        start = 0
        for (source, target), run in groupby(zip(sources.tolist(), targets.tolist(), strict=True)):
            stop = start + len(list(run))
            rows = slice(self.item_starts[start], self.item_starts[stop])
            start = stop
            if (
                source != target
                and self.communicator.rank in (source, target)
                and rows.start < rows.stop
            ):
                yield from (RowTransfer(table[rows], source, target) for table in self.tables)
