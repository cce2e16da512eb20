from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mf_torch import UserError, load
from mf_torch.backends import cpu
from mf_torch.backends import torch as torch_backend
from mf_torch.scoring import top_k as top
from mf_torch.scoring.factors import Factors
from tests.queries.models import (
    build_model,
    compute_all_cosines,
    compute_all_scores,
    make_random_model,
    to_dense,
)
from tests.simulated_gpu import use_device

NAN = np.nan


def assert_top_k(frame, query_column, query_ids, item_ids, scores, allowed, n):
    """Compare with a full sort. Either of two tied items may be listed."""
    item_rows = {name: row for row, name in enumerate(item_ids.to_pylist())}
    rows_by_query = dict(list(frame.groupby(query_column)))
    for query, name in enumerate(query_ids.to_pylist()):
        expected = -np.sort(-scores[query, allowed[query]])[:n]
        actual = rows_by_query.get(name, frame[:0])
        rows = [item_rows[item] for item in actual["item"]]
        assert len(set(rows)) == len(rows) and allowed[query, rows].all()
        np.testing.assert_allclose(actual["score"], expected, atol=1e-4)
        np.testing.assert_allclose(scores[query, rows], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("device_name", "min_scores_for_kernel"),
    [("cpu", np.inf), ("cpu", 0), pytest.param("cuda", 0, marks=pytest.mark.gpu)],
)
@settings(max_examples=15, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    num_users=st.integers(2, 70),
    num_items=st.integers(2, 300),
    k=st.sampled_from([1, 3, 17]),
    n=st.sampled_from([1, 2, 10, 99, 500]),
    seed=st.integers(0, 99),
)
def test_top_k_matches_brute_force(
    device_name, min_scores_for_kernel, num_users, num_items, k, n, seed
):
    """Some models have so few distinct weights that most scores tie."""
    rng = np.random.default_rng(seed)
    tied_tables = {
        "item_factors": rng.integers(0, 2, (num_items, k)),
        "item_bias": np.ones(num_items),
    }
    model = make_random_model(
        num_users, num_items, k=k, seed=seed, tables=tied_tables if seed % 2 else None
    )
    with (
        use_device(device_name),
        mock.patch.object(top, "_BLOCK_ENTRIES", 1000),
        mock.patch.object(torch_backend, "_BATCH_SCORES", 5000),
        mock.patch.object(cpu, "_MIN_SCORES_FOR_KERNEL", min_scores_for_kernel),
        mock.patch.multiple(cpu, _BATCH_SCORES=500, _QUERIES_PER_TASK=12),
    ):
        recommended = pd.concat(model.recommend_all(n, min_ratings=1, device=device_name))
        similar = pd.concat(model.similar_all(n, min_ratings=1, device=device_name))
    trained = ~np.isnan(to_dense(model.trained))
    users = trained.any(1)
    items = trained.any(0)
    unrated = ~trained & np.isnan(to_dense(model.held_out["test"])) & np.outer(users, items)
    assert_top_k(
        recommended, "user", model.user_ids, model.item_ids, compute_all_scores(model), unrated, n
    )
    others = np.outer(items, items) & ~np.eye(num_items, dtype=bool)
    assert_top_k(
        similar, "query", model.item_ids, model.item_ids, compute_all_cosines(model), others, n
    )


def test_single_query_matches_the_naturally_sorted_stream():
    model = make_random_model()
    for query_column, single_query, bulk_query in [
        ("user", model.recommend, model.recommend_all),
        ("query", model.similar, model.similar_all),
    ]:
        stream = pd.concat(bulk_query())
        assert stream[query_column].astype(int).is_monotonic_increasing
        name = stream[query_column].iloc[-1]
        part = stream[stream[query_column] == name].reset_index(drop=True)
        pd.testing.assert_frame_equal(single_query(int(name)), part, atol=1e-5)


def test_stream_frame_size_is_bounded(model, monkeypatch):
    monkeypatch.setattr(top, "_BLOCK_ENTRIES", 50)
    assert [len(frame) for frame in model.recommend_all()] == [50] * 5 + [40]


def test_four_items_one_never_trained_give_two_neighbours():
    model = build_model([[5, 4, 3, NAN], [1, 2, NAN, NAN]], items=list("abcd"))
    actual = model.similar("a", 10)
    assert sorted(actual["item"]) == ["b", "c"]
    assert actual["score"].between(-1, 1).all()
    with pytest.raises(UserError, match="d has no training ratings"):
        model.similar("d")


@pytest.fixture
def rare_item_model():
    ratings = np.full((201, 3), NAN)
    ratings[0, 0] = 5
    ratings[:200, 1] = [5, 5, 5, 4, 4] * 40
    ratings[:, 2] = 3
    return build_model(
        ratings,
        users=[f"u{row}" for row in range(201)],
        items=["single", "popular", "filler"],
        tables={"item_bias": [1.5, 1.1, -0.5], "item_factors": np.zeros((3, 4))},
    )


def test_default_minimum_excludes_an_item_with_one_rating(rare_item_model):
    assert rare_item_model.recommend("u200")["item"][0] == "popular"
    assert rare_item_model.recommend("u200", min_ratings=1)["item"][0] == "single"


def test_default_minimum_never_empties_recommendations(rare_item_model):
    assert rare_item_model.recommend("u1")["item"].tolist() == ["single"]
    assert rare_item_model.recommend("u1", min_ratings=2).empty
    assert rare_item_model.recommend("u0").empty  # who has rated everything


def test_only_overrides_the_default_minimum(rare_item_model):
    actual = rare_item_model.recommend("u200", only=["single", "popular"])
    assert actual["item"].tolist() == ["single", "popular"]


def test_a_configured_minimum_is_the_default(rare_item_model):
    assert rare_item_model.neighbor_selector.default_minimum == 20
    assert replace(rare_item_model, min_ratings=0).recommend("u200")["item"][0] == "single"


def test_only_and_exclude_take_ids_titles_and_files(model, tmp_path, caplog):
    (tmp_path / "only.txt").write_text("11\nThe Matrix\nStar Wars (1977)\n12\nabsent\n")
    actual = model.similar(20, only=tmp_path / "only.txt", exclude=[12.0, "star wars", "Matr"])
    assert sorted(actual["item"]) == ["11", "2"]
    assert "absent" in caplog.text and "Matr" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "whole number"),
        ({"n": 2.5}, "whole number"),
        ({"min_ratings": -1}, "whole number"),
        ({"min_ratings": 1000}, "Lower the minimum"),
        ({"only": []}, "No item is left"),
    ],
)
def test_invalid_options_are_rejected_before_the_stream_starts(model, options, message):
    with pytest.raises(UserError, match=message):
        model.recommend_all(**options)


@pytest.mark.parametrize("user", ["0", "unknown"])
def test_unknown_user_error_suggests_ratings(model, user):
    with pytest.raises(UserError, match="ratings="):
        model.recommend(user)


def test_queries_do_not_change_global_state(model, monkeypatch):
    def fail_on_call(*_):
        raise AssertionError

    monkeypatch.setattr(cpu, "_MIN_SCORES_FOR_KERNEL", 0)
    for setter in ["torch.set_num_threads", "numba.set_num_threads", "pyarrow.set_cpu_count"]:
        monkeypatch.setattr(setter, fail_on_call)
    monkeypatch.setattr("threadpoolctl.ThreadpoolController.limit", fail_on_call)
    state = torch.get_rng_state()
    test = pd.DataFrame({"user": [1], "item": [2], "rating": [5]})
    model.similar(1), model.predict(1, 1), model.recommend(ratings={1: 5}), model.evaluate(test)
    assert len(pd.concat(model.recommend_all())) and torch.equal(state, torch.get_rng_state())


def test_queries_follow_changes_to_the_module(model, tmp_path):
    model.similar(1), model.recommend(1)
    for convert in (torch.nn.Module.float, torch.nn.Module.double):  # in place, and then a copy
        with torch.no_grad():
            convert(model.module).item_factors.weight[:, 0] *= -3
        factors = model.module.item_factors.weight.detach().numpy()
        np.testing.assert_allclose(model.factors.items, factors, 1e-6)
        model.save(tmp_path, overwrite=True)
        for query in ("similar", "recommend"):
            pd.testing.assert_frame_equal(*(getattr(m, query)(1) for m in (model, load(tmp_path))))


def test_neighbours_follow_a_change_to_one_row_of_the_module():
    model = make_random_model(10, 1000)
    first = model.similar(model.item_ids[1].as_py(), min_ratings=0)
    weights = model.module.item_factors.weight.data
    weights[3] = weights[1]
    second = model.similar(model.item_ids[1].as_py(), min_ratings=0)
    assert first["item"][0] != second["item"][0] == model.item_ids[3].as_py()


@pytest.mark.parametrize("k", [2, 80])
def test_order_is_exact_below_the_quantization_resolution(k):
    rng = np.random.default_rng(0)
    items = (rng.normal(size=k) + 1e-4 * rng.normal(size=(500, k))).astype("f4")
    factors = Factors(rng.normal(size=(12, k)).astype("f4"), items, *[np.zeros(500, "f4")] * 2, 0)
    indices, _ = cpu.COMPILED_CPU.create_search(factors, factors.item_bias, 12)(
        factors.users, 5, []
    )
    exact = factors.users.astype(float) @ items.T
    best = -np.sort(-exact)[:, :5]
    np.testing.assert_allclose(np.take_along_axis(exact, indices, 1), best, atol=5e-7 * k**0.5)
