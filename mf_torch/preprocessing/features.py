"""Encode attributes as a sparse feature matrix.

Each category, list entry and word is a feature, weighted by TF-IDF. A number is interpolated
between the two nearest quantiles of its column. In each row, an attribute has an L2 norm of 1.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Floats, Mask, Rows
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.ids import factorize
from mf_torch.io.schema.columns import is_id_name, normalize_name
from mf_torch.io.schema.numbers import is_absent, match_pattern, to_numbers
from mf_torch.option_formatting import format_setting
from mf_torch.parallel.communicator import Communicator
from mf_torch.preprocessing.attributes import YEAR_IN_TITLE, find_column, get_attribute_columns

FeatureChoice = Literal["auto"] | list[str | int]
Encoding = Literal["category", "list", "words", "number", "year"]

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
LIST_MARKS = r"""['"]?\s*[|;,]\s*['"]?|^\[['"]?|['"]?\]$"""  # also as Python prints a list

_DESCRIPTIONS = {
    "category": "{:,} categories",
    "list": "lists of {:,} values",
    "words": "{:,} words",
    "number": "a number",
    "year": "a year",
}
_QUANTILE_COUNT = 8
_MAX_TEXT_LENGTH = 1000  # characters; longer text is truncated
_NUMERIC_TEXT = r"^\PL{0,2}\d[\d.,]*\b.{0,20}$|^\PL*$"  # 12, $3.99, 4.5 out of 5 stars, 2024-01-31
_YEAR_NAME = re.compile(r".*year|.*(releas|publi|premier|birth|born).*")
_CODE_NAME = re.compile(r"occupation|gender|(category|genre|brand|author|artist)(id|code)?")
_RATING_NAME = re.compile(r"rating|rated|stars?($|[^rt])|score|avg|average|review|vote|rank|popul")
_PERSONAL_DATA_NAME = re.compile(r".*(name|mail|phone|address|password|token).*|ip")


class _Entries(NamedTuple):
    rows: Rows
    features: Rows
    weights: Floats


@dataclass(frozen=True, eq=False)
class Features:
    ids: pa.Array
    matrix: CSRMatrix  # a row for each id, and a column for each feature
    groups: Rows  # for each feature, the index of its attribute
    encodings: dict[str, Encoding]  # of the selected attributes
    # Set if the rows are sharded across ranks.
    communicator: Communicator = field(default_factory=Communicator)

    @classmethod
    def from_table(
        cls, table: pa.RecordBatch, choice: FeatureChoice, *, of_users: bool = False
    ) -> Self:
        """Encode the columns in `choice`.

        `auto` selects no number except a year or an age: a mean rating would leak the test set.
        """
        columns = get_attribute_columns(table) if choice else {}
        names = (
            columns
            if choice == "auto"
            else {find_column(table, columns, column) for column in choice}
        )
        parts = []
        encodings = {}
        sizes = list[int]()
        for name in sorted(names, key=normalize_name):
            distinct, codes = factorize(columns[name].fill_null(""))
            distinct = _normalize_unicode(distinct)
            encoding = _infer_encoding(name, distinct, codes)
            if choice == "auto" and not _is_safe(name, encoding, distinct, of_users):
                continue
            part = _encode_column(encoding, distinct, codes)
            if len(part.features):
                parts.append(part._replace(features=part.features + np.int32(sum(sizes))))
                encodings[name] = encoding
                sizes.append(int(part.features.max()) + 1)
        empty = _Entries(*(np.empty(0, dtype) for dtype in ("i4", "i4", "f4")))
        entries = _Entries(*map(np.concatenate, zip(empty, *parts, strict=True)))
        matrix, _ = CSRMatrix.from_coo(*entries, (len(table), sum(sizes)))
        return cls(table["id"], matrix, np.arange(len(sizes), dtype="i4").repeat(sizes), encodings)

    def __bool__(self) -> bool:
        return bool(self.encodings)

    def describe(self, side: str, table: pa.RecordBatch) -> Iterator[str]:
        if self:
            sizes = iter(np.bincount(self.groups))
            selected = [
                f"{name} ({_DESCRIPTIONS[encoding].format(next(sizes))})"
                for name, encoding in self.encodings.items()
            ]
            yield f"Features of {len(self.ids):,} {side}s: {', '.join(selected)}"
        if unused := [
            name for name in table.column_names[1:] if name not in ("title", *self.encodings)
        ]:
            yield f"Not among {format_setting('data.' + side + '_features')}: {', '.join(unused)}"

    def select_feature_columns(self, table: pa.RecordBatch) -> pa.RecordBatch | None:
        """Return the ids and the selected attributes, with a date of birth reduced to its year."""
        columns = {"id": table["id"]}
        for name, encoding in self.encodings.items():
            cells = table[name]
            columns[name] = (
                _extract_years(_normalize_unicode(cells)) if encoding == "year" else cells
            )
        return pa.record_batch(columns) if self else None

    def mark_ids(self, ids: pa.Array) -> Mask:
        return pc.is_in(self.ids, ids).to_numpy(zero_copy_only=False)

    def mark_overlapping_rows(self, rows: Mask) -> Mask:
        """Mark the rows that have a feature in common with any of `rows`."""
        matrix = self.matrix
        is_used = np.zeros(len(self.groups), np.int32)
        is_used[matrix.indices[rows.repeat(matrix.row_counts)]] = 1
        return matrix.sum_by_row(self.communicator.sum(is_used)[matrix.indices]) > 0

    def select_ids(self, ids: pa.Array) -> Self:
        """Return the rows of `ids`. An id that is not in the table gets an empty row."""
        rows = pc.index_in(ids, self.ids).fill_null(-1).to_numpy()
        return replace(self, ids=ids, matrix=self.matrix.select_rows(rows))


def split_entries(texts: pa.Array, separators: str) -> tuple[Rows, pa.Array]:
    """Split `texts`, and return the text index and the value of each non-empty token."""
    tokens = pc.split_pattern_regex(texts, separators)
    is_filled = pc.not_equal(tokens.flatten(), "")
    parents = pc.list_parent_indices(tokens).filter(is_filled)
    return parents.to_numpy().astype(np.int32), tokens.flatten().filter(is_filled)


def _normalize_unicode(texts: pa.Array) -> pa.Array:
    """Apply NFKD, which maps full-width characters to ASCII and decomposes accents."""
    return pc.utf8_normalize(texts, "NFKD")


def _infer_encoding(name: str, distinct: pa.Array, codes: Rows) -> Encoding:
    if name == "title":
        return "words"
    is_filled = ~is_absent(distinct)
    num_filled = int(np.count_nonzero(is_filled[codes]))
    fractions = np.bincount(codes) * is_filled / max(1, num_filled)
    if (
        _YEAR_NAME.fullmatch(normalize_name(name))
        and fractions[~np.isnan(_parse_years(distinct))].sum() > 0.5
    ):
        return "year"
    is_code = _CODE_NAME.fullmatch(normalize_name(name)) or is_id_name(name)
    if not is_code and fractions[~to_numbers(distinct)[1]].sum() > 0.9:
        return "number"
    is_category = 2 * is_filled.sum() <= num_filled
    if fractions[match_pattern(distinct, r"\||^\[.*\]$")].sum() > 0.02:
        return "list"
    if fractions[match_pattern(distinct, "[;,]")].sum() > 0.02:
        tokens = split_entries(distinct, LIST_MARKS)[1]
        if 3 * len(pc.unique(tokens)) < 2 * len(tokens):
            return "list"
    return "category" if is_category or is_code else "words"


def _is_safe(name: str, encoding: Encoding, distinct: pa.Array, of_users: bool) -> bool:
    """Reject attributes that may leak ratings, or put personal data in a saved model."""
    if name == "title":
        return True
    if _RATING_NAME.search(normalize_name(name)) and not re.match(
        "content|age|mpaa", normalize_name(name)
    ):
        return False
    is_personal = (
        _PERSONAL_DATA_NAME.fullmatch(normalize_name(name)) or match_pattern(distinct, "@").any()
    )
    if of_users and (encoding == "words" or is_personal):
        return False
    if (
        encoding == "year"
        or normalize_name(name) == "age"
        or _CODE_NAME.fullmatch(normalize_name(name))
    ):
        return True
    is_number_or_url = match_pattern(
        distinct.filter(pc.not_equal(distinct, "")), f"{_NUMERIC_TEXT}|^https?://"
    )
    return encoding != "number" and 2 * is_number_or_url.sum() < len(is_number_or_url)


def _encode_column(encoding: Encoding, distinct: pa.Array, codes: Rows) -> _Entries:
    """Encode each distinct value once, then expand to the rows by `codes`."""
    counts = np.bincount(codes, minlength=len(distinct))
    if encoding in ("number", "year"):
        numbers = _parse_years(distinct) if encoding == "year" else to_numbers(distinct)[0]
        cells, features, weights = _interpolate_quantiles(numbers, counts)
    else:
        cells, features, weights = _compute_tf_idf(*_tokenize(encoding, distinct), counts)
    weights /= np.sqrt(np.bincount(cells, weights**2))[cells]
    shape = len(distinct), int(features.max(initial=0)) + 1
    matrix = CSRMatrix.from_coo(cells, features, weights, shape)[0].select_rows(codes)
    return _Entries(matrix.expand_rows(), matrix.indices, matrix.data)


def _tokenize(encoding: Encoding, texts: pa.Array) -> tuple[Rows, pa.Array]:
    texts = pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, _MAX_TEXT_LENGTH))
    if encoding != "words":
        return split_entries(pc.utf8_rtrim(texts, "."), LIST_MARKS if encoding == "list" else "\n")
    for pattern, replacement in [(rf"{YEAR_IN_TITLE}|[\pM'’]", ""), (UNSPACED, r" \0 ")]:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return split_entries(texts, r"[^\pL\pN]+")


def _compute_tf_idf(cells: Rows, terms: pa.Array, counts: np.ndarray) -> _Entries:
    """Weight the terms that occur in at least two rows, numbered in alphabetical order."""
    vocabulary, codes = factorize(terms)
    ranks = pc.rank(vocabulary).to_numpy().astype(np.int64) - 1
    pairs = np.sort(cells * np.int64(len(ranks)) + ranks[codes])
    cells, codes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(1, len(ranks)))
    frequencies = np.bincount(codes, counts[cells], len(ranks))
    is_frequent = frequencies > 1
    cells = cells[is_frequent[codes]]
    codes = codes[is_frequent[codes]]
    weights = 1 + np.log(counts.sum() / frequencies[codes])
    features = is_frequent.cumsum()[codes] - 1
    return _Entries(cells.astype(np.int32), features.astype(np.int32), weights.astype(np.float32))


def _interpolate_quantiles(numbers: np.ndarray, counts: np.ndarray) -> _Entries:
    cells = np.flatnonzero(np.isfinite(numbers)).astype(np.int32)
    if len(cells) < 2:
        return _Entries(cells[:0], cells[:0], np.empty(0, np.float32))
    levels = np.linspace(0.01, 0.99, _QUANTILE_COUNT)
    knots = np.quantile(numbers[cells], levels, weights=counts[cells], method="inverted_cdf")
    knots = np.unique(knots)
    fraction, lower_knot = np.modf(np.interp(numbers[cells], knots, np.arange(len(knots))))
    features = np.concatenate([lower_knot, lower_knot + 1])
    weights = np.concatenate([1 - fraction, fraction])
    used = weights > 0
    return _Entries(
        np.tile(cells, 2)[used], features[used].astype("i4"), weights[used].astype("f4")
    )


def _parse_years(texts: pa.Array) -> np.ndarray:
    return _extract_years(texts).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _extract_years(texts: pa.Array) -> pa.Array:
    year_matches = pc.extract_regex(texts, r"(?:^|\D)(?P<year>1\d{3}|20\d\d)(?:\D|$)")
    return pc.struct_field(year_matches, "year")
