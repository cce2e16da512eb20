"""Item or user attribute tables: `id`, then text columns with nulls for missing values."""

from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.errors import UserError
from mf_torch.io.schema.columns import find_best_columns, normalize_name

YEAR_IN_TITLE = r"\((?P<year>[12]\d{3})\)\s*$"


def build_attribute_table(
    ids: Iterable[str] = (), **columns: Iterable[str | None]
) -> pa.RecordBatch:
    texts = {"id": ids, **columns}
    return pa.record_batch(
        {name: pa.array(values, pa.large_string()) for name, values in texts.items()}
    )


def extract_titles(table: pa.RecordBatch) -> pa.RecordBatch:
    """Return `id` and `title`, for the items that have one."""
    if "title" not in table.column_names:
        return build_attribute_table(title=[])
    return table.select(["id", "title"]).drop_null().replace_schema_metadata()


def get_attribute_columns(table: pa.RecordBatch) -> dict[str, pa.Array]:
    """Return the attributes by name. A missing year is parsed from the title: "Heat (1995)"."""
    columns = {name: table[name] for name in table.column_names[1:]}
    if "title" in columns:
        years = pc.struct_field(pc.extract_regex(columns["title"], YEAR_IN_TITLE), "year")
        if name := _find_year_column(columns):
            columns[name] = pc.coalesce(columns[name], years)
        elif 2 * years.null_count < len(years):
            columns["year"] = years
    return columns


def get_title_header(table: pa.RecordBatch) -> str:
    return (table.schema.metadata or {}).get(b"title", b"title").decode()


def find_column(table: pa.RecordBatch, names: Mapping[str, object], query: str | int) -> str:
    """Return the name in `names` that matches `query`. `title` also matches its file header."""
    aliases = {get_title_header(table): "title", "year": _find_year_column(names)}
    labels = [*zip(names, names, strict=True), *aliases.items()]
    for normalize in (str, normalize_name):
        for label, name in labels:
            if name in names and normalize(label) == normalize(str(query)):
                return name
    hint = f"The columns are: {', '.join(names)}." if names else "No attribute file was given."
    raise UserError(f"There is no column {str(query)!r}. {hint}")


def merge_attributes(old: pa.RecordBatch, new: pa.RecordBatch) -> pa.RecordBatch:
    """Return `old` with the cells of `new` overwritten, and its new ids and columns added."""
    ids = pc.unique(pa.concat_arrays([old["id"], new["id"]]))
    old_rows, new_rows = (columns.take(pc.index_in(ids, columns["id"])) for columns in (old, new))
    normalized_names = {normalize_name(name): name for name in old.column_names[1:]}
    columns = {name: old_rows[name] for name in old.column_names} | {"id": ids}
    for new_name in new.column_names[1:]:
        name = (
            new_name
            if new_name in columns
            else normalized_names.get(normalize_name(new_name), new_name)
        )
        old_values = columns.get(name, new_rows[new_name])
        # A null overwrites any attribute except the title.
        overwrites = new_rows["title" if name == "title" else "id"].is_valid()
        columns[name] = pc.if_else(overwrites, new_rows[new_name], old_values)
    return pa.record_batch(columns, metadata=old.schema.metadata or new.schema.metadata)


def _find_year_column(names: Iterable[str]) -> str:
    return next((name for name in names if find_best_columns("year", {0: name})), "")
