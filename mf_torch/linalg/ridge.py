"""Ridge regression from the features of users or items to their rows of factors.

Each attribute has a separate penalty in each dimension, chosen by maximising the evidence
(MacKay 1992). An attribute that explains no more than noise gets a penalty that disables it.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Floats, Rows
from mf_torch.backends.dense import allocate_padded
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.sorting import transpose
from mf_torch.kernels.numba.coordinates import add_products, pass_over_features
from mf_torch.parallel import threads
from mf_torch.preprocessing.features import Features

_INITIAL_PENALTY = 50.0  # equivalent to this many rows of the mean weight
_PENALTY_RANGE = 0.05, 1e7
_SIGNIFICANCE_MARGIN = 1.5  # standard deviations
_DIMENSIONS_PER_CHUNK = 32
_MAX_GATHERED_ROWS = 50_000


class RidgeEstimate(NamedTuple):
    center: Floats
    explained: Floats  # the fraction of each dimension's variance that the features account for
    added: Floats  # the prediction minus `center`, for each requested row


class Ridge:
    """Minimises Σ weights[r] ‖row r − center − Σ a_rf y_f‖² + Σ penalty ⊙ y_f²."""

    def __init__(self, features: Features, weights: NDArray[Any]) -> None:
        self.features = features
        self.fitted = np.flatnonzero(weights).astype(np.int32)
        communicator = features.communicator
        if communicator.size > 1:  # every rank fits the same sample of all ranks' rows
            stride = 1 + int(communicator.sum(len(self.fitted))) // _MAX_GATHERED_ROWS
            self.fitted = self.fitted[::stride]
        weights = np.concatenate(communicator.all_gather(weights[self.fitted]))
        self.roots = np.sqrt(weights / weights.mean(), dtype=np.float32)
        fitted_features = CSRMatrix.stack_rows(
            communicator.all_gather(features.matrix.select_rows(self.fitted))
        )
        weighted_values = fitted_features.data * self.roots[fitted_features.expand_rows()]
        self.by_feature = transpose(replace(fitted_features, data=weighted_values))
        self.squares = self.by_feature.sum_by_row(self.by_feature.data**2).astype("f4")[:, None]
        self.group_starts = np.flatnonzero(np.diff(features.groups, prepend=-1))

    def estimate(self, table: Floats, rows: Rows, *, passes: int) -> RidgeEstimate:
        """Fit `table` in `passes` passes, and predict `rows` from their features."""
        row_features = self.features.matrix.select_rows(rows)
        size = table.shape[1]
        center, explained = np.empty((2, size), np.float32)
        added = np.empty((len(rows), size), np.float32)
        fitted = self.fitted
        if self.features.communicator.size > 1:
            table = np.concatenate(self.features.communicator.all_gather(table[fitted]))
            fitted = np.arange(len(table), dtype=np.int32)

        def fit_dimensions(start: int) -> None:
            dimensions = slice(start, start + _DIMENSIONS_PER_CHUNK)
            center[dimensions], explained[dimensions], y = self._fit(
                table[fitted, dimensions], passes
            )
            out = allocate_padded(len(rows), y.shape[1])
            add_products(row_features.indptr, row_features.indices, row_features.data, y, out)
            added[:, dimensions] = out[:, : len(center[dimensions])]

        chunk_starts = range(0, size, _DIMENSIONS_PER_CHUNK)
        threads.map_parallel(fit_dimensions, chunk_starts, work=size * len(self.by_feature))
        return RidgeEstimate(center, explained, added)

    def create_initial_state(self, size: int) -> tuple[Floats, Floats]:
        """Return the initial y and penalties, for rows of `size` dimensions."""
        y = allocate_padded(len(self.squares), size)
        return y, np.full((len(self.group_starts), size), _INITIAL_PENALTY, np.float32)

    def run_coordinate_pass(self, y: Floats, residuals: Floats, penalties: Floats) -> None:
        """Pass over the features once. `residuals` are those of the fitted rows, times `roots`."""
        matrix = self.by_feature.indptr, self.by_feature.indices, self.by_feature.data
        ones = np.ones_like(penalties[0])
        zero_noise = np.zeros_like(y[:1])
        pass_over_features(*matrix, self.features.groups, ones, penalties, zero_noise, y, residuals)

    def update_penalties(self, y: Floats, residuals: Floats, penalties: Floats) -> None:
        """Do one MacKay update of `penalties`, with a diagonal posterior covariance.

        Rows of a high weight vary no less than others, so the noise is measured with the weights.
        The features must explain `_SIGNIFICANCE_MARGIN` standard deviations more than that noise.
        """
        count = len(self.roots)
        size = penalties.shape[1]
        determined = self.squares / (self.squares + penalties[self.features.groups])
        degrees_of_freedom = np.add.reduceat(determined, self.group_starts)
        deviation = np.sqrt(2 * np.add.reduceat(determined**2, self.group_starts))
        margin = _SIGNIFICANCE_MARGIN * deviation
        noise = np.einsum("i,ij,ij->j", self.roots**2, residuals[:, :size], residuals[:, :size])
        noise /= np.maximum(count - degrees_of_freedom.sum(axis=0), 1)
        squared_norms = np.add.reduceat(np.square(y[:, :size]), self.group_starts)
        optimum = noise * (degrees_of_freedom + margin) / (squared_norms.astype(np.float64) + 1e-60)
        penalties[:] = optimum.clip(*_PENALTY_RANGE)

    def _fit(self, rows: Floats, passes: int) -> tuple[Floats, Floats, Floats]:
        size = rows.shape[1]
        roots = self.roots[:, None]
        y, penalties = self.create_initial_state(size)
        residuals = allocate_padded(len(rows), y.shape[1])
        unpadded = residuals[:, :size]
        center = np.zeros(size, np.float32)
        unpadded[:] = roots * rows
        for pass_index in range(passes):
            if pass_index % 2 == 0:
                shift = np.einsum("i,ij->j", self.roots, unpadded) / len(rows)
                center += shift
                unpadded -= roots * shift
            if pass_index == 0:
                variation = np.einsum("ij,ij->j", unpadded, unpadded) + np.float32(1e-30)
            self.run_coordinate_pass(y, residuals, penalties)
            if pass_index < passes - 2:
                self.update_penalties(y, residuals, penalties)
        return center, (1 - np.einsum("ij,ij->j", unpadded, unpadded) / variation).clip(0), y
