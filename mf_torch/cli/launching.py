"""Launching a sweep's jobs through Hydra's sweeper and launcher, and their concurrency."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any, Self, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf

from mf_torch import config
from mf_torch.cli.train_command import TrainCommand, get_key
from mf_torch.errors import UserError
from mf_torch.parallel import resources

_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres")


@dataclass(frozen=True)
class LaunchPlan:
    submits: bool  # to a scheduler, from a login node that may lack a GPU and memory
    threads: list[int]  # thread count of each concurrent local job; empty under Slurm
    overrides: list[str]  # configure Hydra's launcher and sweeper for this plan
    assigns_gpus: bool  # one GPU per joblib worker

    @classmethod
    def create(cls, hydra: DictConfig, num_jobs: int, *, needs_gpu: bool, gpu_count: int) -> Self:
        """`gpu_count` is the number of this machine's GPUs, or 0 if the jobs use none."""
        launcher = hydra.launcher
        overrides = []
        is_slurm = launcher["_target_"].endswith("SlurmLauncher")
        if is_slurm and needs_gpu and not _requests_gpu(launcher):
            overrides.append("hydra.launcher.gpus_per_node=1")

        concurrency = min(_get_max_concurrency(launcher), num_jobs)
        if gpu_count and launcher.get("n_jobs", 1) < 0:  # n_jobs has its default value
            concurrency = min(concurrency, gpu_count)
        if "n_jobs" in hydra.sweeper:  # a search launches its trials in batches of this size
            batch = hydra.sweeper.n_jobs if hydra.sweeper.n_jobs > 0 else concurrency
            overrides.append(f"hydra.sweeper.n_jobs={batch}")
            concurrency = min(concurrency, batch)
        if "n_jobs" in launcher:
            overrides.append(f"hydra.launcher.n_jobs={concurrency}")
        # Partition the cores here: a joblib worker sees only its own and would divide them again.
        threads = [
            resources.count_threads(processes=concurrency, index=index)
            for index in range(concurrency)
        ]
        assigns_gpus = "n_jobs" in launcher and min(concurrency, gpu_count) > 1
        submits = "submitit_folder" in launcher
        return cls(submits, [] if is_slurm else threads, overrides, assigns_gpus)


def launch_multirun(
    command: TrainCommand, lines: list[str], task: Callable[[DictConfig], float]
) -> None:
    """Have Hydra's sweeper and launcher call `task` with the config of each job."""
    composed = command.compose(lines, sweep=True)
    composed.hydra.mode = RunMode.MULTIRUN
    callbacks: Any = _Callbacks(
        [instantiate(callback) for callback in composed.hydra.callbacks.values()]
    )
    loader = JobLoader(replace(command))  # without its cached config, since workers get a copy
    callbacks.notify("on_multirun_start", config=composed, config_name=config.PRIMARY)
    sweeper = Plugins.instance().instantiate_sweeper(
        hydra_context=HydraContext(loader, callbacks), task_function=task, config=composed
    )
    sweeper.sweep(_list_unresolved(composed.hydra.overrides.task))
    callbacks.notify("on_multirun_end", config=composed, config_name=config.PRIMARY)


@contextmanager
def report_lost_jobs(resume_command: str) -> Iterator[None]:
    """Convert the launcher's exception for a killed or rejected job to `UserError`."""
    try:
        yield
    except BrokenExecutor as error:
        raise UserError(
            "A job's process was killed, most likely for lack of memory. "
            f"To resume with one job at a time: {resume_command} hydra.launcher.n_jobs=1"
        ) from error
    except RuntimeError as error:
        if 'Could not detect "srun"' in str(error):
            raise UserError("launcher=slurm needs Slurm, and this machine has no srun.") from error
        if not type(error).__module__.startswith("submitit."):  # which may not be installed
            raise
        details = "\n  ".join(str(error).splitlines())
        raise UserError(
            "Slurm refused or terminated a job, which may have exceeded hydra.launcher.mem_gb or "
            f"timeout_min. To resume: {resume_command}\n  {details}"
        ) from error


@dataclass(frozen=True)
class JobLoader(ConfigLoader):
    """Builds each job's config for the sweeper and launcher; delegates other calls to Hydra."""

    command: TrainCommand

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Set a job's values in a copy of the sweep's config, unless they select a config group.

        Hydra would compose each job twice from scratch, which takes longer than a small job.
        """
        hydra = master_config.hydra
        fixed = _list_unresolved(hydra.overrides.task)
        swept = config.parse_overrides([line for line in sweep_overrides if line not in fixed])
        if any(_may_select_config_group(override, hydra) for override in swept):
            job = self.command.compose([*_list_unresolved(hydra.overrides.hydra), *sweep_overrides])
            OmegaConf.copy_cache(master_config, job)  # so that ${now:...} is the sweep's
            return job
        job = copy.deepcopy(master_config)
        for override in swept:
            OmegaConf.update(job, override.key_or_group, override.value())
        job.hydra.overrides.task = list(sweep_overrides)
        return job

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        """List the choices for `glob(*)`, including those of `--config-dir` and pinned presets."""
        choices = config.get_loader().get_group_options(
            group_name, results_filter, config.PRIMARY, self.command.search_path
        )
        pinned_choices = [
            preset.partition("=")[2]
            for preset in self.command.pinned_presets
            if get_key(preset) == group_name
        ]
        return sorted({*choices, *pinned_choices})

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        return config.get_loader().load_configuration(*args, **kwargs)

    def compute_defaults_list(self, *args: Any, **kwargs: Any) -> Any:
        return config.get_loader().compute_defaults_list(*args, **kwargs)

    def get_search_path(self) -> Any:
        return config.get_loader().get_search_path()

    def get_sources(self) -> Any:
        return config.get_loader().get_sources()

    def list_groups(self, parent_name: str) -> list[str]:
        return config.get_loader().list_groups(parent_name)


@dataclass(frozen=True)
class _Callbacks:
    """Passes a launcher's events to the user's `hydra.callbacks`."""

    callbacks: list[Callback]

    def notify(self, event: str, **arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(**arguments)

    on_job_start = partialmethod(notify, "on_job_start")
    on_job_end = partialmethod(notify, "on_job_end")


def _may_select_config_group(override: Override, hydra: DictConfig) -> bool:
    """A `+` may add a config group; without one, only the groups already chosen can change."""
    return (
        override.type != OverrideType.CHANGE or override.get_key_element() in hydra.runtime.choices
    )


def _list_unresolved(lines: ListConfig) -> list[str]:
    return cast(list[str], OmegaConf.to_container(lines, resolve=False))


def _get_max_concurrency(launcher: DictConfig) -> int:
    """Return how many jobs the launcher would run concurrently on this machine."""
    if launcher["_target_"].endswith("LocalLauncher"):
        return resources.count_cores()
    jobs = launcher.get("n_jobs", 1)
    # joblib's -1 is every core.
    return jobs if jobs > 0 else max(1, resources.count_cores() + 1 + jobs)


def _requests_gpu(launcher: DictConfig) -> bool:
    extra_parameters = launcher.get("additional_parameters") or {}
    is_set = any(launcher.get(key) is not None for key in _GPU_KEYS)
    return is_set or any(key.startswith(("gpus", "gres")) for key in extra_parameters)
