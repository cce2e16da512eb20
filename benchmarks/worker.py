"""What our side and the peers' share. It runs in both environments, so it needs only numpy."""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

THREADS = int(os.environ.get("OMP_NUM_THREADS", 2))
MARK = "result: "

Figures = dict[str, Any]


class Part(NamedTuple):
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    values: NDArray[np.float32]


def load(path: str) -> tuple[Part, Part]:
    """Return the training ratings and the test set, which by default is every tenth."""
    with np.load(path) as file:
        columns = [file[name] for name in Part._fields]
        is_test = file["is_test"] if "is_test" in file else np.arange(len(columns[0])) % 10 == 9
    return Part(*(c[~is_test] for c in columns)), Part(*(c[is_test] for c in columns))


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def compute_rmse(predictions: NDArray[Any], train: Part, test: Part) -> float:
    predictions = np.nan_to_num(predictions, nan=train.values.mean())
    errors = predictions.clip(train.values.min(), train.values.max()) - test.values
    return float(np.sqrt(np.mean(np.square(errors, dtype=np.float64))))


def compute_ndcg(users: NDArray[Any], items: NDArray[Any], train: Part, test: Part) -> float:
    """Return the NDCG@10 of these factors, over a fixed sample of users, by brute force."""
    ranked = np.random.default_rng(0).permutation(np.intersect1d(train.users, test.users))
    ranked = np.sort(ranked[: max(1000, 5 * 10**7 // len(items))])
    scores = users[ranked] @ items.T
    hits = np.zeros((len(ranked), len(items)), bool)
    for part, table, value in [(train, scores, -np.inf), (test, hits, True)]:
        is_ranked = np.isin(part.users, ranked)
        table[np.searchsorted(ranked, part.users[is_ranked]), part.items[is_ranked]] = value
    top = np.argpartition(scores, -10)[:, -10:]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1)), 1)
    gains = 1 / np.log2(2 + np.arange(10))
    ideal = gains.cumsum()[np.minimum(hits.sum(1), 10) - 1]
    return float(np.mean(np.take_along_axis(hits, top, 1) @ gains / ideal))


def get_shape(train: Part, test: Part) -> list[int]:
    return [int(max(a.max(), b.max())) + 1 for a, b in zip(train[:2], test[:2], strict=True)]


class EpochTimer:
    """Times a fit of ranking factors from now on. Scoring them stops the clock."""

    def __init__(self, train: Part, test: Part, epochs: int, with_curve: bool) -> None:
        self.parts = (train, test)
        self.epochs = epochs
        self.with_curve = with_curve
        self.start_time = time.perf_counter()
        self.ends = list[float]()
        self.curve = list[float]()

    def record_epoch(self, factors: Callable[[], tuple[NDArray[Any], NDArray[Any]]]) -> None:
        self.ends.append(time.perf_counter() - self.start_time)
        if self.with_curve or len(self.ends) == self.epochs:
            self.curve.append(compute_ndcg(*factors(), *self.parts))
        self.start_time = time.perf_counter() - self.ends[-1]

    def get_figures(self) -> Figures:
        """An epoch's time leaves out the first, which has the setting up."""
        epoch = (self.ends[-1] - self.ends[0]) / max(1, self.epochs - 1)
        return {
            "seconds": self.ends[-1],
            "epoch": epoch,
            "ndcg": self.curve[-1],
            "curve": self.curve,
        }


def serve(functions: Mapping[str, Callable[..., Figures]]) -> None:
    """Call the function that the command line names, and print its figures."""
    figures = functions[sys.argv[1]](**json.loads(sys.argv[2]))
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{MARK}{json.dumps(figures)}", flush=True)
