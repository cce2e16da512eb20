"""Item lookup by id, full title or partial title."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Integers, Rows
from mf_torch.data.ids import IdIndex, encode, format_single_id, to_arrow
from mf_torch.inference.titles import TitleSearch
from mf_torch.option_formatting import format_flag

logger = logging.getLogger(__name__)

_MAX_LISTED_TITLES = 5
_MAX_AMBIGUITY_CHECKS = 10_000  # leading ids that are checked for also being a title


class Catalog:
    """The model's items, by model row, followed by the items that have only a title."""

    def __init__(self, item_ids: pa.Array, titles: pa.RecordBatch, counts: Integers) -> None:
        title_only_ids = titles["id"].filter(pc.invert(pc.is_in(titles["id"], value_set=item_ids)))
        self.ids = pa.concat_arrays([item_ids, title_only_ids])
        self.index = IdIndex(self.ids)
        self.titles = titles["title"].take(pc.index_in(self.ids, titles["id"])).fill_null("")
        self.counts = np.pad(counts, (0, len(title_only_ids)))
        self._model_item_count = len(item_ids)

    def find(self, name: object, *, title: bool = False) -> int:
        """Return the row of the id `name`, else of the most-rated matching title, else -1."""
        text = format_single_id(name)
        if not title and (row := self.index.find_one(text)) >= 0:
            alternatives = self._title_rows_by_ambiguous_id.get(row, [])
            self._log_match(
                row, f"That is the id. With {format_flag('title', True)} it would be", alternatives
            )
            return row
        title_indices = self._search.find_exact(text)
        # A bare number is far more likely an id that the model lacks than part of a title.
        if not len(title_indices) and (title or not text.lstrip("-").isdecimal()):
            title_indices = self._search.find_partial(text)
        if not len(title_indices):
            return -1
        row, *alternatives = self._titled_rows[title_indices].tolist()
        self._log_match(row, "That is the most-rated match. The others", alternatives)
        return row

    def find_each(
        self, names: Any, *, are_titles: bool = False, dated_titles: pa.Array | None = None
    ) -> Rows:
        """Return the row of each id or full title, or -1. Ids take precedence unless `are_titles`.

        `dated_titles` holds `names` with their years appended, and replaces them in title matching.
        """
        rows = self.index.find(names)
        if not len(self._titled_rows):
            return rows
        if are_titles:  # the film "1917" is not item 1917
            texts, codes = encode(names)
            by_title = (
                self._find_by_title(texts)[codes]
                if dated_titles is None
                else self._find_by_title(dated_titles)
            )
            is_number = pc.ascii_is_decimal(texts).to_numpy(zero_copy_only=False)[codes]
            return np.where((by_title >= 0) | is_number, by_title, rows)
        ambiguous = self._title_rows_by_ambiguous_id
        for row in np.intersect1d(rows[:_MAX_AMBIGUITY_CHECKS], [*ambiguous])[:1].astype(int):
            message = (
                'Interpreted "%s" as an id, not as the title of item %s. '
                "Append the year to match the title."
            )
            logger.warning(message, self.ids[row], self._format_item(ambiguous[row][0]))
        if len(unmatched := np.flatnonzero(rows < 0)):
            texts, codes = encode(
                to_arrow(names if dated_titles is None else dated_titles).take(unmatched)
            )
            rows[unmatched] = self._find_by_title(texts)[codes]
        return rows

    def find_listed(self, names: pa.Array, are_titles: bool, option: str) -> Rows:
        """Return the model's rows for an `only` or `exclude` list."""
        rows = self.find_each(names, are_titles=are_titles)
        if len(unmatched := np.flatnonzero(rows < 0)):
            message = 'The model lacks %d of the %d items in the %s list, such as "%s".'
            logger.warning(message, len(unmatched), len(names), option, names[unmatched[0]])
        return rows[(rows >= 0) & (rows < self._model_item_count)]

    def reconcile(self, item_ids: pa.Array, titles: pa.Array, dated_titles: pa.Array) -> Rows:
        """Return the row of each item that has both an id and a title, or -1.

        `item_ids` may come from another system, so the title takes precedence where the two
        disagree. An unknown title falls back to its id only if most of the comparable ids match
        their titles.
        """
        by_id = self.index.find(item_ids)
        if not len(self._titled_rows):  # the model's ids may be either column
            logger.warning(
                "The model has no titles, so the file's ids cannot be checked against any."
            )
            return max(by_id, self.index.find(titles), key=lambda rows: (rows >= 0).sum())
        model_titles = self.titles.take(pa.array(by_id, mask=by_id < 0)).fill_null("")
        is_consistent = TitleSearch(model_titles).match_spellings(dated_titles)
        by_title = self._find_by_title(dated_titles)
        is_comparable = pc.and_(pc.not_equal(model_titles, ""), pc.not_equal(titles, ""))
        comparable_count = is_comparable.true_count
        are_model_ids = 2 * is_consistent.sum() > comparable_count or not (
            comparable_count or (by_title >= 0).any()
        )
        return np.where(is_consistent | (are_model_ids & (by_title < 0)), by_id, by_title)

    def explain_unknown(self, name: object, row: int) -> str:
        """Return the error message for a `name` whose `row` is -1 or has no factors."""
        if row >= 0:
            return (
                f"Item {self._format_item(row)} has no training ratings "
                "and shares no feature with a trained item."
            )
        text = format_single_id(name)
        if not len(self._titled_rows):
            examples = ", ".join(self.ids.take(np.argsort(-self.counts)[:3]).to_pylist())
            return f'No item has the id "{text}". The model has no titles, and ids like {examples}.'
        closest = self.format_closest_titles(text) or self.format_closest_titles(text, cutoff=0)
        return f'No item has the id or title "{text}". The closest titles:{closest}'

    def format_closest_titles(self, text: str, *, cutoff: float = 0.6) -> str:
        """Format the titles most similar to `text`, each on a new line."""
        title_indices = self._search.find_closest(text, count=_MAX_LISTED_TITLES, cutoff=cutoff)
        return self._format_lines(self._titled_rows[title_indices])

    def get_name(self, row: int) -> str:
        return self.titles[row].as_py() or self.ids[row].as_py()

    def _find_by_title(self, texts: pa.Array) -> Rows:
        title_indices = self._search.find_each(texts)
        return np.where(title_indices >= 0, self._titled_rows[title_indices], -1).astype(np.int32)

    def _log_match(self, row: int, heading: str, alternatives: Sequence[int]) -> None:
        if not alternatives:
            logger.info("Item %s", self._format_item(row))
            return
        omitted_count = len(alternatives) - _MAX_LISTED_TITLES
        overflow_note = f"\n  and {omitted_count:,} more" if omitted_count > 0 else ""
        logger.warning(
            "Item %s\n  %s:%s",
            self._format_item(row),
            heading,
            self._format_lines(alternatives[:_MAX_LISTED_TITLES]) + overflow_note,
        )

    def _format_lines(self, rows: Iterable[int]) -> str:
        return "".join(f"\n  {self._format_item(row)}" for row in rows)

    def _format_item(self, row: int) -> str:
        title = self.titles[row].as_py()
        return f"{self.ids[row]}: {title}" if title else str(self.ids[row])

    @cached_property
    def _titled_rows(self) -> Integers:
        """The rows that have a title, the most-rated first."""
        rows = np.flatnonzero(pc.binary_length(self.titles).to_numpy())
        return rows[np.argsort(-self.counts[rows], kind="stable")]

    @cached_property
    def _title_rows_by_ambiguous_id(self) -> dict[int, list[int]]:
        """Map the row of each id that is also a title, such as "300", to the rows of that title."""
        id_rows = pc.index_in(self._search.yearless, value_set=self.ids).fill_null(-1).to_numpy()
        title_rows: dict[int, list[int]] = {}
        for index in np.flatnonzero((id_rows >= 0) & (id_rows != self._titled_rows)):
            title_rows.setdefault(int(id_rows[index]), []).append(int(self._titled_rows[index]))
        return title_rows

    @cached_property
    def _search(self) -> TitleSearch:
        return TitleSearch(self.titles.take(self._titled_rows))
