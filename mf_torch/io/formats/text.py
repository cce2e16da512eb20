"""Streams a text file as UTF-8 blocks of complete rows, which threads parse independently."""

import codecs
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice

import pyarrow as pa

from mf_torch.errors import UserError
from mf_torch.io.paths import File, open_bytes
from mf_torch.io.table import Batches, Layout, Row, RowError, Table, TableBatch

BLOCK_BYTES = 1 << 22
MAX_LINE_BYTES = 1 << 24
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_ASCII = bytes(range(128))


def read_utf8(file: File) -> Iterator[bytes]:
    """Yield the text as UTF-8 chunks. The encoding is detected at the first non-ASCII byte."""
    with open_bytes(file) as stream:
        chunks = iter(partial(stream.read, BLOCK_BYTES), b"")
        for chunk in chunks:
            if not chunk.isascii():
                import chardet

                chunk += next(chunks, b"")
                detected = chardet.detect(chunk.lstrip(_ASCII), include_encodings=_ENCODINGS)
                text = codecs.iterdecode(chain([chunk], chunks), detected["encoding"] or "utf-8")
                yield from map(str.encode, text)
                return
            yield chunk


def find_line_start(data: bytearray, position: int = -1) -> int:
    """Return where the line at `position` starts. The very last byte may be half of a CRLF."""
    return data.rfind(b"\n", 0, position) + 1 or data.rfind(b"\r", 0, position) + 1


def read_blocks(
    file: File, find_block_end: Callable[[bytearray], int] = find_line_start
) -> Iterator[bytearray]:
    block = bytearray()
    for chunk in read_utf8(file):
        end = find_block_end(block)
        # A quote still open at MAX_LINE_BYTES is literal, so any line end is a valid boundary.
        if not end and len(block) >= MAX_LINE_BYTES and not (end := find_line_start(block)):
            raise UserError(f"{file} has a line past the limit of {MAX_LINE_BYTES >> 20} MB.")
        next_block = block[end:] + chunk
        del block[end:]  # in place, where a slice would copy
        if block:
            yield block
        block = next_block
    yield block


class TextTable(Table):
    """Parses each regular block with Arrow, and falls back to Python for irregular rows."""

    unit = "line"

    @abstractmethod
    def iterate_blocks(self, layout: Layout) -> Iterator[bytearray]: ...

    @abstractmethod
    def parse_block(
        self, block: bytearray, layout: Layout, positions: Sequence[int]
    ) -> list[pa.Array]:
        """Return the columns of a regular block, and raise ArrowInvalid for any other."""

    @abstractmethod
    def iterate_rows(self, block: bytearray, layout: Layout) -> Iterator[Row]:
        """Yield the rows of any block, with no cells for a comment. A RowError names a line."""

    def iterate_batches(self, layout: Layout, positions: Sequence[int]) -> Batches:
        for block_index, block in enumerate(self.iterate_blocks(layout)):
            yield partial(self._read_batch, block, block_index, layout, positions)

    def _read_batch(
        self, block: bytearray, block_index: int, layout: Layout, positions: Sequence[int]
    ) -> TableBatch:
        def format_line(line: int) -> str:  # rereads the file, since only error messages call it
            previous_blocks = islice(self.iterate_blocks(layout), block_index)
            line_offset = sum(len(previous.splitlines()) for previous in previous_blocks)
            return f"{self.name}, {self.unit} {line_offset + line}"

        def format_location(index: int) -> str:
            return format_line(next(islice(self.iterate_rows(block, layout), index, None)).line)

        with suppress(pa.ArrowInvalid):
            return TableBatch(self.parse_block(block, layout, positions), format_location)
        # A comment among ratings becomes a row with only an item, so `left_out` counts it.
        item_position = layout.positions.get("item") if "rating" in layout.positions else None
        comment_cells = ["#" * (position == item_position) for position in range(layout.width)]
        try:
            rows = [row.cells or comment_cells for row in self.iterate_rows(block, layout)]
        except RowError as error:
            raise UserError(f"{format_line(error.row)}: {error.problem}") from None
        columns = [pa.array([row[position] for row in rows], pa.string()) for position in positions]
        return TableBatch(columns, format_location)
