"""Opens a file, a directory of part files or a DataFrame, detecting the format by content."""

import re
import zipfile
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import compress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mf_torch.errors import UserError
from mf_torch.io.formats.columnar import ParquetTable, open_workbook
from mf_torch.io.formats.delimited import DelimitedTable, NetflixTable, find_separator
from mf_torch.io.formats.in_memory import open_in_memory
from mf_torch.io.formats.json_records import JsonTable
from mf_torch.io.formats.text import read_blocks
from mf_torch.io.paths import File, Source, locate_file, open_bytes, to_path
from mf_torch.io.schema.layout import find_header
from mf_torch.io.table import Batches, Layout, Row, Table, TableBatch, find_modal_width
from mf_torch.parallel.communicator import Communicator

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_ARRAY = re.compile(rb"""(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\[[\s\0]*[{\["]""")
_JSON_LINES = re.compile(r"""(\s*(#|//|```).*\n)*\s*\{\s*["'}]""")
_NETFLIX = re.compile(r"\s*\d+: *[\r\n]+\d+[,\r\n]")
_UNSUPPORTED_FORMATS = {
    "a PDF document": rb"\A%PDF",
    "a web page or XML": rb"(?i)\A\s*<(!doctype|html|\?xml)",
    "a Matrix Market file": rb"\A%%MatrixMarket",
    "a Git LFS pointer to the data": rb"\Aversion https://git-lfs",
    "a binary file": rb"\A(?!\xff\xfe|\xfe\xff)([^\n]*[\0-\x08]|\x89PNG|(?s:.*)\0.?\0)",
}


def open_table(
    source: Source | File, roles: Sequence[str], separator: str = "", *, kind: str = "ratings"
) -> Table:
    """Open `source` as a table that should have a column for each of `roles`.

    In a directory or a zip, open the standard-named file for `kind`: "ratings", "items" or "users".
    """
    open_file = partial(_open_file, roles=roles, separator=separator)
    if isinstance(source, zipfile.Path):
        table = open_file(source)
    elif path := to_path(source):
        located = locate_file(path, kind)
        if isinstance(located, list):
            table = PartsTable(path, located, open_file)
        else:
            table = open_file(located)
    else:
        table = open_in_memory(source)
    if not (table.names or table.head):
        raise UserError(f"{table.name} is empty.")
    return table


def _open_file(file: File, roles: Sequence[str], separator: str) -> Table:
    with open_bytes(file) as stream:
        prefix = stream.read(1024)
    if prefix.startswith(b"PAR1\x15"):
        return ParquetTable(file)
    if prefix.startswith(_WORKBOOK_SIGNATURES):
        return open_workbook(file, roles)
    for description, pattern in _UNSUPPORTED_FORMATS.items():
        if re.search(pattern, prefix):
            raise UserError(
                f"{file} is {description}, not a table. Save the data as delimited text (such as "
                "CSV in UTF-8), Parquet, JSON or xlsx."
            )
    if _JSON_ARRAY.match(prefix):
        return JsonTable(file, is_array=True)
    first_block = next(read_blocks(file)).decode()
    if _JSON_LINES.match(first_block):
        return JsonTable(file, is_array=False)
    if _NETFLIX.match(first_block):
        return NetflixTable(file, first_block)
    return DelimitedTable(file, first_block, separator or find_separator(first_block, len(roles)))


class PartsTable(Table):
    """A table in several files. The first non-empty part sets the layout; column order may vary."""

    def __init__(
        self, directory: Path, files: list[Path], open_file: Callable[[File], Table]
    ) -> None:
        self.directory = directory
        self.files = files
        self.open_file = open_file
        self.name = f"{directory} ({len(files):,} parts)" if files[1:] else str(files[0])
        parts = (part for part in map(open_file, files) if part.head)
        first = next(parts, None) or open_file(files[0])
        self.head = first.head
        self.names = first.names
        self.keys = [*self._parse_partition_keys(files[0])]

    def iterate_batches(self, layout: Layout, positions: Sequence[int]) -> Batches:
        extra_positions = {
            str(position): position
            for position in positions
            if position not in layout.positions.values()
        }
        layout = layout._replace(positions=layout.positions | extra_positions)
        for file in self.files:
            part = self.open_file(file)
            keys = self._parse_partition_keys(file)
            if not (part.names or part.head):
                continue
            if [*keys] != self.keys:
                raise UserError(f"{file} is not partitioned by {self.keys}, as other parts are.")
            part_layout = _find_part_layout(part, layout, self.head)
            position_map = {
                layout.positions[role]: position for role, position in part_layout.positions.items()
            }
            # For a partition key, read any stored column, to get the row count.
            values = [
                keys[self.keys[~position]] if position < 0 else None for position in positions
            ]
            fallback = min(position_map.values())
            part_positions = [position_map.get(position, fallback) for position in positions]
            for read in part.iterate_batches(part_layout, part_positions):
                yield partial(_append_partition_keys, read, values)

    def select_shard(self, communicator: Communicator) -> Table:
        """Return this rank's consecutive part files, balanced across ranks by size in bytes."""
        sizes = np.array([file.stat().st_size + 1 for file in self.files])
        shard = copy(self)
        ranks = (sizes.cumsum() - sizes / 2) * communicator.size // sizes.sum()
        shard.files = [*compress(self.files, ranks == communicator.rank)]
        return shard

    def _parse_partition_keys(self, file: Path) -> dict[str, str]:
        directory_names = file.relative_to(self.directory).parts[:-1]
        pairs = (map(unquote, name.split("=", 1)) for name in directory_names if "=" in name)
        return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _find_part_layout(part: Table, layout: Layout, first_head: list[Row]) -> Layout:
    stored = {role: position for role, position in layout.positions.items() if position >= 0}
    if not (layout.header and (header := find_header(part, layout.header))):
        if find_modal_width(part.head) < layout.width:
            raise UserError(f"{part.name} has fewer columns than the other parts.")
        return Layout(stored, layout.first_line * (part.head[0] == first_head[0]), layout.width)
    if header.cells == layout.header:
        return Layout(stored, header.line + 1, layout.width)
    names = {role: layout.header[position] for role, position in stored.items()}
    if missing_names := {*names.values()} - {*header.cells}:
        raise UserError(
            f"{part.name} lacks the column {min(missing_names)!r}, which other parts have."
        )
    positions = {role: header.cells.index(name) for role, name in names.items()}
    return Layout(positions, header.line + 1, header.width)


def _append_partition_keys(read: Callable[[], TableBatch], values: list[str | None]) -> TableBatch:
    batch = read()
    pairs = zip(batch.columns, values, strict=True)
    columns = [column if key is None else pa.repeat(key, len(column)) for column, key in pairs]
    return TableBatch(columns, batch.format_location)
