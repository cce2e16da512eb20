"""Atomic writes of files and directories."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from mf_torch.errors import UserError

SAFETENSORS_TYPES = {"I64": "<i8", "I32": "<i4", "F32": "<f4", "F64": "<f8"}

_TEMPORARY_PREFIX = ".mf-torch-draft-"


@contextmanager
def write_atomically(path: Path, *, may_replace: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, then rename it to `path`.

    If the write fails, `path` is unchanged. With `may_replace=False`, a directory can replace only
    an empty directory.
    """
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=_TEMPORARY_PREFIX, dir=path.parent
        ) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            yield temporary_path
            _flush(temporary_path)
            (_replace if may_replace else Path.rename)(temporary_path, path)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError from writing `path`, such as a full disk, to a UserError."""
    try:
        yield
    except OSError as error:
        is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
        cause = "a path component is not a directory" if is_blocked else error.strerror or error
        raise UserError(f"Cannot write {path}: {cause}.") from error


def save_arrays(
    arrays: Mapping[str, NDArray[Any]], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write `arrays` to a safetensors file. A failed write raises OSError."""
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    path.touch()
    mode = path.stat().st_mode  # safetensors sets a mode that ignores the umask
    try:
        save_file(contiguous, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def is_occupied(path: Path) -> bool:
    """Return whether `path` exists and is not an empty directory."""
    return path.exists() and not (path.is_dir() and not any(path.iterdir()))


def remove_temporary_files(directory: Path) -> None:
    """Delete what a killed `write_atomically` left in `directory`, which must have no writer."""
    for temporary_directory in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        shutil.rmtree(temporary_directory)


def _flush(temporary_path: Path) -> None:
    """Sync the contents to disk before the rename, so that a power failure cannot lose them."""
    is_directory = temporary_path.is_dir()
    files = filter(Path.is_file, temporary_path.iterdir()) if is_directory else [temporary_path]
    for file in files:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def _replace(temporary_path: Path, path: Path) -> None:
    if not (temporary_path.is_dir() and path.is_dir()):
        temporary_path.replace(path)
        return
    # A rename cannot overwrite a non-empty directory, so move the existing one first.
    backup_path = path.rename(temporary_path.with_name(f"{temporary_path.name}.earlier"))
    try:
        temporary_path.rename(path)
    except BaseException:
        backup_path.rename(path)
        raise
