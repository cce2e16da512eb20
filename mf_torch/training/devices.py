"""Device selection and memory checks for a run."""

import os
from functools import cache
from itertools import count
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout

from mf_torch.backends.cuda import find_device, get_free_gpu_memory
from mf_torch.backends.torch import estimate_workspace_bytes
from mf_torch.errors import UserError
from mf_torch.option_formatting import format_setting
from mf_torch.parallel import resources
from mf_torch.parallel.communicator import Communicator
from mf_torch.solvers.grid import BYTES_PER_RATING, estimate_pinned_bytes
from mf_torch.solvers.ials_defaults import INITIAL_K
from mf_torch.training.inputs import Inputs
from mf_torch.training.settings import Settings


def uses_gpu(settings: Settings) -> bool:
    """Return whether the run's solver or its ranker is placed on a GPU."""
    if settings.run.device == "auto":
        return settings.solver.prefers_cuda and torch.cuda.is_available()
    return settings.run.device == "cuda"


def choose_device(settings: Settings, communicator: Communicator) -> torch.device:
    """Return the solver's device. A GPU that only the ranker needs is checked here too."""
    if not uses_gpu(settings):
        return torch.device("cpu")
    device = find_device("cuda")
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (gpu_count := torch.cuda.device_count()):
        raise UserError(f"This machine has {gpu_count} GPUs. Start one process for each.")
    if communicator.size > 1 and not torch.distributed.is_nccl_available():
        raise UserError("Several GPUs need NCCL, which this torch lacks. Use one process.")
    if "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    return device if settings.solver.runs_on_cuda else torch.device("cpu")


@cache
def claim_gpu(sweep_directory: Path) -> BaseFileLock:
    """Assign this worker process the first GPU that no other worker of the sweep has locked.

    The cache keeps the lock until the process exits. Surplus workers share the GPUs evenly.
    """
    for index in count():
        lock = FileLock(sweep_directory / f".worker-{index}.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        torch.cuda.set_device(index % torch.cuda.device_count())
        break
    return lock


def estimate_gpu_bytes(settings: Settings, inputs: Inputs) -> int:
    """Return the minimum GPU memory for training: weights, ratings and workspace."""
    score_count = len(inputs.users) * len(inputs.items)
    workspace_bytes = estimate_workspace_bytes(_count_table_floats(settings, inputs), score_count)
    rating_bytes = settings.solver.estimate_gpu_rating_bytes(
        len(inputs.parts.train), 1 + len(inputs.fold_problems)
    )
    return _estimate_weight_bytes(settings, inputs) + rating_bytes + workspace_bytes


def check_memory(settings: Settings, inputs: Inputs, device: torch.device, k_key: str) -> None:
    """Raise if the estimated host or GPU memory is not free. `k_key` is the key that sets k."""
    model_count = 1 + len(inputs.fold_problems)
    rating_count = len(inputs.parts.train)
    row_count = len(inputs.users) + len(inputs.items)
    host_bytes = _estimate_weight_bytes(settings, inputs)
    host_bytes += BYTES_PER_RATING * rating_count * model_count
    requirements = []
    if device.type == "cuda":
        gpu_bytes = estimate_gpu_bytes(settings, inputs)
        free_bytes = get_free_gpu_memory(device)
        if settings.solver.streams_ratings:
            host_bytes += estimate_pinned_bytes(rating_count, model_count, free_bytes - gpu_bytes)
        advice = f"use {format_setting('device', 'cpu')}"
        requirements.append((gpu_bytes, free_bytes, "GPU memory", advice))
    requirements.append((host_bytes, resources.get_free_memory(), "memory", "allow more memory"))
    for required_bytes, free_bytes, memory_name, advice in requirements:
        if required_bytes > free_bytes:
            k = settings.options.k or INITIAL_K
            raise UserError(
                f"{k_key}={k} on {row_count:,} users and items and "
                f"{rating_count:,} ratings needs about {required_bytes / 1e9:.3g} GB more "
                f"{memory_name}, and {free_bytes / 1e9:.3g} GB is free. "
                f"Lower {k_key}, or {advice}."
            )


def _count_table_floats(settings: Settings, inputs: Inputs) -> int:
    row_count = len(inputs.users) + len(inputs.items)
    return row_count * settings.solver.count_floats_per_row(settings.options)


def _estimate_weight_bytes(settings: Settings, inputs: Inputs) -> int:
    """Each fold has a model, and early stopping keeps a copy of each."""
    copy_count = (1 + len(inputs.fold_problems)) * (2 if settings.run.patience else 1)
    return 4 * _count_table_floats(settings, inputs) * copy_count
