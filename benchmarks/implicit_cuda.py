"""implicit's ALS and top-k on a GPU, at the faster of float32 and float16."""

import time

import numpy as np
import torch  # noqa: F401  # loads the CUDA libraries that implicit links to
from implicit.gpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix

from benchmarks.worker import Figures, get_shape, load, serve, time_call

_QUERY_BATCH_SIZES = [5000, 50_000]


def time_ials(data: str, k: int, epochs: int, steps: int) -> Figures:
    """Return the seconds of an epoch after the first, and of every user's top 10 unseen items."""
    train, test = load(data)
    matrix = csr_matrix((np.ones_like(train.values), train[:2]), get_shape(train, test))
    trials = [_time_model(matrix, k, epochs, steps, dtype) for dtype in (np.float32, np.float16)]
    return {name: min(trial[name] for trial in trials) for name in trials[0]}


def _time_model(matrix: csr_matrix, k: int, epochs: int, steps: int, dtype: type) -> Figures:
    model = AlternatingLeastSquares(k, 10, 10, dtype, iterations=epochs, random_state=0)
    model.cg_steps = steps
    end_times = []
    model.fit(matrix, False, lambda *_: end_times.append(time.perf_counter()))

    def time_top_k(batch_size: int) -> float:
        users = np.arange(matrix.shape[0])
        batches = [
            (users[start : start + batch_size], matrix[start : start + batch_size])
            for start in range(0, len(users), batch_size)
        ]
        return time_call(lambda: [model.recommend(*batch, N=10) for batch in batches])[0]

    model.recommend(0, matrix[0])  # warms up
    top_k_seconds = min(map(time_top_k, _QUERY_BATCH_SIZES))
    return {"epoch": float(np.median(np.diff(end_times))), "top_k": top_k_seconds}


if __name__ == "__main__":
    serve(globals())
