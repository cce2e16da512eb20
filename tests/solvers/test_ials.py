import numpy as np
import pandas as pd
import pytest
import torch

import mf_torch
from mf_torch.solvers import ials_defaults
from mf_torch.solvers.ials import Ials
from mf_torch.solvers.ials_defaults import estimate_noise_level
from tests.planted import assert_same_weights, index_by_pair, make_clicks, make_low_rank_ratings
from tests.queries.models import to_dense

W = 0.3
LAMBDA = 0.02
FIXED_SETTINGS = {"solver": "ials", "split": "none", "lambda_": LAMBDA, "solver.unseen_weight": W}


def compute_negative_feedback_weights(model):
    """Return clip((mean − max_rating) / deviation, 0, 1) for each user."""
    ratings = to_dense(model.trained)
    below = np.nanmean(ratings) - np.nanmax(ratings, axis=1, keepdims=True)
    return (model.kind == "ratings") * (below / (np.nanstd(ratings) or 1)).clip(0, 1)


def build_objective_terms(model, discount=0.15):
    """Return the targets, the weights and both sides' penalties, as the manual writes them."""
    ratings = to_dense(model.trained)
    seen = ~np.isnan(ratings)
    z = (ratings - np.nanmean(ratings)) / np.nanstd(ratings) if model.kind == "ratings" else 0
    targets = np.where(seen, 1 + np.clip(z, -3, 3) / 2, 0)
    targets -= compute_negative_feedback_weights(model) * targets.clip(0)
    counts = seen.sum(0)
    median = np.sort(counts[seen.nonzero()[1]])[(seen.sum() - 1) // 2]
    weights = seen * (median / counts) ** discount
    users, items = seen.shape
    return targets, weights, LAMBDA * (seen.sum(1) + W * items), LAMBDA * (counts + W * users)


def solve_rows_densely(others, targets, weights, penalties):
    """Solve each row's ridge regression over every pair, densely."""
    return np.array(
        [
            np.linalg.solve(
                (others.T * (c + W)) @ others + penalty * np.eye(others.shape[1]), (c * t) @ others
            )
            for t, c, penalty in zip(targets, weights, penalties, strict=True)
        ]
    )


@pytest.mark.parametrize("k", [3, 20])
@pytest.mark.parametrize(
    "frame", [make_low_rank_ratings(40, 30), make_clicks(40, 30)], ids=["ratings", "events"]
)
def test_ials_converges_to_a_fixed_point_of_the_dense_solution(frame, k):
    model = mf_torch.train(frame, k=k, epochs=150, **FIXED_SETTINGS)
    p = model.factors.users.astype(float)
    q = model.factors.items.astype(float)
    feedback = compute_negative_feedback_weights(model)
    p -= feedback * p.mean(axis=0) / (1 + feedback.mean())  # the mean user
    targets, weights, user_penalties, item_penalties = build_objective_terms(model)
    np.testing.assert_allclose(
        p, solve_rows_densely(q, targets, weights, user_penalties), atol=2e-3
    )
    np.testing.assert_allclose(
        q, solve_rows_densely(p, targets.T, weights.T, item_penalties), atol=2e-3
    )
    assert np.abs(p @ q.T).max() > 0.3


def test_the_objective_decreases_every_epoch(device):
    values = []
    for epochs in range(1, 6):
        model = mf_torch.train(make_clicks(), k=16, epochs=epochs, device=device, **FIXED_SETTINGS)
        p = model.factors.users.astype(float)
        q = model.factors.items.astype(float)
        targets, weights, user_penalties, item_penalties = build_objective_terms(model)
        loss = (weights * (targets - p @ q.T) ** 2).sum() + W * ((p @ q.T) ** 2).sum()
        values.append(loss + user_penalties @ (p**2).sum(1) + item_penalties @ (q**2).sum(1))
    assert (np.diff(values) < 0).all()


@pytest.mark.parametrize("k", [4, 32], ids=["more events than k", "fewer"])
def test_fold_in_matches_the_dense_solution(k, device):
    model = mf_torch.train(make_low_rank_ratings(40, 30), k=k, device=device, **FIXED_SETTINGS)
    targets, weights, penalties, _ = build_objective_terms(model)
    expected = solve_rows_densely(model.factors.items.astype(float), targets, weights, penalties)[0]
    actual = model.factors.fold_in.fit_user(model.factors, model.trained.select_rows([0]))
    np.testing.assert_allclose(actual, [*expected, 0], atol=1e-4)


def test_ials_finds_the_user_groups_and_beats_popularity():
    model = mf_torch.train(make_clicks())
    assert model.metrics["test_ndcg"] > 2 * model.metrics["test_ndcg_of_popular"]
    recommendations = pd.concat(model.recommend_all(5))[["user", "item"]].astype(int)
    assert (recommendations["user"] % 3 == recommendations["item"] % 3).mean() > 0.9


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_recommendations_are_independent_of_the_rating_unit(factor):
    frames = (
        make_low_rank_ratings(),
        make_low_rank_ratings().assign(rating=lambda frame: frame["rating"] * factor),
    )
    baseline, scaled_model = (mf_torch.train(frame, solver="ials") for frame in frames)
    assert scaled_model.metrics["test_ndcg"] == pytest.approx(
        baseline.metrics["test_ndcg"], abs=1e-4
    )
    pd.testing.assert_frame_equal(baseline.recommend(3), scaled_model.recommend(3), atol=1e-3)


def test_weights_are_independent_of_event_counts():
    events = make_clicks()
    plays = np.ceil(np.random.default_rng(0).lognormal(1, 3, len(events)))
    assert_same_weights(mf_torch.train(events), mf_torch.train(events.assign(plays=plays)))


def test_held_out_events_change_no_weight_and_no_derived_setting(monkeypatch):
    monkeypatch.setattr(ials_defaults, "_MIN_RANKED_USERS", 1)
    unknown_id_events = make_clicks(seed=2).assign(
        user=lambda f: f["user"] + 500, item=lambda f: f["item"] + 50
    )
    first, second = (
        mf_torch.train(make_clicks(), test=test)
        for test in (make_clicks(seed=1), unknown_id_events)
    )
    assert first.metrics["ials"] == second.metrics["ials"]
    pairs = make_clicks()["user"], make_clicks()["item"]
    np.testing.assert_array_equal(first.predict(*pairs, raw=True), second.predict(*pairs, raw=True))


def test_a_half_life_halves_the_targets_and_counts_from_the_last_training_event():
    events = make_clicks(40, 30).drop_duplicates(["user", "item"])
    events["time"] = 10**9 - 86_400 * np.random.default_rng(0).integers(0, 90, len(events))
    later = events[:9].assign(time=2 * 10**9)
    model = mf_torch.train(
        events, test=later, k=3, epochs=150, **FIXED_SETTINGS, **{"solver.half_life": 30}
    )
    days = (events["time"].max() - events.set_index(["user", "item"])["time"]) / 86_400
    pairs = index_by_pair(model.trained, model.user_ids, model.item_ids)
    targets, weights, penalties, _ = build_objective_terms(model)
    targets[targets > 0] = [0.5 ** (days[int(user), int(item)] / 30) for user, item in pairs]
    expected = solve_rows_densely(model.factors.items.astype(float), targets, weights, penalties)
    np.testing.assert_allclose(model.factors.users, expected, atol=2e-3)
    with pytest.raises(mf_torch.UserError, match="half_life needs times"):
        mf_torch.train(events.drop(columns="time"), **{"solver.half_life": 30})


def test_the_noise_level_is_near_the_second_singular_value_of_random_events():
    rng = np.random.default_rng(0)
    seen = rng.random((600, 400)) < np.outer(
        rng.uniform(0.1, 0.4, 600), rng.uniform(0.05, 0.4, 400)
    )
    users = seen.sum(1)
    items = seen.sum(0)
    scaled = seen / np.sqrt(np.outer(users + W * 400, items + W * 600))
    second = np.linalg.svd(scaled, compute_uv=False)[1]
    assert estimate_noise_level(users, items, W) == pytest.approx(second, rel=0.1)


@pytest.mark.parametrize("peak", [0.3, 1, 2.5])
def test_the_search_finds_the_best_lambda_and_doubles_k_while_ndcg_improves(peak, monkeypatch):
    formula_lambda = mf_torch.train(make_clicks()).metrics["ials"]["lambda"]

    def score(self, choice):
        return 2 + min(choice.k, 32) / 16 - np.log(choice.lambda_ / (peak * formula_lambda)) ** 2

    monkeypatch.setattr(ials_defaults, "_MIN_RANKED_USERS", 1)
    monkeypatch.setattr(ials_defaults, "INITIAL_K", 8)
    monkeypatch.setattr(ials_defaults._Search, "score", score)
    assert mf_torch.train(make_clicks(), k=8).metrics["ials"]["lambda"] == pytest.approx(
        peak * formula_lambda, 0.1
    )
    assert (
        mf_torch.train(make_clicks(items=300), lambda_=peak * formula_lambda).metrics["ials"]["k"]
        == 32
    )


def test_the_derived_settings_give_the_same_model_as_overrides(working_directory, command):
    out = command("train", "solver=ials", "hydra.run.dir=derived")
    overrides = next(line for line in out.splitlines() if line.startswith("It used")).split()[2:]
    assert len(overrides) == 3
    command("train", "solver=ials", *overrides, "hydra.run.dir=typed")
    assert_same_weights("derived", "typed")
    assert mf_torch.load("derived").settings == mf_torch.load("typed").settings


def test_nan_weights_raise_a_divergence_error(monkeypatch):
    monkeypatch.setattr(Ials, "run_epoch", lambda self, _: self.users.table.fill(torch.nan))
    with pytest.raises(mf_torch.UserError, match="diverged"):
        mf_torch.train(make_clicks())
