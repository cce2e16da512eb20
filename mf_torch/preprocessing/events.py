"""Event logs (clicks, plays, purchases): distinguish them from ratings, and extract titles."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mf_torch.data.entities import Kind
from mf_torch.data.ids import to_text
from mf_torch.errors import UserError
from mf_torch.io import Columns, Source
from mf_torch.io.attribute_tables import group_by_id
from mf_torch.io.formats.detection import open_table
from mf_torch.io.schema.columns import build_column_request, find_best_columns, normalize_name
from mf_torch.io.schema.layout import find_layout
from mf_torch.io.schema.numbers import is_number, is_value, parse_ratings
from mf_torch.io.table import Layout, Table, get_nonempty_cells
from mf_torch.option_formatting import format_setting

_ID_OR_TIME = re.compile(
    r"|unnamed0|.*((?<!val)(?<![ps]a)id|idx)"  # but not valid, paid or said
    r"|ts|.*(date|time|timestamp|year|month|(?<!to)day|week|hour|edat)"
)
_PRICE_OR_CODE = re.compile(
    r".*(price|cost|amount|revenue|total|discount).*|.*(no|number|code|index)"
)
_RATING_NAME = re.compile(
    r"rating|rated|score|star(?!t)|vote|grade|overall|review(?!er)|verdict|opinion|satisf|feedback"
    r"|sentiment|recommended|like|thumb"
)
_RATING_VALUE = re.compile(  # as in 4/5, 3 stars, ★★, B+ and like
    r"\d+([.,]\d+)? ?(%|stars?|(/|(out )?of) ?\d+( stars)?)|[★☆⭐*½👍👎\ufe0f]+|[a-f][+-]?"
    r"|(not |very )?((dis)?liked?|loved?|hated?|good|bad|poor|great|excellent|recommended)"
    r"|true|false|yes|no|(thumbs?.?)?(up|down)|positive|negative",
    re.IGNORECASE,
)
_MIN_TIMESTAMP = 10**7  # 20240131, or seconds since 1970


def find_kind(source: Source, columns: Columns, missing: Sequence[float] | None) -> Kind:
    """Return "events" if the rating column is absent, constant or named like a count."""
    if columns.count is not None:
        return "events"
    try:
        table, layout = _open_with_layout(source, "ratings", columns)
    except UserError as ratings_error:
        return _validate_events(source, columns, ratings_error)
    if columns.rating is None:
        name = table.format_label(layout, "rating")
        cells = _sample_cells(table, layout, layout.positions["rating"])
        are_times = not layout.header and all(map(_is_time, cells))
        if are_times or find_best_columns("count", {0: name}):
            return _validate_events(source, columns)
        if normalize_name(name) in ("weight", "value") and _may_be_counts(cells):
            raise UserError(
                f"The column {name!r} of {table.name} could hold counts or ratings. For counts, as "
                f"of plays, pass {format_setting('data.columns.count', name)}. For ratings, pass "
                f"{format_setting('data.kind', 'ratings')}."
            )
    if _is_constant(table, layout, missing):
        return _validate_events(source, columns, constant=layout.positions["rating"])
    return "ratings"


def read_embedded_titles(source: Source, columns: Columns) -> pa.RecordBatch | None:
    """Return each item's most frequent title, or None if the event log has no title column."""
    request = build_column_request("events", columns)
    table = open_table(source, request.required)
    layout = find_layout(table, request._replace(optional=[*request.optional, "caption"]))
    if "caption" not in layout.positions:
        return None
    keys = ["item", "caption"]

    def count_titles(*cells: pa.Array) -> pa.Table:
        rows = pa.table([to_text(column) for column in cells], keys)
        return rows.group_by(keys, use_threads=False).aggregate([([], "count_all")])

    counts = (
        pa.concat_tables(table.map_batches(layout, keys, count_titles))
        .to_pandas()
        .query("item > '' < caption")
    )
    counts = counts.groupby(keys, as_index=False).sum().sort_values("count_all", kind="stable")
    most_frequent = counts.drop_duplicates("item", keep="last")
    matching_count = most_frequent["count_all"].sum() - len(most_frequent)
    repeat_count = counts["count_all"].sum() - len(most_frequent)
    if most_frequent.empty or 2 * matching_count < repeat_count:
        return None  # the titles vary within an item, as review titles do
    items, titles = (pa.array(most_frequent[key], pa.large_string()) for key in keys)
    title_table = group_by_id({"id": items, "title": titles}, table.name)
    return title_table.replace_schema_metadata({"title": table.format_label(layout, "caption")})


def _open_with_layout(source: Source, kind: Kind, columns: Columns) -> tuple[Table, Layout]:
    request = build_column_request(kind, columns)
    table = open_table(source, request.required)
    return table, find_layout(table, request)


def _validate_events(
    source: Source, columns: Columns, ratings_error: UserError | None = None, *, constant: int = -1
) -> Kind:
    try:
        table, layout = _open_with_layout(source, "events", columns)
    except UserError as events_error:
        raise ratings_error or events_error from None
    unused_positions = sorted({*range(layout.width)} - {*layout.positions.values(), constant})
    advice = f"If the rows are events, pass {format_setting('data.kind', 'events')}."
    # Without names, any column beside the user, the item and the time could be the ratings.
    is_ambiguous = not layout.header and (unused_positions or "count" in layout.positions)
    if ratings_error and (is_ambiguous or columns.rating is not None):
        raise UserError(f"{ratings_error}\n  {advice}")
    for position in unused_positions if layout.header else ():
        name = (layout.header or [])[position]
        cells = _sample_cells(table, layout, position)
        if _may_be_ratings(normalize_name(name), cells):
            raise UserError(
                f"{table.name} has no unambiguous rating column, but {name!r} could be one: it "
                f"holds {', '.join([*dict.fromkeys(cells)][:5]) or 'nothing in its first rows'}. "
                f"If it is, pass {format_setting('data.columns.rating', position)}. {advice}"
            )
    return "events"


def _sample_cells(table: Table, layout: Layout, position: int) -> list[str]:
    return get_nonempty_cells(
        [row for row in table.head if row.line >= layout.first_line], position
    )


def _is_time(cell: str) -> bool:
    return is_number(cell) and float(cell.replace(",", ".")) >= _MIN_TIMESTAMP


def _may_be_counts(cells: list[str]) -> bool:
    return all(map(str.isdecimal, cells)) and max(map(int, cells), default=0) > 100


def _may_be_ratings(name: str, cells: list[str]) -> bool:
    if _ID_OR_TIME.fullmatch(name):
        return False
    if _RATING_NAME.search(name):
        return True
    if _PRICE_OR_CODE.fullmatch(name):
        return False
    is_rating_like = [
        (is_value(cell) and not _is_time(cell)) or _RATING_VALUE.fullmatch(cell) for cell in cells
    ]
    return 2 * sum(map(bool, is_rating_like)) >= len(is_rating_like)


def _is_constant(table: Table, layout: Layout, missing: Sequence[float] | None) -> bool:
    """Return whether the rating column has one distinct value. Stop at the second value."""
    codes = np.array(missing or (), np.float32)
    seen = set[float]()
    for values in table.map_batches(layout, ["rating"], lambda cells: parse_ratings(cells, codes)):
        seen.update(np.unique(values[~np.isnan(values)])[:2].tolist())
        if len(seen) > 1:
            return False
    return len(seen) == 1
