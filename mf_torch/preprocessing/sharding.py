"""Sharded reading: each rank ends with the rows of the users that it owns.

For a directory of part files, each rank reads some parts and sends the rows to their owners. A
single file is read by every rank, which keeps only its users' rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_torch.arrays import Integers, Rows
from mf_torch.data import ids
from mf_torch.data.times import Times
from mf_torch.errors import UserError
from mf_torch.io import RatingRows, Source, has_parts
from mf_torch.io.rating_rows import check_count
from mf_torch.parallel.communicator import Communicator

Owners = Callable[[pa.Array], Integers]  # the rank that owns each user id


def read_shard(
    read: Callable[..., RatingRows], source: Source, owners: Owners, communicator: Communicator
) -> RatingRows:
    if communicator.size == 1:
        return read(source)
    if not has_parts(source):
        return read(source, keep_users=lambda users: owners(users) == communicator.rank)

    rows = read(source, communicator=communicator)
    ranks = owners(rows.user_ids)
    send = partial(_exchange_column, ranks.astype(np.uint16)[rows.users], communicator)
    row_counts = communicator.sum(np.bincount(ranks[rows.users], minlength=communicator.size))
    check_count(rows.name, int(row_counts.max()))

    # A user is sent as an index into the ids that are sent to the same rank.
    user_counts = np.bincount(ranks, minlength=communicator.size)
    offsets = (user_counts.cumsum() - user_counts).repeat(user_counts)
    local_indices = np.empty(len(ranks), np.int32)
    local_indices[ranks.argsort(kind="stable")] = np.arange(len(ranks)) - offsets
    ids_by_rank = communicator.all_to_all_objects(
        [rows.user_ids.filter(ranks == rank) for rank in range(communicator.size)]
    )
    rows.user_ids, rows.users = _merge_ids(ids_by_rank, send(local_indices[rows.users]))
    rows.item_ids, rows.items = _merge_ids(communicator.all_gather(rows.item_ids), send(rows.items))
    rows.values = np.concatenate(send(rows.values))
    if read_times := rows.read_times:
        rows.read_times = lambda: _exchange_times(
            communicator.run_on_every_rank(read_times), send, communicator
        )
    return rows


def _exchange_column(
    ranks: NDArray[Any], communicator: Communicator, column: NDArray[Any]
) -> list[NDArray[Any]]:
    """Send each row of `column` to its rank. Return the received arrays, in part order."""
    return communicator.all_to_all([column[ranks == rank] for rank in range(communicator.size)])


def _merge_ids(ids_by_rank: list[pa.Array], codes: list[Rows]) -> tuple[pa.Array, Rows]:
    distinct, rows = ids.encode(pa.concat_arrays(ids_by_rank))
    offsets = np.cumsum([0, *map(len, ids_by_rank)])
    return distinct, np.concatenate(
        [rows[offset:][rank_codes] for offset, rank_codes in zip(offsets, codes, strict=False)]
    )


def _exchange_times(
    times: Times, send: Callable[[Integers], list[Integers]], communicator: Communicator
) -> Times:
    """Exchange `times`. A day/month order inferred on one rank applies to all ranks."""
    if len(orders := set(communicator.all_gather(times.order)) - {None}) > 1:
        raise UserError(f"Some parts of {times.source} have the day first, and others the month.")
    times = times.resolve_date_order(order := next(iter(orders), None))
    values = np.concatenate(send(times.values))
    swapped = None
    if any(communicator.all_gather(times.swapped is not None)):
        swapped = np.concatenate(send(times.values if times.swapped is None else times.swapped))
    return Times(values, swapped, times.source, order)
