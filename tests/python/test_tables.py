import re

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import mf_torch
from tests.planted import (
    assert_same_weights,
    index_by_pair,
    make_clicks,
    make_low_rank_ratings,
    make_ratings_with_attributes,
)

FRAME = (
    make_low_rank_ratings()
    .drop(columns="timestamp")
    .assign(rating=lambda f: f["rating"].round().clip(0))
)
FAST_SETTINGS = {"k": 3, "epochs": 2, "ranker": "none"}


def to_coo(frame):
    return sparse.coo_array((frame["rating"], (frame["user"], frame["item"])))


TABLES = {
    "polars": pl.from_pandas,
    "polars text": lambda f: pl.from_pandas(f).cast({"user": str, "item": str}),
    "categories": lambda f: TABLES["polars text"](f).cast({"item": pl.Categorical}),
    "arrow": pa.table,
    "one pass": lambda frame: pa.table(frame).to_reader(100),
    "duckdb": lambda frame: duckdb.connect().from_df(frame),
    "coo": to_coo,
    "csr": lambda frame: sparse.csr_matrix(to_coo(frame)),
    "csc": lambda frame: to_coo(frame).tocsc(),
}


@pytest.fixture(scope="module")
def model():
    return mf_torch.train(FRAME, **FAST_SETTINGS)


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_every_table_type_gives_the_same_model_and_results(table, model):
    assert (FRAME["rating"] == 0).any()
    assert_same_weights(mf_torch.train(table(FRAME), **FAST_SETTINGS), model)
    rows = FRAME[::50].reset_index(drop=True)
    for query in (
        model.evaluate,
        lambda source: model.predict(source).sort_values("prediction", ignore_index=True),
        lambda source: model.recommend(ratings=source),
        lambda source: model.recommend(1, only=source),
        lambda source: model.update(source).recommend(0),
    ):
        assert query(table(rows)).equals(query(rows))


def test_columns_and_attributes_may_come_from_polars():
    ratings, items, _ = make_ratings_with_attributes()
    list_attributes = pl.from_pandas(items).with_columns(pl.col("tags").str.split("|"))
    model, expected = (
        mf_torch.train(ratings[ratings["item"] > 5], x, **FAST_SETTINGS)
        for x in (list_attributes, items)
    )
    assert_same_weights(model, expected)
    users = pl.Series(["1", "2"])
    item_ids = pl.Series([7, 8])
    assert np.array_equal(model.predict(users, item_ids), model.predict([1, 2], [7, 8]))
    assert model.recommend(users, exclude=item_ids).equals(model.recommend([1, 2], exclude=[7, 8]))


def test_a_matrix_of_counts_is_events():
    counts = make_clicks().groupby(["user", "item"]).size().reset_index(name="rating")
    counts.loc[0, "rating"] = 0
    model = mf_torch.train(to_coo(counts), kind="events", split="none", k=4, lambda_=0.02)
    expected = counts[1:].astype({"user": str, "item": str}).set_index(["user", "item"])["rating"]
    assert index_by_pair(model.trained, model.user_ids, model.item_ids) == expected.to_dict()


def test_error_messages_suggest_valid_keywords(model):
    renamed = FRAME.rename(columns={"rating": "verdict"})
    with pytest.raises(mf_torch.UserError) as caught:
        mf_torch.train(renamed, **FAST_SETTINGS)
    suggested_keyword = re.search(r"pass (columns=\{.*?\})", str(caught.value))[1]
    assert_same_weights(
        eval(f"mf_torch.train(renamed, {suggested_keyword}, **FAST_SETTINGS)"), model
    )
    for query in (lambda: model.recommend("nobody"), lambda: model.similar(1, user=True, new=True)):
        with pytest.raises(mf_torch.UserError) as caught:
            query()
        assert "--" not in str(caught.value) and "=" in str(caught.value)
