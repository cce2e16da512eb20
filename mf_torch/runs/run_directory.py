"""The files of a run directory, and its lock."""

import shlex
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mf_torch.errors import UserError
from mf_torch.io.files import remove_temporary_files, translate_write_errors, write_atomically
from mf_torch.runs.records import Json, RunRecord, SweepRecord, read_metrics, write_json

LEADERBOARD = "leaderboard.csv"
SWEEP_PLOT = "sweep.png"
SEARCH_RESULTS = "optimization_results.yaml"  # Optuna's

_METRICS = "metrics.json"
_CURVE = "learning_curve.png"
_TRACEBACK = "traceback.txt"
_HYDRA = ".hydra"
_MODULE = "state_dict.pt"
_IDS = "ids.json"

_RUN_FILES = (RunRecord.FILE, _METRICS, _CURVE, _HYDRA, _IDS, "events.out.*", "projector*")
_SWEEP_FILES = (SweepRecord.FILE, LEADERBOARD, SWEEP_PLOT, SEARCH_RESULTS, "multirun.yaml")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def module(self) -> Path:
        """The `state_dict` of a custom module, saved instead of a model."""
        return self.path / _MODULE

    @property
    def module_ids(self) -> Path:
        return self.path / _IDS

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def ranker_checkpoint(self) -> Path:
        return self.path / "ranker-checkpoint.safetensors"

    @property
    def learning_curve(self) -> Path:
        return self.path / _CURVE

    @property
    def is_finished(self) -> bool:
        """The model is written last."""
        return self.model.exists() or self.module.exists()

    def read_record(self) -> RunRecord | None:
        return RunRecord.read(self.path)

    def read_metrics(self) -> Json:
        """Return an empty dict if the run has not ended."""
        return read_metrics(self.path / _METRICS)

    def write_metrics(self, metrics: Json) -> None:
        write_json(self.path / _METRICS, metrics)

    def write_traceback(self, error: Exception) -> None:
        with write_atomically(self.path / _TRACEBACK) as temporary_path:
            temporary_path.write_text(
                "".join(traceback.format_exception(error)), "utf-8", "replace"
            )

    def record_start(self, record: RunRecord, hydra_files: Mapping[str, str]) -> None:
        """Record a run that starts or resumes here. `hydra_files` maps file names to text."""
        record.write(self.path)  # first, since it identifies the directory as a run
        self.delete_results()
        with translate_write_errors(self.path):
            remove_temporary_files(self.path)
            for name, text in hydra_files.items():
                (self.path / _HYDRA).mkdir(exist_ok=True)
                (self.path / _HYDRA / name).write_text(text, "utf-8")

    def delete_results(self) -> None:
        """Delete the metrics and traceback of a previous attempt."""
        for name in (_METRICS, _TRACEBACK):
            (self.path / name).unlink(missing_ok=True)

    def remove_checkpoints(self) -> None:
        for checkpoint in (self.checkpoint, self.ranker_checkpoint):
            checkpoint.unlink(missing_ok=True)

    def check_unused(self) -> None:
        """Raise `UserError` if the directory contains files that a new run would overwrite."""
        if self.is_finished:
            raise UserError(
                f"{self.path} already holds a finished run. Set another output directory."
            )
        if SweepRecord.read(self.path):
            raise UserError(f"{self.path} holds a sweep. Set another output directory.")
        if self.checkpoint.exists():
            raise UserError(
                f"{self.path} holds a stopped run. Set another output directory, or resume with: "
                f"{format_resume_command(self.path)}"
            )
        record = self.read_record()
        is_previous_attempt = record and record.settings  # a run that failed or diverged
        for pattern in _SWEEP_FILES + (() if is_previous_attempt else _RUN_FILES):
            for existing_path in self.path.glob(pattern):
                raise UserError(
                    f"Output directory {self.path} already contains {existing_path.name}. "
                    "Set another output directory."
                )


def format_resume_command(directory: Path) -> str:
    return f"mf-torch train resume={shlex.quote(str(directory))}"


@contextmanager
def lock_directory(directory: Path, *, wait: bool = False, name: str = ".lock") -> Iterator[None]:
    """Hold an inter-process lock on `directory`. It is released if the process exits."""
    from filelock import FileLock, Timeout  # it imports asyncio, which a query need not wait for

    with ExitStack() as stack:
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(directory / name, blocking=wait))
            except Timeout as error:
                raise UserError(f"Another run is writing to {directory}.") from error
        yield


@contextmanager
def claim_directory(path: Path) -> Iterator[RunDirectory]:
    """Lock the unused directory `path` for a new run."""
    directory = RunDirectory(path)
    directory.check_unused()  # also before locking, which creates a file in the directory
    with lock_directory(path):
        directory.check_unused()
        yield directory


def create_unique_directory(path: Path) -> Path:
    """Create the directory `path`, with a numeric suffix if that name exists."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            candidate = path.with_name(f"{path.name}-{number}") if number > 1 else path
            try:
                candidate.mkdir()
            except FileExistsError:
                continue
            break
    return candidate
