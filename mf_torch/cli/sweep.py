"""`mf-torch train -m`: the checks before Hydra's multirun, and the leaderboard after it."""

import logging
import os
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch

from mf_torch import config
from mf_torch.cli.launching import LaunchPlan, launch_multirun, report_lost_jobs
from mf_torch.cli.report import print_sweep_summary
from mf_torch.cli.search_space import SearchSpace, SettingsResolver
from mf_torch.cli.sweep_job import (
    SHARED,
    JobSettings,
    SweepJob,
    build_mismatch_error,
    check_unchanged,
)
from mf_torch.cli.train_command import FILE_KEYS, TrainCommand, get_key, quote_override
from mf_torch.errors import UserError
from mf_torch.preprocessing.downloads import fetch
from mf_torch.runs.records import SweepRecord
from mf_torch.runs.run_directory import RunDirectory, create_unique_directory, format_resume_command
from mf_torch.runs.sweep import SweepDirectory, TrialResult
from mf_torch.training.devices import uses_gpu
from mf_torch.training.job import Job, choose_thread_count, use_threads
from mf_torch.training.settings import Settings, flatten
from mf_torch.training.sweeping import SweepDriver
from mf_torch.training.validation import GROUPS

logger = logging.getLogger(__name__)

_NOT_FOR_RETRAINING = (
    "split",
    "patience",
    "validate",
    "stop_at",
    "metric",
    "launcher",
    "search",
    "hydra",
)


def run_sweep_command(command: TrainCommand) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("torchrun trains one model. For a sweep, use launcher=joblib or slurm.")
    with chdir(command.directory):
        driver, directory, run_jobs = _prepare_sweep(command)
        record = SweepRecord(
            cli_overrides=command.cli_overrides,
            config_dir=command.config_dir,
            directory=str(Path.cwd()),
            pinned_defaults=command.pinned_defaults,
            pinned_presets=command.pinned_presets,
        )
        table, result = driver.run(directory, record, run_jobs)
    retrain = _build_retrain_command(command, result) if isinstance(result, TrialResult) else []
    print_sweep_summary(directory, table, result, retrain)
    if "ok" not in set(table["status"]):
        raise UserError(
            f"All {len(table)} sweep jobs failed or diverged. See {directory.leaderboard}."
        )


def _prepare_sweep(command: TrainCommand) -> tuple[SweepDriver, SweepDirectory, Callable[[], None]]:
    """Validate `command`. Return the driver, the sweep directory and the job launch function."""
    space = SearchSpace.from_command(command)
    keys = space.keys
    fixed_overrides = [line for line in command.lines if get_key(line) not in keys]
    sweeps_data = any(key.startswith(("data", "split", "experiment")) for key in keys)
    sweeps_solver = any(key in (*config.SOLVER_GROUPS, "ranker") for key in keys)
    explicit_keys = [*command.keys, *keys]
    defaults = {
        key: value for key, value in command.pinned_defaults.items() if key not in explicit_keys
    }
    job_settings = JobSettings(defaults, strict_keys=[] if sweeps_solver else explicit_keys)
    path, is_timestamped = command.get_output_directory("sweep")

    def resolve_settings(lines: list[str]) -> Settings:
        return job_settings(command.compose([*fixed_overrides, *lines]))

    driver = SweepDriver.plan(keys, space.iterate_initial_settings(resolve_settings))
    settings = driver.first_settings
    needs_gpu = settings.run.device == "cuda" or "device" in keys
    gpu_count = torch.cuda.device_count() if needs_gpu or uses_gpu(settings) else 0
    launch = LaunchPlan.create(
        command.composed.hydra, space.job_count, needs_gpu=needs_gpu, gpu_count=gpu_count
    )
    added_overrides = [*space.build_integer_intervals(resolve_settings), *launch.overrides]
    with use_threads(choose_thread_count(settings)):
        if not sweeps_data:
            _find_data(settings, load=not launch.submits)
        if not is_timestamped:
            _check_existing_jobs(
                SweepDirectory(path), keys, resolve_settings, load=not launch.submits
            )
    directory = SweepDirectory(create_unique_directory(path) if is_timestamped else path)

    job = SweepJob(SweepDirectory(directory.path.absolute()), keys, job_settings, launch)
    added_overrides.append(quote_override(f"hydra.sweep.dir={job.sweep.path}", command.directory))
    kept_overrides = [
        line for line in command.lines if get_key(line) not in map(get_key, added_overrides)
    ]
    return (
        driver,
        directory,
        partial(_launch_jobs, command, [*kept_overrides, *added_overrides], job, directory.path),
    )


def _find_data(settings: Settings, *, load: bool) -> None:
    data = settings.run.data
    if load:
        logger.info(Job.prepare(settings, shared=SHARED).inputs.description)
    elif data.path is None and data.url is not None:  # a cluster's nodes are often offline
        fetch(data.name, data.url, str(data.checksum))


def _check_existing_jobs(
    directory: SweepDirectory, keys: list[str], resolve_settings: SettingsResolver, *, load: bool
) -> None:
    """Raise `UserError` unless this command reproduces every job in the sweep directory."""
    if not directory.read_record():
        RunDirectory(directory.path).check_unused()
    for job in directory.list_jobs():
        record = job.read_record()
        if record is None or record.swept_parameters is None:
            raise build_mismatch_error(job, "is a standalone run")
        if list(record.swept_parameters) != keys:
            raise build_mismatch_error(
                job, f"is from a sweep over {', '.join(record.swept_parameters) or 'nothing'}"
            )
        if record.settings:
            check_unchanged(job, record, resolve_settings(record.overrides), load=load)


def _launch_jobs(command: TrainCommand, lines: list[str], job: SweepJob, directory: Path) -> None:
    try:
        with config.translate_hydra_errors(), report_lost_jobs(format_resume_command(directory)):
            launch_multirun(command, lines, job)
    except KeyboardInterrupt:
        logger.warning(f"Stopped. To run the remaining jobs: {format_resume_command(directory)}")
        raise


def _build_retrain_command(command: TrainCommand, best_job: TrialResult) -> list[str]:
    """Return the command that retrains `best_job` on all the data, from the working directory."""
    settings = flatten(config.from_record(best_job.record).to_config())
    defaults = command.pinned_defaults
    texts = [
        *(config.format_override(key, value) for key, value in defaults.items() if key in settings),
        *command.expand_presets(
            [
                text
                for text in command.cli_overrides
                if get_key(text) not in (best_job.record.swept_parameters or {})
            ]
            + best_job.record.overrides
        ),
    ]
    by_key = {get_key(text): text.removeprefix("++") for text in texts}
    if command.directory != Path.cwd():
        by_key |= {
            key: config.format_override(key, settings[key]) for key in FILE_KEYS if key in by_key
        }

    def is_used(key: str, text: str) -> bool:
        """Return False for a key that the best job's solver ignored in a sweep over solvers."""
        ignored = settings.get(key) is None and not (key in settings and text.endswith("=null"))
        # As in data.columns={...}.
        is_node = any(setting_key.startswith(f"{key}.") for setting_key in settings)
        return key in GROUPS or is_node or not ignored

    kept_overrides = [
        text
        for key, text in by_key.items()
        if is_used(key, text) and not key.startswith(_NOT_FOR_RETRAINING)
    ]
    if settings["patience"] and "patience" not in by_key:  # set by a preset; needs a split
        kept_overrides.append("patience=null")
    if (best_epoch := best_job.metrics["best_epoch"]) < (settings["epochs"] or 1):
        # Fewer epochs would change the schedule of gamma.
        kept_overrides.append(f"stop_at={best_epoch}")
    flags = ["--config-dir", command.config_dir] if command.config_dir else []
    return ["mf-torch", "train", *flags, *kept_overrides, "split=none"]
