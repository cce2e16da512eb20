"""Delimited text: separator detection, row parsing and the Netflix Prize format."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import pyarrow as pa
from pyarrow import csv

from mf_torch.data.ids import to_arrow
from mf_torch.io.formats.quoting import (
    SPACES,
    RowShape,
    find_end_of_rows,
    is_arrow_compatible,
    split_rows,
)
from mf_torch.io.formats.text import TextTable, read_blocks
from mf_torch.io.paths import File
from mf_torch.io.schema.columns import count_names
from mf_torch.io.schema.numbers import is_number
from mf_torch.io.table import HEAD_ROWS, Layout, Row, RowError, find_modal_width, get_nonempty_cells

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|\Z)")
_SEPARATORS = ("::", "\t", ";", "|", ",")  # ordered from least to most likely inside a cell
_ANY_SEPARATOR = re.compile(r"::|[\t;|,]")


class DelimitedTable(TextTable):
    def __init__(self, file: File, first_block: str, separator: str) -> None:
        """Parse the head from `first_block`, the start of the file's decoded text."""
        self.file = file
        self.name = str(file)
        self.separator = separator
        self.head = _parse_first_rows(first_block, separator)
        # No line matches this shape, so lines inside a quoted cell are never parsed as rows.
        self._sample = list(islice(split_rows(first_block, separator, RowShape(0, {})), HEAD_ROWS))
        if _has_row_names(self.head, is_quoted=first_block.startswith('"')):
            self.head[0].cells.insert(0, "")

    def iterate_blocks(self, layout: Layout) -> Iterator[bytearray]:
        blocks = read_blocks(self.file, partial(find_end_of_rows, separator=self.separator))
        if layout.first_line > 1:  # blank the preceding lines, which preserves line numbers
            yield bytearray(_LINE.sub(b"\r\n", next(blocks), count=layout.first_line - 1))
        yield from blocks

    def parse_block(
        self, block: bytearray, layout: Layout, positions: Sequence[int]
    ) -> list[pa.Array]:
        quoted = b'"' in block
        separator = self.separator
        if separator == SPACES and not quoted:
            block = _collapse_spaces(block)
        elif quoted and not is_arrow_compatible(block, separator, self._get_shape(layout)):
            raise pa.ArrowInvalid("irregular quoting")
        # Arrow splits at one character, so `::` is read as two colons with an empty cell between.
        step = len(separator)
        width = max(find_modal_width(self.head), layout.width)
        names = [str(position) for position in range(step * (width - 1) + 1)]
        selected_names = [names[step * position] for position in positions]
        empty_names = [
            name for index, name in enumerate(names) if index % step or index >= step * layout.width
        ]
        types = dict.fromkeys(empty_names, pa.null()) | dict.fromkeys(selected_names, pa.string())
        table = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
            csv.ParseOptions(
                delimiter=separator[0], quote_char=quoted and '"', newlines_in_values=quoted
            ),
            csv.ConvertOptions(
                column_types=types, include_columns=[*types], null_values=[""], check_utf8=False
            ),
        )
        return [to_arrow(table[name]) for name in selected_names]

    def iterate_rows(self, block: bytearray, layout: Layout) -> Iterator[Row]:
        for row in split_rows(block.decode(), self.separator, self._get_shape(layout)):
            fits = len(row.cells) == layout.width or len(row.cells) > layout.width >= row.width
            yield row if fits else Row(row.line, self._repair_row(row, layout))

    def _repair_row(self, row: Row, layout: Layout) -> list[str]:
        """Fit `row` to `layout.width`, or raise RowError if its cells may be misaligned."""
        cells = row.cells
        width = layout.width
        if row.is_comment:
            return []
        title_index = -1 if "rating" in layout.positions else layout.positions.get("title", -1)
        if title_index == width - 1 < len(cells):  # a title at the end may hold the separator
            return [*cells[:title_index], self.separator.join(cells[title_index : row.width])]
        if not row.width or (
            title_index >= 0 and max(layout.positions.values()) < len(cells) < width
        ):
            return cells + [""] * width
        problem = f"truncated: expected {width} values but found {len(cells)}."
        if len(cells) > width:
            problem = f"too long for {width} columns. Quote any value that holds the separator."
        raise RowError(row.line, f"the row {self.separator.join(cells)[:80]!r} is {problem}")

    def _get_shape(self, layout: Layout) -> RowShape:
        """Infer which sampled columns have a digit and no space in each cell, unlike free text."""
        rows = [row for row in self._sample if row.line >= layout.first_line]
        rows = [row for row in rows if len(row.cells) >= layout.width]
        pattern = r"\S*\d\S*|(?i:na|nan|null)|"
        patterns = {}
        for role, position in layout.positions.items():
            cells = get_nonempty_cells(rows, position) if role != "title" else []
            if cells and all(re.fullmatch(pattern, cell.strip()) for cell in cells):
                patterns[position] = (
                    pattern if cells[0] == cells[0].strip() else f" *(?:{pattern}) *"
                )
        return RowShape(layout.width, patterns)


class NetflixTable(DelimitedTable):
    """A line such as `12:` names the item of the rows of user, rating and date below it."""

    def __init__(self, file: File, first_block: str) -> None:
        super().__init__(file, next(_prepend_item_ids(iter([first_block.encode()]))).decode(), ",")
        extra_names = ["rating" if is_number(cell) else "date" for cell in self.head[0].cells[2:]]
        self.names = ["item", "user", *extra_names]

    def iterate_blocks(self, layout: Layout) -> Iterator[bytearray]:
        return _prepend_item_ids(read_blocks(self.file))


def _prepend_item_ids(blocks: Iterator[bytes | bytearray]) -> Iterator[bytearray]:
    item = b""
    for block in blocks:
        rows = bytearray()
        for line in map(bytes.strip, bytes(block).splitlines()):
            if line.endswith(b":"):
                item = line[:-1] + b","
                line = b""
            rows += (line and item + line) + b"\n"
        yield rows


def _has_row_names(head: list[Row], *, is_quoted: bool) -> bool:
    """R's write.table starts each row with a unique name, for which its header has no cell."""
    names = get_nonempty_cells(head[1:], 0)
    is_sequential = len(names) >= 10 and names == [str(n + 1) for n in range(len(names))]
    return (
        (is_sequential or (is_quoted and len(set(names)) == len(head) - 1))
        and {len(row.cells) for row in head[1:]} == {len(head[0].cells) + 1}
        and max(row.width for row in head) > len(head[0].cells) > 1
    )


def _collapse_spaces(block: bytearray) -> bytearray:
    """Leave one space between cells, and none at either end of a line."""
    block = block.replace(b"\t", b" ").replace(b"\r", b"\n")
    while b"  " in block:
        block = block.replace(b"  ", b" ")
    return block.replace(b"\n ", b"\n").replace(b" \n", b"\n").strip(b" ")


def find_separator(text: str, column_count: int) -> str:
    """Return the separator that best splits `text` into at least `column_count` columns."""

    def score_separator(separator: str) -> tuple[bool, ...]:
        rows = _parse_first_rows(text, separator, 50)
        width = find_modal_width(rows)
        body = [row for row in rows if len(row.cells) == width]
        headers = [row for row in rows[:20] if _is_header(row, separator, min(column_count, 2))]
        is_wide = width >= max(column_count, 2)
        # A wrong separator leaves the correct one in the first cell, but a title may hold one too.
        is_clean_split = [
            not _ANY_SEPARATOR.search(row.cells[0]) or is_number(row.cells[row.width - 1])
            for row in body
        ]
        return (
            any(len(row.cells) == width for row in headers),
            separator != SPACES and any(not row.is_comment for row in headers),
            is_wide and 2 * sum(is_clean_split) > len(body),
            is_wide and len(body) == len(rows),
            width >= column_count,
            width > 1,
        )

    return max([*_SEPARATORS, SPACES], key=score_separator)


def _parse_first_rows(text: str, separator: str, row_count: int = HEAD_ROWS) -> list[Row]:
    """Return the first rows that are not blank, with no spaces around their cells."""
    nonblank_rows = (row for row in split_rows(text, separator) if row.width)
    return [
        Row(line, [cell.strip() for cell in cells])
        for line, cells in islice(nonblank_rows, row_count)
    ]


def _is_header(row: Row, separator: str, min_name_count: int) -> bool:
    cells = row.cells
    if separator == SPACES:  # two names are not enough: Star Trek: The Movie
        min_name_count = max(min_name_count, len(cells) // 2 + 1)
    are_words = not (_ANY_SEPARATOR.search(cells[0]) or any(map(is_number, cells)))
    return len(cells) > 1 and are_words and count_names(cells) >= min_name_count
