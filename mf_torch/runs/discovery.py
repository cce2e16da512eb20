"""Locating the model in a directory, and the newest run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mf_torch.errors import UserError
from mf_torch.recommender import Recommender
from mf_torch.runs.records import SweepRecord
from mf_torch.runs.run_directory import RunDirectory, format_resume_command
from mf_torch.runs.sweep import SweepDirectory, TrialResult
from mf_torch.storage.checksums import MANIFEST
from mf_torch.storage.model_format import contains_model, read_model

OUTPUTS = Path("outputs")


def load(folder: str | os.PathLike[str]) -> Recommender:
    """Load a saved model.

    Args:
        folder: A model directory, a run directory, or a sweep directory (loads its best job).

    Returns:
        The model.

    Raises:
        UserError: If `folder` contains no model, or a file of the model is corrupt.

    Example:
        >>> model = mf_torch.train(k=8, epochs=2, folder="outputs/example")
        >>> mf_torch.load("outputs/example").predict(7, 1) == model.predict(7, 1)
        True
    """
    return Recommender(**read_model(find_model(Path(folder).expanduser())))


def find_model(directory: Path) -> Path:
    """Return the model directory for a model, run or sweep (best job) directory."""
    if not directory.is_dir():
        raise UserError(
            f"{directory} is not a directory. Expected a run, sweep or model directory."
        )
    sweep = SweepDirectory(directory)
    run = RunDirectory(directory)
    if sweep.read_record():
        return sweep.find_best_trial().directory.model
    if run.model.is_dir():
        return run.model
    if contains_model(directory):
        return directory
    raise UserError(f"There is no model in {directory}: {_explain_missing_model(run)}")


def find_newest_run(outputs: Path = OUTPUTS) -> Path:
    """Return the run or sweep, at any depth under `outputs`, that finished last."""
    finished = [
        (file.stat().st_mtime_ns, directory) for directory, file in _find_finished_runs(outputs)
    ]
    if not finished:
        raise UserError(
            f"There is no finished run under {outputs}/. "
            "Train one with `mf-torch train`, or name one with --run."
        )
    return max(finished)[1]


def _find_finished_runs(outputs: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each finished run or sweep, with the file that it wrote on finishing."""
    for name, children, files in os.walk(outputs):
        directory = Path(name)
        children[:] = [child for child in children if not child.startswith(".")]  # temporary
        if SweepRecord.FILE in files:
            children.clear()  # a sweep's jobs are never listed as runs
            with suppress(UserError):  # a corrupt sweep must not hide the others
                if _is_successful_sweep(SweepDirectory(directory)):
                    yield directory, directory / SweepRecord.FILE
        elif (manifest := RunDirectory(directory).model / MANIFEST).exists():
            yield directory, manifest


def _is_successful_sweep(sweep: SweepDirectory) -> bool:
    record = sweep.read_record()
    trials = map(TrialResult.read, sweep.list_jobs())
    return bool(record and record.finished) and any(
        trial and trial.status == "ok" for trial in trials
    )


def _explain_missing_model(run: RunDirectory) -> str:
    if (status := run.read_metrics().get("status")) in ("diverged", "failed"):
        return f"its run {status}."
    if run.module.exists():
        return f"it trained a custom module, whose weights are in {run.module.name}."
    if run.read_record():
        return f"its run has not finished. If it was stopped: {format_resume_command(run.path)}"
    return "it is not the directory of a run, a sweep or a saved model."
