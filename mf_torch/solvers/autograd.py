"""Minibatch training by autograd, of any module with any loss and optimizer.

With its defaults it minimizes the objective of `sgd`, and is the fused kernels' test oracle.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Adagrad, Optimizer
from torch.utils.data import DataLoader

from mf_torch.backends.cpu import CPU
from mf_torch.data.randomness import derive_salt, draw_pairs
from mf_torch.errors import UserError
from mf_torch.fold_in.mean_embedding import MeanEmbeddingFoldIn
from mf_torch.inference.torch_modules import ModuleScorer
from mf_torch.model import MatrixFactorization
from mf_torch.scoring.factors import FoldIn, Scorer
from mf_torch.solvers.autograd_objectives import (
    Loss,
    MeanLossObjective,
    RankingModule,
    SgdObjective,
)
from mf_torch.solvers.base import Count, Positive, Solver
from mf_torch.solvers.grid import Batch
from mf_torch.solvers.ials import create_targets
from mf_torch.solvers.losses import RANKING_LOSSES
from mf_torch.solvers.objective import DescentOptions
from mf_torch.solvers.problem import Problem

ModuleFactory = nn.Module | Callable[[int, int], nn.Module]
OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]

_INITIAL_ACCUMULATOR = 30  # of Adagrad: about the squared gradients of two positives, on cosines
_DEFAULTS_BY_LOSS: dict[str, dict[str, float]] = {
    "mse": {"k": 80, "gamma": 0.05, "lambda": 0.04, "epochs": 20},
    "bpr": {"k": 256, "gamma": 0.2, "lambda": 0.005, "epochs": 30, "negatives": 32},
    "softmax": {
        "k": 256,
        "gamma": 0.1,
        "lambda": 0,
        "epochs": 8,
        "negatives": 1024,
        "temperature": 0.1,
    },
}


class AutogradOptions(DescentOptions):
    loss: Literal["mse", "bpr", "softmax"] = "mse"
    batch_size: Count | None
    shuffle: bool
    negatives: Count | None = None
    temperature: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_loss_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = _DEFAULTS_BY_LOSS.get(str(fields.get("loss")), {})
        return fields | {key: value for key, value in defaults.items() if fields.get(key) is None}

    @property
    def has_ranking_loss(self) -> bool:
        return self.loss != "mse"


@dataclass(frozen=True)
class CustomComponents:
    """The user's module, loss and optimizer. None is the built-in module or loss, or Adagrad."""

    module: ModuleFactory | None = None
    loss: Loss | None = None
    optimizer: OptimizerFactory | None = None
    keeps_learning_rate: bool = False  # the optimizer's `lr` is used instead of gamma


class Autograd(Solver[AutogradOptions]):
    """Trains `objective.module`. That is `model` itself, unless it is a `RankingModule`."""

    options_type = AutogradOptions
    runs_on_cuda = prefers_cuda = True

    objective: SgdObjective | MeanLossObjective

    def __init__(
        self,
        options: AutogradOptions,
        problem: Problem,
        device: torch.device,
        custom: CustomComponents | None = None,
    ) -> None:
        super().__init__(options, problem, device)
        self.resumes = custom is None
        self.custom = custom or CustomComponents()
        self.ranks_rare_items = options.has_ranking_loss
        self.batch_size = _compute_batch_size(options, problem)
        self.model = module = self._build_module().to(device)
        if custom is None and isinstance(module, MatrixFactorization):
            self.objective = SgdObjective(module, options, problem, device)
        else:
            self.objective = MeanLossObjective(
                module,
                options,
                problem,
                loss=self.custom.loss or RANKING_LOSSES.get(options.loss) or mse_loss,
                optimizer=self._build_optimizer(module),
                negative_count=options.negatives or 1,
            )
        if isinstance(module, RankingModule):
            users, items = (table.data.clone() for table in module.parameters())
            self.model = MatrixFactorization.without_biases(users, items, mean=0.0)
        self.loader = self._build_loader()

    @classmethod
    def is_ranking_only(cls, options: AutogradOptions) -> bool:
        return options.has_ranking_loss

    @classmethod
    def count_floats_per_row(cls, options: AutogradOptions) -> int:
        return super().count_floats_per_row(options) * (3 if options.has_ranking_loss else 1)

    @torch.enable_grad()
    def run_epoch(self, epoch: int) -> None:
        module = self.objective.module
        self.objective.start_epoch(epoch)
        module.train()
        with torch.sparse.check_sparse_tensor_invariants(False):
            for batch in self.loader:
                self.objective.train_batch(batch.to(self.device))
        module.eval()
        if isinstance(module, RankingModule):
            assert isinstance(self.model, MatrixFactorization)
            module.copy_factors_to(self.model)

    def get_scorer(self) -> Scorer:
        if self.custom.module is None:
            return super().get_scorer()
        counts = self.problem.ratings.row_counts, self.problem.item_counts
        default_score = 0 if self.options.has_ranking_loss else self.problem.mean
        return ModuleScorer(self.model, *counts, default_score)

    def fold_in(self) -> FoldIn:
        if not isinstance(self.objective.module, RankingModule):
            return self.options.prior(self.problem)
        factors = self.get_factors().to(CPU)
        targets = create_targets(self.problem, None)
        weights = targets.convert_to_weights(self.problem.ratings)
        is_unit = self.options.temperature is not None
        return MeanEmbeddingFoldIn.fit(
            weights, factors.items, factors.users, targets, is_unit=is_unit
        )

    def state_dict(self) -> dict[str, Tensor]:
        state = super().state_dict()
        module = self.objective.module
        if isinstance(module, RankingModule):
            assert isinstance(self.objective, MeanLossObjective)
            for key, table in [("users.weight", module.users), ("items.weight", module.items)]:
                state[f"trained.{key}"] = table.weight.data
                optimizer_state = self.objective.optimizer.state.get(table.weight, {})
                if "sum" in optimizer_state:
                    state[f"adagrad.{key}"] = optimizer_state["sum"]
        return state

    def _build_module(self) -> nn.Module:
        options = self.options
        factory = self.custom.module
        if isinstance(factory, nn.Module):
            return deepcopy(factory)  # so that the folds train separate weights
        if factory is not None:
            module = factory(self.problem.ratings.row_count, self.problem.ratings.column_count)
            if not isinstance(module, nn.Module):
                raise UserError(f"module should make an nn.Module, not {type(module).__name__}.")
            return module
        if options.has_ranking_loss:
            options = options.model_copy(update={"standardize": False})
        padded_tables = options.initialize_factors(self.problem)
        users, items = (table[:, : options.k].clone() for table in padded_tables)
        if options.has_ranking_loss:
            return RankingModule(users, items, options.temperature)
        return MatrixFactorization.without_biases(users, items, self.problem.mean)

    def _build_optimizer(self, module: nn.Module) -> Optimizer:
        """The default is Adagrad, since it adapts to the scale of any module's gradients."""
        if self.custom.optimizer:
            optimizer = self.custom.optimizer(module.parameters())
        elif isinstance(module, RankingModule) and module.temperature:
            # From 0, a row that first occurs as an easy negative would take a full-size step.
            accumulator = _INITIAL_ACCUMULATOR / self.batch_size**2
            optimizer = Adagrad(module.parameters(), initial_accumulator_value=accumulator)
        else:
            optimizer = Adagrad(module.parameters())
        if not self.custom.keeps_learning_rate:
            for group in optimizer.param_groups:
                group["lr"] = self.options.gamma
        return optimizer

    def _build_loader(self) -> DataLoader[Batch]:
        ratings = self.problem.ratings
        if self.options.has_ranking_loss:
            ratings = create_targets(self.problem, None).convert_to_weights(ratings)
        order = np.arange(len(ratings))
        if self.options.shuffle:
            hashes = self.problem.user_hashes, self.problem.item_hashes
            sort_keys = draw_pairs(ratings, *hashes, derive_salt("order", self.options.seed))
            order = sort_keys.argsort(kind="stable")
        columns = ratings.expand_rows(), ratings.indices, ratings.data
        batch = Batch(*(torch.from_numpy(column[order]) for column in columns))
        return batch.move_or_pin(self.device).create_minibatch_loader(self.batch_size)


def _compute_batch_size(options: AutogradOptions, problem: Problem) -> int:
    """By default a batch holds the most-rated row about 8 times, since its steps add up."""
    max_row_count = max(problem.ratings.row_counts.max(), problem.item_counts.max())
    max_size = 1024 if options.loss == "softmax" else 8192  # the scores then fit in the cache
    return options.batch_size or min(8 * problem.rating_count // int(max_row_count), max_size)
