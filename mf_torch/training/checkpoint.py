"""A `Trainer`'s state in one file, which any number of processes can resume from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mf_torch.errors import UserError
from mf_torch.io.files import write_atomically
from mf_torch.storage.sharded_arrays import save_sharded
from mf_torch.training.job import Job
from mf_torch.training.trainer import Trainer

VERSION = 1


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    communicator = trainer.job.communicator
    arrays = {name: tensor.cpu().numpy() for name, tensor in trainer.state_dict().items()}
    progress = {"version": VERSION, "history": trainer.history, "seconds": trainer.fit_seconds}
    progress["options"] = trainer.job.settings.options.model_dump(mode="json")
    with (
        write_atomically(path) if communicator.is_main_process else nullcontext() as temporary_path
    ):
        sharded_names = [*filter(trainer.is_per_user, arrays)]
        save_sharded(
            arrays, sharded_names, temporary_path, communicator, {"progress": json.dumps(progress)}
        )


def load_checkpoint(trainer: Trainer, path: Path) -> None:
    """Restore `trainer` from `path`, if it exists. Only the main process reads the file."""
    communicator = trainer.job.communicator
    state = trainer.state_dict()

    def read_header() -> tuple[dict[str, Any], list[str]] | None:
        if not path.exists():
            return None
        with _open_checkpoint(path) as (file, progress):
            missing_names = state.keys() - set(file.keys())
            if not all(name.endswith(trainer.solvers[0].later_state) for name in missing_names):
                raise KeyError(missing_names)
            return progress, [name for name in state if name not in missing_names]

    def read_tensor(name: str, row_offsets: list[int], rank: int) -> Tensor:
        with _open_checkpoint(path) as (file, _):
            if not trainer.is_per_user(name):
                return file.get_tensor(name)
            return file.get_slice(name)[row_offsets[rank] : row_offsets[rank + 1]].clone()

    if header := communicator.run_on_main_process(read_header):
        progress, names = header
        trainer.history = progress["history"]
        trainer.fit_seconds = progress["seconds"]
        for name in names:
            row_offsets = [0, *accumulate(communicator.all_gather(sum(state[name].shape[:1])))]
            state[name].copy_(communicator.scatter(partial(read_tensor, name, row_offsets)))


def restore_options(job: Job, path: Path) -> Job:
    """Return `job` with the options stored at `path`, or derive them if it does not exist."""

    def read_options() -> dict[str, Any] | None:
        if not path.exists():
            return None
        with _open_checkpoint(path) as (_, progress):
            return progress["options"]

    if (stored_options := job.communicator.run_on_main_process(read_options)) is None:
        return job.resolve_settings()
    options = job.settings.options.model_validate(stored_options)
    return replace(job, settings=replace(job.settings, options=options))


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            progress = json.loads(file.metadata()["progress"])
            if progress["version"] > VERSION:
                raise UserError(f"{path} is from a newer mf-torch. Upgrade to resume it.")
            yield file, progress
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it to restart this run.") from error
