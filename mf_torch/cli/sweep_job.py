"""One job of a sweep, called by a Hydra launcher in this process, a worker or a cluster node."""

import math
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mf_torch import config
from mf_torch.cli.launching import LaunchPlan
from mf_torch.cli.terminal import log_to_stderr
from mf_torch.cli.train_command import get_key, get_value
from mf_torch.errors import UserError
from mf_torch.option_formatting import use_interface
from mf_torch.runs.records import OTHER_DATA, Json, RunRecord
from mf_torch.runs.run_directory import RunDirectory
from mf_torch.runs.sweep import SweepDirectory
from mf_torch.training.devices import claim_gpu
from mf_torch.training.job import Job, SharedInputs, choose_thread_count, use_threads
from mf_torch.training.progress import show_bar
from mf_torch.training.settings import INCIDENTAL_KEYS, SOLVER_KEYS, Settings, flatten
from mf_torch.training.sweeping import format_swept_value, run_job
from mf_torch.training.validation import Config, validate

SHARED = SharedInputs()  # cached across the jobs of this process


@dataclass(frozen=True)
class JobSettings:
    """Converts a job's composed config to its settings."""

    defaults: Json  # the sweep's pinned defaults, without the keys that the command sets
    strict_keys: list[str]  # keys that are an error if the job's solver does not accept them

    def resolve_config(self, composed: DictConfig) -> Config:
        return config.apply_defaults(config.resolve_config(composed), self.defaults)

    def __call__(self, composed: DictConfig) -> Settings:
        return validate(
            self.resolve_config(composed) | {"validate": True}, strict_keys=self.strict_keys
        )


@dataclass(frozen=True)
class SweepJob:
    sweep: SweepDirectory
    swept_keys: list[str]
    job_settings: JobSettings
    launch: LaunchPlan

    @log_to_stderr()  # neither is set up in a worker
    @use_interface("train")
    def __call__(self, composed: DictConfig) -> float:
        """Return the loss that a search minimises. An exception or NaN would abort the sweep."""
        hydra = HydraConfig.get()
        lines = [line for line in hydra.overrides.task if get_key(line) in self.swept_keys]
        swept = {
            override.key_or_group: format_swept_value(get_value(override))
            for override in config.parse_overrides(lines)
        }
        job_directory = self.sweep.get_job_directory(swept)
        if (
            self.launch.submits
            and (existing_record := job_directory.read_record())
            and existing_record.settings
        ):
            # The machine that submitted this job did not load the data.
            check_unchanged(job_directory, existing_record, self.job_settings(composed), load=True)
        if self.launch.assigns_gpus:
            claim_gpu(self.sweep.path)
        has_terminal = len(self.launch.threads) == 1 and sys.stderr.isatty()
        with ExitStack() as stack:

            def prepare() -> Job:
                settings = self.job_settings(composed)
                stack.enter_context(
                    use_threads(self._get_thread_count(settings, int(hydra.job.num)))
                )
                return Job.prepare(settings, shared=SHARED)

            outcome = run_job(
                self.sweep,
                RunRecord(swept_parameters=swept, overrides=lines),
                prepare,
                hydra_files=lambda: config.build_hydra_files(
                    self.job_settings.resolve_config(composed), hydra
                ),
                watch=show_bar if has_terminal else None,
            )
        return math.inf if outcome is None else outcome.loss

    def _get_thread_count(self, settings: Settings, job_index: int) -> int:
        if settings.run.threads or not self.launch.threads:
            return choose_thread_count(settings)
        return self.launch.threads[job_index % len(self.launch.threads)]


def check_unchanged(
    job: RunDirectory, record: RunRecord, settings: Settings, *, load: bool
) -> None:
    """Raise `UserError` if `settings`, or with `load` the data, differ from those of `record`."""
    has_other_data = False
    ignored = set(INCIDENTAL_KEYS)
    if settings.solver.get_user_block_count(settings.options) is None:
        ignored.add("solver.blocks")  # its default depends on the device, which may change
    if load:
        prepared = Job.prepare(settings, shared=SHARED)
        settings = prepared.settings
        has_other_data = prepared.inputs.fingerprint != record.data
    current = flatten(settings.to_config())
    recorded = flatten(config.from_record(record).to_config())
    if not load:  # a solver may derive its null options from the data
        solver_keys = [key for key in current if key in SOLVER_KEYS or key.startswith("solver.")]
        ignored |= {key for key in solver_keys if current[key] is None}
        ignored |= {"data.kind"} if current["data.kind"] == "auto" else set()
    changed = [
        key
        for key in current | recorded
        if key not in ignored and current.get(key) != recorded.get(key)
    ]
    if changed:
        differences = " and ".join(
            config.format_override(key, recorded.get(key)) for key in changed[:3]
        )
        raise build_mismatch_error(job, f"was trained with {differences}")
    if has_other_data:
        raise build_mismatch_error(job, f"was trained on other data ({OTHER_DATA})")


def build_mismatch_error(job: RunDirectory, difference: str) -> UserError:
    return UserError(
        f"{job.path.parent} holds another sweep: its job {job.path.name} {difference}. "
        "Set another hydra.sweep.dir."
    )
