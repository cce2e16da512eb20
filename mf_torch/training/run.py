"""A run that writes its results to a directory, and can be stopped and resumed."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from mf_torch.data.entities import ENTITY_TYPES
from mf_torch.errors import DivergedError, UserError
from mf_torch.evaluation.metrics import Metric
from mf_torch.inference.torch_modules import ModuleScorer
from mf_torch.io.files import write_atomically
from mf_torch.parallel import threads
from mf_torch.recommender import Recommender
from mf_torch.runs.plots import plot_learning_curve
from mf_torch.runs.records import Json, RunRecord, write_json
from mf_torch.runs.run_directory import RunDirectory, lock_directory
from mf_torch.runs.sweep import SweepDirectory
from mf_torch.storage.model_format import write_model
from mf_torch.training.checkpoint import load_checkpoint, restore_options, save_checkpoint
from mf_torch.training.interrupts import Interrupted, defer_interrupts
from mf_torch.training.job import Job
from mf_torch.training.monitors import select_monitor_types
from mf_torch.training.results import build_basic_metrics, build_recommender
from mf_torch.training.settings import SOLVER_KEYS
from mf_torch.training.tensorboard import TensorBoardWriter
from mf_torch.training.trainer import EpochMetrics, Trainer

ProgressCallback = Callable[[Trainer, Iterator[EpochMetrics]], Iterable[EpochMetrics]]


def run_training(
    trainer: Trainer,
    run_directory: RunDirectory,
    *,
    record: RunRecord | None = None,
    hydra_files: Mapping[str, str] | None = None,
    watch: ProgressCallback | None = None,
    sweep: SweepDirectory | None = None,
) -> Recommender:
    """Train into `run_directory`, resuming from its checkpoints if it has any.

    The main process must hold the directory's lock. Each rank returns the model of its own users.
    `record` has the swept parameters of a job of `sweep`. A Ctrl-C after the last epoch lets the
    run finish; in a sweep it then raises `Interrupted`, so that no other job starts.
    """
    job = trainer.job
    communicator = job.communicator
    record = replace(
        record or RunRecord(),
        resumes=trainer.solvers[0].resumes,
        settings=job.settings.to_config(),
        data=job.inputs.fingerprint,
        threads=threads.get_thread_count(),
    )
    communicator.run_on_main_process(lambda: run_directory.record_start(record, hydra_files or {}))
    load_checkpoint(trainer, run_directory.checkpoint)
    writer = TensorBoardWriter(run_directory.path)
    with _record_failure(trainer, run_directory), defer_interrupts() as stop_requested:
        if communicator.is_main_process:
            writer.start(_collect_hyperparameters(job) | (record.swept_parameters or {}))
        stages = _Stages(run_directory, sweep, writer, watch, stop_requested)
        stages.train(trainer, run_directory.checkpoint)
        if job.settings.ranker and record.resumes:  # a stop in the ranker then repeats no epoch
            save_checkpoint(trainer, run_directory.checkpoint)
        model = build_recommender(trainer, stages.fit_ranker)
        communicator.run_on_main_process(
            lambda: _write_reports(
                model, select_monitor_types(job.settings)[0].metric, run_directory, writer
            )
        )
        if isinstance(model.custom_scorer, ModuleScorer):
            _save_module(model.custom_scorer.module, model, run_directory)
        else:
            write_model(model, run_directory.model, overwrite=False, communicator=communicator)
        communicator.run_on_main_process(run_directory.remove_checkpoints)
    if stop_requested.is_set() and sweep:
        raise Interrupted("Stopped after a job.")
    return model


@dataclass(frozen=True)
class _Stages:
    """Runs the solver's epochs, and then the ranker's."""

    run_directory: RunDirectory
    sweep: SweepDirectory | None
    writer: TensorBoardWriter
    watch: ProgressCallback | None
    stop_requested: threading.Event

    def train(self, trainer: Trainer, checkpoint: Path) -> None:
        communicator = trainer.job.communicator
        epochs = trainer.run_epochs()
        last_save_time = time.monotonic()
        for epoch_metrics in trainer.history if communicator.is_main_process else ():
            self.writer.add_epoch(epoch_metrics)
        watch = self.watch if communicator.is_main_process else None
        for epoch_metrics in watch(trainer, epochs) if watch else epochs:
            is_due = (
                time.monotonic() - last_save_time >= trainer.job.settings.run.checkpoint_seconds
            )
            stop_count, due_count = communicator.sum(
                [int(self.stop_requested.is_set()), int(is_due)]
            )
            if (stop_count or due_count) and trainer.solvers[0].resumes:
                save_checkpoint(trainer, checkpoint)
                last_save_time = time.monotonic()
            if communicator.is_main_process:
                self.writer.add_epoch(epoch_metrics)
            if stop_count:
                prefix = "the ranker's " * trainer.job.is_ranker
                raise Interrupted(f"Stopped after {prefix}epoch {epoch_metrics['epoch']}.")

    def fit_ranker(self, job: Job) -> Trainer:
        """Fit the ranker. In a sweep, jobs with the same ranker share it as a checkpoint."""
        checkpoint = self.run_directory.ranker_checkpoint
        if self.sweep:
            run = job.settings.run
            fold_count = len(job.inputs.fold_problems)
            cache_key = (
                job.inputs.fingerprint,
                job.settings.options,
                run.split,
                run.min_ratings,
                fold_count,
            )
            checkpoint = self.sweep.get_ranker_checkpoint(repr(cache_key))
        with lock_directory(checkpoint.parent, wait=True) if self.sweep else nullcontext():
            trainer = Trainer(restore_options(job, checkpoint))
            load_checkpoint(trainer, checkpoint)
            restored_epoch_count = len(trainer.history)
            self.train(trainer, checkpoint)
            if self.sweep and len(trainer.history) > restored_epoch_count:
                save_checkpoint(trainer, checkpoint)
        return trainer


def _write_reports(
    model: Recommender, metric: Metric, run_directory: RunDirectory, writer: TensorBoardWriter
) -> None:
    writer.add_final(model.metrics)
    plot_learning_curve(model.history, metric, run_directory.learning_curve)
    run_directory.write_metrics(model.metrics)
    if not model.custom_scorer:
        writer.add_embeddings(model)


def _save_module(module: nn.Module, model: Recommender, run_directory: RunDirectory) -> None:
    write_json(
        run_directory.module_ids,
        {f"{entity_type}s": model.get_ids(entity_type).to_pylist() for entity_type in ENTITY_TYPES},
    )
    with (
        write_atomically(run_directory.module) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        torch.save(module.state_dict(), file)


@contextmanager
def _record_failure(trainer: Trainer, run_directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if trainer.job.communicator.is_main_process:
            diverged = isinstance(error, DivergedError)
            status = "diverged" if diverged else "failed"
            metrics = build_basic_metrics(status, trainer.job, len(trainer.history) + diverged)
            with suppress(UserError):  # the original error may be a failed write
                run_directory.write_metrics(metrics | {"error": str(error)})
            if diverged:
                run_directory.remove_checkpoints()
        raise


def _collect_hyperparameters(job: Job) -> Json:
    config = job.settings.to_config()
    return {"solver": job.settings.solver_name} | {key: config[key] for key in SOLVER_KEYS}
