"""Exact, partial and approximate title search."""

import difflib
import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Integers, Mask
from mf_torch.data import ids
from mf_torch.preprocessing.features import UNSPACED

_YEAR_PATTERN = r"\s*\(\d{4}\)\s*$"
_ALTERNATE_TITLES_PATTERN = r"(\s*\([^()]*\))+(\s*\(\d{4}\)\s*)$"  # "Seven (a.k.a. Se7en) (1995)"
_ALIAS_PATTERN = r".*\(a\.k\.a\. ([^()]*)\).*?(\s*\(\d{4}\)\s*)$"
_ARTICLE_PATTERN = r"^\s*(?:the|an?) |, (?:the|an?)\s*(\(|$)"  # "The Matrix", "Matrix, The (1999)"
_MIN_SUBSTRING_LENGTH = 4  # shorter substrings match unrelated titles
_MAX_FUZZY_CANDIDATES = 30_000


class TitleSearch:
    """Searches titles regardless of case, accents, punctuation and articles.

    Results are indices into `titles`. Ties go to the lowest index.
    """

    def __init__(self, titles: pa.Array) -> None:
        self._titles = titles
        self._indexes: dict[int, ids.IdIndex] = {}  # by form index, built on first use

    def find_each(self, texts: pa.Array) -> Integers:
        """Return the index of the first title that each of `texts` matches in full, or -1."""
        indices = np.full(len(texts), -1)
        for form_index, (queries, title_forms) in enumerate(self._iterate_forms(texts)):
            index = self._indexes.setdefault(form_index, ids.IdIndex(title_forms))
            indices = np.where(indices < 0, index.find(queries), indices)
            if indices.min(initial=0) >= 0:
                break
        return indices

    def match_spellings(self, texts: pa.Array) -> Mask:
        """Return whether `texts[i]` matches `titles[i]` in full, for each i."""
        is_match = np.zeros(len(texts), bool)
        for queries, title_forms in self._iterate_forms(texts):
            is_match[_find_true_indices(pc.equal(queries, title_forms))] = True
        return is_match & (pc.binary_length(texts).to_numpy() > 0)

    def find_exact(self, text: str) -> Integers:
        """Return the indices of the titles that equal `text`, with or without their year."""
        for queries, title_forms in self._iterate_forms(ids.to_text(pa.array([text]))):
            if len(indices := _find_true_indices(pc.equal(title_forms, queries[0]))):
                break
        return indices

    def find_partial(self, text: str) -> Integers:
        """Return the titles that contain `text` as a phrase, a substring, or unordered words."""
        key = _normalize_title(text)
        indices = self._find_containing(rf"(^| ){key}( |$)")
        is_unspaced = pc.match_substring_regex(key, UNSPACED).as_py()  # e.g. Japanese
        if not len(indices) and (is_unspaced or len(key) >= _MIN_SUBSTRING_LENGTH):
            indices = self._find_containing(key)
        if not len(indices) and " " in key:
            indices = self._find_containing(*(rf"(^| ){word}( |$)" for word in key.split()))
        return indices

    def find_closest(self, text: str, *, count: int, cutoff: float) -> list[int]:
        """Return up to `count` titles that contain `text`, or else the most similar ones."""
        if len(indices := self.find_partial(text)):
            return indices[:count].tolist()
        keys = self._normalized_yearless[:_MAX_FUZZY_CANDIDATES].fill_null("").to_pylist()
        close_keys = difflib.get_close_matches(
            _normalize_title(text), dict.fromkeys(keys), count, cutoff
        )
        return [keys.index(key) for key in close_keys]

    def _iterate_forms(self, texts: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
        """Pair the texts with the titles in each form that counts as exact, strictest first."""
        yield texts, self._titles
        yield texts, self.yearless
        keys = _normalize_titles(texts)
        yield keys, self._normalized
        yield keys, self._normalized_yearless
        yield from ((keys, names) for names in self._alternate_titles)
        if pc.any(pc.match_substring_regex(texts, _YEAR_PATTERN)).as_py():
            yield (
                _normalize_titles(pc.replace_substring_regex(texts, _YEAR_PATTERN, "")),
                self._normalized_undated,
            )

    def _find_containing(self, *patterns: str) -> Integers:
        indices = np.arange(len(self._titles))
        for pattern in patterns:
            indices = indices[
                _find_true_indices(
                    pc.match_substring_regex(self._normalized.take(indices), pattern)
                )
            ]
        return indices

    @cached_property
    def yearless(self) -> pa.Array:
        return pc.replace_substring_regex(self._titles, _YEAR_PATTERN, "")

    @cached_property
    def _normalized(self) -> pa.Array:
        return _normalize_titles(self._titles)

    @cached_property
    def _normalized_yearless(self) -> pa.Array:
        return _normalize_titles(self.yearless)

    @cached_property
    def _alternate_titles(self) -> list[pa.Array]:
        """For "Seven (a.k.a. Se7en) (1995)": "Seven (1995)", "Se7en (1995)", "Seven", "Se7en"."""
        parenthesis_counts = pc.count_substring(self._titles, "(")
        # Only a title with parentheses besides its year has an alternate title.
        titles = pc.if_else(pc.greater(parenthesis_counts, 1), self._titles, None)
        short = pc.replace_substring_regex(titles, _ALTERNATE_TITLES_PATTERN, r"\2")
        alias = pc.replace_substring_regex(titles, _ALIAS_PATTERN, r"\1\2")
        yearless = (
            pc.replace_substring_regex(names, _YEAR_PATTERN, "") for names in (short, alias)
        )
        return [*map(_normalize_titles, (short, alias, *yearless))]

    @cached_property
    def _normalized_undated(self) -> pa.Array:
        """The titles that have no year, and so match a query with any year; null for the others."""
        return pc.if_else(pc.equal(self._titles, self.yearless), self._normalized, None)


def append_years(titles: pa.Array, years: pa.Array | None) -> pa.Array:
    """Append each year as in "Heat (1995)", unless it is missing or the title has one."""
    if years is None:
        return titles
    dated = (
        f"{title} ({year[:4]})"
        if title and re.fullmatch(r"\d{4}(\.0)?", year) and not re.search(_YEAR_PATTERN, title)
        else title
        for title, year in zip(titles.to_pylist(), years.to_pylist(), strict=True)
    )
    return pa.array(dated, pa.large_string())


def _normalize_titles(texts: pa.Array) -> pa.Array:
    """Reduce each text to lower-case words between single spaces, or to null if it has none."""
    keys = pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))
    for pattern, replacement in [
        (_ARTICLE_PATTERN, r" \1"),
        (r"[\pM'’]", ""),
        (r"[^\pL\pN]+", " "),
    ]:
        keys = pc.replace_substring_regex(keys, pattern, replacement)
    keys = pc.utf8_trim_whitespace(keys)
    return pc.if_else(pc.equal(keys, ""), None, keys)


def _normalize_title(text: str) -> str:
    return _normalize_titles(pa.array([text]))[0].as_py() or ""


def _find_true_indices(matches: pa.Array) -> Integers:
    return np.flatnonzero(matches.fill_null(False).to_numpy(zero_copy_only=False))
