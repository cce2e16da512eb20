"""The swept keys and their values, validated before any job starts."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from math import prod
from typing import Self

from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig

from mf_torch import config
from mf_torch.cli.launching import JobLoader
from mf_torch.cli.train_command import TrainCommand
from mf_torch.errors import UserError
from mf_torch.training.settings import Settings, flatten

SettingsResolver = Callable[[list[str]], Settings]  # a job's settings, from its swept overrides

_VALIDATED_JOB_COUNT = 8  # a sweep is rejected if this many first jobs are all invalid
_MAX_VALUES_PER_KEY = 4096  # exceeds the number of concurrent jobs on any machine


@dataclass(frozen=True)
class SearchSpace:
    swept: list[Override]
    sweeper: DictConfig

    @classmethod
    def from_command(cls, command: TrainCommand) -> Self:
        """Collect the sweep overrides of the command line and of `hydra.sweeper.params`."""
        sweeper = command.composed.hydra.sweeper
        params = sweeper.get("params") or {}
        lines = [f"{key}={value}" for key, value in params.items() if key not in command.keys]
        cli_overrides = [override for override in command.overrides if override.is_sweep_override()]
        loader = JobLoader(command)  # which lists the choices for glob(*)
        swept = [
            replace(override, config_loader=loader)
            for override in (*config.parse_overrides(lines), *cli_overrides)
        ]
        space = cls(swept, sweeper)
        space._check()
        return space

    @property
    def keys(self) -> list[str]:
        return [override.key_or_group for override in self.swept]

    @property
    def job_count(self) -> int:
        return self.sweeper.get("n_trials") or prod(
            len(_list_choices(override)) for override in self.swept
        )

    def iterate_initial_settings(self, resolve_settings: SettingsResolver) -> Iterator[Settings]:
        """Yield the valid settings among the first few jobs, or raise the first job's error."""
        errors = []
        combinations = list(islice(product(*map(_list_choices, self.swept)), _VALIDATED_JOB_COUNT))
        for combination in combinations:
            try:
                yield resolve_settings(list(combination))
            except UserError as error:
                errors.append(error)
        if len(errors) == len(combinations):
            raise errors[0]

    def build_integer_intervals(self, resolve_settings: SettingsResolver) -> list[str]:
        """Return overrides such as `k=int(interval(4,16))`: Hydra's intervals are of floats."""
        intervals = [override for override in self.swept if override.is_interval_sweep()]
        if not intervals:
            return []
        jobs = [
            flatten(job_settings.to_config())
            for job_settings in self.iterate_initial_settings(resolve_settings)
        ]
        return [
            f"{override.get_key_element()}=int({str(override.input_line).partition('=')[2]})"
            for override in intervals
            if any(type(job.get(override.key_or_group)) is int for job in jobs)
        ]

    def _check(self) -> None:
        direction = self.sweeper.get("direction", "minimize")
        if getattr(direction, "name", direction) != "minimize":  # Optuna's is an enum
            raise UserError(
                "Leave hydra.sweeper.direction out: the search derives the direction "
                "from the metric."
            )
        if self.sweeper.get("n_trials", 1) < 1:
            raise UserError("hydra.sweeper.n_trials should be 1 or more.")
        for override in self.swept:
            if not isinstance(interval := override.value(), IntervalSweep):
                continue
            if self.sweeper["_target_"].endswith("BasicSweeper"):
                raise UserError("An interval has no grid. Add search=optuna, or list the values.")
            start = interval.start or 0
            end = interval.end or 0
            if start > end:
                raise UserError(f"{override.input_line} should give its lower end first.")
            if "log" in interval.tags and start <= 0:
                raise UserError(f"{override.input_line} is logarithmic, so must start above 0.")


def _list_choices(override: Override) -> list[str]:
    """Return an override for each swept value. An interval yields only its start."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    key = override.get_key_element()
    value = override.value()
    if isinstance(value, IntervalSweep):
        return [f"{key}={value.start}"]
    with suppress(ValueError):  # a range with a step of 0
        if values := list(islice(override.sweep_string_iterator(), _MAX_VALUES_PER_KEY)):
            return [f"{key}={choice}" for choice in values]
    raise UserError(f"{override.input_line} has no values.")
