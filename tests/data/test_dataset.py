import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mf_torch
from mf_torch.data.sorting import transpose
from mf_torch.preprocessing.dataset import load_ratings
from tests.planted import assert_same_weights, index_by_pair, make_low_rank_ratings

COLUMNS = ["user", "item", "rating", "timestamp"]
ids = st.sampled_from(["a", "b", "007", "7", "é"])
rows = st.lists(st.tuples(ids, ids, st.integers(0, 5), st.integers(1, 4)), min_size=1, max_size=30)


def load_rows(rows, test=None, **options):
    frames = [table and pd.DataFrame(table, columns=COLUMNS) for table in (rows, test)]
    return load_ratings(frames[0], test=frames[1], missing=[], **options)


def select_latest(rows):
    return {(user, item): rating for user, item, rating, _ in sorted(rows, key=lambda row: row[3])}


@given(rows)
def test_deduplication_keeps_latest_timestamp_then_last_row(rows):
    data = load_rows(rows)
    assert index_by_pair(data.ratings, data.users.ids, data.items.ids) == select_latest(rows)
    assert data.dropped_counts.total() == len(rows) - len(select_latest(rows))


@given(rows, rows)
def test_a_pair_in_the_test_file_is_never_trained_on(train, test):
    data = load_rows(train, test)
    parts = [
        data.ratings.filter_entries(mask) for mask in (~data.test_file_mask, data.test_file_mask)
    ]
    trained, tested = (index_by_pair(part, data.users.ids, data.items.ids) for part in parts)
    assert tested == select_latest(test)
    assert trained == {pair: r for pair, r in select_latest(train).items() if pair not in tested}
    overlap = len(select_latest(train).keys() & tested.keys())
    assert data.dropped_counts["training pairs that are in the test file too"] == overlap


@given(rows)
def test_the_transpose_has_the_same_ratings(rows):
    data = load_rows(rows)
    transposed = index_by_pair(transpose(data.ratings), data.items.ids, data.users.ids)
    assert {(user, item): r for (item, user), r in transposed.items()} == select_latest(rows)


@given(rows, st.integers(1, 9))
def test_chunks_contain_every_rating_once(rows, size):
    ratings = load_rows(rows).ratings
    joined = [np.concatenate(column) for column in zip(*ratings.iterate_chunks(size), strict=True)]
    np.testing.assert_equal(joined, [ratings.expand_rows(), ratings.indices, ratings.data])


def test_ambiguous_date_order_raises_if_it_affects_deduplication():
    with pytest.raises(mf_torch.UserError, match="day first or month first"):
        load_rows([("a", "x", 1, "01/02/2024"), ("a", "x", 5, "02/01/2024")])
    data = load_rows([("a", "x", 1, "01/02/2024"), ("a", "x", 5, "02/01/2023")])
    assert data.ratings.data.tolist() == [1]


def test_row_order_does_not_affect_weights():
    frame = make_low_rank_ratings()
    models = [
        mf_torch.train(table, epochs=2) for table in (frame, frame.sample(frac=1, random_state=0))
    ]
    assert_same_weights(*models)


def test_a_large_file_is_sorted_the_same_on_two_threads():
    frame = make_low_rank_ratings(1500, 600).sample(frac=1, random_state=0)
    model = mf_torch.train(frame, k=1, epochs=1, split="none", threads=2)
    pairs = zip(frame["user"].astype(str), frame["item"].astype(str), strict=True)
    expected = dict(zip(pairs, frame["rating"].astype("f4"), strict=True))
    assert index_by_pair(model.trained, model.user_ids, model.item_ids) == expected
