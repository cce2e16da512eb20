"""CSV output with spreadsheet formulas escaped."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mf_torch.io.files import write_atomically

logger = logging.getLogger(__name__)

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix `'` to text that a spreadsheet would evaluate: `=1+1`, but not `-5`."""
    is_formula = pc.match_substring_regex(text, _FORMULA)
    if not pc.any(is_formula).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def format_csv(frames: Iterable[pd.DataFrame]) -> Iterator[str]:
    """Yield the chunks of one CSV file, from `frames` that have the same columns."""
    has_escapes = False
    for index, frame in enumerate(frames):
        if index == 0:
            yield frame.head(0).to_csv(index=False, lineterminator="\n")
        columns = [_format_column(values) for _, values in frame.items()]
        escaped = [
            escape_formulas(cells) if cells.type == pa.large_string() else cells
            for cells in columns
        ]
        has_escapes |= any(
            before is not after and not before.equals(after)
            for before, after in zip(columns, escaped, strict=True)
        )
        sink = pa.BufferOutputStream()
        table = pa.table(escaped, names=list(map(str, frame.columns)))
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))
        yield str(sink.getvalue(), "utf-8")
    if has_escapes:
        logger.warning(
            "In the CSV, text that a spreadsheet would run as a formula has a ' before it."
        )


def write_csv(frames: pd.DataFrame | Iterable[pd.DataFrame], path: Path) -> None:
    """Write a DataFrame, or an iterable of them, to `path` atomically."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        file.writelines(format_csv([frames] if isinstance(frames, pd.DataFrame) else frames))


def _format_column(values: pd.Series) -> pa.Array:
    if pd.api.types.is_numeric_dtype(values):
        return pa.array(values, from_pandas=True)
    return pa.array(values.astype("string[pyarrow]")).cast(pa.large_string())
