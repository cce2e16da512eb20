"""JSON records: one on each line, or all in one array."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.json

from mf_torch.data.ids import format_id, to_arrow
from mf_torch.errors import UserError
from mf_torch.io.formats.text import MAX_LINE_BYTES, TextTable, read_blocks, read_utf8
from mf_torch.io.paths import File
from mf_torch.io.table import COMMENT_MARKS, HEAD_ROWS, Layout, Row, RowError

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


class JsonTable(TextTable):
    def __init__(self, file: File, *, is_array: bool) -> None:
        self.file = file
        self.name = str(file)
        self.is_array = is_array
        self.unit = "record" if is_array else "line"
        try:
            first_records = islice(_parse_records(next(self.iterate_blocks())), HEAD_ROWS)
            records = {line: record for line, record in first_records if record}
        except RowError as error:
            raise UserError(f"{file}, {self.unit} {error.row}: {error.problem}") from None
        self.fields = list({key: None for record in records.values() for key in record})
        self.names = [key.strip() for key in self.fields]
        self.head = [self._parse_row(*entry) for entry in records.items()]
        self.types = [
            _infer_type([record.get(key) for record in records.values()]) for key in self.fields
        ]

    def iterate_blocks(self, layout: Layout | None = None) -> Iterator[bytearray]:
        return _convert_array_to_lines(self.file) if self.is_array else read_blocks(self.file)

    def parse_block(
        self, block: bytearray, layout: Layout, positions: Sequence[int]
    ) -> list[pa.Array]:
        schema = pa.schema({self.fields[position]: self.types[position] for position in positions})
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        return [to_arrow(table[self.fields[position]]) for position in positions]

    def iterate_rows(self, block: bytearray, layout: Layout) -> Iterator[Row]:
        for line, record in _parse_records(block):
            for position in layout.positions.values() if record else ():
                if isinstance(value := (record or {}).get(self.fields[position]), dict | list):
                    raise RowError(line, f"expected text or a number, not {str(value)[:80]}.")
            yield Row(line, []) if record is None else self._parse_row(line, record)

    def _parse_row(self, line: int, record: dict[str, Any]) -> Row:
        return Row(line, [format_id(record.get(key)) or "" for key in self.fields])


def _parse_records(block: bytearray) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield the object on each line that is not blank, or None for a comment."""
    for line, raw in enumerate(block.splitlines(), 1):
        text = raw.decode().strip()
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(text)
        if isinstance(record, dict) or text.startswith(COMMENT_MARKS):
            yield line, record
        elif text:
            hint = "Save one object for each row, on a line of its own or in one array."
            raise RowError(line, f"{text[:80]!r} is not a whole JSON object. {hint}")


def _convert_array_to_lines(file: File) -> Iterator[bytearray]:
    """Stream a JSON array as JSON Lines. Unparsed trailing text becomes an invalid last line."""
    text = ""
    lines = list[str]()
    decoder = json.JSONDecoder()
    for chunk in read_utf8(file):
        if lines:
            yield bytearray("".join(lines), "utf-8")
        text += re.sub(r"[\r\n]", " ", chunk.decode())
        start = 0
        lines = []
        with suppress(ValueError, RecursionError):
            while gap := _BETWEEN_RECORDS.match(text, start):
                _, start = decoder.raw_decode(text, gap.end())
                lines.append(text[gap.end() : start] + "\n")
        if len(text := text[start:]) > MAX_LINE_BYTES:
            break
    remainder = "" if text.strip() == "]" else text.strip(", ") or "(the end of the file)"
    yield bytearray("".join(lines) + remainder, "utf-8")


def _infer_type(values: list[object]) -> pa.DataType:
    types = {type(value) for value in values if value is not None}
    # Integral floats may be ids, in a column with integers too large for float64.
    has_fractions = any(isinstance(value, float) and not value.is_integer() for value in values)
    if types == {float} or (has_fractions and str not in types):
        return pa.float64()
    return pa.int64() if types == {int} else pa.string()
