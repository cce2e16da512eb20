"""A model directory's manifest of block checksums, so that any byte range can be verified alone."""

import json
import math
import zlib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mf_torch import __version__
from mf_torch.errors import UserError
from mf_torch.io.files import SAFETENSORS_TYPES
from mf_torch.parallel import threads

MANIFEST = "model.json"
FORMAT_VERSION = 2
BLOCK_BYTES = 1 << 20  # each has a checksum; part of the stored format


class DamagedError(UserError):
    """Raised when a file of a saved model is missing, or differs from the manifest."""

    def __init__(self, path: Path, problem: str = "is damaged") -> None:
        super().__init__(f"{path} {problem}. Copy the model again, or retrain it.")


@dataclass(frozen=True)
class CheckedFile:
    """A file, with its length and the CRC-32 of each of its blocks as they were written."""

    path: Path
    size: int
    crc32: list[int]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Compute the checksums of the file at `path`."""
        size = path.stat().st_size
        step = 16 * BLOCK_BYTES
        checksums = threads.map_parallel(
            lambda offset: _compute_checksums(np.fromfile(path, np.uint8, step, offset=offset)),
            range(0, size, step),
        )
        return cls(path, size, [*chain(*checksums)])

    def check_size(self) -> None:
        if not self.path.is_file():
            raise DamagedError(self.path, "is missing")
        size = self.path.stat().st_size
        if size != self.size:
            problem = "is cut off" if size < self.size else "is damaged"
            raise DamagedError(self.path, f"{problem}: it has {size:,} bytes, not {self.size:,}")

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Return the bytes from `start` to `stop`, verifying each block that they overlap."""
        stop = self.size if stop is None else stop
        blocks = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
        offset = blocks.start * BLOCK_BYTES
        count = min(blocks.stop * BLOCK_BYTES, self.size) - offset
        data = np.fromfile(self.path, np.uint8, count, offset=offset)
        if _compute_checksums(data) != self.crc32[blocks.start : blocks.stop]:
            raise DamagedError(self.path, "is damaged: its checksum does not match")
        return data[start - offset : stop - offset]


class CheckedArrays:
    """A safetensors reader that verifies checksums, which the library's slice reader cannot."""

    def __init__(self, file: CheckedFile) -> None:
        self._file = file
        self._start = 8 + int.from_bytes(file.read(0, 8).data, "little")
        self._header: dict[str, Any] = json.loads(file.read(8, self._start).tobytes())

    def __contains__(self, name: str) -> bool:
        return name in self._header

    def read(self, name: str, row_ranges: list[range] | None = None) -> NDArray[Any]:
        """Return the array `name`, or only its `row_ranges`, concatenated."""
        entry = self._header[name]
        dtype = np.dtype(SAFETENSORS_TYPES[entry["dtype"]])
        shape = entry["shape"]
        start, stop = (self._start + offset for offset in entry["data_offsets"])
        if row_ranges is None:
            return self._file.read(start, stop).view(dtype).reshape(shape)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        parts = [
            self._file.read(start + rows.start * row_bytes, start + rows.stop * row_bytes)
            for rows in row_ranges
        ]
        return np.concatenate([np.empty(0, np.uint8), *parts]).view(dtype).reshape(-1, *shape[1:])


def _compute_checksums(data: NDArray[np.uint8]) -> list[int]:
    return threads.map_parallel(
        lambda offset: zlib.crc32(data[offset : offset + BLOCK_BYTES].data),
        range(0, len(data), BLOCK_BYTES),
        work=len(data) // 32,
    )


def write_manifest(directory: Path) -> None:
    """Write the size and checksums of every file in `directory` to its manifest."""
    files = [CheckedFile.from_path(path) for path in sorted(directory.iterdir())]
    manifest = {
        "format": "mf-torch",
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "files": {file.path.name: {"size": file.size, "crc32": file.crc32} for file in files},
    }
    (directory / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def read_manifest(directory: Path) -> dict[str, CheckedFile]:
    """Return the files that the manifest in `directory` lists, by name."""
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
        if version <= FORMAT_VERSION:  # a later format may list its files in another way
            entries = manifest["files"].items()
            return {name: CheckedFile(directory / name, **entry) for name, entry in entries}
    except FileNotFoundError:
        raise DamagedError(path, "is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedError(path) from error
    raise UserError(
        f"{directory} has format version {version}, and mf-torch {__version__} reads up to version "
        f"{FORMAT_VERSION}. Upgrade mf-torch to open it."
    )
