"""An exact truncated SVD of the ratings matrix, which is never made dense."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from mf_torch.arrays import Doubles, Floats
from mf_torch.data.csr import CSRMatrix
from mf_torch.evaluation.baselines import fit_biases
from mf_torch.fold_in.svd import SvdFoldIn
from mf_torch.linalg.truncated_svd import compute_truncated_svd
from mf_torch.model import MatrixFactorization
from mf_torch.solvers.base import NotNegative, Solver, SolverOptions
from mf_torch.solvers.problem import Problem


class SvdOptions(SolverOptions):
    fill: Literal["zero", "mean", "biases"]
    center: Literal["none", "items"]
    item_power: Annotated[float, Field(ge=0, le=1)]
    bias_prior: NotNegative


class Svd(Solver[SvdOptions]):
    """Decomposes `ratings − fill − center ≈ U Σ Vᵀ`, where a missing rating equals its fill.

    The biases hold the fill and the centre. With a = `item_power`, the item factors are V Σᵃ and
    the user factors U Σ¹⁻ᵃ. Components beyond the matrix's rank are zero.
    """

    options_type = SvdOptions

    model: MatrixFactorization

    def __init__(self, options: SvdOptions, problem: Problem, device: torch.device) -> None:
        super().__init__(options, problem, device)
        self.mean = 0.0 if self.is_ranking_only(options) else problem.mean
        shape = problem.ratings.row_count, problem.ratings.column_count
        users, items = (torch.zeros(rows, options.k, dtype=torch.float32) for rows in shape)
        self.model = MatrixFactorization.without_biases(users, items, self.mean)
        self.center = torch.zeros(shape[1], dtype=torch.float64)
        self.singular_values = torch.zeros(options.k, dtype=torch.float64)
        self.explained_variance = torch.zeros(options.k, dtype=torch.float64)

    @classmethod
    def is_ranking_only(cls, options: SvdOptions) -> bool:
        return options.fill == "zero"

    @classmethod
    def count_floats_per_row(cls, options: SvdOptions) -> int:
        return 9 * options.k + 80  # most of it is the Lanczos basis, in doubles

    def run_epoch(self, epoch: int) -> None:
        ratings = self.problem.ratings
        power = self.options.item_power
        users = np.flatnonzero(ratings.row_counts)
        items = np.flatnonzero(ratings.column_counts)
        user_bias, item_bias, residuals = self._fit_fill(ratings)
        matrix = _drop_empty_rows_and_columns(ratings, residuals)
        center = np.zeros(len(items))
        if self.options.center == "items":
            center = np.bincount(matrix.indices, matrix.data) / len(users)
        sum_of_squares = np.einsum("i,i", matrix.data, matrix.data, dtype=np.float64)
        sum_of_squares -= len(users) * np.square(center).sum()
        left, values, right = compute_truncated_svd(
            matrix, center, self.options.k, self.options.seed
        )

        model = self.model
        model.user_factors.weight.data.numpy()[users] = left * values ** (1 - power)
        model.item_factors.weight.data.numpy()[items] = right * values**power
        self.center.numpy()[items] = center
        model.user_bias.weight.data.numpy()[:, 0] = user_bias
        model.item_bias.weight.data.numpy()[:, 0] = item_bias + self.center.numpy()
        self.singular_values.numpy()[:] = values
        self.explained_variance.numpy()[:] = values**2 / sum_of_squares if values.any() else 0

    def fold_in(self) -> SvdFoldIn:
        values = self.singular_values.numpy()
        center = self.center.numpy()
        weights = np.where(values > 0, values, 1) ** (-2 * self.options.item_power)
        fields = [
            -weights * (center @ self.model.item_factors.weight.detach().numpy()),
            weights,
            self.mean + self.model.item_bias.weight.detach().numpy()[:, 0] - center,
            [self.options.bias_prior if self.options.fill == "biases" else np.inf],
        ]
        return SvdFoldIn(*(np.asarray(field, np.float32) for field in fields))

    def get_metrics(self) -> dict[str, Any]:
        return {
            "singular_values": self.singular_values.tolist(),
            "explained_variance": self.explained_variance.tolist(),
        }

    def state_dict(self) -> dict[str, torch.Tensor]:
        return super().state_dict() | {
            "center": self.center,
            "singular_values": self.singular_values,
            "shares": self.explained_variance,
        }

    def _fit_fill(self, ratings: CSRMatrix) -> tuple[Doubles, Doubles, Floats]:
        """Return the users' and items' biases in the fill, and the ratings minus the fill."""
        residuals = ratings.data - np.float32(self.mean)
        if self.options.fill != "biases":
            return np.zeros(ratings.row_count), np.zeros(ratings.column_count), residuals
        user_bias, item_bias = fit_biases(ratings, self.mean, prior=self.options.bias_prior)
        residuals -= user_bias.repeat(ratings.row_counts) + item_bias[ratings.indices]
        return user_bias, item_bias, residuals


def _drop_empty_rows_and_columns(ratings: CSRMatrix, values: Floats) -> CSRMatrix:
    """Return a matrix of these values, for only the users and items that have ratings."""
    columns = np.cumsum(ratings.column_counts > 0, dtype=np.int32) - 1
    items = columns.take(ratings.indices)
    return CSRMatrix(np.unique(ratings.indptr), items, values, int(columns[-1]) + 1)
