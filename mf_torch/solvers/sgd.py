"""Stochastic gradient descent in one fused kernel, on threads, on a GPU or across processes."""

from collections.abc import Callable
from subprocess import SubprocessError
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from mf_torch.errors import UserError
from mf_torch.fold_in.ridge import RidgeFoldIn
from mf_torch.kernels.numba.sgd import build_sgd_kernel
from mf_torch.model import MatrixFactorization
from mf_torch.parallel import threads
from mf_torch.solvers.base import Solver
from mf_torch.solvers.exchange import ItemExchange
from mf_torch.solvers.grid import MAX_BLOCKS, STREAMED_RATINGS, Strata, choose_block_count
from mf_torch.solvers.objective import DescentOptions
from mf_torch.solvers.problem import Problem

Update = Callable[[Strata, float], None]


class SgdOptions(DescentOptions):
    blocks: Annotated[int, Field(ge=1, le=MAX_BLOCKS)] | None
    group_size: Annotated[int, Field(ge=1, le=64)]


class Sgd(Solver[SgdOptions]):
    """Each batch holds strata, whose blocks share no row and are trained in parallel, lock-free.

    So the weights depend on the seed and the grid, and not on the number of threads or processes.
    The update rule is in `kernels/numba/sgd.py`.
    """

    options_type = SgdOptions
    runs_on_cuda = True
    prefers_cuda = False  # until `make test-gpu` has passed on a real GPU
    runs_distributed = True
    per_user_state = ("user_factors.weight", "user_bias.weight")

    def __init__(self, options: SgdOptions, problem: Problem, device: torch.device) -> None:
        super().__init__(options, problem, device)
        if device.type == "cuda":
            _check_triton()
        users, items = (table.to(device) for table in options.initialize_factors(problem))
        k = options.k
        self.model = model = MatrixFactorization.without_biases(
            users[:, :k], items[:, :k], problem.mean
        )
        user_bias = model.user_bias.weight.detach()
        item_bias = model.item_bias.weight.detach()

        user_decay, item_decay = (
            torch.from_numpy(options.compute_decays(counts)).to(device)
            for counts in (problem.ratings.row_counts, problem.item_counts)
        )
        tables = [users, user_bias[:, 0], user_decay, items, item_bias[:, 0], item_decay]
        error_limit = options.get_error_limit(problem)
        self.constants = (
            problem.mean,
            options.get_scale(problem),
            error_limit or 0.0,
            options.group_size,
        )
        self.guarded = error_limit is not None

        assert options.blocks, "call resolve_options first"
        grid = problem.get_grid(options.blocks, device)
        local_block_count = grid.item_blocks.shape[1]
        if device.type == "cuda":
            self.block_ranges = [slice(local_block_count)]
            self.update = self.create_triton_update(tables)
            self.loader = grid.create_loader(
                self.block_ranges, device, batch_ratings=STREAMED_RATINGS
            )
        else:
            self.block_ranges = threads.partition_range(
                local_block_count, work=8 * len(problem.ratings)
            )
            self.update = self.create_numba_update(tables)
            self.loader = grid.create_loader(self.block_ranges, device)
        self.exchange = ItemExchange(problem.communicator, grid.item_starts, [items, item_bias])

    @classmethod
    def resolve_options(
        cls, options: SgdOptions, problem: Problem, device: torch.device
    ) -> SgdOptions:
        blocks = options.blocks or choose_block_count(problem.rating_count, device)
        return options.model_copy(update={"blocks": blocks})

    @classmethod
    def get_user_block_count(cls, options: SgdOptions) -> int | None:
        return options.blocks

    def run_epoch(self, epoch: int) -> None:
        gamma = self.options.compute_gamma(epoch)
        for strata in self.loader:
            self.update(strata, gamma)
            self.exchange.exchange_after_stratum(strata.last)

    def fold_in(self) -> RidgeFoldIn:
        return self.options.prior(self.problem)

    def create_numba_update(self, tables: list[Tensor]) -> Update:
        kernel = build_sgd_kernel(tables[0].shape[1], guarded=self.guarded)
        arrays = [table.numpy() for table in tables]
        constants = self.constants
        block_ranges = self.block_ranges

        def update(strata: Strata, gamma: float) -> None:
            ratings = [column.numpy() for column in strata.ratings]
            block_bounds = [strata.get_block_bounds(block_range) for block_range in block_ranges]
            threads.map_parallel(
                lambda bounds: kernel(*ratings, bounds, *arrays, gamma, *constants), block_bounds
            )

        return update

    def create_triton_update(self, tables: list[Tensor]) -> Update:
        from mf_torch.kernels.triton.sgd import launch  # only CUDA builds of torch include Triton

        constants = self.constants
        device = self.device
        guarded = self.guarded

        def update(strata: Strata, gamma: float) -> None:
            ratings = [*strata.ratings.to(device)]
            blocks = strata.sort_keys.shape[1]
            for starts in strata.starts.unfold(0, blocks + 1, blocks):
                launch(ratings, starts, tables, gamma, *constants, guarded=guarded)

        return update


def _check_triton() -> None:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # the first use compiles Triton's own C stub
    except (ImportError, RuntimeError, OSError, SubprocessError) as error:
        raise UserError(
            "solver=sgd on a GPU needs Triton, a C compiler and Python's headers, and Triton did "
            f"not start ({error}). Install them, or use device=cpu or solver=autograd."
        ) from error
