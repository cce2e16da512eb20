"""Rating predictions for user-item pairs, specified by id or title."""

import logging
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_list_like

from mf_torch.arrays import Rows
from mf_torch.data import ids
from mf_torch.errors import UserError
from mf_torch.inference.saved_model import SavedModel
from mf_torch.option_formatting import format_flag, format_setting

logger = logging.getLogger(__name__)


class Predictions:
    """`user` and `item` are each a scalar or a sequence. A scalar is broadcast to the other."""

    def __init__(
        self, model: SavedModel, user: Any, item: Any, *, title: bool, raw: bool, std: bool
    ) -> None:
        if std and not model.uncertainty:
            raise UserError(
                f"{format_flag('std', True)} requires a model trained with "
                f"{format_setting('solver', 'bayes')}."
            )
        if not (model.predicts_ratings or raw):
            raise UserError(
                "This model ranks items, so it gives scores, not ratings. To predict ratings, "
                "train on ratings with a solver such as the default. For the scores themselves, "
                f"pass {format_flag('raw', True)}."
            )
        self._model = model
        self._users = user if is_list_like(user) else [user]
        self._items = item if is_list_like(item) else [item]
        if is_list_like(item):
            self._catalog_rows = model.catalog.find_each(item, are_titles=title)
        else:
            self._catalog_rows = np.array([_find_item(model, item, title=title)], np.int32)
        users = model.find_known_users(self._users)
        items = model.mask_unknown_items(self._catalog_rows)
        self._rows = users, items
        if len(users) != len(items) and 1 not in (len(users), len(items)):
            raise UserError(f"Cannot pair {len(users):,} users with {len(items):,} items.")
        report_unknown("user", self._users, users)
        report_unknown("item", self._items, items)
        users, items = np.broadcast_arrays(users, items)
        scores = model.predictor.predict(users, items)
        counts = model.get_counts("user"), model.get_counts("item")
        self.std = (
            model.uncertainty.predict_std(users, items, counts)
            if std and model.uncertainty
            else None
        )
        self.values = scores if raw else scores.clip(*model.scale)

    def to_frame(self) -> pd.DataFrame:
        matched = self._model.catalog.ids.take(
            pa.array(self._catalog_rows, mask=self._catalog_rows < 0)
        )
        columns = {
            "user": pc.take(*ids.encode(self._users)),
            "item": pc.coalesce(matched, pc.take(*ids.encode(self._items))),
            "prediction": self.values,
            **({} if self.std is None else {"std": self.std}),
            "known_user": self._model.is_rated("user", self._rows[0]),
            "known_item": self._model.is_rated("item", self._rows[1]),
        }
        return pa.table(columns).to_pandas(use_threads=False)


def report_unknown(side: str, names: Any, rows: Rows) -> None:
    """Log how many of `names` have row -1: as a warning if more than half do."""
    unknown = np.flatnonzero(rows < 0)
    if not len(unknown):
        return
    example = ids.format_single_id(ids.to_arrow(names)[int(unknown[0])].as_py())
    if len(rows) == 1:
        logger.warning('The %s "%s" is unknown: it has no training ratings.', side, example)
        return
    message = f'{len(unknown):,} of {len(rows):,} {side} ids are unknown, such as "{example}".'
    if 2 * len(unknown) > len(rows):
        logger.warning("Warning: %s Are they ids, in the right columns, for this run?", message)
    else:
        logger.info("%s", message)


def _find_item(model: SavedModel, item: object, *, title: bool) -> int:
    """Return the catalog row of `item`. An unknown id gives -1; an unknown title is an error."""
    row = model.catalog.find(item, title=title)
    text = ids.format_single_id(item)
    if row < 0 and title:
        raise UserError(model.catalog.explain_unknown(item, row))
    if row < 0 and not text.isdecimal() and (closest := model.catalog.format_closest_titles(text)):
        logger.warning("The closest titles:%s", closest)
    return row
