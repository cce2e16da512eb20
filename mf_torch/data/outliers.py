"""Infer the rating scale while ignoring outliers, such as a 55 among 1 to 5 stars."""

import numpy as np

from mf_torch.arrays import Floats
from mf_torch.parallel.communicator import Communicator

_LARGE_SAMPLE = 1000  # ratings; with fewer, steps of the scale may be absent by chance


def find_scale(values: Floats, communicator: Communicator = Communicator()) -> tuple[float, float]:
    """Return the minimum and maximum rating over all ranks, excluding outliers."""
    total_count = int(communicator.sum(len(values)))
    low = 0.0 - _find_upper_bound(-values, total_count, communicator)
    high = _find_upper_bound(values, total_count, communicator)
    return low, high


def find_full_range(
    values: Floats, communicator: Communicator = Communicator()
) -> tuple[float, float]:
    """Return the minimum and maximum rating over all ranks, including outliers."""
    ranges = communicator.all_gather((values.min(initial=np.inf), values.max(initial=-np.inf)))
    return float(min(low for low, _ in ranges)), float(max(high for _, high in ranges))


def _find_upper_bound(values: Floats, total_count: int, communicator: Communicator) -> float:
    """Return the largest value below the first outlier gap among the highest `values`.

    A gap marks outliers if it exceeds both 1.5 steps of the scale (4 in a small sample) and 3 times
    the width of the tail below it.
    """
    max_outliers = min(total_count // 20, max(9, total_count // 500))
    highest = max(communicator.all_gather(values.max(initial=-np.inf)))
    if not max_outliers or communicator.sum(np.count_nonzero(values == highest)) > max_outliers:
        return float(highest)

    tail_size = 10 * max_outliers
    if len(values):
        local_tail = np.partition(values, -min(tail_size, len(values)))[-tail_size:]
    else:
        local_tail = values
    tail = np.sort(np.concatenate(communicator.all_gather(local_tail)))[-tail_size:].astype(
        np.float64
    )
    candidates = np.unique(tail[-max_outliers - 1 :])
    below = max(communicator.all_gather(values.max(initial=-np.inf, where=values < candidates[0])))
    step = candidates[0] - below if np.isfinite(below) else candidates[1] - candidates[0]
    max_steps = 1.5 if total_count >= _LARGE_SAMPLE else 4
    max_gaps = np.maximum(max_steps * step, 3 * (candidates[:-1] - tail[0]))
    gaps = np.flatnonzero(np.diff(candidates) > max_gaps)
    return float(candidates[gaps[0] if len(gaps) else -1])
