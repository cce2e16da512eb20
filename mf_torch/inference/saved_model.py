"""The state of a trained model that queries read."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.arrays import Integers, Mask, Rows
from mf_torch.backends.base import Backend
from mf_torch.backends.cpu import CPU
from mf_torch.data.csr import CSRMatrix
from mf_torch.data.entities import EntityType, Kind
from mf_torch.data.event_log import EventLog
from mf_torch.data.ids import IdIndex
from mf_torch.errors import UserError
from mf_torch.fold_in.ials import IalsFoldIn
from mf_torch.inference.catalog import Catalog
from mf_torch.inference.filters import Filters
from mf_torch.inference.uncertainty import Uncertainty
from mf_torch.option_formatting import format_flag
from mf_torch.preprocessing.attributes import build_attribute_table
from mf_torch.scoring.candidates import CandidateSelector
from mf_torch.scoring.factors import Factors, Scorer, normalize_rows

if TYPE_CHECKING:
    import torch

    from mf_torch.model import MatrixFactorization

Device: TypeAlias = "str | torch.device | None"

_NONZERO_CHECK_COLUMNS = 16  # leading factors that are checked to detect an all-zero row


@dataclass(kw_only=True, eq=False, repr=False)
class SavedModel:
    """Factors, with the ids of their rows and the ratings that they were trained on.

    A user or an item with no training rating has cold-start factors from its attributes. Without
    those it has a row of zeros, and counts as unknown.
    """

    fitted: Factors  # as trained or loaded; `factors` also follows changes to `module`
    predicts_ratings: bool  # False if their scores only rank
    ranking: Factors | None = None  # if set, recommendations use these factors
    ranks_rare_items: bool = False  # if True, recommendations default to min_ratings=1
    uncertainty: Uncertainty | None = None
    kind: Kind = "ratings"
    user_ids: pa.Array  # the id of each row
    item_ids: pa.Array
    titles: pa.RecordBatch  # `id` and `title`; it may lack some items, and name others
    trained: CSRMatrix
    held_out: dict[str, CSRMatrix]  # by split name: "valid", "test"
    item_counts: Integers  # stored, since a model loaded for one user has only part of `trained`
    scale: tuple[float, float]  # the lowest and highest training rating, excluding outliers
    min_ratings: int | None  # the default for top-k queries; None derives it from the counts
    metrics: dict[str, Any]
    history: pd.DataFrame
    settings: dict[str, Any]
    item_attributes: pa.RecordBatch | None = None  # the item table; None if it has only titles
    user_attributes: pa.RecordBatch | None = None  # only those that are features
    # For updates: the source column of each role, and the data that is already included.
    columns: dict[str, str] = field(default_factory=dict)
    date_order: str | None = None
    fingerprints: list[str] = field(default_factory=list)
    events: EventLog | None = None  # None if `trained` and `held_out` hold the same information
    changes: pa.RecordBatch | None = None  # the rows changed by the last update

    custom_scorer: Scorer | None = None  # a custom module, in which case `fitted` has k = 0

    _module: "MatrixFactorization | None" = field(default=None, init=False)
    _cosines: dict[tuple[EntityType, str], Factors] = field(default_factory=dict, init=False)

    @property
    def module(self) -> "MatrixFactorization":
        """The `MatrixFactorization` that shares memory with the factors. Imports torch."""
        if self._module is None:
            from mf_torch.inference.torch_modules import create_module

            self._module = create_module(self.fitted)
        return self._module

    @property
    def factors(self) -> Factors:
        if self._module is None:
            return self.fitted
        from mf_torch.inference.torch_modules import view_factors

        return replace(view_factors(self._module).to(CPU), fold_in=self.fitted.fold_in)

    @property
    def predictor(self) -> Scorer:
        return self.custom_scorer or self.factors

    def select_backend(self, device: Device) -> Backend:
        """Return the backend of a bulk query. Without a `device`, it is that of `module`."""
        if device is None and self._module is not None:
            device = self._module.mean.device
        if device is None or str(device) == "cpu" or self.custom_scorer:
            return CPU
        from mf_torch.inference.torch_modules import find_backend

        return find_backend(device)

    @property
    def list_factors(self) -> Factors:
        """The factors that recommendations use."""
        return self.ranking or self.factors

    @property
    def has_half_life(self) -> bool:
        """Whether recommendations apply time decay to events."""
        fold_in = self.list_factors.fold_in
        return isinstance(fold_in, IalsFoldIn) and fold_in.targets.has_half_life

    def get_cosine_factors(self, side: EntityType, by: str) -> Factors:
        """Return factors whose scores are cosine similarities; `by="both"` averages both sets."""
        factor_sets = {"ratings" if self.predicts_ratings else "ranking": self.factors}
        factor_sets |= {"ranking": self.ranking} if self.ranking else {}
        if by not in ("both", *factor_sets):
            raise UserError(
                f"This model compares by {' or '.join(['both', *factor_sets])}, not by {by}."
            )
        if (side, by) not in self._cosines or self._module:  # its weights may change at any time
            tables = [
                factors.get_weights(side)[0]
                for name, factors in factor_sets.items()
                if by in (name, "both")
            ]
            self._cosines[side, by] = Factors.from_vectors(normalize_rows(tables))
        return self._cosines[side, by]

    def get_ids(self, side: EntityType) -> pa.Array:
        return self.user_ids if side == "user" else self.item_ids

    def get_counts(self, side: EntityType) -> Integers:
        return self.trained.row_counts if side == "user" else self.item_counts

    def get_attributes(self, side: EntityType) -> pa.RecordBatch:
        if side == "item":
            return self.titles if self.item_attributes is None else self.item_attributes
        return build_attribute_table() if self.user_attributes is None else self.user_attributes

    def get_data_setting(self, key: str, default: Any) -> Any:
        """Return the training setting `data.<key>`, or `default` if it was not stored."""
        return self.settings.get("data", {}).get(key, default)

    def append_ids(self, side: EntityType, ids: pa.Array) -> Self:
        """Return a copy with a row of zeros appended for each of `ids` that the model lacks."""
        new_ids = ids.filter(pc.invert(pc.is_in(ids, self.get_ids(side))))
        new_user_count, new_item_count = (len(new_ids), 0) if side == "user" else (0, len(new_ids))

        def append_rows(factors: Factors) -> Factors:
            vectors, bias = factors.get_weights(side)
            table = np.zeros((len(bias) + len(new_ids), factors.k + 1), np.float32)
            table[: len(bias), :-1] = vectors
            table[: len(bias), -1] = bias
            fold_in = factors.fold_in and factors.fold_in.append_items(factors, new_item_count)
            return replace(factors.replace_table(side, table), fold_in=fold_in)

        return replace(
            self,
            fitted=append_rows(self.factors),
            ranking=self.ranking and append_rows(self.ranking),
            user_ids=pa.concat_arrays([self.user_ids, new_ids[:new_user_count]]),
            item_ids=pa.concat_arrays([self.item_ids, new_ids[:new_item_count]]),
            trained=self.trained.pad_shape(new_user_count, new_item_count),
            held_out={
                name: matrix.pad_shape(new_user_count, new_item_count)
                for name, matrix in self.held_out.items()
            },
            item_counts=np.pad(self.item_counts, (0, new_item_count)),
        )

    @property
    def rated(self) -> list[CSRMatrix]:
        """The rating matrices of all splits: training, validation and test."""
        return [self.trained, *self.held_out.values()]

    @cached_property
    def self_exclusions(self) -> CSRMatrix:
        """An identity matrix, which excludes each item or user from its own neighbours."""
        rows = np.arange(max(len(self.item_ids), len(self.user_ids)), dtype=np.int32)
        return CSRMatrix(np.arange(len(rows) + 1), rows, np.ones(len(rows), np.float32), len(rows))

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.item_ids, self.titles, self.item_counts)

    @cached_property
    def neighbor_selector(self) -> CandidateSelector:
        return CandidateSelector(self.item_counts, self.min_ratings)

    @cached_property
    def recommendation_selector(self) -> CandidateSelector:
        """Like `neighbor_selector`, but takes `ranks_rare_items` into account."""
        return CandidateSelector.create_for_recommendations(
            self.item_counts, self.min_ratings, self.ranks_rare_items
        )

    @cached_property
    def new_item_selector(self) -> CandidateSelector:
        """Selects the cold-start items: those with factors and no training rating."""
        is_known = self.has_factors("item", np.arange(len(self.item_ids), dtype=np.int32))
        if not (is_new := is_known & (self.item_counts == 0)).any():
            raise UserError(
                "The model has no new item: one with no training rating, and with attributes that "
                f"rated items have too. Add some by an update, with {format_flag('items', 'FILE')}."
            )
        return CandidateSelector(is_new.astype(np.int64), 1)

    @cached_property
    def filters(self) -> Filters:
        return Filters(self.get_attributes("item"), self.item_ids)

    @cached_property
    def user_selector(self) -> CandidateSelector:
        return CandidateSelector(self.trained.row_counts, None)

    @cached_property
    def user_index(self) -> IdIndex:
        return IdIndex(self.user_ids)

    def convert_for_solver(self, ratings: CSRMatrix) -> CSRMatrix:
        """Return `ratings` as the solvers receive them: binarized if they are events."""
        return ratings.binarize() if self.kind == "events" else ratings

    def find_known_users(self, users: Any) -> Rows:
        """Return the row of each user id, or -1 if it is unknown."""
        rows = self.user_index.find(users)
        return np.where(self.has_factors("user", rows), rows, np.int32(-1))

    def mask_unknown_items(self, rows: Rows) -> Rows:
        """Return the catalog `rows`, with -1 for each item that has no factors."""
        return np.where(self.has_factors("item", rows), rows, np.int32(-1))

    def is_rated(self, side: EntityType, rows: Rows) -> Mask:
        counts = self.get_counts(side)
        is_in_range = (rows >= 0) & (rows < len(counts))
        return is_in_range & (counts.take(rows, mode="clip") > 0) if len(counts) else is_in_range

    def has_factors(self, side: EntityType, rows: Rows) -> Mask:
        has_factors = self.is_rated(side, rows)
        table, _ = (self.ranking or self.fitted).get_weights(side)
        if len(unrated := np.flatnonzero(~has_factors & (rows >= 0) & (rows < len(table)))):
            has_factors[unrated] = table[rows[unrated], :_NONZERO_CHECK_COLUMNS].any(axis=1)
        return has_factors


Model = TypeVar("Model", bound=SavedModel)
