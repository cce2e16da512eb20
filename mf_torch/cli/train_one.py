"""One run of `mf-torch train`, new or resumed, in one process or in each of torchrun's."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack

import torch

from mf_torch import config
from mf_torch.cli.report import print_run_summary, show_epochs
from mf_torch.cli.train_command import TrainCommand, get_value
from mf_torch.errors import UserError
from mf_torch.parallel.communicator import Communicator
from mf_torch.parallel.distributed import join_process_group
from mf_torch.runs.records import OTHER_DATA, RunRecord
from mf_torch.runs.run_directory import (
    RunDirectory,
    claim_directory,
    create_unique_directory,
    format_resume_command,
    lock_directory,
)
from mf_torch.training.interrupts import Interrupted
from mf_torch.training.job import Job, choose_thread_count, use_threads
from mf_torch.training.run import run_training
from mf_torch.training.settings import INCIDENTAL_KEYS
from mf_torch.training.trainer import Trainer
from mf_torch.training.validation import validate

logger = logging.getLogger(__name__)


def train_one(command: TrainCommand) -> None:
    with join_process_group() as communicator, ExitStack() as stack:
        if not communicator.is_main_process:
            logging.getLogger("mf_torch").setLevel(logging.ERROR)
        if command.resumes:
            _resume_run(command, RunDirectory(command.resumes), communicator, stack)
        else:
            _start_run(command, communicator, stack)


def _start_run(command: TrainCommand, communicator: Communicator, stack: ExitStack) -> None:
    settings = validate(config.resolve_config(command.composed), strict_keys=command.keys)
    path, is_timestamped = command.get_output_directory("run")
    if not is_timestamped:
        # Fail before loading the data.
        communicator.run_on_main_process(RunDirectory(path).check_unused)
    stack.enter_context(use_threads(choose_thread_count(settings)))
    job = Job.prepare(settings, communicator)
    logger.info(job.inputs.description)
    trainer = Trainer(job)  # may run out of memory, so it precedes directory creation
    run_directory = communicator.run_on_main_process(
        lambda: stack.enter_context(
            claim_directory(create_unique_directory(path) if is_timestamped else path)
        )
    )
    hydra_files = config.build_hydra_files(
        config.resolve_config(command.composed), command.composed.hydra
    )
    _run_training(trainer, run_directory, RunRecord(), hydra_files)


def _resume_run(
    command: TrainCommand, run_directory: RunDirectory, communicator: Communicator, stack: ExitStack
) -> None:
    changes = {override.key_or_group: get_value(override) for override in command.overrides}
    del changes["resume"]
    if immutable_keys := [key for key in changes if key not in INCIDENTAL_KEYS]:
        raise UserError(
            f"A resumed run keeps its stored settings, so leave {immutable_keys[0]} out. "
            f"Only these may change: {', '.join(INCIDENTAL_KEYS)}."
        )

    def reopen_run() -> RunRecord | None:
        if not ((record := run_directory.read_record()) and record.settings):
            raise UserError(f"There is no run to resume in {run_directory.path}.")
        record.check_resumes(run_directory.path)
        stack.enter_context(lock_directory(run_directory.path))
        return None if run_directory.is_finished else record

    if (record := communicator.run_on_main_process(reopen_run)) is None:
        logger.info(f"The run in {run_directory.path} has already finished.")
        return
    settings = config.from_record(record, changes)
    stack.enter_context(use_threads(choose_thread_count(settings)))
    job = Job.prepare(settings, communicator)
    if job.inputs.fingerprint != record.data:
        raise UserError(
            f"The run in {run_directory.path} cannot resume: {OTHER_DATA}. "
            "Resume it with the data and the version that began it, or start a new run."
        )
    logger.info(job.inputs.description)
    _run_training(
        Trainer(job),
        run_directory,
        RunRecord(swept_parameters=record.swept_parameters, overrides=record.overrides),
        {},
    )


def _run_training(
    trainer: Trainer,
    run_directory: RunDirectory,
    record: RunRecord,
    hydra_files: Mapping[str, str],
) -> None:
    try:
        model = run_training(
            trainer, run_directory, record=record, hydra_files=hydra_files, watch=show_epochs
        )
    except Interrupted as stop:
        logger.warning(f"{stop} To resume: {format_resume_command(run_directory.path)}")
        raise
    except torch.OutOfMemoryError:
        command = f"{format_resume_command(run_directory.path)} device=cpu"
        logger.warning(f"The last checkpoint, if any, is kept. To resume on the CPU: {command}")
        raise
    if trainer.job.communicator.is_main_process:
        print_run_summary(model, run_directory.path)
