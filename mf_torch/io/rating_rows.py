"""Reads a table of ratings, in batches, into arrays of rows."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Floats, Integers, Mask, Rows
from mf_torch.data.entities import Kind
from mf_torch.data.ids import to_text
from mf_torch.data.times import Times
from mf_torch.errors import UserError
from mf_torch.io.formats.detection import open_table
from mf_torch.io.paths import Source
from mf_torch.io.schema.columns import Columns, build_column_request, format_rating, normalize_name
from mf_torch.io.schema.dates import read_times
from mf_torch.io.schema.id_column import IdColumn, ParsedIds, parse_ids
from mf_torch.io.schema.layout import create_layout_error, find_header, find_layout
from mf_torch.io.schema.numbers import RatingStatistics, is_number, parse_ratings
from mf_torch.io.table import get_nonempty_cells
from mf_torch.option_formatting import format_setting
from mf_torch.parallel.communicator import Communicator

MAX_RATINGS = 2_000_000_000  # rating, user and item indices are 32-bit integers
ITEM_ROLES = ("item", "title", "year")
ITEM_JOINER = "\x01"
_TOTAL = re.compile(r"(grand )?totals?:?\x01*", re.IGNORECASE)


@dataclass
class RatingRows:
    """A source's ratings in source order, including any duplicate pairs."""

    user_ids: pa.Array
    item_ids: pa.Array
    users: Rows
    items: Rows
    values: Floats
    name: str
    columns: dict[str, str] = field(default_factory=dict)  # the column label for each role
    first_row: dict[str, str] = field(default_factory=dict)  # the parsed values, by role
    left_out: dict[str, int] = field(default_factory=dict)  # dropped row counts, by reason
    read_times: Callable[[], Times] | None = None
    other_columns: list[str] = field(default_factory=list)  # named columns with no role


def read_ratings(
    source: Source,
    *,
    kind: Kind = "ratings",
    columns: Columns = Columns(),
    missing: Sequence[float] | None = None,
    keep_users: Callable[[pa.Array], Mask] | None = None,
    default_user: str | None = None,
    communicator: Communicator = Communicator(),
) -> RatingRows:
    """Read a file, a directory of part files, a MovieLens directory or zip, or a DataFrame.

    The value of an event is its count, or 1. `missing` lists the values that mean "not rated"; with
    None, a rating that looks like such a sentinel is an error. `keep_users` maps each batch's user
    ids to a mask of those to keep. Errors and `left_out` cover the whole source, even with
    `keep_users` or when each rank of `communicator` reads one shard of the part files.

    With `default_user`, the source may be a single user's export. It needs no user column, and an
    item's id is its cells for the ITEM_ROLES that the table has, joined by ITEM_JOINER.
    """
    request = build_column_request(kind, columns)
    if default_user is not None:
        optional = [*request.optional, "user", "year"] + ["title"] * (columns.item is None)
        request = request._replace(required=request.required[1:], optional=optional)
    required = request.required
    table = open_table(source, required)
    layout = find_layout(table, request)
    present_roles = [
        role
        for role in ("user", *ITEM_ROLES, "rating", "count", "time")
        if role in layout.positions
    ]
    name = table.name
    labels = {role: table.format_label(layout, role) for role in present_roles}
    roles = [role for role in present_roles if role != "time"]
    parse = partial(_parse, roles, np.array(missing or (), np.float32), default_user)

    users = IdColumn()
    items = IdColumn()
    values = bytearray()
    statistics = RatingStatistics()
    rows_above_header = [
        row
        for row in table.head
        if row.line < layout.first_line - 1 and communicator.is_main_process
    ]
    ratings_above_header = sum(
        map(is_number, get_nonempty_cells(rows_above_header, layout.positions.get("rating", -1)))
    )
    left_out = +Counter({"above the header": ratings_above_header})
    first_row = dict[str, str]()
    # One bit per row, to select the same rows' times later.
    packed_masks: list[tuple[bytes, int]] = []

    def read_shard() -> None:
        batches = table.select_shard(communicator).map_batches(layout, roles, parse)
        for batch_users, batch_items, ratings, keep, reasons, histogram in batches:
            left_out.update(+reasons)
            statistics.add(*histogram)
            if not first_row and keep.any():
                row = int(keep.argmax())
                first_row.update(user=batch_users.get_id(row), item=batch_items.get_id(row))
                first_row["rating"] = format_rating(ratings[row])
            if keep_users is not None:
                text, codes = batch_users.to_text()
                keep &= keep_users(text)[codes]
            rows = slice(None) if keep.all() else keep
            users.add(batch_users, rows)
            items.add(batch_items, rows)
            values.extend(ratings[rows].data)
            check_count(name, len(values) // 4)
            packed_masks.append((np.packbits(keep).tobytes(), len(keep)))

    communicator.run_on_every_rank(read_shard)
    statistics = RatingStatistics.merge(communicator.all_gather(statistics))
    left_out = sum(communicator.all_gather(left_out), Counter())
    first_row = next(filter(None, communicator.all_gather(first_row)), {})
    if not statistics.total:
        counts = "".join(
            f" Left out {count:,} rows: {reason}." for reason, count in left_out.items()
        )
        raise UserError(f"{name} holds no {kind}.{counts}")
    if kind == "ratings":
        if layout.header is None and columns.rating is None and statistics.may_be_ids_or_times():
            counts = format_setting("data.columns.count")
            problem = f"column {labels['rating']} holds ids, times or counts ({counts})"
            raise create_layout_error(table, request, "rating", problem)
        statistics.check(name, None if missing is None else [*missing])
    (user_ids, user_rows), (item_ids, item_rows) = communicator.run_on_every_rank(
        lambda: (users.finish(name), items.finish(name))
    )
    pa.default_memory_pool().release_unused()

    # Reopen the source: an open workbook uses too much memory to retain.
    def read_kept_times() -> Times:
        masks = [
            np.unpackbits(np.frombuffer(bits, np.uint8), count=size) for bits, size in packed_masks
        ]
        keep = np.concatenate([np.empty(0, np.uint8), *masks]).view(bool)
        return read_times(open_table(source, required).select_shard(communicator), layout, keep)

    arrays = user_ids, item_ids, user_rows, item_rows, np.frombuffer(values, np.float32)
    time_reader = read_kept_times if "time" in labels else None
    other_columns = [
        label for label in layout.header or () if label and label not in labels.values()
    ]
    return RatingRows(*arrays, name, labels, first_row, left_out, time_reader, other_columns)


def check_count(name: str, row_count: int) -> None:
    if row_count > MAX_RATINGS:
        raise UserError(f"{name} has more than {MAX_RATINGS:,} rows, the limit for one process.")


def match_stored_columns(
    source: Source, stored_columns: Mapping[str, str | int | None]
) -> dict[str, str | int]:
    """Return the entries of `stored_columns`, from an earlier table, that apply to `source`.

    A name applies if the header contains it. A decimal string, which labels a position in a table
    without a header, applies only if `source` has no header either.
    """
    labels = [label for label in stored_columns.values() if isinstance(label, str)]
    names = [label for label in labels if not label.isdecimal()]
    header = find_header(open_table(source, ["user", "item"]), names) if labels else None
    matched = dict[str, str | int]()
    cells = header.cells if header else []
    for role, column in stored_columns.items():
        if column is None:
            continue
        if (
            isinstance(column, int)
            or column == "none"
            or normalize_name(column) in map(normalize_name, cells)
        ):
            matched[role] = column
        elif column.isdecimal() and not header:
            matched[role] = int(column)
    return matched


def _parse(
    roles: list[str], missing: Floats, default_user: str | None, *columns: pa.Array
) -> tuple[ParsedIds, ParsedIds, Floats, Mask, Counter[str], tuple[Floats, Integers]]:
    """Return users, items, values, the keep mask, drop counts and the value histogram."""
    cells = dict(zip(roles, columns, strict=True))
    items = parse_ids(cells["item"])
    value_role = "rating" if "rating" in cells else "count"
    no_item = items.mark_empty()
    if value_role in cells:
        values = parse_ratings(cells[value_role], missing, value_role)
    else:
        values = np.ones(len(no_item), np.float32)
    if cells.keys() & {"title", "year"}:
        no_item &= parse_ids(cells.get("title", cells["item"])).mark_empty()
        texts = [to_text(cells[role]).cast(pa.string()) for role in ITEM_ROLES if role in cells]
        items = parse_ids(pc.binary_join_element_wise(*texts, ITEM_JOINER))
    users = parse_ids(cells["user"] if "user" in cells else pa.repeat(default_user, len(values)))
    no_user = users.mark_empty() if "user" in cells else no_item
    unrated = np.isnan(values)

    is_blank = no_user & no_item & (unrated | (value_role not in cells))
    keep = ~is_blank  # blank rows are not counted in `left_out`
    reasons = {
        "a row of totals": _find_totals_row(keep, [users, items]),
        f"no {value_role}": unrated,
        "no user or no item": no_user | no_item,
        "marked as not rated": np.isin(values, missing),
    }
    left_out: Counter[str] = Counter()
    for reason, rows in reasons.items():
        left_out[reason] = int(np.count_nonzero(rows & keep))
        keep &= ~rows
    histogram = np.unique(values if keep.all() else values[keep], return_counts=True)
    return users, items, values, keep, left_out, histogram


def _find_totals_row(nonblank: Mask, columns: list[ParsedIds]) -> Mask:
    """Return a mask of the last non-blank row, if it is the only one with the id "Total"."""
    mask = np.zeros_like(nonblank)
    for ids in columns if nonblank.any() else ():
        last_row = len(nonblank) - 1 - int(nonblank[::-1].argmax())
        if (
            _TOTAL.fullmatch(ids.get_id(last_row))
            and ids.codes[last_row] not in ids.codes[:last_row]
        ):
            mask[last_row] = True
    return mask
