"""Finds a table's first data row and each role's column, by name or else by position."""

import math
import re
from collections.abc import Sequence

import pyarrow.compute as pc

from mf_torch.data.ids import to_text
from mf_torch.errors import UserError
from mf_torch.io.schema.columns import (
    ColumnRequest,
    count_names,
    find_best_columns,
    is_bare_noun,
    is_id_name,
    normalize_name,
)
from mf_torch.io.schema.dates import are_times
from mf_torch.io.schema.numbers import is_number, is_value
from mf_torch.io.table import Layout, Row, Table, find_modal_width, get_nonempty_cells
from mf_torch.option_formatting import format_setting

Header = dict[int, str]  # each column's name, by its position
Positions = dict[str, int]

_MAX_ROWS_ABOVE_HEADER = 30
_ROW_NUMBERS = re.compile(r"|index|unnamed0|(review|rating|order|session|transaction|event|row)?id")
_MAYBE_ID = re.compile(r"\w{3}id$", re.IGNORECASE)
_MELT_HINT = " (a users × items matrix must first be melted to one rating a row)"
_FRACTION = re.compile(r"-?\d\d?[.,]\d*[1-9]0*")


def find_layout(table: Table, request: ColumnRequest) -> Layout:
    """Find a column for each required role, and for each optional one that the table has."""
    roles = {*request.required, *request.optional}
    explicit_columns = {
        role: position
        for role, position in request.columns.items()
        if role in roles and position is not None
    }
    explicit_names = [
        name
        for name in explicit_columns.values()
        if isinstance(name, str) and name not in table.keys
    ]
    rows = _skip_title_rows(table.head, len(request.required))
    header = find_header(table, explicit_names, len(request.required)) or (
        rows[0] if explicit_names else None
    )
    names = dict(enumerate(header.cells if header else [""] * find_modal_width(rows)))
    names |= {
        ~position: key for position, key in enumerate(table.keys) if key not in names.values()
    }
    positions: Positions = {}
    for role, column in explicit_columns.items():
        matches = [
            position
            for position, name in names.items()
            if column == name or column == position >= 0
        ]
        if isinstance(column, str) and not matches:
            matches = [
                position
                for position, name in names.items()
                if normalize_name(name) == normalize_name(column)
            ]
        if len(matches) != 1 or matches[0] in positions.values():
            raise create_layout_error(
                table, request, role, f"{column!r} does not match exactly one unassigned column"
            )
        positions[role] = matches[0]
    if header:
        return _find_layout_by_name(table, header, names, request, positions)
    return _find_layout_by_position(table, rows, request, positions)


def create_layout_error(table: Table, request: ColumnRequest, role: str, problem: str) -> UserError:
    """Return an error that lists sample values of each column.

    For the rating `role`, suggest a column only if it is the only one on a typical rating scale.
    """
    rows = [Row(0, table.names or []), *_skip_title_rows(table.head, len(request.required))]
    values = [
        [*dict.fromkeys(get_nonempty_cells(rows, position))]
        for position in range(min(find_modal_width(rows), 30))
    ]
    candidates = [
        position for position in range(2, len(values)) if _are_numbers(values[position], limit=10)
    ]
    candidates = [
        position for position in candidates if len(values[position]) > 1 and role == "rating"
    ]
    option = f'the header "{role}" on the right column'
    if request.option:
        option = format_setting(
            f"{request.option}.{role}", candidates[0] if len(candidates) == 1 else "POSITION"
        )
    samples = "".join(
        f"\n  {position}: {', '.join(cells[:6])[:90]}" for position, cells in enumerate(values)
    )
    return UserError(
        f"{table.name}: {problem}. Choose the {role} with {option} from these:{samples}"
    )


def find_header(table: Table, explicit_names: Sequence[str], column_count: int = 2) -> Row | None:
    """Return the row with the most recognized column names, or None.

    A row other than the first needs at least two names and no numeric cell.
    """
    if table.names is not None:
        return Row(-1, table.names)
    width = find_modal_width(table.head)
    first = _skip_title_rows(table.head, column_count)[0]
    candidates = []
    for line, cells in table.head[:_MAX_ROWS_ABOVE_HEADER]:
        if cells[0] in ("#", "%") and len(cells) == width + 1:  # as numpy's savetxt writes it
            cells = cells[1:]
        row = Row(line, cells)
        name_count = count_names(cells, explicit_names)
        if row.is_comment and len(cells) != width:
            continue
        has_numbers = any(is_number(cell) and cell not in explicit_names for cell in cells)
        is_first_row = line == first.line and not is_number(cells[0])
        if (name_count >= 2 and not has_numbers) or (name_count and is_first_row):
            candidates.append(((name_count, len(cells) == width), row))
    return max(candidates, key=lambda entry: entry[0])[1] if candidates else None


def _skip_title_rows(head: list[Row], column_count: int) -> list[Row]:
    """Drop the comments and single-cell lines that precede the table."""
    width = find_modal_width(head)
    for index, row in enumerate(head):
        is_single_cell = (
            min(column_count, width) > 1 and row.width == 1 and not is_number(row.cells[0])
        )
        # A row that fits the table may be data: #1 and #Alive are an id and a title.
        is_comment = row.is_comment and (len(row.cells) != width or not row.cells[0][1:2].strip())
        if not (is_single_cell or is_comment):
            return head[index:]
    return head


def _find_layout_by_name(
    table: Table, header: Row, names: Header, request: ColumnRequest, positions: Positions
) -> Layout:
    """Add to `positions` the column whose name best matches each unassigned role."""
    required = request.required
    rows = [row for row in table.head if row.line > header.line]
    # The item is assigned late, since it may take any remaining column; so may a title after it.
    for role in [*sorted({*required, *request.optional} - {"item"}), "item", *required]:
        if role in positions:
            continue
        unassigned = {
            position: name for position, name in names.items() if position not in positions.values()
        }
        if role == "time":
            unassigned = {
                position: unassigned[position]
                for position in unassigned
                if are_times(get_nonempty_cells(rows, position))
            }
        matches = find_best_columns(role, unassigned)
        if role == "title" and role in required and "item" in positions:
            title_candidates = [
                position
                for position in unassigned
                if _may_be_titles(get_nonempty_cells(rows, position))
            ]
            matches = matches or find_best_columns("item", unassigned) or title_candidates
        elif role == "item" and {*required} <= {*positions, "item", "title"}:
            matches = _find_item_columns(
                unassigned, request, rows, may_be_any=len(names) == len(required)
            )
            if "title" in request.optional and "title" in positions:
                matches = matches[:1] or [positions.pop("title")]
        if len(matches) > 1 and role in (*required, "user"):
            conflicting_names = " and ".join(repr(names[position]) for position in matches)
            raise create_layout_error(
                table, request, role, f"{conflicting_names} could both be the {role}"
            )
        if matches:
            positions[role] = matches[0]

    for role in sorted(
        {*required} - {*positions, "title"}, key=lambda role: (role == "item", role)
    ):
        is_wide = "rating" in required and not positions.keys() & {"item", "rating"}
        raise create_layout_error(
            table, request, role, f"no column is named like the {role}{_MELT_HINT * is_wide}"
        )
    # A column with an empty header cell may hold values, unless they continue a title.
    max_row_width = min(max((row.width for row in rows), default=0), len(header.cells))
    if "title" in required and positions.get("title") == header.width - 1:
        max_row_width = 0
    width = max(header.width, max_row_width, max(positions.values()) + 1)
    return Layout(positions, rows[0].line if rows else header.line + 1, width, header.cells)


def _find_item_columns(
    unassigned: Header, request: ColumnRequest, rows: list[Row], may_be_any: bool
) -> list[int]:
    """Return the candidate item columns. With `may_be_any`, any column name is accepted."""
    item_columns = find_best_columns("item", unassigned)
    titles = find_best_columns("title", unassigned)
    bare_ids = [position for position, name in unassigned.items() if normalize_name(name) == "id"]
    other_columns = [
        position
        for position, name in unassigned.items()
        if not _ROW_NUMBERS.fullmatch(normalize_name(name))
    ]
    other_ids = [position for position in other_columns if is_id_name(unassigned[position])]
    if other_ids:  # brewery_id is not the only id beside beer_beerid
        other_ids += [
            position
            for position in other_columns
            if position not in other_ids and _MAYBE_ID.search(unassigned[position])
        ]
    fallback = other_columns if may_be_any else []
    are_nouns = all(is_bare_noun(unassigned[position]) for position in item_columns)
    if "title" in request.required:  # with id and book_id, either may be the one that ratings use
        return (are_nouns and bare_ids) or sorted(item_columns + bare_ids) or other_ids or fallback
    if "user" not in request.required:
        return item_columns or titles or bare_ids or other_ids or fallback
    candidates = item_columns or other_ids or titles
    is_name = are_nouns and candidates is not other_ids
    if is_name and bare_ids and _is_item_id(rows, bare_ids[0], max(candidates or bare_ids)):
        return bare_ids
    return candidates or fallback


def _is_item_id(rows: list[Row], id_position: int, name_position: int) -> bool:
    """Distinguish an item id from a row id: it repeats with the item name, or is next to it."""
    pairs = [
        (cells[id_position], cells[name_position])
        for _, cells in rows
        if cells[max(id_position, name_position) :]
    ]
    id_count, name_count = (len({pair[index] for pair in pairs}) for index in (0, 1))
    if id_count < len(pairs):
        return len(set(pairs)) < 1.1 * id_count
    return id_position > 0 and abs(id_position - name_position) == 1 and name_count > 0.9 * id_count


def _find_layout_by_position(
    table: Table, rows: list[Row], request: ColumnRequest, assigned: Positions
) -> Layout:
    """Assign the remaining columns, left to right, to the roles not in `assigned`."""
    first_row = rows[0]
    required = request.required
    keys = {~position: key for position, key in enumerate(table.keys)}
    assigned = {
        role: position for role in required for position in find_best_columns(role, keys)
    } | assigned
    data_width = min(find_modal_width(rows), max(row.width for row in rows))
    width = max([data_width, *(position + 1 for position in assigned.values())])
    free_positions = [position for position in range(width) if position not in assigned.values()]
    # pandas' header, with its index.
    if not first_row.cells[0] and _is_numbering(first_row.cells[1:]):
        rows = rows[1:] or rows
        free_positions = [position for position in free_positions if position]
    roles = (
        ["user", *required] if "user" in request.optional and width > len(required) else required
    )
    unassigned_roles = [role for role in roles if role not in assigned]
    in_use = [position for position in free_positions if get_nonempty_cells(rows, position)]
    # Repeated tabs create empty columns.
    free_positions = in_use if len(in_use) >= len(unassigned_roles) else free_positions
    if len(free_positions) < len(unassigned_roles):
        raise UserError(
            f"{table.name} needs columns for {', '.join(required)}, but line {first_row.line} has "
            f"only {str(first_row.cells)[:80]}. Separate them with commas, semicolons, tabs or "
            "pipes."
        )
    positions = assigned | dict(zip(unassigned_roles, free_positions, strict=False))
    unused_columns = {
        position: get_nonempty_cells(rows, position)
        for position in free_positions[len(unassigned_roles) :]
    }

    # A column of numbers holds years, not titles.
    if "title" in unassigned_roles and _are_numbers(get_nonempty_cells(rows, positions["title"])):
        text_columns = [
            position
            for position, cells in unused_columns.items()
            if cells and not _are_numbers(cells)
        ]
        if not text_columns and len(rows) > 1:
            raise UserError(f"{table.name} holds only numbers beside its ids, and no titles.")
        positions["title"] = text_columns[0] if text_columns else positions["title"]
    # The Netflix Prize's titles come after a year and end their rows, with commas unquoted.
    next_position = max(positions.values()) + 1
    if positions.get("title", 0) > 1 and 3 * sum(row.width == next_position for row in rows) >= len(
        rows
    ):
        width = next_position
    if _starts_with_words(rows, positions):
        for role in unassigned_roles:
            problem = (
                f"line {first_row.line} is neither a row of data nor a header with known names"
            )
            raise create_layout_error(table, request, role, problem)
        rows = rows[1:]
    if "count" in request.optional and _are_numbers(
        unused_columns.get(next_position, []), limit=10**7
    ):
        next_position += positions.setdefault("count", next_position) == next_position
    # If other columns were assigned explicitly, a short number here is not assumed to be a time.
    times = [
        cell
        for cell in unused_columns.get(next_position, [])
        if len(cell) >= (8 if assigned else 3)
    ]
    if "time" in request.optional and times and are_times(times):
        positions.setdefault("time", next_position)
    layout = Layout(positions, rows[0].line, width)
    if "rating" in unassigned_roles and (
        ambiguity := _describe_ambiguity(table, layout, rows, unused_columns)
    ):
        raise create_layout_error(
            table, request, "rating", f"there is no header with known names, and {ambiguity}"
        )
    return layout


def _describe_ambiguity(
    table: Table, layout: Layout, rows: list[Row], unused_columns: dict[int, list[str]]
) -> str:
    """Return why the inferred rating column may be wrong, or "" if it is unambiguous."""
    rating_position = layout.positions["rating"]
    item_position = layout.positions["item"]
    cells = get_nonempty_cells(rows, rating_position)
    items = get_nonempty_cells(rows, item_position)
    first_row = rows[0]
    alternatives = [
        position for position in unused_columns if _are_numbers(unused_columns[position], limit=99)
    ]
    if len(set(cells)) > 1:
        alternatives = [
            position
            for position in alternatives
            if len(set(unused_columns[position])) > 1
            or _has_distinct_values(table, layout, position)
        ]
    if _are_numbers(items) and any(map(_FRACTION.fullmatch, items)):
        alternatives.append(item_position)
    if cells and not _are_numbers(cells):
        return f"column {rating_position} holds values such as {cells[-1][:40]!r}, not ratings"
    if alternatives:
        position_list = " or ".join(map(str, [rating_position, *alternatives][:6]))
        return f"the ratings could be in column {position_list}" + _MELT_HINT * (
            len(alternatives) > 2
        )
    if get_nonempty_cells(rows, 0) and not first_row.cells[0] and all(first_row.cells[1:]):
        return f"line {first_row.line} starts with an empty cell{_MELT_HINT}"
    if _is_numbering(first_row.cells) and rows[1:] and "0" not in get_nonempty_cells(rows[1:], 0):
        return f"line {first_row.line} may be column numbers (if so, delete it) or a rating"
    return ""


def _has_distinct_values(table: Table, layout: Layout, position: int) -> bool:
    """Scan the column for a second value: the ratings of a sorted file start constant."""
    layout = layout._replace(positions=layout.positions | {"candidate": position})
    batches = table.map_batches(
        layout, ["candidate"], lambda cells: to_text(pc.unique(cells)).to_pylist()
    )
    return len({cell for cells in batches for cell in cells if cell}) > 1


def _starts_with_words(rows: list[Row], positions: Positions) -> bool:
    """Detect an unrecognized header: text above the numeric ratings, or above numeric ids."""
    if not positions.keys() & {"user", "rating"}:
        return False
    numeric_positions = [positions["rating"]] if "rating" in positions else positions.values()
    has_words = not any(
        all(map(is_value, get_nonempty_cells(rows[:1], position))) for position in numeric_positions
    )
    return has_words and all(
        _are_numbers(get_nonempty_cells(rows[1:], position)) for position in numeric_positions
    )


def _may_be_titles(cells: list[str]) -> bool:
    """Return whether `cells` are text and mostly distinct, unlike a category."""
    return 2 * len(set(cells)) > len(cells) and not _are_numbers(cells)


def _are_numbers(cells: list[str], limit: float = math.inf) -> bool:
    """Return whether at least half of `cells` are numeric or null, and none exceeds ±`limit`."""
    magnitudes = (abs(float(cell.replace(",", "."))) for cell in cells if is_number(cell))
    return 2 * sum(map(is_value, cells)) >= len(cells) > 0 and all(
        magnitude <= limit for magnitude in magnitudes
    )


def _is_numbering(cells: list[str]) -> bool:
    return len(cells) > 1 and cells == [str(position) for position in range(len(cells))]
