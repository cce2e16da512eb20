"""Fitting each row of one factor table while the other table is fixed."""

from mf_torch.arrays import Array, Floats
from mf_torch.backends.base import Backend, LeastSquaresProblem, Matrix
from mf_torch.backends.cpu import CPU, CpuBackend
from mf_torch.linalg.batched import run_conjugate_gradients, solve_normal_equations
from mf_torch.parallel.communicator import Communicator


def fit_rows(
    rows: Array,
    ratings: Matrix,
    features: Array,
    offsets: Array,
    *,
    penalty: Array,
    per_rating: Array | None = None,
    means: Array | None = None,
    row_weights: Array | None = None,
    column_weights: Array | None = None,
    steps: int | None = None,
    diagonal: Array | None = None,
    noise: Floats | None = None,
    backend: Backend = CPU,
    communicator: Communicator = Communicator(),
) -> None:
    """Regress each row's ratings, less `offsets`, on the `features` of the columns that it rated.

    The solution is exact, or `steps` conjugate-gradient steps on from the current `rows`, with a
    `diagonal` preconditioner. Rows with no ratings are unchanged. `LeastSquaresProblem` has the
    objective. The ranks of a `communicator` each have some of every row's ratings.

    In one process on the CPU, `means` may be one row for all, and an exact solve also gives
    standard normal `noise` the covariance of each row's posterior.
    """
    problem = LeastSquaresProblem(
        ratings,
        features,
        offsets,
        backend.fill_array(len(features), 1) if column_weights is None else column_weights,
        backend.fill_array(len(rows), 1) if row_weights is None else row_weights,
        penalty,
        backend.fill_array(len(penalty), 0) if per_rating is None else per_rating,
        means,
    )
    if isinstance(backend, CpuBackend) and communicator.size == 1:
        backend.solve_rows(problem, rows, steps, diagonal, noise)
    elif steps is None:
        solve_normal_equations(problem, rows, backend, communicator)
    else:
        run_conjugate_gradients(problem, rows, steps, diagonal, backend, communicator)
