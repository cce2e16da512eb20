"""Export of the embeddings to .npz, .parquet or .csv."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Floats, Integers, Rows
from mf_torch.data.entities import ENTITY_TYPES, EntityType
from mf_torch.data.ids import argsort_naturally
from mf_torch.errors import UserError
from mf_torch.inference.saved_model import SavedModel
from mf_torch.io.files import write_atomically
from mf_torch.io.spreadsheet import write_csv
from mf_torch.option_formatting import format_flag
from mf_torch.scoring.factors import Factors

_COLUMN_NAMES = {
    "{}_bias": "bias",
    "{}_factors": "factor",
    "ranking_{}_factors": "ranking",
    "{}_vectors": "vector",
}
_BLOCK_ROWS = 1 << 15
_BLOCK_CHARACTERS = 1 << 20
_MOST_PADDING_BYTES = 2 * 10**9


@dataclass(frozen=True)
class _EntityTable:
    kind: EntityType
    rows: Rows  # the indices to export, in order
    ids: pa.Array
    titles: pa.Array
    counts: Integers
    arrays: dict[str, Floats]  # by .npz key, with {} as a placeholder for `kind`


class _ExportData(NamedTuple):
    constants: dict[str, Any]
    entity_tables: list[_EntityTable]


def export_model(model: SavedModel, path: Path, *, overwrite: bool, vectors: str | None) -> None:
    writers = {".npz": _write_npz, ".parquet": _write_parquet, ".csv": _write_csv}
    if path.suffix.lower() not in writers:
        raise UserError(f"Cannot infer the format of {path}. Use .npz, .parquet or .csv.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. To replace it, pass {format_flag('overwrite', True)}.")
    contents = _collect_embeddings(model) if vectors is None else _collect_vectors(model, vectors)
    writers[path.suffix.lower()](contents, path)


def _collect_embeddings(model: SavedModel) -> _ExportData:
    constants = {
        "mean": np.float32(model.factors.mean),
        "min_ratings": model.neighbor_selector.default_minimum,
        "predicts_ratings": model.predicts_ratings,
        "scale": np.array(model.scale),
    }
    entity_tables = []
    for kind in ENTITY_TYPES:
        factors, bias = model.factors.get_weights(kind)
        arrays = {"{}_bias": bias, "{}_factors": factors}
        if model.ranking:  # its biases are zero, so they are omitted
            arrays["ranking_{}_factors"] = model.ranking.get_weights(kind)[0]
        entity_tables.append(
            _build_entity_table(model, kind, argsort_naturally(model.get_ids(kind)), arrays)
        )
    return _ExportData(constants, entity_tables)


def _collect_vectors(model: SavedModel, command: str) -> _ExportData:
    """Omit users and items without factors, since a vector index would return their zero rows."""
    if command not in ("recommend", "similar"):
        raise UserError(f'vectors should be "recommend" or "similar", not {command!r}.')
    if command == "similar":
        tables = [model.get_cosine_factors(kind, "both").items for kind in ENTITY_TYPES]
        selector = model.neighbor_selector
    else:
        tables = _append_biases(model.list_factors)
        selector = model.recommendation_selector
    entity_tables = []
    for kind, table in zip(ENTITY_TYPES, tables, strict=True):
        rows = argsort_naturally(model.get_ids(kind))
        rows = rows[model.has_factors(kind, rows)]
        entity_tables.append(_build_entity_table(model, kind, rows, {"{}_vectors": table}))
    return _ExportData({"min_ratings": max(1, selector.default_minimum)}, entity_tables)


def _append_biases(factors: Factors) -> list[Floats]:
    """Return [p, 1, mean + user bias] and [q, item bias, 1], whose dot product is the score."""
    user_bias = factors.user_bias + np.float32(factors.mean)
    item_bias = factors.item_bias
    if not (user_bias.any() or item_bias.any()):
        return [factors.users, factors.items]
    return [
        np.column_stack([factors.users, np.ones_like(user_bias), user_bias]),
        np.column_stack([factors.items, item_bias, np.ones_like(item_bias)]),
    ]


def _build_entity_table(
    model: SavedModel, kind: EntityType, rows: Rows, arrays: dict[str, Floats]
) -> _EntityTable:
    ids = model.get_ids(kind)
    empty_titles = pa.repeat(pa.scalar("", pa.large_string()), len(ids))
    titles = model.catalog.titles if kind == "item" else empty_titles
    return _EntityTable(kind, rows, ids, titles, model.get_counts(kind), arrays)


def _write_npz(contents: _ExportData, path: Path) -> None:
    arrays = dict(contents.constants)
    texts = {}
    for entity in contents.entity_tables:
        texts[f"{entity.kind}_ids"] = entity.ids.take(entity.rows)
        if entity.kind == "item":
            texts["item_titles"] = entity.titles.take(entity.rows)
        arrays[f"{entity.kind}_counts"] = entity.counts[entity.rows]
        arrays |= {
            name.format(entity.kind): array[entity.rows] for name, array in entity.arrays.items()
        }
    widths = {name: _measure_width(name, text) for name, text in texts.items()}
    with write_atomically(path) as temporary_path, temporary_path.open("wb+") as file:
        np.savez(file, **arrays)
        with ZipFile(file, "a", ZIP_DEFLATED, compresslevel=1) as archive:
            for name, text in texts.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_text(member, text, widths[name])


def _measure_width(name: str, text: pa.Array) -> int:
    lengths = pc.utf8_length(text).to_numpy()
    width = int(lengths.max(initial=1))
    if 4 * (width * len(text) - int(lengths.sum())) > _MOST_PADDING_BYTES:
        raise UserError(
            f"numpy would pad each of the {len(text):,} {name} to the longest, which has "
            f"{width:,} characters, and the limit is {_MOST_PADDING_BYTES / 1e9:g} GB of padding. "
            "Export to .parquet instead."
        )
    return width


def _write_text(member: IO[bytes], text: pa.Array, width: int) -> None:
    """Write a numpy array of strings in blocks, so that its padding is never all in memory."""
    header = {"descr": f"<U{width}", "fortran_order": False, "shape": (len(text),)}
    np.lib.format.write_array_header_1_0(member, header)
    block_rows = max(1, _BLOCK_CHARACTERS // width)
    for start in range(0, len(text), block_rows):
        member.write(np.array(text[start : start + block_rows].to_pylist(), f"<U{width}").tobytes())


def _write_parquet(contents: _ExportData, path: Path) -> None:
    import pyarrow.parquet as pq  # imported lazily, to keep the startup of other queries fast

    tables = _iterate_tables(contents, with_list_columns=True)
    first = next(tables)
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(temporary_path, first.schema) as writer,
    ):
        for table in chain([first], tables):
            writer.write_table(table)


def _write_csv(contents: _ExportData, path: Path) -> None:
    tables = _iterate_tables(contents, with_list_columns=False)
    write_csv((table.to_pandas() for table in tables), path)


def _iterate_tables(contents: _ExportData, *, with_list_columns: bool) -> Iterator[pa.Table]:
    """Yield one table in blocks. Constants repeat in every row, since CSV has no metadata."""
    constants = dict(contents.constants)
    if "scale" in constants:
        constants["scale_min"], constants["scale_max"] = map(float, constants.pop("scale"))
    for entity in contents.entity_tables:
        for rows in np.split(entity.rows, range(_BLOCK_ROWS, len(entity.rows), _BLOCK_ROWS)):
            columns = {
                "kind": pa.repeat(entity.kind, len(rows)),
                "id": entity.ids.take(rows),
                "title": entity.titles.take(rows),
                "ratings": entity.counts[rows],
                **{name: np.full(len(rows), value) for name, value in constants.items()},
            }
            for name, array in entity.arrays.items():
                columns |= _build_columns(
                    _COLUMN_NAMES[name], array[rows], with_list_columns=with_list_columns
                )
            yield pa.table(columns)


def _build_columns(name: str, array: Floats, *, with_list_columns: bool) -> dict[str, Any]:
    if array.ndim == 1:
        return {name: array}
    if name == "vector" and with_list_columns:  # the layout that vector databases import
        return {name: pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])}
    return {f"{name}_{index}": column for index, column in enumerate(array.T)}
