"""Collective communication between the ranks of a run, on torch.distributed."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

from mf_torch.arrays import Array
from mf_torch.errors import UserError
from mf_torch.parallel.communicator import Communicator, RowTransfer

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=10)  # for an unresponsive rank whose connection stays open


@contextmanager
def join_process_group() -> Iterator[Communicator]:
    """Initialize the process group if WORLD_SIZE exceeds 1, and yield its communicator."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Communicator()
        return
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()  # Windows has none
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield DistributedCommunicator(dist.get_rank(), dist.get_world_size())
    except RuntimeError as error:
        # Gloo reports a closed connection as a plain RuntimeError, not as a DistError.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise UserError(
            f"Distributed communication failed on rank {dist.get_rank()}. "
            "Restart with resume=RUN_DIRECTORY."
        ) from error
    dist.destroy_process_group()


class DistributedCommunicator(Communicator):
    def sum(self, numbers: ArrayLike) -> NDArray[Any]:
        return self.all_reduce(np.array(numbers))

    def all_reduce(self, array: Array) -> Array:
        dist.all_reduce(torch.as_tensor(array))
        return array

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def run_on_main_process(self, function: Callable[[], T]) -> T:
        try:
            result = function() if self.is_main_process else None
        except UserError as error:
            result = error  # type: ignore[assignment]
        result = self.all_gather(result)[0]
        if isinstance(result, UserError):
            raise result
        return result  # type: ignore[return-value]

    def run_on_every_rank(self, function: Callable[[], T]) -> T:
        error = None
        try:
            result = function()
        except UserError as raised:
            error = raised
        for first_error in filter(None, self.all_gather(error)):
            raise first_error
        return result

    def all_to_all(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        sizes = [lengths[self.rank] for lengths in self.all_gather([*map(len, arrays)])]
        received = [np.empty(size, arrays[0].dtype) for size in sizes]
        received[self.rank] = arrays[self.rank]
        transfers = list[RowTransfer]()
        for peer in set(range(self.size)) - {self.rank}:
            transfers.append(RowTransfer(torch.from_numpy(arrays[peer]), self.rank, peer))
            transfers.append(RowTransfer(torch.from_numpy(received[peer]), peer, self.rank))
        if transfers := [transfer for transfer in transfers if len(transfer.rows)]:
            self.exchange(transfers)
        return received

    def stream(self, chunks: Iterable[T]) -> Iterator[T]:
        if not self.is_main_process:
            for chunk in chain(chunks, [None]):
                _send_object(chunk, 0)
            return
        yield from chunks
        for rank in range(1, self.size):
            while (chunk := _receive_object(rank)) is not None:
                yield chunk

    def scatter(self, build_shard: Callable[[int], T]) -> T:
        if not self.is_main_process:
            return _receive_object(0)
        for rank in range(1, self.size):
            _send_object(build_shard(rank), rank)
        return build_shard(0)

    def exchange(self, transfers: list[RowTransfer]) -> None:
        """Post all sends and receives together, since two blocking sends would deadlock."""
        operations = [
            dist.P2POp(dist.isend, rows, target)
            if source == self.rank
            else dist.P2POp(dist.irecv, rows, source)
            for rows, source, target in transfers
        ]
        for request in dist.batch_isend_irecv(operations):
            request.wait()


def _send_object(value: object, rank: int) -> None:
    dist.send_object_list([value], rank, device=torch.device("cpu"))


def _receive_object(rank: int) -> Any:
    received = [None]
    dist.recv_object_list(received, rank, device=torch.device("cpu"))
    return received[0]
