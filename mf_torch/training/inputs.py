"""Load, split and summarize the data of a run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Integers
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import Kind
from mf_torch.data.randomness import compute_digest, hash_ids
from mf_torch.errors import UserError
from mf_torch.io import list_files
from mf_torch.option_formatting import format_setting
from mf_torch.parallel.communicator import Communicator
from mf_torch.preprocessing.attributes import extract_titles, get_title_header
from mf_torch.preprocessing.dataset import Dataset, SourceMetadata, Vocabulary, load_ratings
from mf_torch.preprocessing.sharding import Owners
from mf_torch.preprocessing.splits import DataSplit
from mf_torch.solvers.grid import assign_user_blocks
from mf_torch.solvers.problem import Problem
from mf_torch.training.settings import Settings
from mf_torch.training.sources import Attributes, find_sources


@dataclass(frozen=True, eq=False)
class Inputs:
    """This rank's shard of the data. `counts` and `left_out` cover all ranks."""

    kind: Kind
    users: Vocabulary
    items: Vocabulary
    attributes: Attributes
    source_metadata: SourceMetadata
    owners: Owners
    parts: DataSplit
    problem: Problem
    fold_problems: list[Problem]
    counts: dict[str, int]
    left_out: dict[str, int]
    description: str

    def iterate_problems(self) -> Iterator[tuple[Problem, dict[str, CSRMatrix]]]:
        """Yield each problem and its evaluation sets: the saved model's, then each fold's."""
        yield self.problem, self.parts.named
        for problem, (train, valid) in zip(self.fold_problems, self.parts.folds, strict=True):
            yield problem, {"train": train, "valid": valid}

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of ids, ratings, titles, features and the split.

        It is independent of the row order and of the number of ranks.
        """
        parts = [self.parts.train, self.parts.valid, self.parts.test]
        sums = np.array(
            [0 if part is None else self._compute_checksum(part) for part in parts], np.uint64
        )
        return (
            self.problem.communicator.sum(sums.view(np.int64)).tobytes().hex()
            + self.attributes.compute_digest()
        )

    def _compute_checksum(self, ratings: CSRMatrix) -> int:
        return compute_digest(replace(ratings, times=None), self.users.hashes, self.items.hashes)


def load_inputs(settings: Settings, communicator: Communicator, blocks: int) -> Inputs:
    """Read and split the interactions in this rank's range of the `blocks` user blocks."""
    data = settings.run.data
    split = settings.run.split
    kind = data.find_kind()
    source, attributes = find_sources(data, kind)

    block_stops = [communicator.get_shard(blocks, rank).stop for rank in range(communicator.size)]

    def find_owners(user_ids: pa.Array) -> Integers:
        return np.searchsorted(block_stops, assign_user_blocks(hash_ids(user_ids), blocks), "right")

    dataset = load_ratings(
        source,
        kind=kind,
        test=data.test_path,
        columns=data.columns,
        missing=data.missing,
        keep_history=split.needs_times,
        with_ages=settings.needs_ages,
        owners=find_owners,
        communicator=communicator,
    )
    parts = split.split_dataset(dataset, communicator, validate=settings.validates)
    hashes = dataset.users.hashes, dataset.items.hashes
    features = (
        replace(attributes.user_features, communicator=communicator).select_ids(dataset.users.ids),
        attributes.item_features.select_ids(dataset.items.ids),
    )
    problem, *fold_problems = (
        Problem(ratings, *hashes, communicator, data.detect_strays, *features)
        for part in [parts.train, *(train for train, _ in parts.folds)]
        for ratings in [part.binarize() if kind == "events" else part]
    )
    counts = _count_interactions(dataset, parts, problem)
    left_out = sum(
        communicator.all_gather(dataset.dropped_counts + parts.left_out), dataset.skipped_counts
    )
    name = "the synthetic demo data" if data.path is None and data.url is None else dataset.name
    return Inputs(
        kind,
        dataset.users,
        dataset.items,
        attributes,
        dataset.origin,
        find_owners,
        parts,
        problem,
        fold_problems,
        counts,
        dict(left_out),
        _describe_inputs(name, dataset, attributes, counts, left_out, problem),
    )


def compute_cache_key(settings: Settings) -> tuple[Any, ...]:
    """Return a cache key that changes whenever `load_inputs` could return other inputs."""
    data = settings.run.data
    files = [
        *list_files(data.path),
        *list_files(data.test_path),
        *list_files(data.items_path, "items"),
    ]
    files += list_files(data.users_path, "users")
    stats = [file.stat() for file in files]
    versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return data, settings.run.split, settings.validates, settings.needs_ages, versions


def _count_interactions(dataset: Dataset, parts: DataSplit, problem: Problem) -> dict[str, int]:
    """Count users, items and the ratings of each set. Raise UserError if a set is empty."""
    counts = {"ratings": sum(map(len, parts.named.values())), "users": len(dataset.users)}
    for name, part in parts.named.items():
        counts[f"{name}_ratings"] = len(part)
        if name != "train":
            counts[f"{name}_unknown"] = len(part) - int(
                np.count_nonzero(problem.mark_known_pairs(part))
            )
    counts = dict(
        zip(counts, problem.communicator.sum(list(counts.values())).tolist(), strict=True)
    )

    sizes = [count for name, count in counts.items() if name.endswith("_ratings")]
    sizes += [int(problem.communicator.sum(len(part))) for fold in parts.folds for part in fold]
    test_file_count = None if dataset.test_file_mask is None else counts["test_ratings"]
    if dataset.kind == "events" and (
        test_file_count == 0 or counts["ratings"] == (test_file_count or 0)
    ):
        name = "the test file" if test_file_count == 0 else dataset.name
        raise UserError(f"In {name}, no pair has counts that add up to more than 0.")
    if dataset.kind == "ratings" and test_file_count is not None and not counts["train_ratings"]:
        raise UserError("Nothing is left to train on: every pair is in the test file too.")
    if not all(sizes):
        raise UserError(
            f"{dataset.name} is too small for this split: with {counts['ratings']:,} ratings from "
            f"{counts['users']:,} users, one of its sets is empty. Train on all of them with "
            f"{format_setting('split', 'none')}, and without a sweep or patience."
        )
    if dataset.kind == "ratings":
        return counts | {"items": len(dataset.items)}
    # Users and items whose events all cancelled have empty rows, which are not counted.
    users = np.sum([part.row_counts for part in parts.named.values()], axis=0)
    items = np.sum([part.column_counts for part in parts.named.values()], axis=0)
    user_count = problem.communicator.sum(np.count_nonzero(users))
    items = problem.communicator.sum(items)
    return counts | {"users": int(user_count), "items": int(np.count_nonzero(items))}


def _describe_inputs(
    name: str,
    dataset: Dataset,
    attributes: Attributes,
    counts: dict[str, int],
    left_out: Counter[str],
    problem: Problem,
) -> str:
    ratings = counts["ratings"]
    users = counts["users"]
    items = counts["items"]
    low, high = problem.scale
    columns = [
        f"{role} = {'column ' * label.isdigit()}{label}"
        for role, label in dataset.origin.columns.items()
    ]
    user, item, rating = (dataset.first_row[role] for role in ("user", "item", "rating"))
    titles = extract_titles(attributes.items)
    title_row = pc.index(titles["id"], item).as_py()
    title = f" ({titles['title'][title_row]})" if title_row >= 0 else ""
    if dataset.kind == "ratings":
        first_row = f"gave item {item}{title} a rating of {rating}"
        size = f"ratings of {items:,} items by {users:,} users, from {low:g} to {high:g}"
    else:
        count = f", with a count of {rating}" if "count" in dataset.origin.columns else ""
        first_row = f"had item {item}{title}{count}"
        size = f"pairs of {users:,} users and {items:,} items"
    lines = [
        f"Read {name}{' as events' * (dataset.kind == 'events')}: " + ", ".join(columns),
        f"First row: user {user} {first_row}",
        f"{ratings:,} {size}; density {100 * ratings / (users * items):.3g}%",
        *(f"Left out {count:,}: {reason}" for reason, count in left_out.items()),
    ]
    unused = [name for name in dataset.other_columns if name != get_title_header(attributes.items)]
    if dataset.kind == "events" and unused:
        lines.insert(1, f"Not trained on: {', '.join(unused)}")
    if problem.outlier_count:
        lines.append(
            f"Stray training ratings, which do not widen that scale: {problem.outlier_count:,}"
        )
    if len(titles):
        untitled_count = pc.is_in(dataset.items.ids, titles["id"]).false_count
        lines.append(f"Titles for {max(0, items - untitled_count):,} of the {items:,} items")
    lines += attributes.describe()
    verbs = {"train": "train on", "valid": "validate on", "test": "test on"}
    sizes = [
        f"{verb} {counts[key]:,}"
        for part, verb in verbs.items()
        if (key := f"{part}_ratings") in counts
    ]
    lines.append("Split: " + ", ".join(sizes))
    if unknown_count := counts.get("test_unknown"):
        lines.append(
            f"{unknown_count:,} test {dataset.kind} have a user or an item that is not trained on"
        )
    return "\n  ".join(lines)
