"""Stream results to stdout, with no Python loop over their rows."""

import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from rich.cells import cell_len

from mf_torch.cli.terminal import escape_controls
from mf_torch.data import ids
from mf_torch.evaluation.metrics import format_score
from mf_torch.io.spreadsheet import format_csv

_BATCH_ROWS = 1 << 17


def print_frames(frames: Iterable[pd.DataFrame], output_format: str) -> None:
    """Print frames that have the same columns as one `table`, `csv` or `json` document."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables use the terminal's encoding; CSV and JSON are UTF-8 on every system.
        encoding = None if output_format == "table" else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    batches = (
        frame[start : start + _BATCH_ROWS]
        for frame in frames
        for start in range(0, len(frame) or 1, _BATCH_ROWS)
    )
    writer = {"table": _format_table, "csv": format_csv, "json": _format_json}[output_format]
    sys.stdout.writelines(writer(batches))


def _format_json(frames: Iterable[pd.DataFrame]) -> Iterator[str]:
    """Yield a JSON array of records, with each float in its shortest round-trip representation.

    `DataFrame.to_json` truncates to 15 decimal places and prints float32 0.1 as 0.100000001490116.
    """
    quote = json.JSONEncoder(ensure_ascii=False).encode
    started = False
    for frame in frames:
        if frame.empty:
            continue
        parts: list[pa.Array | str] = []
        for name, values in frame.items():
            cells = ids.to_arrow(values)
            text = _map_distinct(cells, quote) if _is_text(values) else cells.cast(pa.string())
            parts += [f"{', ' if parts else '{'}{quote(name)}: ", text.fill_null("null")]
        yield ",\n" if started else "[\n"
        yield _join_rows([*parts, "}"], ",\n")
        started = True
    yield "\n]\n" if started else "[]\n"


def _format_table(frames: Iterable[pd.DataFrame]) -> Iterator[str]:
    """Yield an aligned table. Cells are never truncated, so a later frame may widen a column."""
    widths: dict[str, int] = {}
    for index, frame in enumerate(frames):
        header = []
        parts = []
        for name, values in frame.items():
            distinct, codes = ids.factorize(_round_cells(ids.to_arrow(values)))
            texts = [name, *map(_format_cell, distinct.to_pylist())]
            if values.dtype == "float64":  # a column of metrics, some of which are counts
                texts = [text.removesuffix(".0000") for text in texts]
            lengths = [cell_len(text) for text in texts]
            width = widths[name] = max(widths.get(name, 0), *lengths)
            padded = [
                text + " " * (width - length) if _is_text(values) else text.rjust(width)
                for text, length in zip(texts, lengths, strict=True)
            ]
            header.append(padded[0])
            parts += ["  ", pa.array(padded[1:], pa.string()).take(codes)]
        if index == 0:
            yield f"{'  '.join(header)}\n{'  '.join('-' * width for width in widths.values())}\n"
        if not frame.empty:
            yield _join_rows(parts[1:], "\n") + "\n"


def _round_cells(cells: pa.Array) -> pa.Array:
    """Round float32 `cells` to the printed precision, leaving fewer distinct values to format."""
    if cells.type != pa.float32():
        return cells
    return pc.if_else(pc.less(pc.abs(cells), 0.01), cells, pc.round(cells, 4))


def _format_cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return format_score(value)
    return escape_controls(str(value))


def _is_text(values: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(values)


def _map_distinct(cells: pa.Array, render: Callable[[str], str]) -> pa.Array:
    distinct, codes = ids.factorize(cells)
    return pa.array([render(text) for text in distinct.to_pylist()], pa.string()).take(codes)


def _join_rows(parts: list[pa.Array | str], row_separator: str) -> str:
    rows = pc.utf8_rtrim(pc.binary_join_element_wise(*parts, ""), " ")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), row_separator)[0].as_py()
