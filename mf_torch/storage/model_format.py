"""Writing a model directory, and reading all of it or only what one query needs.

Format 2 only adds to format 1, so one reader opens both. docs/format.md lists the files.
"""

import json
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import ENTITY_TYPES, EntityType, Kind
from mf_torch.data.event_log import EventLog
from mf_torch.errors import UserError
from mf_torch.fold_in import FOLD_IN_TYPES
from mf_torch.inference.saved_model import SavedModel
from mf_torch.inference.uncertainty import PosteriorSummary, Uncertainty
from mf_torch.io.files import is_occupied, save_arrays, write_atomically
from mf_torch.parallel.communicator import Communicator
from mf_torch.scoring.factors import Factors
from mf_torch.storage import stored_keys
from mf_torch.storage.checksums import (
    MANIFEST,
    CheckedArrays,
    CheckedFile,
    DamagedError,
    read_manifest,
    write_manifest,
)
from mf_torch.storage.sharded_arrays import save_sharded
from mf_torch.storage.stored_keys import dump_attributes, load_attributes, select_attributes

RowRanges = list[range] | None  # the rows to read; None means all rows

_HELD_OUT_SPLITS = ("valid", "test", "held_out")  # format 1 merges the first two as `held_out`
_RANKING_PREFIX = "ranking."  # of the stored keys of the ranking factors
_USER_TABLE_KEYS = ("user_factors.weight", "user_bias.weight")
EXTRAS = (*stored_keys.MODEL_TABLES, "events")
_FOLD_INS = {fold_in_type.stored_name: fold_in_type for fold_in_type in FOLD_IN_TYPES}


def contains_model(directory: Path) -> bool:
    """Return whether `directory` contains a saved model, complete or not."""
    return (directory / MANIFEST).exists() or (directory / "weights.safetensors").exists()


def write_model(
    model: SavedModel,
    directory: Path,
    *,
    overwrite: bool,
    communicator: Communicator = Communicator(),
) -> None:
    """Write `model` to `directory`. Each rank holds a shard of the users; rank 0 writes them."""
    communicator.run_on_main_process(
        lambda: _check_output_directory(directory, overwrite=overwrite)
    )
    factors_by_prefix = {"": model.factors}
    if model.ranking:
        factors_by_prefix[_RANKING_PREFIX] = model.ranking
    weights: dict[str, Any] = {}
    ratings: dict[str, Any] = {}
    for split, matrix in {"trained": model.trained, **model.held_out}.items():
        indptr = communicator.compute_prefix_sum(len(matrix)) + matrix.indptr
        if not communicator.is_main_process:
            indptr = indptr[1:]  # the first offset equals the previous rank's last
        columns = {"starts": indptr, "items": matrix.indices, "values": matrix.data}
        columns |= {} if matrix.times is None else {"times": matrix.times}
        ratings |= {f"{split}.{name}": column for name, column in columns.items()}
    history = model.history.astype(object).where(model.history.notna(), None)
    metadata = {
        "scale": [float(bound) for bound in model.scale],
        **dump_attributes(model, stored_keys.MODEL_SCALARS),
        "history": history.to_dict("list"),
    }
    fold_in: dict[str, Any] = {}
    for prefix, factors in factors_by_prefix.items():
        assert factors.fold_in
        metadata[f"{prefix}fold_in"] = name = factors.fold_in.stored_name
        fold_in |= dump_attributes(factors.fold_in, stored_keys.FOLD_INS[name], prefix)
        weights |= {prefix + key: array for key, array in _collect_weights(factors).items()}
    if model.uncertainty:
        metadata["noise"] = model.uncertainty.noise
        for entity_type, summary in zip(ENTITY_TYPES, model.uncertainty[1:], strict=True):
            fold_in |= dump_attributes(summary, stored_keys.POSTERIOR, f"{entity_type}_spread.")
    with (
        write_atomically(directory.resolve())
        if communicator.is_main_process
        else nullcontext() as temporary_path
    ):

        def save_file(name: str, arrays: dict[str, Any], sharded: Collection[str]) -> None:
            path = temporary_path and temporary_path / f"{name}.safetensors"
            save_sharded(arrays, sharded, path, communicator)

        if temporary_path:
            temporary_path.mkdir()
        save_file("weights", weights, [name for name in weights if name.endswith(_USER_TABLE_KEYS)])
        save_file("ratings", ratings | {"item_counts": model.item_counts}, ratings)
        if (events := model.events) is not None:
            events = events._replace(
                users=events.users + communicator.compute_prefix_sum(len(model.user_ids))
            )
            save_file(
                "events", dump_attributes(events, stored_keys.EVENT_LOG), stored_keys.EVENT_LOG
            )
        users = communicator.stream([pa.record_batch({"id": model.user_ids})])
        if not temporary_path:
            deque(users, 0)  # consuming the iterator sends the ids to rank 0
            return
        _write_tables(users, temporary_path / "users.arrow")
        save_arrays(fold_in, temporary_path / "fold_in.safetensors")
        tables = {"items": pa.record_batch({"id": model.item_ids}), "titles": model.titles}
        for name, table in (tables | dump_attributes(model, stored_keys.MODEL_TABLES)).items():
            if table is not None:
                _write_tables(iter([table]), temporary_path / f"{name}.arrow")
        (temporary_path / "about.json").write_text(
            json.dumps(metadata, indent=1) + "\n", encoding="utf-8"
        )
        write_manifest(temporary_path)


def _check_output_directory(directory: Path, *, overwrite: bool) -> None:
    if is_occupied(directory):
        if not _contains_only_model(directory):
            raise UserError(
                f"{directory} exists and is not just a saved model. Choose another path."
            )
        if not overwrite:
            raise UserError(
                f"{directory} already holds a model. Pass overwrite=True to replace it."
            )


def read_model(
    directory: Path, *, users: Sequence[str] | None = None, extras: Collection[str] = EXTRAS
) -> dict[str, Any]:
    """Return the fields of a `SavedModel`.

    User rows take nearly all the space, so a query may limit them to the ids in `users`. `extras`
    names the optional files to read, which few queries need.
    """
    try:
        files = read_manifest(directory)
        for file in files.values():
            file.check_size()
        return _read_fields(files, users) | _read_extras(files, extras)
    except (LookupError, TypeError) as error:  # every other file has passed its checksum
        raise DamagedError(directory / MANIFEST) from error
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or directory}: {error.strerror}.") from error


def _read_fields(files: dict[str, CheckedFile], users: Sequence[str] | None) -> dict[str, Any]:
    metadata = json.loads(files["about.json"].read().tobytes())
    if "kind" in metadata:
        _read_choice(files, metadata, "kind", get_args(Kind))
    weights, ratings, fold_in = (
        CheckedArrays(files[f"{name}.safetensors"]) for name in ("weights", "ratings", "fold_in")
    )
    user_ids, user_ranges = _read_users(files["users.arrow"], users)
    item_ids = _read_table(files["items.arrow"])["id"]
    matrices = {
        split: _read_ratings(ratings, split, user_ranges, len(item_ids))
        for split in ("trained", *_HELD_OUT_SPLITS)
        if f"{split}.starts" in ratings
    }

    def read_factors(prefix: str) -> Factors | None:
        if f"{prefix}user_factors.weight" not in weights:
            return None
        name = _read_choice(files, metadata, f"{prefix}fold_in", _FOLD_INS)
        return Factors(
            weights.read(f"{prefix}user_factors.weight", user_ranges),
            weights.read(f"{prefix}item_factors.weight"),
            weights.read(f"{prefix}user_bias.weight", user_ranges)[:, 0],
            weights.read(f"{prefix}item_bias.weight")[:, 0],
            weights.read(f"{prefix}mean").item(),
            _FOLD_INS[name](**load_attributes(fold_in.read, stored_keys.FOLD_INS[name], prefix)),
        )

    def read_posterior(entity_type: EntityType) -> PosteriorSummary:
        summary = PosteriorSummary(
            **load_attributes(fold_in.read, stored_keys.POSTERIOR, f"{entity_type}_spread.")
        )
        if entity_type == "item" or user_ranges is None:
            return summary
        # Users that an update added come last, and have no row in `row_spreads`.
        rows = [span.start for span in user_ranges if span.start < len(summary.row_spreads)]
        return summary._replace(row_spreads=summary.row_spreads[rows])

    uncertainty = (
        Uncertainty(metadata["noise"], *map(read_posterior, ENTITY_TYPES))
        if "noise" in metadata
        else None
    )
    return {
        "uncertainty": uncertainty,
        "fitted": read_factors(""),
        "ranking": read_factors(_RANKING_PREFIX),
        "user_ids": user_ids,
        "item_ids": item_ids,
        "titles": _read_table(files["titles.arrow"]),
        "trained": matrices["trained"],
        "held_out": {split: matrices[split] for split in _HELD_OUT_SPLITS if split in matrices},
        "item_counts": ratings.read("item_counts"),
        "scale": tuple(metadata["scale"]),
        "history": pd.DataFrame(metadata["history"], dtype=float).astype({"epoch": int}),
        **select_attributes(metadata, stored_keys.MODEL_SCALARS),
    }


def _read_choice(
    files: dict[str, CheckedFile], metadata: dict[str, Any], key: str, choices: Collection[str]
) -> str:
    if metadata[key] not in choices:
        raise UserError(
            f"{files['about.json'].path} has {key}={metadata[key]}, and this version of mf-torch "
            f"reads only {', '.join(choices)}. Upgrade mf-torch to open it."
        )
    return metadata[key]


def _read_extras(files: dict[str, CheckedFile], names: Collection[str]) -> dict[str, Any]:
    tables = {key: _read_table(files[f"{key}.arrow"]) for key in names if f"{key}.arrow" in files}
    extras = select_attributes(tables, stored_keys.MODEL_TABLES)
    if "events" in names and "events.safetensors" in files:
        arrays = CheckedArrays(files["events.safetensors"])
        extras["events"] = EventLog(**load_attributes(arrays.read, stored_keys.EVENT_LOG))
    return extras


def _collect_weights(factors: Factors) -> dict[str, Any]:
    """Return the arrays of `factors` under the keys of the torch module's `state_dict`."""
    return {
        "user_factors.weight": factors.users,
        "item_factors.weight": factors.items,
        "user_bias.weight": factors.user_bias[:, None],
        "item_bias.weight": factors.item_bias[:, None],
        "mean": np.array(factors.mean, np.float32),
    }


def _read_users(
    file: CheckedFile, requested_ids: Sequence[str] | None
) -> tuple[pa.Array, RowRanges]:
    requested = pa.array(requested_ids or [], pa.large_string())
    if requested_ids is not None and not requested_ids:
        return requested, []
    ids = _read_table(file)["id"]
    if requested_ids is None:
        return ids, None
    rows = pc.indices_nonzero(pc.is_in(ids, pc.utf8_trim_whitespace(requested)))
    return ids.take(rows), [range(row, row + 1) for row in rows.to_pylist()]


def _read_ratings(
    file: CheckedArrays, split: str, user_ranges: RowRanges, item_count: int
) -> CSRMatrix:
    if user_ranges is None:
        indptr = file.read(f"{split}.starts")
        entry_ranges = None
    else:
        offsets = file.read(
            f"{split}.starts", [range(rows.start, rows.stop + 1) for rows in user_ranges]
        )
        entry_ranges = [range(*pair) for pair in offsets.reshape(-1, 2).tolist()]
        indptr = np.cumsum([0, *map(len, entry_ranges)])
    items, values = (file.read(f"{split}.{name}", entry_ranges) for name in ("items", "values"))
    times = file.read(f"{split}.times", entry_ranges) if f"{split}.times" in file else None
    return CSRMatrix(indptr, items, values, item_count, times)


def _write_tables(tables: Iterator[pa.RecordBatch], path: Path) -> None:
    first = next(tables)
    with path.open("wb") as file, pa.ipc.new_file(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_batch(table)


def _read_table(file: CheckedFile) -> pa.RecordBatch:
    reader = pa.ipc.open_file(pa.py_buffer(file.read()))
    batches = [*map(reader.get_batch, range(reader.num_record_batches))]
    return pa.concat_batches(batches) if batches[1:] else batches[0]


def _contains_only_model(directory: Path) -> bool:
    """Return whether `directory` contains a saved model and no other file."""
    try:
        names = {MANIFEST, *read_manifest(directory)}
        return all(path.name in names and path.is_file() for path in directory.iterdir())
    except (UserError, OSError):
        return False
