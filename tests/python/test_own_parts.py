import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import mf_torch
from mf_torch.inference import torch_modules
from mf_torch.solvers import losses
from tests.planted import (
    assert_same_weights,
    make_clicks,
    make_low_rank_ratings,
    make_ratings_with_attributes,
    read_curve,
)

RATINGS = make_low_rank_ratings()
LOG = make_clicks()


class Pairs(nn.Module):
    def __init__(self, num_users, num_items):
        super().__init__()
        self.users = nn.Embedding(num_users, 4)
        self.items = nn.Embedding(num_items, 4)
        self.offset = nn.Parameter(torch.tensor(3.0))
        self.max_pair_count = 0
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users, items):
        self.max_pair_count = max(self.max_pair_count, len(users))
        return self.offset + (self.users(users) * self.items(items)).sum(-1)


class Matrix(Pairs):
    def score_matrix(self, users, items):
        return self.offset + self.users(users) @ self.items(items).T


def test_the_losses_match_a_calculation_by_hand():
    positives = torch.tensor([2.0, 0])
    negatives = torch.tensor([[1.0, 3], [0, -torch.inf]])
    bpr = [(np.log(1 + np.exp(-1)) + np.log(1 + np.exp(1))) / 2, np.log(2) / 2]
    softmax = [-np.log(np.exp(2) / (np.exp(2) + np.exp(1) + np.exp(3))), np.log(2)]
    np.testing.assert_allclose(losses.bpr(positives, negatives), bpr, 1e-6)
    np.testing.assert_allclose(losses.softmax(positives, negatives), softmax, 1e-6)


@pytest.mark.parametrize("loss", ["bpr", "softmax"])
def test_ranking_loss_model_supports_fold_in_and_updates(loss, tmp_path):
    is_update = (LOG["user"] == 0) | (LOG["item"] == 3)
    options = {"k": 8, "epochs": 10, "solver.negatives": 16}
    mf_torch.train(LOG[~is_update], loss=loss, folder=tmp_path / "run", **options)
    model = mf_torch.load(tmp_path / "run")
    assert model.metrics["test_ndcg"] > 1.5 * model.metrics["test_ndcg_of_popular"]
    updated = model.update(LOG[is_update])
    for results in (model.recommend(ratings=[0, 6, 9]), updated.recommend(0), updated.similar(3)):
        assert set(results["item"][:3].astype(int) % 3) == {0}


def test_fold_in_distinguishes_dislikes_from_likes():
    model = mf_torch.train(
        make_ratings_with_attributes()[0], loss="bpr", k=8, epochs=10, split="none"
    )
    ratings = dict.fromkeys([0, 3, 6, 9], 1.5) | dict.fromkeys([1, 4], 4.5)
    assert set(model.recommend(ratings=ratings, n=5)["item"].astype(int) % 3) == {1}


def test_a_stopped_run_with_a_ranking_loss_resumes_to_the_same_weights(
    working_directory, command, monkeypatch
):
    from mf_torch.solvers.autograd import Autograd

    def interrupt_at_epoch_2(solver, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        run_epoch(solver, epoch)

    LOG.to_csv("log.csv", index=False)
    train = (
        "train",
        "data.path=log.csv",
        "solver=autograd",
        "k=4",
        "epochs=4",
        "checkpoint_seconds=0",
    )
    command(*train, "hydra.run.dir=whole")
    with monkeypatch.context() as patch:
        run_epoch = Autograd.run_epoch
        patch.setattr(Autograd, "run_epoch", interrupt_at_epoch_2)
        command.fails(*train, "hydra.run.dir=stopped")
    command("train", "resume=stopped")
    assert_same_weights("whole", "stopped")


@pytest.mark.parametrize("module", [Pairs, Matrix])
def test_a_module_answers_queries_in_bounded_memory(module, monkeypatch):
    result = mf_torch.train(
        RATINGS, module=module, gamma=0.3, lambda_=0.002, epochs=5, min_ratings=0
    )
    user = result.user_ids.index("7")
    items = torch.arange(len(result.item_ids))
    scores = result.module(torch.full_like(items, user), items).detach().numpy()
    expected = dict(zip(result.item_ids, scores, strict=True))
    for item in RATINGS.query("user == 7")["item"]:
        del expected[str(item)]

    monkeypatch.setattr(torch_modules, "_BATCH_PAIRS", 32)
    result.module.max_pair_count = 0
    actual = result.recommend(7, n=5)
    assert [*actual["item"]] == sorted(expected, key=expected.get, reverse=True)[:5]
    assert result.predict(7, actual["item"], raw=True) == pytest.approx(actual["score"], abs=1e-5)
    assert result.predict("nobody", 1) == pytest.approx(RATINGS["rating"].mean(), abs=0.05)
    assert result.evaluate()["value"][0] == pytest.approx(result.metrics["test_rmse"])
    assert sum(map(len, result.recommend_all(n=2))) == 300 and result.module.max_pair_count <= 32


def test_a_module_ranks_events_the_same_with_or_without_a_score_matrix():
    options = {"epochs": 4, "gamma": 0.3, "solver.negatives": 8}
    pair_metrics, matrix_metrics = (
        mf_torch.train(LOG, module=x, **options).metrics for x in (Pairs, Matrix)
    )
    assert pair_metrics["test_ndcg"] == pytest.approx(matrix_metrics["test_ndcg"], abs=0.01)
    assert pair_metrics["test_ndcg"] > 1.5 * pair_metrics["test_ndcg_of_popular"]
    hinge = mf_torch.RankingLoss(
        lambda positives, negatives: (1 - positives[:, None] + negatives).relu().mean(1)
    )
    hinge_metrics = mf_torch.train(LOG, module=Matrix, loss=hinge, **options).metrics
    assert (
        pair_metrics["test_ndcg"]
        != hinge_metrics["test_ndcg"]
        > 1.5 * hinge_metrics["test_ndcg_of_popular"]
    )


def test_custom_loss_and_optimizer_match_a_plain_pytorch_step():
    initial_module = Pairs(150, 80)
    full_batch = {"solver.batch_size": len(RATINGS), "split": "none", "epochs": 1, "lambda_": 0}
    optimizer = partial(torch.optim.SGD, lr=0.7)
    result = mf_torch.train(
        RATINGS, module=initial_module, loss=nn.L1Loss(), optimizer=optimizer, **full_batch
    )
    users, items = (
        torch.tensor([ids.index(str(name)) for name in RATINGS[side]])
        for side, ids in [("user", result.user_ids), ("item", result.item_ids)]
    )
    nn.L1Loss()(
        initial_module(users, items), torch.tensor(RATINGS["rating"].values).float()
    ).backward()
    optimizer(initial_module.parameters()).step()
    torch.testing.assert_close(result.module.state_dict(), initial_module.state_dict())


def test_the_standard_module_takes_an_optimizer_and_stays_a_recommender():
    adam = partial(torch.optim.Adam, lr=0.05)
    model = mf_torch.train(RATINGS, optimizer=adam, k=4, epochs=10, ranker="none")
    assert isinstance(model, mf_torch.Recommender)
    assert model.metrics["test_rmse"] < 0.5 * model.metrics["test_rmse_of_mean"]


def test_output_directory_contains_curves_and_state_dict(working_directory, command):
    result = mf_torch.train(RATINGS, module=Pairs, epochs=3, folder="run")
    assert [score for _, score in read_curve("run", "rmse/test")] == pytest.approx(
        result.history["test_rmse"]
    )
    torch.testing.assert_close(torch.load("run/state_dict.pt"), result.module.state_dict())
    assert json.loads((working_directory / "run/ids.json").read_text())["items"] == result.item_ids
    with pytest.raises(mf_torch.UserError, match="already holds"):
        mf_torch.train(RATINGS, folder="run")
    assert "Python program" in command.fails("train", "resume=run")
    assert "state_dict.pt" in command.fails("similar", "1", "--run", "run")


def test_non_finite_scores_of_excluded_items_displace_no_candidate():
    module = Matrix(1, 5)
    module.score_matrix = lambda users, items: torch.tensor([[1, torch.nan, 3, torch.inf, 2]])
    scorer = torch_modules.ModuleScorer(module, np.ones(1, int), np.ones(5, int), 0)
    search = scorer.create_search(np.array([0, -np.inf, 0, -np.inf, 0], np.float32), 1)
    items, scores = search(np.zeros(1, np.int32), 2, [])
    assert items.tolist() == [[2, 4]] and scores.tolist() == [[3, 2]]
