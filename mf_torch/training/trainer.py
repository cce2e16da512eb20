"""The training loop: run an epoch, evaluate, and check for early stopping."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from itertools import chain
from statistics import fmean
from typing import Any

from torch import Tensor

from mf_torch.errors import UserError
from mf_torch.evaluation.metrics import Metric
from mf_torch.solvers.base import Solver
from mf_torch.training.job import Job
from mf_torch.training.monitors import Monitor, select_monitor_types

logger = logging.getLogger(__name__)

# "epoch", and each set's score or None under `metric.format_key(part)`.
EpochMetrics = dict[str, Any]


class Trainer:
    """Trains the model to save and, under k-fold, one model for each fold in lockstep."""

    def __init__(self, job: Job, make_solver: Callable[..., Solver[Any]] | None = None) -> None:
        job.communicator.run_on_every_rank(job.check_size)
        self.job = job
        start_time = time.perf_counter()
        settings = job.settings
        monitor_types = select_monitor_types(settings)
        if settings.run.device == "cuda" and job.device.type == "cpu":
            logger.warning(
                f"Note: solver={settings.solver_name} runs on the CPU, and its ranker on the GPU."
            )
        self.solvers: list[Solver[Any]] = []  # the saved model's first
        self.monitors: dict[Metric, list[Monitor]] = {
            monitor_type.metric: [] for monitor_type in monitor_types
        }
        for problem, parts in job.inputs.iterate_problems():
            solver_factory = make_solver or settings.solver
            solver = solver_factory(settings.options, job.adapt_problem(problem), job.device)
            self.solvers.append(solver)
            for monitor_type in monitor_types:
                self.monitors[monitor_type.metric].append(monitor_type(job, solver, parts))
        self.metric = monitor_types[-1].metric
        self.history: list[EpochMetrics] = []
        self._recorded_epoch = 0  # the last epoch that the monitors recorded
        self.best_state: dict[str, Tensor] = {}
        if settings.run.patience:
            self.best_state = {
                name: tensor.clone() for name, tensor in self._collect_solver_states().items()
            }
        self.fit_seconds = job.seconds + time.perf_counter() - start_time

    def run_epochs(self) -> Iterator[EpochMetrics]:
        """Run the remaining epochs, and yield the metrics of each."""
        curves = {
            metric.format_key(part): [
                (monitor, monitor.sample_part(part, for_curve=True))
                for monitor in self.select_monitors(metric, part)
            ]
            for metric, (final_monitor, *_) in self.monitors.items()
            for part in final_monitor.curves
        }
        while not self._is_done():
            start_time = time.perf_counter()
            epoch_metrics = EpochMetrics(epoch=len(self.history) + 1)
            for solver in self.solvers:
                solver.run_epoch(epoch_metrics["epoch"] - 1)
            self._record_epoch(epoch_metrics["epoch"])
            for key, samples in curves.items():
                epoch_metrics[key] = average_scores(
                    [
                        monitor.evaluate(sample).measure(monitor.metric)
                        for monitor, sample in samples
                    ]
                )
            self.history.append(epoch_metrics)
            if self.best_state and self.best_epoch == epoch_metrics["epoch"]:
                _copy_state(self._collect_solver_states(), self.best_state)
            self.fit_seconds += time.perf_counter() - start_time
            yield epoch_metrics
        if self.best_state:
            _copy_state(self.best_state, self._collect_solver_states())
        if self.best_epoch != self._recorded_epoch:  # an earlier epoch's weights, or a checkpoint's
            self._record_epoch(self.best_epoch)

    @property
    def best_epoch(self) -> int:
        """The saved epoch: the best on the validation set if `patience` is set, else the last."""
        if not self.job.settings.run.patience:
            return len(self.history)
        scores = [epoch_metrics[self.metric.format_key("valid")] for epoch_metrics in self.history]
        if None in scores:
            raise UserError(
                f"patience needs a validation {self.metric.title}, and this run has none."
            )
        return 1 + scores.index(min(scores, key=self.metric.to_loss))

    def select_monitors(self, metric: Metric, part: str, *, in_folds: bool = True) -> list[Monitor]:
        """Return the monitors to average for the set `part`: the folds', if they have it."""
        final_monitor, *fold_monitors = self.monitors[metric]
        matching_monitors = [
            monitor for monitor in fold_monitors if in_folds and part in monitor.parts
        ]
        return matching_monitors or [final_monitor] * (part in final_monitor.parts)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors, not copies: resuming writes into them."""
        return self._collect_solver_states() | {
            f"best/{name}": tensor for name, tensor in self.best_state.items()
        }

    def is_per_user(self, name: str) -> bool:
        """Return whether the state tensor `name` has a row for each of this process's users."""
        return name.rpartition("/")[2] in self.solvers[0].per_user_state

    def _record_epoch(self, epoch: int) -> None:
        self._recorded_epoch = epoch
        settings = self.job.settings
        for monitor in chain(*self.monitors.values()):
            monitor.record_epoch(
                epoch, may_be_final=bool(settings.run.patience) or epoch == settings.epochs
            )

    def _is_done(self) -> bool:
        epoch_count = len(self.history)
        patience = self.job.settings.run.patience
        if patience and epoch_count and epoch_count - self.best_epoch >= patience:
            return True
        return epoch_count >= self.job.settings.epochs

    def _collect_solver_states(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": tensor
            for index, solver in enumerate(self.solvers)
            for name, tensor in solver.state_dict().items()
        }


def average_scores(scores: list[float]) -> float | None:
    """Return the mean of `scores`, or None if it is empty or contains NaN."""
    return fmean(scores) if scores and not any(map(math.isnan, scores)) else None


def _copy_state(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    for name, tensor in target.items():
        tensor.copy_(source[name])
