"""Tables with typed cells: Parquet files, workbooks and in-memory columns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from mf_torch.data.ids import format_id, to_arrow
from mf_torch.errors import UserError
from mf_torch.io.paths import File, open_bytes
from mf_torch.io.schema.columns import find_best_columns
from mf_torch.io.table import HEAD_ROWS, Batches, Layout, Row, Table, TableBatch

BATCH_ROWS = 1 << 19


class ParquetTable(Table):
    def __init__(self, file: File) -> None:
        self.file = file
        self.name = str(file)
        with self._open() as parquet:
            self.fields = parquet.schema_arrow.names
        self.names = [field.strip() for field in self.fields]

    @cached_property
    def head(self) -> list[Row]:  # type: ignore[override]
        with self._open() as parquet:
            columns: Any = next(parquet.iter_batches(HEAD_ROWS, use_threads=False), [])
            return _read_first_rows([*columns], 1)

    def iterate_batches(self, layout: Layout, positions: Sequence[int]) -> Batches:
        fields = [self.fields[position] for position in positions]
        first_row = 1
        with self._open() as parquet:
            for batch in parquet.iter_batches(BATCH_ROWS, columns=fields, use_threads=False):
                yield partial(
                    _build_batch, self.name, first_row, [batch[field] for field in fields]
                )
                first_row += len(batch)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        with open_bytes(self.file) as stream:
            try:
                yield ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
            except pa.ArrowException as error:
                raise UserError(f"{self.name} is damaged or truncated: {error}") from error


class MemoryTable(Table):
    def __init__(self, name: str, columns: list[Any], first_row: int) -> None:
        self.name = name
        self.columns = columns
        self.first_row = first_row
        self.head = _read_first_rows(columns, first_row)

    def iterate_batches(self, layout: Layout, positions: Sequence[int]) -> Batches:
        first_index = max(0, layout.first_line - self.first_row)
        for start in range(first_index, len(self.columns[0]), BATCH_ROWS):
            columns = [self.columns[position][start : start + BATCH_ROWS] for position in positions]
            yield partial(_build_batch, self.name, start + self.first_row, columns)


def open_workbook(file: File, roles: Sequence[str]) -> Table:
    """Return the sheet whose column names best match `roles`."""
    from python_calamine import CalamineError, CalamineWorkbook

    def score_sheet(sheet: Table) -> tuple[int, bool, bool]:
        headers = [dict(enumerate(row.cells)) for row in sheet.head[:20]]
        match_counts = [
            sum(bool(find_best_columns(role, cells)) for role in roles) for cells in headers
        ]
        is_table = len(sheet.head) > 1 and sheet.head[-1].width >= len(roles)
        return max(match_counts, default=0), is_table, bool(sheet.head)

    sheets = []
    try:
        with open_bytes(file) as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            for title in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
                columns = [
                    [*map(format_id, cells)] for cells in zip(*sheet.to_python(), strict=True)
                ]
                first_row = 1 + (sheet.start or (0, 0))[0]
                sheets.append(MemoryTable(f"{file}, sheet {title}", columns, first_row))
    except CalamineError as error:
        raise UserError(f"{file} is not a workbook that can be read: {error}.") from error
    best, *others = sorted(sheets, key=score_sheet, reverse=True)
    if others and best.head and score_sheet(others[0]) == score_sheet(best):
        names = f"{best.name}; {others[0].name}"
        raise UserError(f"Found several sheets that match: {names}. Save one as its own file.")
    return best


def _read_first_rows(columns: list[Any], first_row: int) -> list[Row]:
    heads = (column[:HEAD_ROWS] for column in columns)
    heads = (
        head.to_pylist() if isinstance(head, pa.Array | pa.ChunkedArray) else head for head in heads
    )
    rows = enumerate(zip(*heads, strict=True), first_row)
    text_rows = (
        Row(line, [(format_id(cell) or "").strip() for cell in cells]) for line, cells in rows
    )
    return [row for row in text_rows if row.width]


def _build_batch(name: str, first_row: int, columns: list[Any]) -> TableBatch:
    return TableBatch([*map(to_arrow, columns)], lambda index: f"{name}, row {first_row + index}")
