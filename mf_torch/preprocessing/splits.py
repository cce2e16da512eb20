"""Splits of interactions into training, validation and test sets."""

import logging
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mf_torch.arrays import Integers, Mask
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.randomness import derive_salt, draw_pairs
from mf_torch.data.times import NO_TIME
from mf_torch.errors import UserError
from mf_torch.options import Options
from mf_torch.parallel.communicator import Communicator
from mf_torch.preprocessing.dataset import Dataset

logger = logging.getLogger(__name__)

Fraction = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True, eq=False)
class DataSplit:
    """The sets of a split, as matrices of the same shape."""

    train: CSRMatrix
    valid: CSRMatrix | None
    test: CSRMatrix | None
    folds: list[tuple[CSRMatrix, CSRMatrix]]  # (training, validation) partitions of `train`
    left_out: Counter[str]  # rows dropped by deduplication, by reason

    @property
    def named(self) -> dict[str, CSRMatrix]:
        """The sets that are not None, by name."""
        parts = {"train": self.train, "valid": self.valid, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}


class Split(Options):
    """No test set, and a random validation set if one is needed."""

    needs_times: ClassVar[bool] = False

    seed: int
    valid_fraction: Fraction
    valid_on: Literal["all", "known"] = "all"

    def split_dataset(
        self, dataset: Dataset, communicator: Communicator, *, validate: bool
    ) -> DataSplit:
        """Split the rows, then deduplicate each set separately."""
        test = dataset.test_file_mask
        left_out = Counter[str]()

        def select_set(mask: Mask) -> CSRMatrix:
            ratings, dropped = dataset.select_pairs(mask)
            left_out.update(dropped)
            return ratings

        if test is None:
            test = self.test_part(dataset, communicator)
        rest = np.ones(len(dataset.ratings), bool) if test is None else ~test
        folds = [
            (dataset.select_pairs(rest & ~fold)[0], dataset.select_pairs(rest & fold)[0])
            for fold in self.create_folds(dataset)
        ]
        valid = (
            rest & self.select_validation_set(dataset, rest, communicator)
            if validate and not folds
            else None
        )
        return DataSplit(
            train=select_set(rest if valid is None else rest & ~valid),
            valid=None if valid is None else select_set(valid),
            test=None if test is None else select_set(test),
            folds=folds,
            left_out=+left_out,
        )

    def test_part(self, dataset: Dataset, communicator: Communicator) -> Mask | None:
        return None

    def select_validation_set(
        self, dataset: Dataset, rest: Mask, communicator: Communicator
    ) -> Mask:
        return self._draw_keys(dataset, "valid") < int(self.valid_fraction * 2**32)

    def create_folds(self, dataset: Dataset) -> list[Mask]:
        return []

    def _draw_keys(self, dataset: Dataset, purpose: str) -> NDArray[np.uint32]:
        hashes = dataset.users.hashes, dataset.items.hashes
        return draw_pairs(dataset.ratings, *hashes, derive_salt(purpose, self.seed))


class NoSplit(Split):
    name: Literal["none"]


class RandomSplit(Split):
    """Each pair is in the test set with probability `test_fraction`."""

    name: Literal["random"]
    test_fraction: Fraction

    def test_part(self, dataset: Dataset, communicator: Communicator) -> Mask | None:
        if not self.test_fraction:
            return None
        return self._draw_keys(dataset, "test") < int(self.test_fraction * 2**32)


class KFoldSplit(RandomSplit):
    """Each pair outside the test set is in the validation set of one of `n` folds."""

    name: Literal["kfold"]  # type: ignore[assignment]
    test_fraction: Annotated[float, Field(ge=0, lt=1)]
    n: Annotated[int, Field(ge=2, le=100)]

    def create_folds(self, dataset: Dataset) -> list[Mask]:
        fold = self._draw_keys(dataset, "fold") % self.n
        return [fold == index for index in range(self.n)]


class PerUserSplit(Split):
    """n random test ratings from each user who has more than n."""

    name: Literal["per_user"]
    n: Annotated[int, Field(ge=1)]

    def test_part(self, dataset: Dataset, communicator: Communicator) -> Mask:
        counts = dataset.ratings.row_counts
        if skipped_count := int(communicator.sum(np.count_nonzero(counts <= self.n))):
            logger.info(
                f"Users with {self.n} ratings or fewer, who train on them all: {skipped_count:,}"
            )
        return self._select_per_user(dataset, np.where(counts > self.n, self.n, 0), communicator)

    def _select_per_user(
        self, dataset: Dataset, sizes: Integers, communicator: Communicator
    ) -> Mask:
        return _select_lowest_per_user(dataset.ratings, self._draw_keys(dataset, "test"), sizes)


class LatestSplit(PerUserSplit):
    """Each user's latest `n` ratings are the test set; the next latest are the validation set."""

    needs_times = True

    name: Literal["latest"]  # type: ignore[assignment]

    def select_validation_set(
        self, dataset: Dataset, rest: Mask, communicator: Communicator
    ) -> Mask:
        counts = dataset.ratings.sum_by_row(rest)
        sizes = np.minimum(np.ceil(self.valid_fraction * counts), counts - 1).clip(0)
        return self._select_per_user(dataset, sizes.astype(np.int64), communicator, mask=rest)

    def _select_per_user(
        self,
        dataset: Dataset,
        sizes: Integers,
        communicator: Communicator,
        mask: Mask | None = None,
    ) -> Mask:
        mask = np.ones(len(dataset.ratings), bool) if mask is None else mask
        ratings = dataset.ratings
        draws = self._draw_keys(dataset, "test")

        def select_latest(times: Integers) -> Mask:
            times = np.where(mask, times, NO_TIME)
            # Preselect by float32 age, so that few ratings need an exact sort. Non-negative floats
            # sort like their bit patterns.
            rounded = (float(times.max(initial=NO_TIME)) - times).astype(np.float32)
            selected = _select_lowest_per_user(ratings, rounded.view(np.uint32), sizes)
            order = np.lexsort((draws[selected], times[selected]))
            ages = np.empty(len(order), np.uint32)
            ages[order[::-1]] = np.arange(len(order))
            selected[selected] = _select_lowest_per_user(
                ratings.filter_entries(selected), ages, sizes
            )
            return selected

        return dataset.require_times(
            f"split={self.name}", mask, communicator
        ).evaluate_unambiguously("the split", select_latest)


class TemporalSplit(Split):
    """The latest ratings are the test set; the next latest are the validation set."""

    needs_times = True

    name: Literal["temporal"]
    test_fraction: Fraction

    def test_part(self, dataset: Dataset, communicator: Communicator) -> Mask:
        return self._select_latest(
            dataset, np.ones(len(dataset.ratings), bool), self.test_fraction, communicator
        )

    def select_validation_set(
        self, dataset: Dataset, rest: Mask, communicator: Communicator
    ) -> Mask:
        return self._select_latest(dataset, rest, self.valid_fraction, communicator)

    def _select_latest(
        self, dataset: Dataset, mask: Mask, fraction: float, communicator: Communicator
    ) -> Mask:
        is_later = dataset.require_times(
            f"split={self.name}", mask, communicator
        ).evaluate_unambiguously(
            "the split", lambda times: times > _find_cutoff(times[mask], fraction, communicator)
        )
        if not communicator.sum(np.count_nonzero(is_later & mask)):
            raise UserError(
                f"split=temporal cannot divide {dataset.name}: its times are all the same."
            )
        return is_later


AnySplit = Annotated[
    NoSplit | RandomSplit | KFoldSplit | PerUserSplit | LatestSplit | TemporalSplit,
    Field(discriminator="name"),
]


def _select_lowest_per_user(ratings: CSRMatrix, keys: NDArray[np.uint32], sizes: Integers) -> Mask:
    """Mark the `sizes[user]` ratings with the lowest `keys` in each user's row."""
    by_user = ratings.expand_rows().astype(np.int64) << 32 | keys
    thresholds = np.full(ratings.row_count, -1)
    has_any = sizes > 0
    thresholds[has_any] = np.sort(by_user)[(ratings.indptr[:-1] + sizes - 1)[has_any]]
    return by_user <= np.repeat(thresholds, ratings.row_counts)


def _find_cutoff(times: Integers, fraction: float, communicator: Communicator) -> int:
    """Return the time after which about `fraction` of all ratings lie. Ties stay in one set."""
    times.sort()
    total = int(communicator.sum(len(times)))

    def count_until(time: int) -> int:
        return int(communicator.sum(np.searchsorted(times, time, "right")))

    train_count = max(1, total - max(1, round(fraction * total)))
    cutoff = (
        bisect_left(range(2**63 - 1), train_count, key=lambda t: count_until(t - 2**62)) - 2**62
    )
    return cutoff - 1 if count_until(cutoff) == total and count_until(cutoff - 1) else cutoff
