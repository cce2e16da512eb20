"""Column names for the MovieLens item and user files, which have no header."""

import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.io.schema.numbers import match_pattern

Cells = dict[str, pa.Array]  # by the column's role, or else its position

_GENRES = (  # of the flags that end each row of u.item
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)


def name_item_columns(cells: Cells) -> Cells:
    names = [*cells]
    genres = _GENRES.split()
    if names == ["id", "title", "2"] and match_pattern(cells["2"], r"\|").any():  # movies.dat
        return dict(zip(["id", "title", "genres"], cells.values(), strict=True))
    flags = [cells[name] for name in names[5:]]
    if len(flags) != len(genres) or not all(match_pattern(flag, "^[01]?$").all() for flag in flags):
        return cells
    labels = [
        pc.if_else(pc.equal(flag, "1"), f"|{genre}", "")
        for flag, genre in zip(flags, genres, strict=True)
    ]
    genre_lists = pc.utf8_ltrim(pc.binary_join_element_wise(*labels, ""), "|").cast(
        pa.large_string()
    )
    return {name: cells[name] for name in names[:2]} | {"genres": genre_lists}


def name_user_columns(cells: Cells) -> Cells:
    if [*cells] != ["id", "1", "2", "3", "4"]:
        return cells
    for gender, age in [("2", "1"), ("1", "2")]:  # u.user, then users.dat
        if match_pattern(cells[gender], "^[MF]$").mean() > 0.9:
            names = {"id": "id", "age": age, "gender": gender, "occupation": "3", "zip": "4"}
            return {name: cells[position] for name, position in names.items()}
    return cells
