"""Ridge regression for each row of a sparse matrix: used by ALS, Gibbs sampling and fold-in.

Row r has the ratings `values[starts[r]:starts[r + 1]]` of those `columns`. With a = features[c]
and t = value − offsets[c] for each of its n ratings, its x minimises

    row_weights[r] Σ column_weights[c] (t − a·x)²
        + Σ_d (penalty[d] + n per_rating[d]) (x[d] − means[r, d])²

That is A x = b, with A the precision of x's posterior. Tables are padded with zeros.
"""

from typing import NamedTuple

import numpy as np

from mf_torch.kernels.numba.jit import Floats, Ints, Longs, compile_kernel
from mf_torch.kernels.numba.vectors import (
    LANES,
    broadcast_scalar,
    fma,
    load,
    prefetch,
    reduce_sum,
    store,
)

_PREFETCH_DISTANCE = 8  # in ratings


class FlatLeastSquaresProblem(NamedTuple):
    starts: Longs
    columns: Ints
    values: Floats
    features: Floats
    offsets: Floats
    column_weights: Floats
    row_weights: Floats
    penalty: Floats  # its length is the number of unknowns
    per_rating: Floats
    means: Floats  # a row for each regression, or one for all


@compile_kernel()
def solve_exactly(
    problem: FlatLeastSquaresProblem, first: int, stop: int, x: Floats, noise: Floats
) -> None:
    """Write the exact solutions for a range of rows.

    If `noise` has rows, they are transformed from standard normal to the covariance A⁻¹.
    """
    size = len(problem.penalty)
    width = x.shape[1]
    a = np.empty((width, width), np.float32)
    b = np.empty((1, width), np.float32)
    feature_block = np.empty((4, width), np.float32)
    work = np.zeros((size // 2 + 3, width), np.float32)
    # Updates cost n² k, and a factorization k³ / 6. They need a prior in every dimension.
    max_update_count = size // 2 if size >= LANES and problem.penalty.min() > 0 else 0
    # The prior's standard deviations, by the number of ratings.
    deviations = np.zeros((max_update_count + 1, width), np.float32)
    for count in range(1, max_update_count + 1):
        for d in range(size):
            prior = problem.penalty[d] + np.float32(count) * problem.per_rating[d]
            deviations[count, d] = np.float32(1) / np.sqrt(prior)
    for row in range(first, stop):
        begin = problem.starts[row]
        end = problem.starts[row + 1]
        if begin == end:
            continue
        if end - begin <= max_update_count:
            _solve_by_updates(problem, row, deviations, x, noise, work)
            continue
        a[:] = 0
        b[:] = 0
        for j in range(begin, end, 4):  # four ratings at once, to load and store A less often
            for slot in range(4):
                entry = min(j + slot, end - 1)
                column = problem.columns[entry]
                weight = problem.row_weights[row] * problem.column_weights[column]
                root = broadcast_scalar(np.sqrt(weight) if j + slot < end else 0)
                target = root * broadcast_scalar(problem.values[entry] - problem.offsets[column])
                for c in range(0, width, LANES):
                    prefetch_entry = min(entry + _PREFETCH_DISTANCE, len(problem.columns) - 1)
                    prefetch(problem.features, problem.columns[prefetch_entry], c)
                    feature = root * load(problem.features, column, c)
                    store(feature_block, slot, c, feature)
                    store(b, 0, c, fma(target, feature, load(b, 0, c)))
            for c in range(0, size, LANES):
                f0, f1 = load(feature_block, 0, c), load(feature_block, 1, c)
                f2, f3 = load(feature_block, 2, c), load(feature_block, 3, c)
                for d in range(np.uint64(min(c + LANES, size))):  # the upper triangle
                    sums = fma(broadcast_scalar(feature_block[0, d]), f0, load(a, d, c))
                    sums = fma(broadcast_scalar(feature_block[1, d]), f1, sums)
                    sums = fma(broadcast_scalar(feature_block[2, d]), f2, sums)
                    store(a, d, c, fma(broadcast_scalar(feature_block[3, d]), f3, sums))
        for d in range(size):
            penalty = problem.penalty[d] + np.float32(end - begin) * problem.per_rating[d]
            a[d, d] += penalty
            b[0, d] += penalty * problem.means[min(row, len(problem.means) - 1), d]

        _factorize(a, size, b)
        x[row] = b[0]
        _substitute_back(a, size, x, row)
        if len(noise):
            _substitute_back(a, size, noise, row)


@compile_kernel(inline=True)
def _solve_by_updates(
    problem: FlatLeastSquaresProblem,
    row: int,
    deviations: Floats,
    x: Floats,
    noise: Floats,
    work: Floats,
) -> None:
    """Process a row's ratings one at a time, as Potter's square-root Kalman filter does.

    In units of the prior's deviations, A⁻¹ = S Sᵀ with S = Π (I − g_j f_j f_jᵀ), a term for each
    rating j. `work` holds the f_j, and then three more rows.
    """
    begin = problem.starts[row]
    count = problem.starts[row + 1] - problem.starts[row]
    update = len(work) - 1
    scratch = len(work) - 2
    gains = len(work) - 3
    mean_row = min(row, len(problem.means) - 1)
    width = x.shape[1]
    for c in range(0, width, LANES):
        store(work, update, c, broadcast_scalar(0))
    for j in range(count):
        column = problem.columns[begin + j]
        root = np.sqrt(problem.row_weights[row] * problem.column_weights[column])
        fitted = broadcast_scalar(0)
        for c in range(0, width, LANES):
            prefetch_entry = min(begin + j + _PREFETCH_DISTANCE, len(problem.columns) - 1)
            prefetch(problem.features, problem.columns[prefetch_entry], c)
            feature = load(problem.features, column, c)
            deviation = load(deviations, count, c)
            estimate = fma(deviation, load(work, update, c), load(problem.means, mean_row, c))
            fitted = fma(feature, estimate, fitted)
            store(work, j, c, broadcast_scalar(root) * feature * deviation)
        error = root * (problem.values[begin + j] - problem.offsets[column] - reduce_sum(fitted))
        for i in range(j):
            _apply_rank_one_update(work, j, i, work[gains, i])
        variance = np.float32(1) + _dot_rows(work, j, j)
        work[gains, j] = np.float32(1) / (variance + np.sqrt(variance))
        for c in range(0, width, LANES):
            store(work, scratch, c, load(work, j, c) * broadcast_scalar(error / variance))
        for i in range(j - 1, -1, -1):
            _apply_rank_one_update(work, scratch, i, work[gains, i])
        for c in range(0, width, LANES):
            store(work, update, c, load(work, update, c) + load(work, scratch, c))
    for c in range(0, width, LANES):
        prior_mean = load(problem.means, mean_row, c)
        store(x, row, c, fma(load(deviations, count, c), load(work, update, c), prior_mean))
    if len(noise):
        for c in range(0, width, LANES):
            store(work, scratch, c, load(noise, row, c))
        for i in range(count - 1, -1, -1):
            _apply_rank_one_update(work, scratch, i, work[gains, i])
        for c in range(0, width, LANES):
            store(noise, row, c, load(deviations, count, c) * load(work, scratch, c))


@compile_kernel(inline=True)
def _apply_rank_one_update(table: Floats, row: int, f_row: int, gain: np.float32) -> None:
    """Multiply `table[row]` by I − gain f fᵀ, where f is `table[f_row]`."""
    coefficient = broadcast_scalar(-gain * _dot_rows(table, row, f_row))
    for c in range(0, table.shape[1], LANES):
        store(table, row, c, fma(coefficient, load(table, f_row, c), load(table, row, c)))


@compile_kernel(inline=True)
def _factorize(a: Floats, size: int, b: Floats) -> None:
    """Turn A into U, with A = UᵀU and the inverses on its diagonal, and b into U⁻ᵀ b."""
    for d in range(np.uint64(size)):
        floor = np.float32(1e-6) * a[d, d] + np.float32(1e-30)  # A may be singular
        first = np.int64(d) // LANES * LANES
        for c in range(first, size, LANES):
            remainder = load(a, d, c)
            for e in range(d):
                remainder = fma(broadcast_scalar(-a[e, d]), load(a, e, c), remainder)
            store(a, d, c, remainder)
        inverse = np.float32(a[d, d] > floor) / np.sqrt(max(a[d, d], floor))
        for c in range(first, size, LANES):
            store(a, d, c, load(a, d, c) * broadcast_scalar(inverse))
        y = b[0, d] * inverse
        for e in range(d + np.uint64(1), np.uint64(size)):
            b[0, e] = fma(-y, a[d, e], b[0, e])
        a[d, d] = inverse
        b[0, d] = y


@compile_kernel()
def _substitute_back(u: Floats, size: int, y: Floats, row: int) -> None:
    """Turn `y[row]` into U⁻¹ y."""
    for step in range(size):
        d = np.uint64(size - 1 - step)
        y[row, d] = solved = y[row, d] * u[d, d]
        for e in range(d):  # by columns, to avoid a dependency chain
            y[row, e] = fma(-solved, u[e, d], y[row, e])


@compile_kernel()
def run_conjugate_gradients(
    problem: FlatLeastSquaresProblem, first: int, stop: int, steps: int, diagonal: Floats, x: Floats
) -> None:
    """Take conjugate-gradient steps from the current rows of x. None increases the objective.

    The preconditioner of a row with n ratings is `diagonal[0] + n diagonal[1]`: about A's diagonal,
    up to a factor.
    """
    size = len(problem.penalty)
    width = x.shape[1]
    work = np.zeros((6, width), np.float32)
    gradient = 0
    scaled = 1
    direction = 2
    product = 3
    penalty = 4
    scaling = 5
    for row in range(first, stop):
        begin = problem.starts[row]
        end = problem.starts[row + 1]
        if begin == end:
            continue
        count = np.float32(end - begin)
        for d in range(size):
            work[penalty, d] = problem.penalty[d] + count * problem.per_rating[d]
            work[scaling, d] = np.float32(1) / (diagonal[0, d] + count * diagonal[1, d])
            offset = x[row, d] - problem.means[min(row, len(problem.means) - 1), d]
            work[direction, d] = x[row, d]
            work[gradient, d] = work[penalty, d] * offset
        _add_normal_product(problem, row, work, direction, gradient, np.float32(1))
        previous_norm = np.float32(np.inf)  # the first direction is the gradient's alone
        for _ in range(steps):
            for c in range(0, width, LANES):
                store(work, scaled, c, load(work, scaling, c) * load(work, gradient, c))
            gradient_norm = _dot_rows(work, gradient, scaled)
            for c in range(0, width, LANES):
                beta = broadcast_scalar(gradient_norm / previous_norm)
                new_direction = fma(beta, load(work, direction, c), load(work, scaled, c))
                store(work, direction, c, new_direction)
                store(work, product, c, load(work, penalty, c) * new_direction)
            _add_normal_product(problem, row, work, direction, product, np.float32(0))
            curvature = _dot_rows(work, direction, product)
            if not min(gradient_norm, curvature) > 1e-37:
                break
            step = broadcast_scalar(-gradient_norm / curvature)
            previous_norm = gradient_norm
            for c in range(0, width, LANES):
                store(x, row, c, fma(step, load(work, direction, c), load(x, row, c)))
                store(work, gradient, c, fma(step, load(work, product, c), load(work, gradient, c)))


@compile_kernel()
def add_normal_products(
    problem: FlatLeastSquaresProblem,
    first: int,
    vectors: Floats,
    with_targets: np.float32,
    out: Floats,
) -> None:
    """Do `_add_normal_product` for the rows from `first` on, with one row of `vectors` each."""
    work = np.zeros((2, vectors.shape[1]), np.float32)
    for index in range(len(vectors)):
        for c in range(0, vectors.shape[1], LANES):
            store(work, 0, c, load(vectors, index, c))
            store(work, 1, c, load(out, index, c))
        _add_normal_product(problem, first + index, work, 0, 1, with_targets)
        for c in range(0, vectors.shape[1], LANES):
            store(out, index, c, load(work, 1, c))


@compile_kernel(inline=True)
def _dot_rows(table: Floats, first_row: int, second_row: int) -> np.float32:
    sums = broadcast_scalar(0)
    for c in range(0, table.shape[1], LANES):
        sums = fma(load(table, first_row, c), load(table, second_row, c), sums)
    return reduce_sum(sums)


@compile_kernel(inline=True)
def _add_normal_product(
    problem: FlatLeastSquaresProblem,
    row: int,
    work: Floats,
    source: int,
    out: int,
    with_targets: np.float32,
) -> None:
    """Add Σ weight (a·v − t) a to `work[out]`, where v is `work[source]`; or the same without t."""
    features = problem.features
    width = work.shape[1]
    last = len(problem.columns) - 1
    end = problem.starts[row + 1]
    for j in range(problem.starts[row], end, 4):  # four ratings at once, so that their sums overlap
        j0, j1, j2, j3 = j, min(j + 1, end - 1), min(j + 2, end - 1), min(j + 3, end - 1)
        c0, c1 = problem.columns[j0], problem.columns[j1]
        c2, c3 = problem.columns[j2], problem.columns[j3]
        s0 = s1 = s2 = s3 = broadcast_scalar(0)
        for c in range(0, width, LANES):
            for slot in range(4):
                prefetch_entry = np.uint64(min(j + _PREFETCH_DISTANCE + slot, last))
                prefetch(features, problem.columns[prefetch_entry], c)
            v = load(work, source, c)
            s0, s1 = fma(v, load(features, c0, c), s0), fma(v, load(features, c1, c), s1)
            s2, s3 = fma(v, load(features, c2, c), s2), fma(v, load(features, c3, c), s3)
        weight = problem.row_weights[row]
        r0 = _compute_weighted_error(problem, j0, reduce_sum(s0), with_targets)
        r1 = _compute_weighted_error(problem, j1, reduce_sum(s1), with_targets)
        r2 = _compute_weighted_error(problem, j2, reduce_sum(s2), with_targets)
        r3 = _compute_weighted_error(problem, j3, reduce_sum(s3), with_targets)
        e0 = broadcast_scalar(r0 * weight)
        e1 = broadcast_scalar(r1 * weight * np.float32(j1 > j0))
        e2 = broadcast_scalar(r2 * weight * np.float32(j2 > j1))
        e3 = broadcast_scalar(r3 * weight * np.float32(j3 > j2))
        for c in range(0, width, LANES):
            sums = fma(e0, load(features, c0, c), load(work, out, c))
            sums = fma(e2, load(features, c2, c), fma(e1, load(features, c1, c), sums))
            store(work, out, c, fma(e3, load(features, c3, c), sums))


@compile_kernel(inline=True)
def _compute_weighted_error(
    problem: FlatLeastSquaresProblem, j: int, fitted: np.float32, with_targets: np.float32
) -> np.float32:
    column = np.uint32(problem.columns[np.uint64(j)])
    target = problem.values[np.uint64(j)] - problem.offsets[column]
    return problem.column_weights[column] * (fitted - with_targets * target)
