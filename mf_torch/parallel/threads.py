"""A thread pool for kernels that release the GIL.

These are Python threads. numba's threading layers fail in a forked child, or abort if two of the
caller's threads use them concurrently.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import pairwise
from typing import TypeVar

from mf_torch.parallel import resources

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_THREADS = 4096

_RATINGS_PER_THREAD = 200_000  # with fewer, dispatching to a thread costs more than it saves
_limit: ContextVar[int | None] = ContextVar("threads", default=None)


def get_thread_count() -> int:
    """Return the thread limit of the current context."""
    return _limit.get() or resources.count_threads()


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Set the thread limit for the current context. Other threads are not affected."""
    token = _limit.set(thread_count)
    try:
        yield
    finally:
        _limit.reset(token)


def partition_range(length: int, *, work: int | None = None) -> list[slice]:
    """Split `range(length)` into equal slices, one per thread that `work` ratings justify."""
    thread_count = _count_useful_threads(length if work is None else work)
    return [
        slice(*ends)
        for ends in pairwise(length * i // thread_count for i in range(thread_count + 1))
    ]


def map_parallel(
    function: Callable[[Task], Result], tasks: Sequence[Task], *, work: int = sys.maxsize
) -> list[Result]:
    """Map `function` over `tasks`, on as many threads as `work` ratings justify."""
    if len(tasks) < 2 or (thread_count := min(len(tasks), _count_useful_threads(work))) < 2:
        return [function(task) for task in tasks]
    pending = iter([*enumerate(tasks)])
    results = {}

    def run_tasks() -> None:
        try:
            for index, task in pending:
                results[index] = function(task)
        finally:
            deque(pending, 0)  # after an error or Ctrl-C, no thread starts another task

    futures = [_get_pool().submit(copy_context().run, run_tasks) for _ in range(thread_count - 1)]
    try:
        run_tasks()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[index] for index in range(len(tasks))]


def _count_useful_threads(work: int) -> int:
    return min(1 + work // _RATINGS_PER_THREAD, get_thread_count())


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "mf-torch")  # it starts threads only as they are needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # a child has none of the threads
