"""Our side of each comparison that is not a whole command."""

import resource
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import psutil

import mf_torch
from benchmarks.worker import (
    THREADS,
    EpochTimer,
    Figures,
    Part,
    compute_rmse,
    get_shape,
    load,
    serve,
    time_call,
)
from mf_torch import config
from mf_torch.backends.cpu import CPU
from mf_torch.io import read_pairs
from mf_torch.parallel.distributed import join_process_group
from mf_torch.runs.run_directory import RunDirectory
from mf_torch.scoring.candidates import Candidates
from mf_torch.scoring.top_k import stream_top_items
from mf_torch.training.checkpoint import save_checkpoint
from mf_torch.training.job import Job, choose_thread_count, use_threads
from mf_torch.training.run import run_training
from mf_torch.training.trainer import EpochMetrics, Trainer


def measure_rate(path: str, epochs: int, **settings: Any) -> Figures:
    """Time the epochs after the first, curves and TensorBoard included. torchrun may run this."""
    times: list[float] = []

    def watch(_: Trainer, points: Iterator[EpochMetrics]) -> Iterator[EpochMetrics]:
        for point in points:
            yield point
            times.append(time.perf_counter())

    keywords = {"data.path": path, "epochs": 1 + epochs, "ranker": "none"} | settings
    with join_process_group() as communicator, use_threads(settings.get("threads", THREADS)):
        # A first run finishes the imports.
        mf_torch.train(epochs=1, k=settings.get("k", 80), ranker=keywords["ranker"])
        before = _get_peak_memory()
        bytes_before = _get_bytes_read()
        job = Job.prepare(config.from_keywords(keywords), communicator)
        read = max(communicator.all_gather(_get_bytes_read() - bytes_before))
        model = run_training(Trainer(job), RunDirectory(Path("run")), watch=watch)
        memory = max(communicator.all_gather(_get_peak_memory() - before))
    if not communicator.is_main_process:
        return {}
    speed = model.metrics["train_ratings"] * epochs / (times[-1] - times[0]) / 1e6
    scores = {name: model.metrics[f"test_{name}"] for name in ("rmse", "ndcg")}
    return {"rate": speed, "added_memory": memory, "read": read} | scores


def fit(data: str, **settings: Any) -> Figures:
    """Time the Python API, from a DataFrame to a model."""
    train, test = load(data)
    frame = _build_frame(train)
    settings = settings | {"split": "none", "missing": [], "ranker": "none"}
    brief = {"epochs": 1} if "epochs" in settings else {}
    mf_torch.train(**settings | brief)  # loads the kernels
    seconds, model = time_call(mf_torch.train, frame, **settings)
    error = compute_rmse(model.predict(test.users, test.items, raw=True), train, test)
    fitting = model.metrics["fit_seconds"]
    return {
        "seconds": seconds,
        "fit_seconds": fitting,
        "rmse": error,
        "each": 1e6 * fitting / len(frame),
    }


def fit_ials(
    data: str, weight: float, decay: float, epochs: int, with_curve: bool = False
) -> Figures:
    """Time iALS from a DataFrame of ids, where the peers start from their matrix."""
    train, test = load(data)
    keywords = {"solver": "ials", "k": 128, "lambda": decay, "solver.unseen_weight": weight}
    keywords["solver.popularity_discount"] = 0  # the peers have no such setting to tune
    mf_torch.train(epochs=1, **keywords)  # loads the kernels
    keywords |= {
        "data.path": _build_frame(train)[["user", "item"]],
        "split": "none",
        "epochs": epochs,
    }
    settings = config.from_keywords(keywords)

    def get_factors() -> tuple[Any, ...]:
        fitted = training.solvers[0].get_factors().to(CPU)
        tables = [np.zeros((rows, fitted.k), np.float32) for rows in get_shape(train, test)]
        sides = zip(tables, (inputs.users, inputs.items), (fitted.users, fitted.items), strict=True)
        for table, names, rows in sides:
            table[names.ids.cast("int64").to_numpy()] = rows
        return tuple(tables)

    clock = EpochTimer(train, test, epochs, with_curve)
    with use_threads(choose_thread_count(settings)):
        training = Trainer(Job.prepare(settings))
        inputs = training.job.inputs
        for _ in training.run_epochs():
            clock.record_epoch(get_factors)
    return clock.get_figures()


def time_ials(data: str, k: int, epochs: int, steps: int, device: str) -> Figures:
    """Return the seconds of an epoch after the first, and of every user's top 10 unseen items.

    As for implicit, the factors start on the device, and the seen items and results on the host.
    """
    train, _ = load(data)
    keywords = {"solver": "ials", "k": k, "lambda": 0.005, "epochs": epochs, "solver.steps": steps}
    keywords |= {
        "data.path": _build_frame(train)[["user", "item"]],
        "split": "none",
        "device": device,
    }
    with use_threads(THREADS):
        training = Trainer(Job.prepare(config.from_keywords(keywords)))
        end_times = [time.perf_counter() for _ in training.run_epochs()]
        factors = training.solvers[0].get_factors()
        seen = training.job.inputs.problem.ratings
        users = np.arange(seen.row_count, dtype=np.int32)
        query = (
            factors,
            Candidates.from_masks(seen.column_counts > 0),
            users,
            10,
            [seen],
            factors.backend,
        )
        top_k_seconds = min(time_call(deque, stream_top_items(*query), 0)[0] for _ in range(2))
    return {"epoch": median(np.diff(end_times)), "top_k": top_k_seconds}


def read(path: str, **keys: Any) -> Figures:
    """Time everything from a file to the grid that the kernel trains on."""
    mf_torch.train(epochs=1, ranker="none")
    before = _get_peak_memory()
    settings = config.from_keywords({"data.path": path} | keys)
    start_time = time.perf_counter()
    job = Job.prepare(settings)
    job.inputs.problem.get_grid(job.settings.options.blocks, job.device)
    return {
        "seconds": time.perf_counter() - start_time,
        "added_memory": _get_peak_memory() - before,
    }


def time_checkpoint(path: str) -> Figures:
    """Return the share of a run, in percent, that goes on checkpoints at the default interval."""
    training = Trainer(Job.prepare(config.from_keywords({"data.path": path})))
    next(training.run_epochs())
    seconds, _ = time_call(save_checkpoint, training, Path("checkpoint.safetensors"))
    return {"percent": 100 * seconds / training.job.settings.run.checkpoint_seconds}


def predict(csv: str, pairs: int) -> Figures:
    model = mf_torch.train(csv, epochs=1, split="none", ranker="none")
    users, items = (
        ids[:pairs].to_numpy(zero_copy_only=False).astype(int) for ids in read_pairs(csv)
    )
    return {"seconds": time_call(model.predict, users, items)[0]}


def save(csv: str, directory: str, **settings: Any) -> Figures:
    model = mf_torch.train(csv, **{"epochs": 5, "ranker": "none"} | settings)
    model.save(Path(directory, "model"), overwrite=True)
    for kind in ("recommend", "similar"):
        model.export(Path(directory, f"{kind}.npz"), overwrite=True, vectors=kind)
    return {}


def time_lists(directory: str, kind: str) -> Figures:
    model = mf_torch.load(directory)
    stream = model.similar_all if kind == "similar" else model.recommend_all
    return {"seconds": min(time_call(lambda: deque(stream(min_ratings=0), 0))[0] for _ in range(3))}


def measure_latency(path: str) -> Figures:
    """Return the median milliseconds of single queries, as a server would make them."""
    model = mf_torch.train(path, epochs=1, split="none", ranker="none")
    users, items = (ids[:100].to_pylist() for ids in (model.user_ids, model.item_ids))
    factors = model.factors
    queries = {
        "numpy product": lambda: factors.items @ factors.users[0],
        "recommend": lambda: model.recommend(users[0]),
        "similar": lambda: model.similar(items[0]),
        "exclude": lambda: model.recommend(users[0], exclude=items),
        "new user": lambda: model.recommend(ratings=dict.fromkeys(items[:10], 4)),
        "predict": lambda: model.predict(users[:9], items[:9]),
    }
    return {
        name: 1000 * median(time_call(ask)[0] for _ in range(31)) for name, ask in queries.items()
    }


def _build_frame(part: Part) -> pd.DataFrame:
    return pd.DataFrame(dict(zip(["user", "item", "rating"], part, strict=True)))


def _get_bytes_read() -> float:
    return psutil.Process().io_counters().read_chars / 1e9


def _get_peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    serve(globals())
