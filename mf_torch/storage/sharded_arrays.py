"""Safetensors files that rank 0 writes from all ranks' rows, one chunk in memory at a time."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_torch.io.files import SAFETENSORS_TYPES, save_arrays
from mf_torch.parallel.communicator import Communicator

_CHUNK_BYTES = 2**23


def save_sharded(
    arrays: Mapping[str, NDArray[Any]],
    sharded: Collection[str],
    path: Path | None,
    communicator: Communicator,
    metadata: dict[str, str] | None = None,
) -> None:
    """Write a safetensors file in which the `sharded` arrays are concatenated in rank order.

    `path` is None except on rank 0. The header is built here, because the safetensors library
    writes only arrays that are entirely in memory.
    """
    if communicator.size == 1:
        assert path
        save_arrays(arrays, path, metadata)
        return
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # keeps them aligned
    row_counts = {
        name: int(communicator.sum(len(arrays[name]))) for name in names if name in sharded
    }
    chunks = (
        chunk
        for name in names
        for chunk in communicator.stream(
            _split_chunks(arrays[name]) if name in sharded or communicator.is_main_process else []
        )
    )
    if path is None:
        for _ in chunks:
            pass
        return
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    dtype_names = {np.dtype(dtype): name for name, dtype in SAFETENSORS_TYPES.items()}
    end = 0
    for name in names:
        array = arrays[name]
        shape = [row_counts[name], *array.shape[1:]] if name in row_counts else [*array.shape]
        start = end
        end += int(np.prod(shape)) * array.itemsize
        header[name] = {
            "dtype": dtype_names[array.dtype],
            "shape": shape,
            "data_offsets": [start, end],
        }
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        file.writelines(chunk.tobytes() for chunk in chunks)


def _split_chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    rows = np.atleast_1d(array)
    chunk_rows = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    return (rows[start : start + chunk_rows] for start in range(0, len(rows), chunk_rows))
