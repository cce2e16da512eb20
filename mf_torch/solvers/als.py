"""Alternating least squares."""

import numpy as np
import torch

from mf_torch.fold_in.ridge import RidgeFoldIn
from mf_torch.linalg.least_squares import fit_rows
from mf_torch.solvers.base import Count, Solver
from mf_torch.solvers.bias_tables import use_as_features, wrap_tables
from mf_torch.solvers.objective import Objective
from mf_torch.solvers.problem import Problem


class AlsOptions(Objective):
    steps: Count
    exact_up_to: int


class Als(Solver[AlsOptions]):
    """Fits every user with the items fixed, then every item with the users fixed.

    Both are ridge regressions on the shared objective, which therefore never increases. They are
    solved exactly for small k. Above that, a few conjugate-gradient steps cost less.
    """

    options_type = AlsOptions
    runs_on_cuda = True
    streams_ratings = False

    def __init__(self, options: AlsOptions, problem: Problem, device: torch.device) -> None:
        super().__init__(options, problem, device)
        backend = self.backend
        self.users, self.items = (
            backend.to_device(table.numpy())
            for table in options.initialize_factors(problem, extra_columns=1)
        )
        self.model = wrap_tables(
            torch.as_tensor(self.users), torch.as_tensor(self.items), options.k, problem.mean
        )
        self.by_user, self.by_item = problem.get_matrices(backend)
        self.penalty, self.per_rating = map(backend.to_device, options.compute_penalties(problem))
        units = options.compute_penalty_units(problem)
        self.diagonal = backend.to_device(np.stack([units, np.zeros_like(units)]))

    def run_epoch(self, epoch: int) -> None:
        options = self.options
        steps = None if options.k <= options.exact_up_to else options.steps
        for rows, ratings, fixed_rows in [
            (self.users, self.by_user, self.items),
            (self.items, self.by_item, self.users),
        ]:
            with use_as_features(fixed_rows, options.k, self.problem.mean) as offsets:
                fit_rows(
                    rows,
                    ratings,
                    fixed_rows,
                    offsets,
                    penalty=self.penalty,
                    per_rating=self.per_rating,
                    steps=steps,
                    diagonal=self.diagonal,
                    backend=self.backend,
                )

    def fold_in(self) -> RidgeFoldIn:
        return self.options.prior(self.problem)
