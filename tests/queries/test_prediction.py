import numpy as np
import pandas as pd
import pytest

from mf_torch import UserError
from mf_torch.backends import cpu
from tests.queries.models import compute_all_scores, get_table


@pytest.fixture(autouse=True, params=["numpy", "kernel"])
def method(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setattr(cpu, "_MIN_FLOATS_FOR_KERNEL", 0)


def test_predictions_are_the_formula_clipped(model):
    expected = compute_all_scores(model).ravel()
    assert expected.max() > 5 and expected.min() < 1
    users, items = np.indices((30, 50)).reshape(2, -1)
    np.testing.assert_allclose(model.predict(users, items), expected.clip(1, 5), atol=1e-5)
    np.testing.assert_allclose(model.predict(users, items, raw=True), expected, atol=1e-5)


def test_equivalent_id_types_give_the_same_prediction(model):
    expected = compute_all_scores(model)[7, 1].clip(1, 5)
    for user, item in [(7, 1), ("7", "1"), (7.0, np.int32(1)), (7, "Star Wars")]:
        assert model.predict(user, item) == pytest.approx(expected)
        assert isinstance(model.predict(user, item), float)


def test_scalar_id_is_broadcast(model):
    expected = compute_all_scores(model)[7, [3, 1]].clip(1, 5)
    np.testing.assert_allclose(model.predict(7, pd.Series(["3", "1"], [5, 9])), expected, atol=1e-5)
    assert model.predict([], []).shape == (0,)
    with pytest.raises(UserError, match="2 users with 3 items"):
        model.predict([1, 2], [1, 2, 3])


def test_unknown_ids_fall_back_on_the_mean_and_the_other_bias(model, caplog):
    pairs = pd.DataFrame({"user": ["unknown", "0", "2", "x"], "item": ["3", "3", "1999", "y"]})
    actual = model.predict(pairs=pairs)
    item_bias = get_table(model, "item_bias")[3, 0]
    user_bias = get_table(model, "user_bias")[2, 0]
    expected = 3.5 + np.array([item_bias, item_bias, user_bias, 0])
    np.testing.assert_allclose(actual["prediction"], expected, atol=1e-6)
    assert actual["known_user"].tolist() == [False, False, True, False]
    assert actual["known_item"].tolist() == [True, True, False, False]
    assert actual[["user", "item"]].to_dict() == pairs.to_dict()
    assert "3 of 4 user ids are unknown" in caplog.text
    assert model.predict(2, 1999) == pytest.approx(expected[2])  # not "The Matrix (1999)"


def test_ranking_model_requires_raw(model):
    model.predicts_ratings = False
    with pytest.raises(UserError, match=r"scores, not ratings.*raw=True"):
        model.predict(1, 1)
    assert model.predict(1, 1, raw=True) == pytest.approx(compute_all_scores(model)[1, 1])


@pytest.mark.parametrize("arguments", [{}, {"user": 1}, {"user": 1, "item": 1, "pairs": "a.csv"}])
def test_predict_takes_a_pair_or_pairs(model, arguments):
    with pytest.raises(UserError, match="Give a user and an item"):
        model.predict(**arguments)


def test_arrays_match_ids_then_whole_titles_and_never_part_of_one(model):
    names = ["Star Wars", "the matrix (1999)", "7", "Reloaded"]
    item_ids = ["1", "2", "7", "absent"]
    expected = [model.predict(7, item) for item in item_ids]
    np.testing.assert_allclose(model.predict([7], names), expected)
    actual = model.predict(pairs=pd.DataFrame({"user": 7, "item": names}))
    assert actual["item"].tolist() == ["1", "2", "7", "Reloaded"]
    np.testing.assert_allclose(actual["prediction"], expected)
    assert model.predict([7], ["7"], title=True)[0] == model.predict(7, "6")
