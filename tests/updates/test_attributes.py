import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import Ridge as ReferenceRidge

import mf_torch
from mf_torch.io import read_item_table, read_user_table
from mf_torch.linalg.ridge import Ridge
from mf_torch.preprocessing.attributes import build_attribute_table
from mf_torch.preprocessing.features import Features
from tests.planted import SOLVERS, assert_same_weights, make_ratings_with_attributes, read_metrics
from tests.queries.models import to_dense

RATINGS, ITEMS, USERS = make_ratings_with_attributes()
IS_NEW = (RATINGS["item"] % 10 == 0) | (RATINGS["user"] % 20 == 0)
FAST_RANKER = {"ranker.k": 16, "ranker.lambda": 0.02}


@pytest.fixture(scope="module")
def model():
    return mf_torch.train(RATINGS[~IS_NEW], ITEMS, users=USERS, k=8, split="none", **FAST_RANKER)


@pytest.mark.parametrize(
    ("name", "cells", "encoding"),
    [
        ("genres", ["A|B", "B", "C|A", "A"], "list"),
        ("genres", ["A, B", "B, C", "C, A", "A"], "list"),
        ("genres", [["A", "B"], ["B"], ["C", "A"], []], "list"),
        ("genres", ["['A', 'B']", "['B']", "['C', 'A']", "[]"], "list"),
        ("genres", [[{"id": 1, "name": x} for x in y] for y in ("AB", "B", "CA", "A")], "list"),
        (
            "genres",
            ["""[{'id': 1, 'name': 'A'}]""", """[{"id": 2, "name": "A"}]""", "[]", ""],
            "list",
        ),
        ("avg", ["Rated 3.9 out of 5", "Rated 2 out of 5"] * 2, None),
        ("star_rating", ["Four", "Two"] * 2, None),
        ("brand", ["Big Co", "Big Co", "Small Co", "Small Co"], "category"),
        ("blurb", ["A red mug", "A red jug", "Blue mug", "Blue jug"], "words"),
        ("Year", [1990, 1995.0, None, 2001], "year"),
        ("Year", ["１９９０", "１９９５", "", "２００１"], "year"),
        ("release_date", ["01-Jan-1995", "1990-02-03", "1995", "3/4/2001"], "year"),
        ("average_rating", [4.5, 4.5, 3, 3], None),
        ("stars", ["4.5 out of 5 stars", "3 out of 5 stars"] * 2, None),
        ("price", ["$3.99", "$3.99", "$5", "$5"], None),
        ("last_sold", ["2024-01-31", "2024-01-31", "2024-02-01", "2024-02-01"], None),
        ("link", [f"https://shop.example/{n}" for n in range(4)], None),
        ("picture", [b"\xff\xd8"] * 4, None),
    ],
)
def test_auto_features_select_descriptive_columns_and_skip_statistics(name, cells, encoding):
    table = read_item_table(pd.DataFrame({"item": [*"wxyz"], "title": [*"WXYZ"], name: cells}))
    assert Features.from_table(table, "auto").encodings == ({name: encoding} if encoding else {})


def test_features_match_manual_calculation():
    table = build_attribute_table(
        "abcd", tags=["x|y", "X", "y|x|lone", None], n=["0", "10", "１０", ""]
    )
    idf = 1 + np.log([4 / 3, 4 / 2])
    x, y = idf / np.hypot(*idf)
    expected = [[1, 0, x, y], [0, 1, 1, 0], [0, 1, x, y], [0, 0, 0, 0]]
    actual = np.nan_to_num(to_dense(Features.from_table(table, ["tags", "N"]).matrix))
    np.testing.assert_allclose(actual, expected, 1e-6)
    with pytest.raises(mf_torch.UserError, match=r"no column 'tag'.*tags, n"):
        Features.from_table(table, ["tag"])


def test_coordinate_descent_converges_to_the_ridge_solution():
    features = Features.from_table(read_item_table(ITEMS), "auto")
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 4, len(ITEMS))
    rows = rng.normal(size=(len(ITEMS), 16)).astype("f4")
    ridge = Ridge(features, weights)
    y, penalties = ridge.create_initial_state(16)
    residuals = ridge.roots[:, None] * rows[weights > 0]
    for _ in range(300):
        ridge.run_coordinate_pass(y, residuals, penalties)
    reference = ReferenceRidge(penalties[0, 0], fit_intercept=False).fit(
        np.nan_to_num(to_dense(features.matrix)), rows, weights / weights[weights > 0].mean()
    )
    np.testing.assert_allclose(y, reference.coef_.T, atol=1e-4)


def test_movielens_layouts(tmp_path):
    def write_file(text):
        (tmp_path / "file").write_text(text)
        return tmp_path / "file"

    flags = "|0|1|0|0|0|1" + "|0" * 13
    rows = f"1|Heat (1995)|01-Jan-1995||http://a/b{flags}\n2|Up (2009)|||" + "|0" * 19
    assert read_item_table(write_file(rows))["genres"].to_pylist() == ["Action|Comedy", None]
    rows = "1::Heat (1995)::Action|Crime\n2::Up (2009)::Comedy\n"
    assert read_item_table(write_file(rows))["genres"].to_pylist() == ["Action|Crime", "Comedy"]
    expected = {"id": "1", "age": "24", "gender": "M", "occupation": "7", "zip": "85711"}
    for rows in ["1|24|M|7|85711\n2|9|F|3|T8H\n", "1::M::24::7::85711\n2::F::9::3::T8H\n"]:
        assert read_user_table(write_file(rows)).to_pylist()[0] == expected


@pytest.mark.parametrize("file_format", ["csv", "parquet", "jsonl", "parts"])
def test_every_format_gives_the_same_table(file_format, tmp_path):
    path = tmp_path / "films"
    lists = ITEMS.assign(tags=ITEMS["tags"].str.split("|"))
    if file_format == "parts":
        path.mkdir()
        ITEMS[:50].to_csv(path / "1.csv", index=False)
        ITEMS[50:][ITEMS.columns[::-1]].to_csv(path / "2.csv", index=False)
    elif file_format == "jsonl":
        lists.to_json(path, orient="records", lines=True)
    else:
        ITEMS.to_csv(path, index=False) if file_format == "csv" else lists.to_parquet(path)
    actual, expected = (
        Features.from_table(read_item_table(source), "auto") for source in (path, ITEMS)
    )
    assert actual.encodings == expected.encodings and actual.ids == expected.ids
    np.testing.assert_equal(to_dense(actual.matrix), to_dense(expected.matrix))


def test_a_users_file_may_have_a_title_above_its_header(tmp_path):
    (tmp_path / "people").write_text("Our members,,\n,,\nuser_id,age,gender\n1,24,M\n2,30,F\n")
    assert read_user_table(tmp_path / "people").column_names == ["id", "age", "gender"]


def test_repeated_item_rows_merge_into_a_list_without_a_title_column():
    tags = pd.DataFrame({"item": [1, 1, 2, 2, 3], "tag": ["a", "b", "b", "a", "a"]})
    actual = read_item_table(tags).to_pydict()
    assert actual == {"id": ["1", "2", "3"], "tag": ["a|b", "b|a", "a"]}


@pytest.mark.parametrize("solver", SOLVERS)
def test_attributes_lower_cold_start_rmse_and_shuffled_ones_do_not_raise_it(solver):
    def measure_rmse(items, users):
        options = {"solver": solver, "k": 6, "ranker": "none", "users": users}
        options |= {"epochs": 20} if solver == "bayes" else {}
        model = mf_torch.train(RATINGS[~IS_NEW], items, RATINGS[IS_NEW], **options)
        actual = model.evaluate(RATINGS[IS_NEW]).set_index("metric")["value"]["rmse"]
        assert model.metrics["test_rmse"] == pytest.approx(actual)
        assert model.history["test_rmse"].iloc[-1] == pytest.approx(actual)
        return actual

    rng = np.random.default_rng(0)
    items = ITEMS.assign(item=rng.permutation(len(ITEMS)))
    users = USERS.sample(frac=1, random_state=0)
    baseline_rmse = measure_rmse(None, None)
    assert measure_rmse(ITEMS, USERS) < 0.85 * baseline_rmse
    assert measure_rmse(items, users.assign(user=range(len(USERS)))) < 1.02 * baseline_rmse


@pytest.mark.parametrize(("solver", "key"), [("bayes", "test_rmse"), ("ials", "test_ndcg")])
def test_attributes_improve_metrics_on_sparse_ratings(solver, key):
    sparse_ratings = RATINGS.groupby("item").sample(3 if solver == "ials" else 12, random_state=0)
    test = RATINGS.drop(sparse_ratings.index).query("user in @sparse_ratings.user")
    without_features, with_features = (
        mf_torch.train(
            sparse_ratings, ITEMS, test, solver=solver, k=8, item_features=features
        ).metrics[key]
        for features in ([], "auto")
    )
    assert (
        with_features < 0.97 * without_features
        if solver == "bayes"
        else with_features > 1.1 * without_features
    )


def test_weights_are_independent_of_item_file_order(model):
    items = ITEMS.sample(frac=1, random_state=0)[ITEMS.columns[::-1]]
    other = mf_torch.train(RATINGS[~IS_NEW], items, users=USERS, k=8, split="none", **FAST_RANKER)
    assert_same_weights(model, other)


def test_unrated_items_are_returned_only_with_new_true(model):
    def get_groups(frame):
        return set(frame["item"].astype(int) % 3)

    assert not (model.recommend(1, n=1000)["item"].astype(int) % 10 == 0).any()
    new = model.recommend(1, n=1000, new=True)
    assert sorted(new["item"].astype(int)) == [*range(0, len(ITEMS), 10)]
    # User 40 has no rating.
    assert get_groups(new[:3]) == get_groups(model.recommend(40, n=3)) == {1}
    assert get_groups(model.similar(10, n=5)) == get_groups(model.similar(1, n=3, new=True)) == {1}
    assert model.recommend("nobody", new=True, fallback=True)["score"].is_unique
    row = model.predict(pairs=pd.DataFrame({"user": [1], "item": [10]})).iloc[0]
    assert row["prediction"] > 3.5 and row["known_user"] and not row["known_item"]
    with pytest.raises(mf_torch.UserError, match="no new item"):
        mf_torch.train(RATINGS, ITEMS, k=2, ranker="none").recommend(1, new=True)


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ({"genre": "g1"}, "genre == 'G1'"),
        ("tags=t2", "tags.str.contains('t2')"),
        (["Genre=G0,G2", "tags=t1"], "genre != 'G1' and tags.str.contains('t1')"),
        ({"year": [1991, 1992.0]}, "title.str.contains('199[12]')"),
    ],
)
def test_where_returns_the_top_matching_items(model, where, query):
    matching_ids = ITEMS.query(query, engine="python")["item"].astype(str)
    for run_query in (model.recommend, model.similar):
        unfiltered = run_query(1, n=1000, min_ratings=0)
        expected = unfiltered[unfiltered["item"].isin(matching_ids)]["item"][:4]
        assert [*run_query(1, n=4, where=where, min_ratings=0)["item"]] == [*expected]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("genre=G7", "No item has genre=G7.*G0"),
        ("colour=red", "no column 'colour'.*genre"),
        ("year>=1995", "COLUMN=VALUE"),
        (["genre=G0", "genre=G1"], "all the conditions"),
    ],
)
def test_unsatisfiable_where_raises_with_the_reason(model, where, message):
    with pytest.raises(mf_torch.UserError, match=message):
        model.recommend(1, where=where)


def test_training_logs_selected_features_and_stores_no_personal_column(working_directory, command):
    RATINGS.to_csv("ratings.csv", index=False)
    ITEMS.assign(mean_rating=3).to_csv("films.csv", index=False)
    USERS.assign(
        first_name="Secret",
        notes="a@b.example",
        born=[f"{1950 + n % 9}-01-10" for n in USERS.index],
    ).to_csv("people.csv", index=False)
    files = "data.path=ratings.csv", "data.items_path=films.csv", "data.users_path=people.csv"
    command("train", *files, "k=4", "ranker=none", "hydra.run.dir=outputs/run")
    assert "genre (3 categories)" in command.err and "features: mean_rating" in command.err
    assert read_metrics("outputs/run")["status"] == "ok"
    stored = pa.ipc.open_file("outputs/run/model/user_attributes.arrow").read_all()
    assert stored.to_pylist()[1] == {"id": "1", "born": "1951", "group": "fan of 1"}
    rows = json.loads(command("similar", "1", "--where", "genre=G2", "--format", "json"))
    assert {int(row["item"]) % 3 for row in rows} == {2}
