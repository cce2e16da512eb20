import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mf_torch
from mf_torch.runs.discovery import find_newest_run
from mf_torch.storage import model_format
from tests.planted import (
    SOLVERS,
    collect_held_out,
    index_by_pair,
    make_clicks,
    make_low_rank_ratings,
    make_ratings_with_attributes,
    read_metrics,
)

RATINGS = make_low_rank_ratings()
LOG = make_clicks()
RANKER_OPTIONS = {"ranker.k": 16, "ranker.lambda": 0.02}
EVENT_OPTIONS = {"k": 16, "lambda_": 0.02, "epochs": 4}
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def model():
    return mf_torch.train(RATINGS, k=4, **RANKER_OPTIONS)


def collect_trained(model):
    return index_by_pair(model.trained, model.user_ids, model.item_ids)


def collect_rows_by_id(model):
    factor_sets = [factors for factors in (model.factors, model.ranking) if factors]
    return {
        (entity_type, name): row.tobytes()
        for entity_type in ("user", "item")
        for name, row in zip(
            model.get_ids(entity_type).to_pylist(),
            np.hstack([factors.copy_table(entity_type) for factors in factor_sets]),
            strict=True,
        )
    }


def find_changed_ids(old, new):
    before = collect_rows_by_id(old)
    changed_ids = {
        key
        for key, row in collect_rows_by_id(new).items()
        if row != before.get(key, bytes(len(row)))
    }
    assert changed_ids == set(zip(new.changed["kind"], new.changed["id"], strict=True))
    return changed_ids


def make_frame(*rows, columns="user item rating timestamp"):
    return pd.DataFrame(rows, columns=columns.split()[: len(rows[0])])


def evaluate_metric(model, test, metric):
    return model.evaluate(test).set_index("metric")["value"][metric]


@pytest.mark.parametrize("solver", [*SOLVERS, "ials"])
def test_updates_come_close_to_retraining(solver):
    data, metric = (LOG, "ndcg@10") if solver == "ials" else (RATINGS, "rmse")
    options = EVENT_OPTIONS if solver == "ials" else {"k": 4, "ranker": "none"}
    test = data[::8]
    rest = data.drop(test.index)
    is_late = (rest["user"] % 10 == 0) | (rest["item"] % 16 == 1) | (rest.index % 30 == 1)
    old, retrained = (
        mf_torch.train(part, solver=solver, split="none", **options)
        for part in (rest[~is_late], rest)
    )
    new = old.update(rest[is_late][::2]).update(rest[is_late][1::2])
    before, after, best = (evaluate_metric(model, test, metric) for model in (old, new, retrained))
    assert (
        collect_trained(new) == collect_trained(retrained)
        and (after - before) / (best - before) > 0.75
    )


def test_updated_pca_is_close_to_retrained_pca():
    late = RATINGS["user"].between(0, 9) | (RATINGS["item"] == 3)
    new = mf_torch.train(RATINGS[~late], experiment="pca", k=1)
    for part in range(4):
        new = new.update(RATINGS[late][part::4])
    retrained = mf_torch.train(RATINGS, experiment="pca", k=1)
    pairs = (RATINGS["user"], RATINGS["item"])
    actual, expected = (model.predict(*pairs, raw=True) for model in (new, retrained))
    assert np.abs(actual - expected).mean() < 0.25 * expected.std()


def test_update_of_a_new_user_matches_fold_in():
    old = mf_torch.train(RATINGS, solver="als", k=3, split="none", ranker="none")
    ratings = RATINGS.query("user == 0").head(3).assign(user="new")
    actual = old.update(ratings).predict("new", ratings["item"], raw=True)
    folded_in = old.recommend(ratings=ratings, include_seen=True, n=100).set_index("item")["score"]
    np.testing.assert_allclose(actual, folded_in[ratings["item"].astype(str)], atol=0.05)


def test_update_changes_only_affected_rows_and_does_not_mutate_the_old_model(model):
    before = collect_rows_by_id(model), collect_trained(model)
    new = model.update(make_frame((1, "fresh", 4), ("newcomer", 2, 1)))
    assert find_changed_ids(model, new) == {
        ("user", "1"),
        ("user", "newcomer"),
        ("item", "2"),
        ("item", "fresh"),
    }
    assert set(new.changed.query("new")["id"]) == {"fresh", "newcomer"}
    assert (collect_rows_by_id(model), collect_trained(model)) == before
    assert not np.shares_memory(model.update(RATINGS).factors.items, model.factors.items)
    assert "fresh" not in set(new.recommend(1, n=1000)["item"])


def test_a_new_user_of_an_updated_model_is_the_exact_solution():
    old = mf_torch.train(LOG[LOG["item"] < 60], split="none", **EVENT_OPTIONS)
    new = old.update(LOG[LOG["item"] >= 60])
    q = new.factors.items.astype(float)
    lambda_, w, _ = new.factors.fold_in.settings
    rows = new.catalog.index.find([0, 63, 66])
    weighted = q[rows] * new.factors.fold_in.item_weights[rows, None]
    normal = weighted.T @ q[rows] + w * q.T @ q + lambda_ * (3 + w * len(q)) * np.eye(16)
    actual = new.recommend(ratings=[0, 63, 66])
    expected = q[new.catalog.index.find(actual["item"])] @ np.linalg.solve(normal, weighted.sum(0))
    np.testing.assert_allclose(actual["score"], expected, atol=1e-4)


def test_the_rating_with_the_later_timestamp_is_kept(model):
    (user, item), value = next(iter(collect_trained(model).items()))
    earlier = model.update(make_frame((user, item, 1.5, 10**8)))
    assert collect_trained(earlier)[user, item] == value and not len(earlier.changed)
    for row in [(user, item, 1.5, 2 * 10**9), (user, item, 1.5)]:
        later = model.update(make_frame(row))
        assert collect_trained(later)[user, item] == 1.5 and len(later.trained) == len(
            model.trained
        )
        assert (later.predict(user, item) < model.predict(user, item)) == (value > 1.5)
        overlap = later.update(RATINGS[RATINGS["user"] == int(user)])
        assert collect_trained(overlap)[user, item] == 1.5


def test_held_out_pairs_stay_held_out_unless_the_update_contains_them(model):
    expected = collect_held_out(model)
    user, item = next(iter(expected))
    new = model.update(make_frame((user, item, 2.0), ("newcomer", 1, 3)))
    del expected[user, item]
    assert collect_held_out(new) == expected and collect_trained(new)[user, item] == 2
    metrics = new.evaluate().set_index("metric")["value"]
    assert new.metrics["test_rmse"] == pytest.approx(metrics["rmse"])


def test_the_same_rows_count_once_in_any_order_or_format(tmp_path):
    log = LOG.drop(columns="time")
    old = mf_torch.train(log, **EVENT_OPTIONS)
    assert not len(old.update(log[::-1]).changed)
    new = old.update(make_frame((1, 2), (1, 2), (3, 4)))
    pair = ("1", "2")
    make_frame((3, 4), (1, 2), (1, 2)).to_parquet(tmp_path / "again")
    new.save(tmp_path / "model")
    resent = mf_torch.load(tmp_path / "model").update(tmp_path / "again")
    assert collect_trained(resent) == collect_trained(new) and not len(resent.changed)
    assert (
        collect_trained(new)[pair]
        == (collect_trained(old) | collect_held_out(old)).get(pair, 0) + 2
    )


@pytest.fixture(scope="module")
def log_and_model():
    log = LOG.assign(quantity=1)
    return log, mf_torch.train(log, split="none", **EVENT_OPTIONS)


@given(
    events=st.lists(
        st.tuples(st.sampled_from([0, 1, 999]), st.integers(0, 3), st.sampled_from([-3, -1, 1, 2])),
        min_size=1,
        max_size=12,
    ),
    data=st.data(),
)
def test_overlapping_exports_give_the_sums_of_the_whole_log(log_and_model, events, data):
    log, model = log_and_model
    later = make_frame(*events, columns="user item quantity")
    full_log = pd.concat([log, later.assign(time=2 * 10**9 + later.index)], ignore_index=True)
    stop = len(log)
    while stop < len(full_log):
        start = data.draw(st.integers(stop - 5, stop))
        stop = data.draw(st.integers(stop + 1, len(full_log)))
        model = model.update(full_log[start:stop])
    sums = full_log.astype({"user": str, "item": str}).groupby(["user", "item"])["quantity"].sum()
    assert collect_trained(model) == sums[sums > 0].to_dict()
    assert not model.factors.users[model.trained.row_counts == 0].any()


def test_overlapping_events_with_ambiguous_dates_count_once():
    days = [f"1/{day}/2024" for day in range(2, 15)]
    log = LOG.assign(time=[days[row % 13] for row in LOG.index])
    old = mf_torch.train(log[log.index % 13 < 10], split="none", **EVENT_OPTIONS)
    new = old.update(log[log.index % 13 > 5])
    assert collect_trained(new) == collect_trained(
        mf_torch.train(log, split="none", **EVENT_OPTIONS)
    )


def test_a_half_life_counts_from_the_latest_event():
    log = LOG.assign(time=10**9 + 86_400 * (LOG.index % 10))
    old = mf_torch.train(log, split="none", **EVENT_OPTIONS, **{"solver.half_life": 5})
    events = make_frame(
        *[(0, item, 10**9 + 86_400 * 20) for item in (1, 4, 7)], columns="user item time"
    )
    assert set(old.update(events).recommend(0, n=3)["item"].astype(int) % 3) == {1}
    with pytest.raises(mf_torch.UserError, match="Correct that date"):
        old.update(events.assign(time=4 * 10**9))


def test_update_adds_items_and_a_resent_catalog_changes_nothing():
    ratings, items, users = make_ratings_with_attributes()
    old = mf_torch.train(
        ratings.query("item < 110"), items[:115], users=users, k=4, **RANKER_OPTIONS
    )
    new = old.update(items=items, users=pd.DataFrame({"user": ["guest"], "group": "fan of 2"}))
    added = {("item", str(item)) for item in range(115, len(items))}
    assert find_changed_ids(old, new) == added | {("user", "guest")}
    assert set(new.recommend("guest", n=3, new=True)["item"].astype(int) % 3) == {2}
    assert not find_changed_ids(new, new.update(items=items))
    altered = new.update(items=pd.DataFrame({"item": [117, 3], "genre": "G1"}))
    assert find_changed_ids(new, altered) == {("item", "117")}
    assert "3" in set(altered.similar(1, n=200, where="genre=G1", min_ratings=0)["item"])


def test_update_reads_titles_of_new_items_from_the_event_log():
    log = LOG.assign(description=[f"Shade{item % 3} thing {item}" for item in LOG["item"]])
    new = mf_torch.train(log[log["item"] != 4], **EVENT_OPTIONS).update(log[log["item"] == 4])
    assert new.similar("Shade1 thing 4")["query"][0] == "4"


def test_update_inherits_the_reader_options_of_training(tmp_path):
    path = tmp_path / "swapped"
    RATINGS[["item", "user", "rating"]].to_csv(path, index=False, header=False)
    old = mf_torch.train(path, columns={"user": 1, "item": 0}, missing=[9], k=2, ranker="none")
    path.write_text("fresh,1,3.5\nother,1,9\n")
    for source in (path, make_frame((1, "fresh", 3.5))):
        assert find_changed_ids(old, old.update(source)) == {("user", "1"), ("item", "fresh")}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(1, item, 100) for item in range(6)], "off the model's scale"),
        ([(1, "Space Opera 1 (1981)", 4)], "needs their ids"),
        ([(1, 1, 0)], "not rated"),
        ([(1, 1)], "rating"),
    ],
)
def test_update_rejects_a_file_inconsistent_with_the_training_data(rows, message):
    with pytest.raises(mf_torch.UserError, match=message):
        mf_torch.train(k=2, epochs=1, ranker="none").update(make_frame(*rows))


@pytest.mark.parametrize("name", sorted(os.listdir(RELEASED / "models")))  # noqa: PTH208
def test_a_model_of_format_1_can_be_updated(name, tmp_path):
    old = mf_torch.load(RELEASED / "models" / name)
    user = old.user_ids[0].as_py()
    first_item, second_item = old.item_ids[:2].to_pylist()
    low, high = old.scale
    rows = make_frame(("new", first_item, high), ("new", second_item, low), (user, "fresh", high))
    old.update(rows).save(tmp_path / "model")
    new = mf_torch.load(tmp_path / "model")
    assert {name for _, name in find_changed_ids(old, new)} == {
        "new",
        "fresh",
        user,
        first_item,
        second_item,
    }
    assert collect_held_out(new) == collect_held_out(old)
    assert len(new.recommend(ratings={"fresh": high}))
    gain = [
        np.subtract(*model.predict("new", [first_item, second_item], raw=True))
        for model in (old, new)
    ]
    assert gain[1] > gain[0]


@pytest.fixture
def run(model, working_directory):
    model.save("outputs/old/model")
    make_frame((1, 2, 4.0), ("=new", 3, 1.0)).to_csv("new.csv", index=False)
    return Path("outputs/old")


def test_the_command_writes_a_run_that_queries_then_use(run, command, model):
    before = {file: file.read_bytes() for file in run.rglob("*.*")}
    out = command("update", "new.csv")
    assert "Users: 1 new, 1 changed" in out and "RMSE on the new rows" in out
    assert command.rows("predict", "=new", "3")[0]["known_user"]
    errors = model.predict([1, "=new"], [2, 3]) - [4, 1]
    assert read_metrics(find_newest_run())["update"]["new_rmse"] == pytest.approx(
        (errors**2).mean() ** 0.5
    )
    assert set(pd.read_csv(find_newest_run() / "changed.csv")["id"]) == {"1", "'=new", "2", "3"}
    for directory in ("outputs/old", "outputs/old/inside", "new.csv"):
        assert ". Set a " in command.fails("update", "new.csv", "--run", run, "--out", directory)
    assert before == {file: file.read_bytes() for file in run.rglob("*.*")}


def test_an_interrupted_update_leaves_no_discoverable_run(run, command, monkeypatch):
    def write_manifest_and_snapshot(directory):
        write_manifest(directory)
        shutil.copytree("outputs", "at-that-moment")

    write_manifest = model_format.write_manifest
    monkeypatch.setattr(model_format, "write_manifest", write_manifest_and_snapshot)
    command("update", "new.csv", "--out", "outputs/new")
    assert find_newest_run(Path("at-that-moment")).name == "old"
    assert not Path("at-that-moment/new").exists()


def test_another_column_of_the_items_never_replaces_their_titles_or_years():
    ratings, items, _ = make_ratings_with_attributes()
    old = mf_torch.train(ratings, items, k=2, epochs=1, ranker="none")
    new = old.update(items=pd.DataFrame({"item": [1, 2], "director": ["One Name", "Another"]}))
    new = new.update(items=pd.DataFrame({"item": [500], "title": "Late", "release_year": 2026}))
    assert new.similar("Film 1 (1991)", where="director=another")["title"][0] == "Film 2 (1992)"
    assert new.similar(1, where="year=1993,1800").equals(old.similar(1, where="year=1993"))


def test_update_rejects_ids_with_stripped_leading_zeros():
    old = mf_torch.train(
        RATINGS.assign(item=RATINGS["item"].map("{:04}".format)), k=2, ranker="none"
    )
    with pytest.raises(mf_torch.UserError, match='"7" where the model has "0007"'):
        old.update(make_frame((1, 7, 3.0)))


@pytest.mark.parametrize(("role", "name"), [("time", "time"), ("count", "quantity")])
def test_a_renamed_event_column_must_be_specified(log_and_model, role, name):
    log, model = log_and_model
    renamed = log[:20].rename(columns={name: "Spalte"})
    with pytest.raises(mf_torch.UserError, match=f"{role} column.*Spalte"):
        model.update(renamed)
    assert collect_trained(model.update(renamed, columns={role: "Spalte"})) == collect_trained(
        model
    )


@pytest.mark.parametrize("date_format", ["{day}/10/2011", "10/{day}/2011"])
def test_ambiguous_dates_use_the_day_month_order_of_training(date_format):
    log = LOG.assign(time=[date_format.format(day=1 + row % 20) for row in LOG.index])
    old = mf_torch.train(log, split="none", **EVENT_OPTIONS, **{"solver.half_life": 30})
    new = old.update(make_frame((0, 500, date_format.format(day=3)), columns="user item time"))
    assert new.events.times[-1] == np.datetime64("2011-10-03", "us").astype(int)
