"""The commands' streams: stdout that reports failed writes, and stderr that escapes controls."""

import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from textwrap import indent
from typing import IO, Any

from mf_torch.errors import UserError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_CONTINUATION = "\n  "


def escape_controls(text: str) -> str:
    """Escape the characters that would move the cursor, change colours or reorder a line."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show the package's log, unless an enclosing call already does."""
    logger = logging.getLogger("mf_torch")
    if any(isinstance(handler.formatter, _EscapingFormatter) for handler in logger.handlers):
        yield
        return
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@contextmanager
def guard_stdout() -> Iterator[None]:
    """Raise `UserError` if a write to stdout fails.

    A nearly full disk accepts a partial write. Python's unbuffered stdout silently drops the rest,
    whereas a `BufferedWriter` retries and so receives the error.
    """
    if sys.stdout is None:
        raise UserError("Cannot write the output: stdout is closed.")
    if not isinstance(sys.stdout, io.TextIOWrapper):  # redirected, as in a notebook
        yield
        return
    sys.stdout.flush()
    # Bypass Python's buffer, which would keep the unwritten bytes and fail again at exit.
    buffer: Any = sys.stdout.buffer
    file = _CheckedOutput(getattr(buffer, "raw", buffer))
    text = io.TextIOWrapper(
        io.BufferedWriter(file), sys.stdout.encoding, "backslashreplace", line_buffering=True
    )
    with text, redirect_stdout(text):
        yield


class _EscapingFormatter(logging.Formatter):
    """Allows only indented continuation lines, so that input text cannot forge a log line."""

    def formatException(self, info: Any) -> str:  # noqa: N802
        return indent(super().formatException(info), "  ", lambda _: True)

    def format(self, record: logging.LogRecord) -> str:
        return _CONTINUATION.join(map(escape_controls, super().format(record).split(_CONTINUATION)))


class _CheckedOutput(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            return self._file.write(data)
        except BrokenPipeError:
            raise  # the reader closed the pipe, which is not a user error
        except OSError as error:
            raise UserError(f"Cannot write the output: {error.strerror or error}.") from error
