import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mf_torch.data.randomness import derive_salt, draw_rows, hash_ids
from mf_torch.preprocessing.dataset import load_ratings
from mf_torch.solvers.grid import build_block_schedule, compute_z_order
from mf_torch.solvers.problem import Problem
from tests.planted import make_low_rank_ratings


@given(
    st.integers(2, 60),
    st.integers(2, 40),
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 999),
)
def test_batches_hold_each_rating_once_and_threads_share_no_row(
    users, items, blocks, thread_count, batch_ratings
):
    data = load_ratings(make_low_rank_ratings(users, items, density=0.9), missing=[])
    ratings = data.ratings
    seen = []
    block_ranges = [
        slice(blocks * n // thread_count, blocks * (n + 1) // thread_count)
        for n in range(thread_count)
    ]
    grid = Problem(ratings, data.users.hashes, data.items.hashes).get_grid(
        blocks, torch.device("cpu")
    )
    for strata in grid.create_loader(
        block_ranges, torch.device("cpu"), batch_ratings=batch_ratings
    ):
        indices_by_thread = [
            [j for span in strata.get_block_bounds(block_range) for j in range(*span)]
            for block_range in block_ranges
        ]
        for indices in indices_by_thread:
            seen += zip(*(column[indices].tolist() for column in strata.ratings), strict=True)
        for rows in (strata.ratings.users, strata.ratings.items):
            assert sum(len(set(rows[indices].tolist())) for indices in indices_by_thread) == len(
                set(rows.tolist())
            )
    assert sorted(seen) == list(
        zip(ratings.expand_rows(), ratings.indices, ratings.data, strict=True)
    )


@pytest.mark.parametrize("blocks", [1, 3, 8, 12, 32, 40])
def test_blocks_that_share_a_row_keep_the_order_of_their_strata(blocks):
    item_blocks = build_block_schedule(blocks)
    sort_keys = compute_z_order(item_blocks)
    by_item_block = np.take_along_axis(sort_keys, item_blocks.argsort(axis=1), axis=1)
    assert (np.diff(sort_keys, axis=0) > 0).all() and (np.diff(by_item_block, axis=0) > 0).all()
    if blocks == 32:  # the first 4 × 4 square is finished before any other block
        assert sorted(sort_keys[:4, :4].ravel()) == [*range(16)]


def test_rows_are_drawn_normal_and_independent_from_their_ids_alone():
    hashes = load_ratings(make_low_rank_ratings(3000, 10)).users.hashes
    table, reversed_table = np.zeros((2, len(hashes), 8), np.float32)
    draw_rows(table, 8, hashes, derive_salt("x"))
    draw_rows(reversed_table, 8, hashes[::-1].copy(), derive_salt("x"))
    assert np.array_equal(table, reversed_table[::-1])
    assert stats.kstest(table.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.corrcoef(table.T), np.eye(8), atol=0.07)


def test_the_hash_of_an_id_stays_the_same_between_releases():
    """It decides the split and the order of a checkpoint's rows."""
    state = 0xCBF29CE484222325
    for byte in "é7".encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        state = (state ^ state >> shift) * factor % 2**64
    assert hash_ids(pa.array(["skipped", "é7"])[1:]).tolist() == [state]
