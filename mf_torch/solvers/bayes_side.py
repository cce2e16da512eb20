"""One side of the Bayesian model, the users or the items, and its Gibbs steps."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mf_torch.arrays import Doubles, Floats, Hashes
from mf_torch.backends.dense import allocate_padded, map_row_chunks
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.randomness import derive_salt, draw_rows
from mf_torch.inference.uncertainty import PosteriorSummary
from mf_torch.kernels.numba.coordinates import pass_over_features
from mf_torch.kernels.numba.tables import combine_tables, sum_moments
from mf_torch.linalg.least_squares import fit_rows
from mf_torch.linalg.ridge import Ridge
from mf_torch.preprocessing.features import Features
from mf_torch.solvers.bias_tables import use_as_features

# Variances, on standardised ratings.
_INITIAL_VARIANCE = 0.1
_INITIAL_Y_VARIANCE = 0.01
_PRIOR_VARIANCE = 0.1  # each precision's prior is one pseudo-observation of this variance

# Adler's over-relaxation: a sample is negatively correlated with the previous one. That preserves
# the posterior, and mixes in fewer iterations. It starts after the warm-up iterations.
_OVERRELAXATION = 0.7
_WARMUP_ITERATIONS = 4


class GibbsFactorState:
    """Rows x = `[factors, bias]`, with a prior that is learnt for each dimension:

        x ~ N(center + Σ y / √n + Σ (a_f − ā_f) w_f, 1 / precision)    y ~ N(0, 1 / y_precision)

    The first sum runs over the n rows of the other side that this row has a rating with, and the
    second over the features. The w are not sampled, but fitted to the samples by ridge regression.
    Subtracting the feature means ā keeps `center` identifiable as the mean of an unknown row.

    `noise_precision_scale` multiplies the noise precision of each row's ratings. Its prior is a
    gamma distribution with mean 1 and the weight of `degrees_of_freedom` ratings.
    """

    def __init__(
        self,
        name: str,
        ratings: CSRMatrix,
        hashes: Hashes,
        features: Features | None,
        *,
        degrees_of_freedom: float,
        k: int,
        deviation: float,
        seed: int,
    ) -> None:
        self.name = name
        self.ratings = ratings
        self.hashes = hashes
        self.k = k
        self.seed = seed
        self.degrees_of_freedom = degrees_of_freedom
        self.is_rated = ratings.row_counts > 0
        self.rated_count = int(np.count_nonzero(self.is_rated))
        # A variance of 1 on standardised ratings, in the units of the ratings.
        self.units = np.array([deviation] * k + [deviation**2])
        self.rows, self.conditional_means, self.implicit, self.scratch, self.noise = (
            allocate_padded(len(hashes), k + 1) for _ in range(5)
        )
        self.y = allocate_padded(ratings.column_count, k + 1)
        # 1 / √n for each rating, in the other side's order.
        self._implicit_weights: Floats | None = None
        draw_rows(self.rows, k, hashes, derive_salt(name, seed), scale=0.1 * math.sqrt(deviation))
        self.rows[~self.is_rated] = 0
        self.center = np.zeros(self.rows.shape[1], np.float32)
        self.precision = (1 / (_INITIAL_VARIANCE * self.units)).astype(np.float32)
        self.y_precision = (1 / (_INITIAL_Y_VARIANCE * self.units)).astype(np.float32)
        self.noise_precision_scale = np.ones(len(hashes), np.float32)
        # The prior and posterior means of 1 / noise_precision_scale.
        self.prior_noise_variance = degrees_of_freedom / (degrees_of_freedom - 2)
        self.noise_variance = np.full(len(hashes), self.prior_noise_variance, np.float32)
        # The sample of a row with few ratings is mostly its prior, so it gets a low weight.
        row_weights = ratings.row_counts / (ratings.row_counts + 5)
        self.ridge = Ridge(features, row_weights) if features else None
        if self.ridge:
            self.w, self.w_penalties = self.ridge.create_initial_state(k + 1)
            fitted_features = self.ridge.features.matrix.select_rows(self.ridge.fitted)
            feature_sums = np.bincount(fitted_features.indices, fitted_features.data, len(self.w))
            self.mean_features = feature_sums / self.rated_count

    def state_dict(self) -> dict[str, Tensor]:
        arrays = {
            "rows": self.rows,
            "implicit": self.implicit,
            "y": self.y,
            "center": self.center,
            "precision": self.precision,
            "y_precision": self.y_precision,
            "reliability": self.noise_precision_scale,
            "spread": self.noise_variance,
        }
        if self.ridge:
            arrays |= {"w": self.w, "w_penalties": self.w_penalties}
        return {f"{self.name}.{key}": torch.from_numpy(array) for key, array in arrays.items()}

    def sample_rows(
        self, other: "GibbsFactorState", mean: float, noise_precision: float, iteration: int
    ) -> None:
        """Sample `rows` conditional on `other`, and store their means in `conditional_means`."""
        noise = self._draw_noise(self, "rows", iteration)
        means = self._combine(self.scratch, self.center, (1, self.implicit))
        with use_as_features(other.rows, self.k, mean) as offsets:
            fit_rows(
                self.conditional_means,
                self.ratings,
                other.rows,
                offsets,
                penalty=self.precision,
                means=means,
                row_weights=self.noise_precision_scale * noise_precision,
                column_weights=other.noise_precision_scale,
                noise=noise,
            )
        overrelaxation = _OVERRELAXATION if iteration >= _WARMUP_ITERATIONS else 0
        terms = (1 + overrelaxation, self.conditional_means), (-overrelaxation, self.rows)
        self._combine(
            self.rows, np.zeros_like(self.center), *terms, (math.sqrt(1 - overrelaxation**2), noise)
        )

    def sample_prior(
        self, other: "GibbsFactorState", iteration: int, *, who_rated_what: bool
    ) -> None:
        """Sample `y`, `center` and the precisions, conditional on `rows`."""
        rng = np.random.default_rng(derive_salt(self.name, "prior", self.seed, iteration))
        size = self.k + 1
        residuals = self._combine(self.scratch, -self.center, (1, self.rows), (-1, self.implicit))
        if self.ridge:
            roots = self.ridge.roots[:, None]
            weighted_residuals = roots * residuals[self.is_rated]
            previous_w = self.w.copy()
            self.ridge.run_coordinate_pass(self.w, weighted_residuals, self.w_penalties)
            if iteration >= _WARMUP_ITERATIONS:
                self.ridge.update_penalties(self.w, weighted_residuals, self.w_penalties)
            shift = np.einsum("i,ij->j", self.mean_features, self.w - previous_w)
            residuals[self.is_rated] = weighted_residuals / roots + shift.astype(np.float32)
        if who_rated_what:
            if self._implicit_weights is None:
                normalizers = np.maximum(self.ratings.row_counts, 1) ** -0.5
                self._implicit_weights = normalizers.astype(np.float32).take(other.ratings.indices)
            pass_over_features(
                other.ratings.indptr,
                other.ratings.indices,
                self._implicit_weights,
                np.zeros(len(self.y), np.int32),
                self.precision,
                self.y_precision[None],
                self._draw_noise(other, "y", iteration),
                self.y,
                residuals,
            )
            _, squares = _sum_moments(self.y)[:, :size]
            self.y_precision[:] = self._draw_precision(rng, other.rated_count, squares)
        if self.ridge or who_rated_what:
            self._combine(self.implicit, -self.center, (1, self.rows), (-1, residuals))

        # The prior of `center` counts as one more row, at zero.
        old_center = self.center[:size].copy()
        count = self.rated_count
        sums, squares = _sum_moments(residuals)[:, :size]
        posterior_mean = (sums + count * old_center) / (count + 1)
        new_center = rng.normal(posterior_mean, ((count + 1) * self.precision) ** -0.5)
        self.center[:size] = new_center
        center_shift = old_center - new_center
        squares += 2 * center_shift * sums + count * center_shift**2 + new_center**2
        self.precision[:] = self._draw_precision(rng, count + 1, squares)

    def compute_offsets(self) -> Floats:
        """Return `conditional_means − center` for each rated row, and 0 for the others."""
        return self._combine(self.scratch, -self.center, (1, self.conditional_means))

    def sample_noise_precision_scale(self, squares: NDArray[Any], iteration: int) -> None:
        """Sample the scales. `squares` has each row's Σ error² · the other precision terms."""
        rng = np.random.default_rng(derive_salt(self.name, "reliability", self.seed, iteration))
        counts = self.degrees_of_freedom + self.ratings.row_counts[self.is_rated]
        squares = self.degrees_of_freedom + squares[self.is_rated]
        self.noise_precision_scale[self.is_rated] = rng.gamma(counts / 2, 2 / squares)
        self.noise_variance[self.is_rated] += (
            2 / (iteration + 2) * (squares / (counts - 2) - self.noise_variance[self.is_rated])
        )

    def compute_spread(self, other: "GibbsFactorState") -> PosteriorSummary:
        counts = other.ratings.row_counts
        squares = np.average(np.square(other.rows[:, : self.k]), axis=0, weights=counts)
        fields = (
            self.noise_variance,
            [self.prior_noise_variance],
            self.precision,
            np.append(squares, 1),
        )
        return PosteriorSummary(*(np.array(field, np.float32) for field in fields))

    def _combine(self, out: Floats, shift: Floats, *terms: tuple[float, Floats]) -> Floats:
        """Write shift + Σ weight · table for each rated row, and zeros for the rest."""
        weights = np.array([weight for weight, _ in terms], np.float32)

        def combine_chunk(rows: slice) -> None:
            tables = tuple(table[rows] for _, table in terms)
            combine_tables(tables, weights, shift[None], self.is_rated[rows], out[rows])

        map_row_chunks(combine_chunk, out)
        return out

    def _draw_noise(self, side: "GibbsFactorState", purpose: str, iteration: int) -> Floats:
        noise_salt = derive_salt(self.name, purpose, self.seed, iteration)
        draw_rows(side.noise, self.k + 1, side.hashes, noise_salt)
        return side.noise

    def _draw_precision(self, rng: np.random.Generator, count: int, squares: Doubles) -> Doubles:
        return rng.gamma((1 + count) / 2, 2 / (_PRIOR_VARIANCE * self.units + squares))


def _sum_moments(table: Floats) -> Doubles:
    return np.sum(
        map_row_chunks(lambda rows: sum_moments(table[rows]), table), axis=0, dtype=np.float64
    )
