"""Splits delimited text into rows, distinguishing enclosing quotes from literal ones.

A quoted cell may contain line breaks. If each of its lines is a complete row, its quotes are
literal, as in `"Best ever` and a later `12"`. If only a majority are, RowError is raised.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.io.formats.text import find_line_start
from mf_torch.io.table import Row, RowError

SPACES = " "  # stands for any run of spaces and tabs
NO_SEPARATOR = "\x1f"  # a control character that text does not hold, so each line is one cell
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|\Z)")
_CELL = r' *+(?:"(?P<doubled>(?:[^"]++|"")*+)"|"(?P<escaped>(?:[^"\\\r\n]++|\\.)*+)"|[^\r\n]*?)'


class RowShape(NamedTuple):
    """The width and cell patterns of a complete row."""

    width: int
    patterns: Mapping[int, str]  # by position, for the columns that hold numbers or codes

    def fits(self, cells: list[str]) -> bool:
        wide_enough = len(cells) >= self.width if self.patterns else len(cells) == self.width
        return wide_enough and all(
            re.fullmatch(pattern, cells[position]) for position, pattern in self.patterns.items()
        )


def split_rows(text: str, separator: str, shape: RowShape | None = None) -> Iterator[Row]:
    """Yield a row for each record that is not an empty line. Lines count from 1."""
    position = 0
    line = 1
    literal_until = 0
    while position < len(text) and (match := _LINE.match(text, position)):
        end = match.end()
        line_count = 1
        cells = _split_line(match[1], separator, shape)
        if '"' in match[1] and position >= literal_until:
            record, record_end = _split_quoted(text, position, separator)
            if record_end > end:
                span = text[position:record_end].rstrip("\r\n")
                lines = re.split(r"\r\n|\r|\n", span)
                if _are_rows(lines, line, separator, shape, len(record)):
                    literal_until = position + len(span) - len(lines[-1])
                else:
                    cells = record
                    end = record_end
                    line_count = len(lines)
        if cells != [""]:
            yield Row(line, cells)
        position = end
        line += line_count


def _are_rows(
    lines: list[str], line: int, separator: str, shape: RowShape | None, width: int
) -> bool:
    """Return whether a record's `lines` are separate rows. Without `shape`, use `width`."""
    split_lines = (_split_line(text, separator, shape) for text in lines)
    is_complete = [
        (shape or RowShape(width, {})).fits(cells)
        for cells in split_lines
        if "".join(cells).strip()
    ]
    if shape and len(is_complete) > sum(is_complete) > len(is_complete) / 2:
        problem = "a quote opens here, but most of the lines up to its end look like rows."
        raise RowError(line, f"{problem} Remove the quote, or close it.")
    return sum(is_complete) > max(1, len(is_complete) / 2)


def _split_line(line: str, separator: str, shape: RowShape | None) -> list[str]:
    plain_cells = (
        re.split(r"[ \t]+", line.strip(" \t")) if separator == SPACES else line.split(separator)
    )
    if '"' not in line:
        return plain_cells
    cells, _ = _split_quoted(line, 0, separator)
    # Two literal quotes on one line would merge the cells between them.
    if shape and len(cells) < shape.width == len(plain_cells) and shape.fits(plain_cells):
        return plain_cells
    return cells


def _split_quoted(text: str, position: int, separator: str) -> tuple[list[str], int]:
    """Return a record's cells and its end. Quotes that enclose no whole cell are part of it."""
    separator_pattern = r"[ \t]++(?![\r\n]|\Z)" if separator == SPACES else re.escape(separator)
    pattern = re.compile(
        rf"{_CELL}(?P<end>(?P<more> *?{separator_pattern})|[ \t]*+(?:\r\n|\r|\n|\Z))"
    )
    cells = []
    while match := pattern.match(text, position):
        position = match.end()
        if match["doubled"] is not None:
            cells.append(match["doubled"].replace('""', '"'))
        elif match["escaped"] is not None:
            cells.append(re.sub(r'\\(["\\])', r"\1", match["escaped"]))
        else:
            cells.append(match[0].removesuffix(match["end"]))
        if match["more"] is None:
            break
    return cells, position


def find_end_of_rows(data: bytearray, separator: str) -> int:
    """Return the offset of the last line start that cannot be inside a quoted cell, or 0.

    A cell spans an offset only if the nearest undoubled quote before it can open a cell and the
    nearest one after it can close a cell. The search therefore runs backwards, and usually ends
    early.
    """
    delimiters = f"{separator} \t\r\n".encode()
    boundary = start = find_line_start(data)
    can_close = True
    while end := data.rfind(b'"', 0, start) + 1:
        start = end - 1
        while data[start - 1 : start] == b'"':
            start -= 1
        if (end - start) % 2:
            if end <= boundary:
                if not (can_close and data[start - 1 : start] in delimiters):
                    break
                boundary = find_line_start(data, start)
            can_close = data[end] in delimiters
    return boundary


def is_arrow_compatible(block: bytearray, separator: str, shape: RowShape) -> bool:
    """Return whether Arrow can parse `block`: it merges the rows after an unmatched quote."""
    if separator in (SPACES, NO_SEPARATOR):
        return False
    offsets = pa.py_buffer(np.array([0, len(block)], np.int32))
    text = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(block)])
    delimiter = rf"\x{ord(separator[0]):02x}"
    terminators = rf"{delimiter}\r\n"

    def matches_after_cells(suffix: str, excluded: str = "") -> bool:
        cell = rf'(?:"(?:[^"{excluded}]|"")*"| *(?:[^" {terminators}][^{terminators}]*)?)'
        pattern = rf"\A(?:{cell}(?:[{terminators}]|\z))*{suffix}"
        return pc.match_substring_regex(text, pattern)[0].as_py()

    position, cell_pattern = min(shape.patterns.items(), default=(0, r"[^\r\n]*"))
    before = rf"[^{terminators}]*{delimiter}" * position
    after = rf"{delimiter}[^\r\n]*" * (shape.width - 1 - position)
    row_in_cell = rf'"(?:[^"]|"")*[\r\n]{before}"*(?:{cell_pattern})"*{after}'
    if matches_after_cells(r"\z", excluded=r"\r\n"):
        return True
    return (
        len(separator) == 1 and matches_after_cells(r"\z") and not matches_after_cells(row_in_cell)
    )
