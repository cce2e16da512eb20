import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import Ridge

import mf_torch
from tests.planted import collect_held_out, make_low_rank_ratings
from tests.queries.models import build_model, compute_all_scores, make_random_model, to_dense


def to_frame(matrix, model):
    users, items = np.nonzero(~np.isnan(matrix))
    names = {"user": model.user_ids.take(users), "item": model.item_ids.take(items)}
    return pd.DataFrame(
        {**{k: v.to_pylist() for k, v in names.items()}, "rating": matrix[users, items]}
    )


@pytest.mark.parametrize(("seed", "n", "threshold"), [(0, 10, None), (1, 3, 5), (2, 1, 2)])
def test_metrics_agree_with_scikit_learn(seed, n, threshold, device):
    model = make_random_model(40, 60, seed=seed)
    trained = to_dense(model.trained)
    test = to_dense(model.held_out["test"])
    actual = model.evaluate(
        to_frame(test, model), n, threshold=threshold, min_ratings=1, device=device
    )

    rated = ~np.isnan(test)
    seen = ~np.isnan(trained)
    scores = compute_all_scores(model)
    relevant = test >= (threshold or 4)
    users = relevant.any(1) & seen.any(1)
    ranked = np.where(~seen & seen.any(0), scores, -99)[users]
    relevant = relevant[users]
    is_in_top_k = ranked >= np.sort(ranked)[:, [-n]]
    expected = {
        "rmse": metrics.root_mean_squared_error(test[rated], scores[rated].clip(1, 5)),
        "mae": metrics.mean_absolute_error(test[rated], scores[rated].clip(1, 5)),
        f"precision@{n}": metrics.precision_score(relevant, is_in_top_k, average="samples"),
        f"recall@{n}": metrics.recall_score(relevant, is_in_top_k, average="samples"),
        f"ndcg@{n}": metrics.ndcg_score(relevant, ranked, k=n),
        f"coverage@{n}": is_in_top_k.any(0).sum() / seen.any(0).sum(),
        "ratings": rated.sum(),
        "ranked_users": users.sum(),
        "unknown_users": 1,
        "unknown_items": 1,
        "unknown_ratings": rated[0].sum() + rated[1:, 0].sum(),
        "threshold": threshold or 4,
    }
    assert actual.set_index("metric")["value"].to_dict() == pytest.approx(expected, abs=1e-5)


def test_the_biases_baseline_is_a_ridge_regression(model, device):
    trained, test = (
        to_frame(to_dense(matrix), model) for matrix in (model.trained, model.held_out["test"])
    )
    design = pd.get_dummies(pd.concat([trained, test])[["user", "item"]]).to_numpy(float)
    mean = trained["rating"].mean()
    ridge = Ridge(3, fit_intercept=False).fit(design[: len(trained)], trained["rating"] - mean)
    predictions = (mean + ridge.predict(design[len(trained) :])).clip(1, 5)
    expected = metrics.root_mean_squared_error(test["rating"], predictions)
    assert model.evaluate(test, device=device)["biases_only"][0] == pytest.approx(
        expected, abs=1e-3
    )


def test_popularity_baseline_matches_manual_calculation(device):
    trained = np.where(np.tri(4) > 0, 3, np.nan)  # items a to d have 4, 3, 2 and 1 ratings
    model = build_model(trained, users=[*"uvwx"], items=[*"abcd"], predicts_ratings=False)
    test = pd.DataFrame({"user": ["u", "u"], "item": ["c", "new"], "rating": [5, 4]})
    actual = model.evaluate(test, 2, device=device).set_index("metric")["most_popular"].dropna()
    second_rank_discount = 1 / np.log2(3)  # u is shown b, then c
    assert actual.to_dict() == pytest.approx(
        {
            "precision@2": 0.5,
            "recall@2": 0.5,
            "ndcg@2": second_rank_discount / (1 + second_rank_discount),
            "coverage@2": 0.5,
        }
    )
    assert "rmse" not in model.evaluate(test)["metric"].tolist()


def test_evaluating_training_ratings_logs_a_warning(model, caplog):
    model.evaluate(to_frame(to_dense(model.trained), model))
    assert f"trained on {len(model.trained)} of these {len(model.trained)} pairs" in caplog.text


def test_error_metrics_are_reported_without_rankable_users(model, device):
    unknown_pairs = pd.DataFrame({"user": ["x", "y"], "item": ["p", "q"], "rating": [4.5, 2.5]})
    actual = model.evaluate(unknown_pairs, device=device).set_index("metric")["value"]
    assert actual["rmse"] == 1 and np.isnan(actual["ndcg@10"]) and actual["unknown_users"] == 2


def test_validation_items_are_excluded_from_top_k():
    """If they were ranked, they would count as irrelevant and this NDCG would be lower."""
    frame = make_low_rank_ratings()
    model = mf_torch.train(
        frame[frame.index % 5 > 0], test=frame[::5], validate=True, k=4, ranker="none"
    )
    recommendations = pd.concat(model.recommend_all(80))
    assert (
        not set(map(tuple, recommendations[["user", "item"]].to_numpy()))
        & collect_held_out(model).keys()
    )

    relevant = to_dense(model.held_out["test"]) >= model.scale[0] + 0.75 * np.ptp(model.scale)
    scores = compute_all_scores(model)
    for matrix in (model.trained, model.held_out["valid"]):
        scores[~np.isnan(to_dense(matrix))] = -99
    expected = metrics.ndcg_score(relevant[relevant.any(1)], scores[relevant.any(1)], k=10)
    actual = model.evaluate(frame[::5], min_ratings=1).set_index("metric")["value"]
    assert actual["ndcg@10"] == pytest.approx(expected)
