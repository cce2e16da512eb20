"""The interface of every input format: the first rows as text, then batches of columns."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

from mf_torch.errors import UserError
from mf_torch.parallel.communicator import Communicator

HEAD_ROWS = 200
_MAX_THREADS = 8  # each thread holds a batch, and a single thread consumes the results
# Includes Excel's separator hint, the Markdown code fence and the DOS end-of-file character.
COMMENT_MARKS = ("#", "%", "//", "sep=", "```", "\x1a")

T = TypeVar("T")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last non-empty one."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1].strip()), 0)

    @property
    def is_comment(self) -> bool:
        return self.cells[0].lstrip().startswith(COMMENT_MARKS)


class Layout(NamedTuple):
    """The location of the data in a table."""

    positions: dict[str, int]  # of each role's column; partition keys count down from -1
    first_line: int
    width: int  # a row has this many cells, apart from empty ones at its end
    header: list[str] | None = None


class TableBatch(NamedTuple):
    columns: list[pa.Array]
    format_location: Callable[[int], str]  # maps a row index to its file and line, for messages


# Batch readers, in row order. Each may be called on any thread.
Batches: TypeAlias = Iterator[Callable[[], TableBatch]]


class RowError(Exception):
    """An error at a row index of a batch. The caller adds the file name and line number."""

    def __init__(self, row: int, problem: str) -> None:
        self.row = row
        self.problem = problem


class Table(ABC):
    name: str
    head: list[Row]  # the first rows that are not blank
    names: list[str] | None = None  # for formats that store column names separately
    keys: Sequence[str] = ()  # the partition keys of a directory of part files

    @abstractmethod
    def iterate_batches(self, layout: Layout, positions: Sequence[int]) -> Batches:
        """Yield functions that each read one batch of the columns at `positions`."""

    def select_shard(self, communicator: Communicator) -> "Table":
        """Return the rows that this rank should read."""
        return self

    def format_label(self, layout: Layout, role: str) -> str:
        """Return the name of the role's column, or else its position."""
        position = layout.positions[role]
        return (
            self.keys[~position]
            if position < 0
            else (layout.header and layout.header[position]) or str(position)
        )

    def map_batches(
        self,
        layout: Layout,
        roles: Sequence[str],
        function: Callable[..., T],
        extra_positions: Sequence[int] = (),
    ) -> Iterator[T]:
        """Yield `function(*columns)` for each batch in order, prefetching on a thread pool.

        `columns` holds the columns of `roles`, followed by those at `extra_positions`.
        """

        def process_batch(read: Callable[[], TableBatch]) -> T:
            batch = read()
            try:
                return function(*batch.columns)
            except RowError as error:
                raise UserError(f"{batch.format_location(error.row)}: {error.problem}") from None
            except pa.ArrowException as error:
                labels = [self.format_label(layout, role) for role in roles]
                raise UserError(f"{self.name}: cannot read the columns {labels}: {error}") from None

        readers = self.iterate_batches(
            layout, [*(layout.positions[role] for role in roles), *extra_positions]
        )
        yield from map(process_batch, islice(readers, 1))  # a small table then starts no thread
        thread_count = min(pa.cpu_count(), _MAX_THREADS)
        pending: deque[Future[T]] = deque()
        with ThreadPoolExecutor(thread_count) as pool:
            for read in readers:
                pending.append(pool.submit(process_batch, read))
                if len(pending) > thread_count:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        pa.default_memory_pool().release_unused()


def find_modal_width(rows: Sequence[Row]) -> int:
    """Return the most common cell count in the second half of `rows`, below any title rows."""
    counts = Counter(len(row.cells) for row in rows[(len(rows) - 1) // 2 :])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def get_nonempty_cells(rows: Iterable[Row], position: int) -> list[str]:
    return [cell for row in rows for cell in row.cells[position:][:1] if cell and position >= 0]
