"""Selection of the candidate items for a top-k query."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Self

import numpy as np

from mf_torch.arrays import Floats, Integers, Mask, Rows
from mf_torch.backends.base import Backend
from mf_torch.data.csr import compute_weighted_median_count
from mf_torch.errors import UserError
from mf_torch.option_formatting import format_flag

_MAX_DEFAULT_MINIMUM = 20
_MIN_CANDIDATES = 100


@dataclass(frozen=True, eq=False)
class Candidates:
    """The penalty added to each item's score: 0 for a candidate, and otherwise minus infinity."""

    penalty: Floats
    stop: int  # no candidate has this index or more; unrated items come last, and may be many
    fallback: Floats | None = None  # replaces `penalty` for a query whose result would be empty

    @classmethod
    def from_masks(cls, allowed: Mask, fallback: Mask | None = None) -> Self:
        penalties = np.array([-np.inf, 0], np.float32)
        fallback_penalty = None if fallback is None else penalties.take(fallback.view(np.uint8))
        stop = len(allowed) - int((allowed if fallback is None else fallback)[::-1].argmax())
        return cls(penalties.take(allowed.view(np.uint8)), stop, fallback_penalty)

    def to(self, backend: Backend) -> Self:
        """Return a copy on `backend`, for `find_top_items`."""
        fallback = None if self.fallback is None else backend.to_device(self.fallback)
        return type(self)(backend.to_device(self.penalty), self.stop, fallback)

    def exclude_rows(self, rows: Rows) -> Self:
        copies = [
            penalty.copy() for penalty in (self.penalty, self.fallback) if penalty is not None
        ]
        for copy in copies:
            copy[rows] = -np.inf
        return type(self)(copies[0], self.stop, *copies[1:])

    @property
    def is_empty(self) -> bool:
        return bool((self.penalty if self.fallback is None else self.fallback).max() < 0)


class CandidateSelector:
    """Excludes rarely rated items, whose factors are mostly noise, from top-k results."""

    def __init__(self, counts: Integers, configured_minimum: int | None) -> None:
        self._counts = counts
        self._configured_minimum = configured_minimum
        self._cache: dict[int, Candidates] = {}  # of the last minimum, which a server repeats

    @classmethod
    def create_for_recommendations(
        cls, counts: Integers, minimum: int | None, ranks_rare_items: bool
    ) -> Self:
        return cls(counts, 1 if minimum is None and ranks_rare_items else minimum)

    @cached_property
    def default_minimum(self) -> int:
        """The number of training ratings that a candidate needs, unless a query overrides it.

        It is min(20, m / 5), where m is the rating-weighted median item count. It is then lowered
        until it admits 100 items, or half of a smaller catalog.
        """
        if self._configured_minimum is not None:
            return self._configured_minimum
        counts = self._counts[self._counts > 0]
        candidate_count = min(_MIN_CANDIDATES, (len(counts) + 1) // 2)
        return max(
            1,
            min(
                _MAX_DEFAULT_MINIMUM,
                compute_weighted_median_count(counts) // 5,
                _find_nth_largest(counts, candidate_count),
            ),
        )

    @cached_property
    def default(self) -> Candidates:
        is_trained = self._counts > 0
        return Candidates.from_masks(
            is_trained & (self._counts >= self.default_minimum), is_trained
        )

    def select_candidates(
        self, n: int, minimum: int | None, only: Rows | None = None, exclude: Rows | None = None
    ) -> Candidates:
        _check_count("n", n, lowest=1)
        if minimum is not None:
            _check_count("the minimum of ratings", minimum, lowest=0)
        if only is None:
            candidates = self.default if minimum is None else self._select_by_minimum(minimum)
            candidates = candidates if exclude is None else candidates.exclude_rows(exclude)
        else:
            candidates = self._select_among(
                np.setdiff1d(only, [] if exclude is None else exclude), n, minimum
            )
        if not candidates.is_empty:
            return candidates
        if minimum and not self.select_candidates(n, None, only, exclude).is_empty:
            max_count = self._counts[self.select_candidates(n, 0, only, exclude).penalty == 0].max()
            raise UserError(
                f"No item has {minimum} ratings: the most is {max_count}. Lower the minimum."
            )
        options = ", ".join(map(format_flag, ("only", "exclude", "where")))
        raise UserError(
            f"No item is left to list. Check {options}. Items with no rating are listed only with "
            f"{format_flag('new', True)}."
        )

    def _select_by_minimum(self, minimum: int) -> Candidates:
        if (candidates := self._cache.get(minimum)) is None:
            candidates = Candidates.from_masks(self._counts >= max(minimum, 1))
            self._cache = {minimum: candidates}
        return candidates

    def _select_among(self, rows: Rows, n: int, minimum: int | None) -> Candidates:
        counts = np.zeros_like(self._counts)
        counts[rows] = self._counts[rows]
        if minimum is not None:
            return Candidates.from_masks(counts >= max(minimum, 1))
        # A query with `only` expects n results, so the minimum is lowered to admit n of `rows`.
        selected_counts = self._counts[rows]
        lowered_minimum = min(
            self.default_minimum, _find_nth_largest(selected_counts[selected_counts > 0], n)
        )
        return Candidates.from_masks(counts >= max(lowered_minimum, 1), counts > 0)


def _find_nth_largest(counts: Integers, n: int) -> int:
    """Return the nth largest count, or the smallest if there are fewer."""
    return int(np.sort(counts)[-n:][0]) if len(counts) else 0


def _check_count(name: str, value: object, *, lowest: int) -> None:
    if not isinstance(value, Integral) or int(value) < lowest:
        raise UserError(f"Expected {name} to be a whole number from {lowest} up, not {value!r}.")
