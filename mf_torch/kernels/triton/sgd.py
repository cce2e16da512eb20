"""Stochastic gradient descent on a GPU, with the rule and the arguments of `numba/sgd.py`.

One program walks each block of a stratum, a group of ratings at a time. Blocks share no row, so
there are no locks, no atomics and no lost updates, however popular an item is. Ratings of one
group that share a row have their changes added up.
"""

import triton
import triton.language as tl
from torch import Tensor

_SLOTS = 16  # tl.dot takes nothing smaller, and larger groups spill out of the registers
_MOST_COLUMNS = 128  # wider rows are walked in pieces, to stay in the registers


@triton.jit
def update_stratum(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    users,
    items,
    values,
    starts,
    p,
    user_bias,
    user_decay,
    q,
    item_bias,
    item_decay,
    gamma,
    mean,
    scale,
    max_error,
    group_size,
    guarded: tl.constexpr,
    width: tl.constexpr,
    slots: tl.constexpr,
    columns: tl.constexpr,
):
    group, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    slot = tl.arange(0, slots)
    while group < end:
        j = group + slot
        live = (slot < group_size) & (j < end)
        u = tl.load(users + j, live, 0).to(tl.int64)
        i = tl.load(items + j, live, 0).to(tl.int64)
        b_u, b_i = tl.load(user_bias + u, live, 0.0), tl.load(item_bias + i, live, 0.0)

        e = tl.load(values + j, live, 0.0) - mean - b_u - b_i
        squares = tl.zeros((slots,), tl.float32)
        for first in range(0, width, columns):
            c = first + tl.arange(0, columns)[None, :]
            inside = live[:, None] & (c < width)
            p_u = tl.load(p + u[:, None] * width + c, inside, 0.0)
            q_i = tl.load(q + i[:, None] * width + c, inside, 0.0)
            e -= tl.sum(p_u * q_i, 1)
            if guarded:
                squares += tl.sum(p_u * p_u + q_i * q_i, 1)
        step = gamma
        if guarded:
            e = tl.minimum(tl.maximum(e, -max_error), max_error)
            step = tl.minimum(gamma, 2 * scale / tl.sum(squares))

        # Each rating gets the sum of the changes to its row, so all that share one store the same.
        same_u = ((u[:, None] == u[None, :]) & live[None, :]).to(tl.float32)
        same_i = ((i[:, None] == i[None, :]) & live[None, :]).to(tl.float32)
        decay_u = tl.load(user_decay + 2 * u, live, 0.0)[:, None]
        decay_i = tl.load(item_decay + 2 * i, live, 0.0)[:, None]
        pull = (e / scale)[:, None]
        for first in range(0, width, columns):
            c = first + tl.arange(0, columns)[None, :]
            inside = live[:, None] & (c < width)
            p_u = tl.load(p + u[:, None] * width + c, inside, 0.0)
            q_i = tl.load(q + i[:, None] * width + c, inside, 0.0)
            new_p = p_u + step * tl.dot(same_u, pull * q_i - decay_u * p_u, input_precision="ieee")
            new_q = q_i + step * tl.dot(same_i, pull * p_u - decay_i * q_i, input_precision="ieee")
            tl.debug_barrier()  # every thread has read the old rows
            tl.store(p + u[:, None] * width + c, new_p, inside)
            tl.store(q + i[:, None] * width + c, new_q, inside)

        change_u = e - tl.load(user_decay + 2 * u + 1, live, 0.0) * b_u
        change_i = e - tl.load(item_decay + 2 * i + 1, live, 0.0) * b_i
        tl.store(user_bias + u, b_u + gamma * tl.sum(same_u * change_u[None, :], 1), live)
        tl.store(item_bias + i, b_i + gamma * tl.sum(same_i * change_i[None, :], 1), live)
        tl.debug_barrier()  # the next group sees these stores
        group += group_size


def get_compile_options(width: int) -> dict[str, int]:
    """Return the kernel's compile-time arguments."""
    return {
        "width": width,
        "slots": _SLOTS,
        "columns": min(_MOST_COLUMNS, triton.next_power_of_2(width)),
    }


def launch(
    ratings: list[Tensor],
    starts: Tensor,
    tables: list[Tensor],
    gamma: float,
    mean: float,
    scale: float,
    max_error: float,
    group_size: int,
    *,
    guarded: bool,
) -> None:
    """Train on one stratum, with a program for each of its blocks."""
    # A row's summed steps would overshoot in a group of more than 1 / gamma.
    group_size = max(1, min(group_size, _SLOTS, int(1 / gamma)))
    sizes, numbers = (
        get_compile_options(tables[0].shape[1]),
        (gamma, mean, scale, max_error, group_size),
    )
    update_stratum[(len(starts) - 1,)](*ratings, starts, *tables, *numbers, guarded, **sizes)
