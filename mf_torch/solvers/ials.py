"""Implicit ALS, for ranking (Hu, Koren and Volinsky 2008, in the form of Rendle et al. 2021).

With n the events of a row and N the rows of the other side, it minimises

    Σ over events c (t − p·q)²  +  w Σ over all pairs (p·q)²  +  Σ over rows lambda (n + w N) ‖row‖²

The target t is 1 for an event; `Targets` has it for a rating, and for an old event. The weight c is
(m / n_item) ^ popularity_discount, where m is the event-weighted median item count.
A row that has features is regularized towards their prediction, and not towards 0.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from mf_torch.arrays import Floats, Hashes, Integers
from mf_torch.backends.dense import allocate_padded, limit_blas_threads
from mf_torch.backends.torch import get_backend
from mf_torch.data.randomness import derive_salt, draw_rows
from mf_torch.data.times import DAY
from mf_torch.fold_in.ials import IalsFoldIn
from mf_torch.fold_in.targets import Targets
from mf_torch.kernels.numba.vectors import pad_length
from mf_torch.linalg.ials import IalsFactorState, IalsObjective, compute_item_weights
from mf_torch.model import MatrixFactorization
from mf_torch.scoring.factors import Factors
from mf_torch.solvers.base import MAX_K, Count, IterativeOptions, Positive, Solver
from mf_torch.solvers.ials_defaults import INITIAL_K, IalsHyperparameters, choose_hyperparameters
from mf_torch.solvers.problem import Problem

_EPOCHS_WITHOUT_FEATURES = 3  # until the factors are accurate enough to regress on features


class IalsOptions(IterativeOptions):
    """Whichever of k, lambda and the weight are None are derived from the data."""

    k: Annotated[int, Field(ge=1, le=MAX_K)] | None = None  # type: ignore[assignment]
    lambda_: Positive | None = Field(None, alias="lambda")
    unseen_weight: Positive | None
    half_life: Positive | None
    popularity_discount: Annotated[float, Field(ge=0, le=1)]
    steps: Count

    @property
    def needs_times(self) -> bool:
        return self.half_life is not None


class Ials(Solver[IalsOptions]):
    """Fits every item with the users fixed, then every user, by conjugate gradients."""

    options_type = IalsOptions
    predicts_ratings = False
    runs_on_cuda = True
    streams_ratings = False
    runs_distributed = True
    per_user_state = ("user_factors.weight", "user_bias.weight")
    ranks_rare_items = True

    def __init__(self, options: IalsOptions, problem: Problem, device: torch.device) -> None:
        super().__init__(options, problem, device)
        assert options.k and options.lambda_ and options.unseen_weight, "call resolve_options first"
        self.k = options.k
        self.objective = IalsObjective(options.k, options.lambda_, options.unseen_weight)
        ratings = problem.ratings
        self.targets = create_targets(problem, options.half_life)
        backend = self.backend
        self.by_user = backend.to_matrix(
            replace(ratings, data=self.targets.compute_targets(ratings), times=None)
        )
        self.by_item = backend.transpose(self.by_user)
        self.users = IalsFactorState(
            backend.to_device(
                self._initialize_factors("users", problem.user_hashes, ratings.row_counts)
            ),
            ratings.row_counts,
            backend.fill_array(ratings.row_count, 1),
            problem.user_features,
            problem.communicator,
            backend,
        )
        self.items = IalsFactorState(
            backend.to_device(
                self._initialize_factors("items", problem.item_hashes, problem.item_counts)
            ),
            problem.item_counts,
            backend.to_device(
                compute_item_weights(problem.item_counts, options.popularity_discount)
            ),
            problem.item_features,
            backend=backend,
        )
        feedback_weights = self.targets.compute_negative_feedback_weights(ratings)
        self.negative_feedback_users = backend.to_device(np.flatnonzero(feedback_weights))
        self.negative_feedback_weights = backend.to_device(
            feedback_weights[feedback_weights != 0, None]
        )
        self.penalty = backend.fill_array(self.k, 0)
        self.mean_user_factors = backend.fill_array(self.k, 0)
        users, items = (
            torch.as_tensor(side.table[:, : self.k]) for side in (self.users, self.items)
        )
        self.model = MatrixFactorization.without_biases(users, items, mean=0.0)

    @classmethod
    def resolve_options(
        cls, options: IalsOptions, problem: Problem, device: torch.device
    ) -> IalsOptions:
        def apply_hyperparameters(hyperparameters: IalsHyperparameters) -> IalsOptions:
            return options.model_copy(update=hyperparameters._asdict())

        def fit_factors(subproblem: Problem, hyperparameters: IalsHyperparameters) -> Factors:
            # A model without features is faster to fit.
            featureless = replace(subproblem, user_features=None, item_features=None)
            solver = cls(apply_hyperparameters(hyperparameters), featureless, device)
            for epoch in range(options.epochs):
                solver.run_epoch(epoch)
            return solver.get_factors()

        if options not in problem.resolved_options:
            explicit_values = options.k, options.lambda_, options.unseen_weight
            rms_time_decay = create_targets(problem, options.half_life).compute_rms_time_decay(
                problem.ratings, problem.communicator
            )
            hyperparameters = choose_hyperparameters(
                problem,
                *explicit_values,
                rms_time_decay=rms_time_decay,
                epochs=options.epochs,
                fit=fit_factors,
                backend=get_backend(device),
            )
            problem.resolved_options[options] = apply_hyperparameters(hyperparameters)
        return problem.resolved_options[options]

    @classmethod
    def count_floats_per_row(cls, options: IalsOptions) -> int:
        return pad_length(options.k or INITIAL_K)

    def run_epoch(self, epoch: int) -> None:
        """Update the users last, so that each equals the fold-in of the same events."""
        users = self.users.table[:, : self.k]
        users[self.negative_feedback_users] -= (
            self.negative_feedback_weights * self.mean_user_factors
        )
        run_half_epoch = partial(
            self.objective.run_half_epoch,
            steps=self.options.steps,
            with_features=epoch >= _EPOCHS_WITHOUT_FEATURES,
        )
        with limit_blas_threads():
            if epoch == 0:
                run_half_epoch(self.users, self.items, self.by_user)
            run_half_epoch(self.items, self.users, self.by_item)
            _, self.penalty[:] = run_half_epoch(self.users, self.items, self.by_user)
        factor_sum = self.problem.communicator.all_reduce(
            users.sum(0, dtype=self.backend.xp.float64)
        )
        self.mean_user_factors[:] = factor_sum / self.users.trained_count
        users[self.negative_feedback_users] += (
            self.negative_feedback_weights * self.mean_user_factors
        )

    def fold_in(self) -> IalsFoldIn:
        _, lambda_, unseen_weight = self.objective
        return IalsFoldIn(
            np.eye(self.k, dtype=np.float32),
            self.backend.to_host(self.penalty),
            np.array([lambda_, unseen_weight, self.options.popularity_discount]),
            self.backend.to_host(self.items.weights),
            self.backend.to_host(self.mean_user_factors),
            np.array(self.targets, np.float64),
        )

    def get_metrics(self) -> dict[str, Any]:
        return {"ials": dict(zip(("k", "lambda", "unseen_weight"), self.objective, strict=True))}

    def state_dict(self) -> dict[str, Tensor]:
        extra_state = {"penalty": self.penalty, "typical": self.mean_user_factors}
        return super().state_dict() | {
            name: torch.as_tensor(array) for name, array in extra_state.items()
        }

    def _initialize_factors(self, side: str, hashes: Hashes, counts: Integers) -> Floats:
        table = allocate_padded(len(hashes), self.k)
        draw_rows(
            table, self.k, hashes, derive_salt(side, self.options.seed), scale=0.1 / self.k**0.5
        )
        table[counts == 0] = 0
        return table


def create_targets(problem: Problem, half_life: float | None) -> Targets:
    """Return the targets. The lowest rating is a full dislike even if it is near the mean.

    That is the case when few ratings are positive.
    """
    mean = problem.mean
    deviation = problem.deviation
    times = problem.ratings.times
    dislike_scale = min(deviation, max(mean - problem.scale[0], 0)) or deviation
    latest_time = (
        0
        if times is None or not half_life
        else max(problem.communicator.all_gather(times.max(initial=0)))
    )
    return Targets(mean, deviation, dislike_scale, (half_life or np.inf) * DAY, latest_time)
