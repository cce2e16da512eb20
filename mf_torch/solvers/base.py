"""The base classes of solvers and of their options."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from mf_torch.backends.dense import allocate_padded
from mf_torch.backends.device_matrix import BYTES_PER_ENTRY, SORT_BYTES_PER_ENTRY
from mf_torch.backends.torch import get_backend
from mf_torch.inference.torch_modules import view_factors
from mf_torch.inference.uncertainty import Uncertainty
from mf_torch.kernels.numba.vectors import pad_length
from mf_torch.model import MatrixFactorization
from mf_torch.options import Options
from mf_torch.scoring.factors import Factors, FoldIn, Scorer
from mf_torch.solvers.grid import BYTES_PER_RATING, STREAMED_RATINGS
from mf_torch.solvers.problem import Problem

MAX_K = 4096

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]


class SolverOptions(Options):
    """The top-level keys that a solver uses, and its keys under `solver`."""

    k: Annotated[int, Field(ge=1, le=MAX_K)]
    seed: int
    clip_strays: bool = False

    @property
    def needs_times(self) -> bool:
        return False

    def get_divergence_hint(self) -> str:
        """Return advice on which setting to change if training diverges."""
        return "Try another solver."


class IterativeOptions(SolverOptions):
    epochs: Count


OptionsType = TypeVar("OptionsType", bound=SolverOptions)


class Solver(ABC, Generic[OptionsType]):
    """Fits `model` an epoch at a time. The training loop does everything else."""

    options_type: ClassVar[type[SolverOptions]]
    runs_on_cuda: ClassVar[bool] = False  # with device=cuda
    prefers_cuda: ClassVar[bool] = False  # with device=auto
    streams_ratings: ClassVar[bool] = True  # from host memory, if they do not fit on the GPU
    runs_distributed: ClassVar[bool] = False
    per_user_state: ClassVar[tuple[str, ...]] = ()  # `state_dict` keys sharded by user
    later_state: ClassVar[tuple[str, ...]] = ()  # keys that an older checkpoint may lack
    predicts_ratings: ClassVar[bool] = True  # or else its scores only rank items
    ranks_rare_items: bool = False  # if true, recommendations need no `min_ratings`

    model: nn.Module
    resumes = True  # from a checkpoint and the settings alone

    def __init__(self, options: OptionsType, problem: Problem, device: torch.device) -> None:
        self.options = options
        self.problem = problem
        self.device = device
        self.backend = get_backend(device)

    @classmethod
    def is_ranking_only(cls, options: OptionsType) -> bool:
        return not cls.predicts_ratings

    @classmethod
    def resolve_options(
        cls, options: OptionsType, problem: Problem, device: torch.device
    ) -> OptionsType:
        """Return `options`, with the null ones derived from `problem`."""
        return options

    @classmethod
    def get_user_block_count(cls, options: OptionsType) -> int | None:
        """Return the number of user blocks to shard among processes, or None if unspecified."""
        return None

    @classmethod
    def count_floats_per_row(cls, options: OptionsType) -> int:
        """Return about how many floats the solver holds for each user and each item."""
        return pad_length(options.k + 1)

    @classmethod
    def estimate_gpu_rating_bytes(cls, rating_count: int, model_count: int) -> int:
        """Return the minimum GPU memory for the ratings of `model_count` models, one per fold.

        Without streaming, each has a matrix by user and one by item, which takes a sort.
        """
        if cls.streams_ratings:
            return 2 * BYTES_PER_RATING * min(rating_count, STREAMED_RATINGS)
        return rating_count * (2 * BYTES_PER_ENTRY * model_count + SORT_BYTES_PER_ENTRY)

    @abstractmethod
    def run_epoch(self, epoch: int) -> None:
        """Run the zero-based `epoch`, and leave `model` ready for scoring."""

    @abstractmethod
    def fold_in(self) -> FoldIn:
        """Return the fold-in that fits a new user to the model."""

    def get_factors(self) -> Factors:
        """Return the model's current factors, on the model's device."""
        assert isinstance(self.model, MatrixFactorization)
        return view_factors(self.model)

    def get_scorer(self) -> Scorer:
        """Return the scorer: the factors, unless the model is a custom module."""
        return self.get_factors()

    def get_uncertainty(self) -> Uncertainty | None:
        return None

    def get_metrics(self) -> dict[str, Any]:
        """Return solver-specific metrics."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors that the next epoch depends on: resuming writes into them."""
        return self.model.state_dict()


def allocate_table(rows: int, columns: int) -> Tensor:
    return torch.from_numpy(allocate_padded(rows, columns))
