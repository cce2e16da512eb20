"""Column name patterns for each role, and the options that select a column explicitly."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mf_torch.data.entities import Kind
from mf_torch.option_formatting import format_setting

_USER_NOUNS = (
    "(user|customer|cust|reviewer|member|rater|reader|viewer|visitor|client|person|player)"
)
_ITEM_NOUNS = (
    "(item|movie|product|book|film|anime|business|joke|song|track|artist|album|game|app|recipe|"
    "restaurant|hotel|place|beer|wine|article|show|video|course)"
)
_TIMES = (
    "timestamp unixtimestamp unixreviewtime unixtime timestampms ts epoch datetime ratedat "
    "daterated ratingdate ratingtime ratingtimestamp reviewdate reviewtime date time updatedat "
    "dateupdated createdat dateadded "
    "(invoice|order|event|purchase|transaction|visit|play|listen|click|view)(date|time|timestamp|ts)"
)
_COUNTS = (
    "(count|quantity|qty|unit|play|listen|click|view|visit|purchase|hour|minute|freq|frequency)"
)
# Each role's patterns, in priority order. Two columns that match one pattern are ambiguous.
_PATTERNS = {
    "user": [
        "userid",
        "user",
        f"{_USER_NOUNS}id|id{_USER_NOUNS}|uid",
        f"{_USER_NOUNS}(s|idx|index|no|number)?",
        f"{_USER_NOUNS}name|(review)?profilename",
    ],
    "item": [
        "itemid",
        "item",
        f"{_ITEM_NOUNS}id|id{_ITEM_NOUNS}|iid",
        "asin|isbn|sku",
        f"parentasin|isbn13|gmapid|t?const|(stock|{_ITEM_NOUNS})code",
        f"{_ITEM_NOUNS}(s|idx|index|no|number)?",
    ],
    "rating": [
        "(my|your|user)(rating|score)",
        f"ratings|{_ITEM_NOUNS}?rating",
        "stars?|starrating|overall|score|rate|ratingvalue|overallrating",
        "review(score|rating|overall|stars)",
        f"{_ITEM_NOUNS}(ratings|score|stars)",
        "value|grade|preference|label|weight|plays|playcount|count",
    ],
    "count": [f"(num|total|n)?{_COUNTS}s?(count|played)?|playtime(forever)?|(is)?clicked|isclick"],
    "title": [
        "title",
        f"{_ITEM_NOUNS}title|primarytitle",
        f"{_ITEM_NOUNS}name",
        "name",
        "originaltitle",
    ],
    "time": _TIMES.split(),
}
_ATTRIBUTES = "age|gender|sex|occupation|country|city|genres?|category|categories|brand|tags"
_ANY_NAME = re.compile("|".join(["id", _ATTRIBUTES, *map("|".join, _PATTERNS.values())]))
# These select a column of a known header, but are too broad to identify a row as the header.
_FALLBACK_PATTERNS = {
    "rating": [
        r"(?!.*(avg|average|mean|num|count|total|imdb|pred|^n.?ratings|^age|content)).+(ratings?|stars)"
    ],
    "year": [f"({_ITEM_NOUNS}|release|production)?year|yearreleased", "originalpublicationyear"],
    "caption": ["title", f"{_ITEM_NOUNS}(title|name|description)", "description", "name"],
}


@dataclass(frozen=True)
class Columns:
    """Explicit columns, by name or zero-based position. `time` and `count` may be "none"."""

    user: str | int | None = None
    item: str | int | None = None
    rating: str | int | None = None
    time: str | int | None = None
    count: str | int | None = None


class ColumnRequest(NamedTuple):
    """The required roles, the optional roles, and the explicitly selected columns."""

    required: Sequence[str]
    optional: Sequence[str]
    columns: Mapping[str, str | int | None]
    option: str | None = "data.columns"  # the config key that selects columns, if any


def build_column_request(kind: Kind, columns: Columns) -> ColumnRequest:
    required = ["user", "item"]
    optional = ["time"] * (columns.time != "none")
    if kind == "ratings":
        required.append("rating")
    elif columns.count != "none":
        optional.append("count")
    return ColumnRequest(required, optional, vars(columns))


def format_rating(rating: float) -> str:
    """Return the shortest decimal string that round-trips `rating` as a float32."""
    return np.format_float_positional(np.float32(rating), trim="-")


def format_missing_option(ratings: Iterable[float]) -> str:
    """Format the `data.missing` option that treats `ratings` as "not rated"."""
    return format_setting("data.missing", [*map(format_rating, ratings)])


def is_id_name(header: str) -> bool:
    """Return whether `header` ends in an id suffix: `dish_id` and `dishId`, but not `paid`."""
    return re.search(r"([\W_](?i:id)|[a-z]I[dD])(:token)?$", header) is not None


def normalize_name(name: str) -> str:
    """Drop case, punctuation, a unit in brackets and a RecBole type: `User ID:token` is userid."""
    return re.sub(r":(token|float)(_seq)?$|(?<=\w)\s*[(\[].*[)\]]$|[\W_]", "", name.strip().lower())


def find_best_columns(role: str, header: Mapping[int, str]) -> list[int]:
    """Return the positions in `header` that match the highest-priority pattern for `role`."""
    names = {position: normalize_name(name) for position, name in header.items()}
    for pattern in (*_PATTERNS.get(role, ()), *_FALLBACK_PATTERNS.get(role, ())):
        if matches := [position for position, name in names.items() if re.fullmatch(pattern, name)]:
            return matches
    return []


def count_names(cells: Sequence[str], explicit_names: Sequence[str] = ()) -> int:
    """Count the distinct `cells` that are recognized column names or in `explicit_names`."""
    names = {normalize_name(cell) for cell in cells if len(cell) < 100}
    extra_names = set(map(normalize_name, explicit_names))
    return sum(name in extra_names or bool(_ANY_NAME.fullmatch(name)) for name in names - {""})


def is_bare_noun(name: str) -> bool:
    """Return whether `name` is a noun such as `movie`: a header for ids, titles or attributes."""
    normalized = normalize_name(name)
    return normalized != "item" and bool(re.fullmatch(f"{_ITEM_NOUNS}s?", normalized))


def is_title_header(name: str) -> bool:
    """Return whether an item column called `name` holds titles rather than ids."""
    return bool(find_best_columns("title", {0: name}))


def is_item_header(cells: Sequence[str]) -> bool:
    """Return whether `cells` is an item header, not a title like `Game, The` or `Film (1965)`."""
    names = {position: cell for position, cell in enumerate(cells) if not cell.endswith(")")}
    if len(cells) > 1 and count_names(cells) < 2:
        names = {position: name for position, name in names.items() if not is_bare_noun(name)}
    has_generic_name = any(
        normalize_name(name) in ("id", "ids", "titles") for name in names.values()
    )
    return has_generic_name or bool(
        find_best_columns("item", names) or find_best_columns("title", names)
    )
