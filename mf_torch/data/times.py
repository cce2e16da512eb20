"""Timestamps of interactions, with ambiguous day/month orders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mf_torch.arrays import Integers
from mf_torch.errors import UserError

NO_TIME = np.iinfo(np.int64).min
DAY = 86_400e6


@dataclass(frozen=True, eq=False)
class Times:
    """Microseconds since 1970, or NO_TIME.

    If a file does not determine whether 01/02/2024 is in January or February, `values` holds the
    day-first reading and `swapped` the month-first one. The file is accepted while both readings
    give the same result.
    """

    values: Integers
    swapped: Integers | None = None
    source: str = "the ratings"
    order: str | None = None  # "day first" or "month first", if the file shows which

    def __getitem__(self, indices: NDArray[Any]) -> Self:
        swapped = None if self.swapped is None else self.swapped[indices]
        return type(self)(self.values[indices], swapped, self.source, self.order)

    def resolve_date_order(self, order: str | None) -> Self:
        """Resolve ambiguous dates by `order`, which was inferred from another file."""
        if self.swapped is None or order is None:
            return self
        return type(self)(self.values if order == "day first" else self.swapped)

    @property
    def earliest(self) -> Integers:
        """The earlier of each row's two readings."""
        return self.values if self.swapped is None else np.minimum(self.values, self.swapped)

    def get_unambiguous_times(self) -> Integers:
        """Return the times. Raise UserError if a date is ambiguous."""
        return self.evaluate_unambiguously("their ages", np.asarray)

    @classmethod
    def create_missing(cls, size: int) -> Self:
        return cls(np.full(size, NO_TIME))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts])
        if not (ambiguous_sources := [part.source for part in parts if part.swapped is not None]):
            return cls(values, order=parts[0].order)
        swapped = [part.values if part.swapped is None else part.swapped for part in parts]
        return cls(values, np.concatenate(swapped), ambiguous_sources[0])

    def evaluate_unambiguously(
        self,
        subject: str,
        rule: Callable[[Integers], NDArray[Any]],
        effect: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray,
    ) -> NDArray[Any]:
        """Return `rule(times)`. Raise UserError if its `effect` depends on the day/month order."""
        result = rule(self.values)
        if self.swapped is None or np.array_equal(effect(result), effect(rule(self.swapped))):
            return result
        raise UserError(
            f"The dates in {self.source} can be read day first or month first, and that changes "
            f"{subject}. Save them with the year first, as in 2024-01-31."
        )
