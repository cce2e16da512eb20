"""A ranking-only solver needs no special code in the training loop."""

import pandas as pd
import pytest
import torch

import mf_torch
from mf_torch.model import MatrixFactorization
from mf_torch.solvers.base import Solver
from mf_torch.solvers.objective import Objective
from tests.planted import read_curve, read_metrics


class Popularity(Solver[Objective]):
    """Ranks by popularity in epoch k and in reverse otherwise. With seed=13 it writes a NaN."""

    options_type = Objective
    predicts_ratings = False

    def __init__(self, options, problem, device):
        super().__init__(options, problem, device)
        shape = problem.ratings.row_count, problem.ratings.column_count
        self.model = MatrixFactorization.without_biases(*(torch.zeros(n, 1) for n in shape), 0)

    def run_epoch(self, epoch):
        sign = 1 if epoch + 1 == self.options.k else -1
        bias = self.model.item_bias.weight.data
        bias[:, 0] = sign * torch.from_numpy(self.problem.item_counts)
        if self.options.seed == 13 and epoch == 1:
            bias[5] = torch.nan

    def fold_in(self):
        return self.options.prior(self.problem)


@pytest.fixture
def train_arguments(working_directory, command):
    (working_directory / "custom/solver").mkdir(parents=True)
    (working_directory / "custom/solver/popularity.yaml").write_text(
        "# @package _global_\ndefaults: [/objective@_global_, _self_]\nepochs: 9\n"
        f"solver: {{_target_: {__name__}.Popularity}}\n"
    )
    return "train", "--config-dir", "custom", "solver=popularity"


def test_ranking_solver_has_learning_curves_and_early_stopping(train_arguments, command):
    command(*train_arguments, "k=2", "patience=3", "hydra.run.dir=run")
    scores = read_metrics("run")
    valid = dict(read_curve("run", "ndcg/valid"))
    assert (scores["epochs"], scores["best_epoch"], scores["test_rmse"]) == (5, 2, None)
    assert scores["valid_ndcg"] == pytest.approx(valid[2]) and valid[2] > 2 * valid[3]
    assert scores["test_ndcg"] == pytest.approx(scores["test_ndcg_of_popular"])
    assert mf_torch.load("run").recommend(1)["ratings"].is_monotonic_decreasing


def test_ranking_solver_sweep_writes_a_leaderboard(train_arguments, command):
    command(*train_arguments, "-m", "k=1,2,3", "epochs=2", "hydra.sweep.dir=sweep")
    leaderboard = pd.read_csv("sweep/leaderboard.csv")
    assert leaderboard["k"][0] == 2 and leaderboard["valid_ndcg"][0] > leaderboard["valid_ndcg"][1]
    assert mf_torch.load("sweep").settings["k"] == 2


@pytest.mark.parametrize("split", ["random", "none"])
def test_ranking_solver_is_checked_for_divergence(train_arguments, command, split):
    assert "diverged in epoch 2" in command.fails(*train_arguments, "seed=13", f"split={split}")
