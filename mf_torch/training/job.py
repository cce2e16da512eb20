"""A training job: resolved settings, loaded inputs and a device with enough memory."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import torch

from mf_torch.errors import UserError
from mf_torch.evaluation.metrics import NDCG
from mf_torch.option_formatting import format_setting
from mf_torch.parallel import resources, threads
from mf_torch.parallel.communicator import Communicator
from mf_torch.solvers.problem import Problem
from mf_torch.training.devices import check_memory, choose_device
from mf_torch.training.inputs import Inputs, compute_cache_key, load_inputs
from mf_torch.training.settings import Settings

MAX_WEIGHTS = 2**36  # k × (users + items)

_IMPORTING_PID = os.getpid()


class SharedInputs:
    """Caches a sweep's latest inputs while its jobs have the same cache key."""

    def __init__(self) -> None:
        self._latest: tuple[Any, Inputs] | None = None

    def load(self, settings: Settings) -> Inputs:
        cache_key = compute_cache_key(settings)
        if self._latest is None or self._latest[0] != cache_key:
            self._latest = None  # so that two are never in memory
            self._latest = cache_key, load_inputs(settings, Communicator(), 1)
        return self._latest[1]


@dataclass(frozen=True, eq=False)
class Job:
    settings: Settings
    inputs: Inputs
    device: torch.device
    communicator: Communicator
    shares_inputs: bool
    is_ranker: bool = False  # whether it fits the ranker of a rating solver's run
    seconds: float = 0  # spent on deriving settings from the data

    @classmethod
    def prepare(
        cls,
        settings: Settings,
        communicator: Communicator = Communicator(),
        *,
        shared: SharedInputs | None = None,
    ) -> Self:
        """Load the inputs, from the `shared` cache if there is one, and resolve the settings."""
        if communicator.size > 1 and not settings.solver.runs_distributed:
            raise UserError(f"solver={settings.solver_name} runs in one process. Use sgd or ials.")
        device = choose_device(settings, communicator)
        blocks = settings.solver.get_user_block_count(settings.options) or communicator.size
        inputs = shared.load(settings) if shared else load_inputs(settings, communicator, blocks)
        if inputs.kind == "events" and not settings.only_ranks:
            raise UserError(
                f"The data holds events, and solver={settings.solver_name} predicts ratings. Use "
                f"{format_setting('solver', 'ials')}; or, to predict a column, "
                f"{format_setting('data.kind', 'ratings')} and "
                f"{format_setting('data.columns.rating', 'NAME')}."
            )
        job = cls(settings, inputs, device, communicator, shared is not None).resolve_settings()
        solver_block_count = settings.solver.get_user_block_count(job.settings.options) or blocks
        if solver_block_count < communicator.size:
            raise UserError(
                f"{communicator.size} processes need solver.blocks={communicator.size} or more."
            )
        if solver_block_count % blocks == 0:
            return job
        settings = job.settings
        del inputs, job  # the ranks' user ranges do not align with the solver's blocks
        return cls.prepare(settings, communicator)

    def resolve_settings(self) -> Self:
        start_time = time.perf_counter()
        problem = self.adapt_problem(self.inputs.problem)
        settings = self.settings.resolve_options(self.inputs.kind, problem, self.device)
        return replace(self, settings=settings, seconds=time.perf_counter() - start_time)

    def adapt_problem(self, problem: Problem) -> Problem:
        """Return `problem`, with its outliers clipped if `clip_strays` is set."""
        return problem.clip_outliers() if self.settings.options.clip_strays else problem

    def create_ranker_job(self) -> Self:
        """Return the job that fits the ranker. The caller must call its `resolve_settings`."""
        settings = self.settings.create_ranker_settings()
        inputs = self.inputs
        if self.settings.metric is not NDCG:  # model selection does not use the folds' NDCG
            inputs = replace(inputs, parts=replace(inputs.parts, folds=[]), fold_problems=[])
        device = choose_device(settings, self.communicator)
        return replace(self, settings=settings, inputs=inputs, device=device, is_ranker=True)

    def check_size(self) -> None:
        """Raise `UserError` if the model exceeds `MAX_WEIGHTS` or the free memory."""
        settings = self.settings
        inputs = self.inputs
        k = settings.options.k
        row_count = inputs.counts["users"] + inputs.counts["items"]
        if k * row_count > MAX_WEIGHTS:
            raise UserError(
                f"k × rows is {k:,} × {row_count:,}, above the limit of {MAX_WEIGHTS:,}."
            )
        check_memory(settings, inputs, self.device, "ranker.k" if self.is_ranker else "k")
        if settings.ranker and (ranker := self.create_ranker_job()).device.type == "cuda":
            check_memory(ranker.settings, ranker.inputs, ranker.device, "ranker.k")


def choose_thread_count(settings: Settings) -> int:
    """Return `threads`, or by default divide the cores among torchrun's processes."""
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank = int(os.environ.get("LOCAL_RANK", 0))
    return settings.run.threads or resources.count_threads(processes=process_count, index=rank)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Use `thread_count` threads in the kernels, torch and Arrow, and restore them on exit."""
    previous_torch_threads = torch.get_num_threads()
    previous_arrow_threads = pa.cpu_count()
    # A forked child lacks torch's OpenMP threads, and would deadlock waiting for them.
    torch.set_num_threads(thread_count if os.getpid() == _IMPORTING_PID else 1)
    pa.set_cpu_count(thread_count)
    try:
        with threads.limit_threads(thread_count):
            yield
    finally:
        torch.set_num_threads(previous_torch_threads)
        pa.set_cpu_count(previous_arrow_threads)
