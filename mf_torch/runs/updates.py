"""The run directory of an update, written to a temporary path and renamed when complete."""

from datetime import datetime
from pathlib import Path

from mf_torch.errors import UserError
from mf_torch.io.files import is_occupied, write_atomically
from mf_torch.io.spreadsheet import write_csv
from mf_torch.recommender import Recommender
from mf_torch.runs.discovery import OUTPUTS
from mf_torch.runs.records import RunRecord
from mf_torch.runs.run_directory import RunDirectory, create_unique_directory

CHANGED = "changed.csv"


def check_output_path(path: Path, source: Path) -> None:
    if is_occupied(path):
        raise UserError(
            f"{path} exists, and an update never replaces anything. Set a new output directory."
        )
    if path.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{path} is inside the run that is updated. Set a directory outside it.")


def write_update(model: Recommender, source: Path, path: Path | None) -> Path:
    if path is None:
        path = create_unique_directory(OUTPUTS / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_update")
        path.rmdir()  # keep only the name: a killed update must not leave an empty directory
    model.metrics["update"]["from"] = str(source.absolute())
    with write_atomically(path.resolve(), may_replace=False) as temporary_path:
        run_directory = RunDirectory(temporary_path)
        RunRecord(settings=model.settings).write(temporary_path)
        run_directory.write_metrics(model.metrics)
        write_csv(model.changed, temporary_path / CHANGED)
        model.save(run_directory.model)
    return path
