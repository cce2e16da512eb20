"""`Recommender`, the Python API of a trained model."""

from collections.abc import Iterator
from itertools import starmap
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from mf_torch.arrays import Floats, Rows
from mf_torch.backends.base import Backend
from mf_torch.backends.cpu import CPU
from mf_torch.data.entities import EntityType
from mf_torch.data.ids import format_single_id
from mf_torch.errors import UserError
from mf_torch.inference.evaluation_report import build_evaluation_report
from mf_torch.inference.explanations import compute_contributions, format_explanations
from mf_torch.inference.filters import Where
from mf_torch.inference.predictions import Predictions
from mf_torch.inference.query_inputs import ColumnChoice, Items, Missing, QueryReader, Table
from mf_torch.inference.saved_model import Device, SavedModel
from mf_torch.inference.user_history import History
from mf_torch.inference.users import (
    UserBatch,
    build_trained_user_batch,
    build_user_batches,
    create_unknown_user_error,
    sort_rated_rows,
)
from mf_torch.io import is_table, materialize_source
from mf_torch.option_formatting import format_flag
from mf_torch.scoring.candidates import Candidates, CandidateSelector
from mf_torch.scoring.top_k import stream_top_items
from mf_torch.storage.export import export_model
from mf_torch.storage.model_format import write_model


class _CandidateOptions(NamedTuple):
    """The query options that restrict the candidate items."""

    min_ratings: int | None
    only: Items = None
    exclude: Items = None
    where: Where = None
    new: bool = False

    @property
    def has_item_filter(self) -> bool:
        return self.only is not None or self.exclude is not None or bool(self.where) or self.new


class Recommender(SavedModel):
    """A trained model and its queries. `mf_torch.train` and `mf_torch.load` return one.

    Ids are compared as text, so 196 and "196" are the same user. A table is a path or an in-memory
    table, as for `mf_torch.train`. Invalid arguments raise `UserError`.

    Shared options:
        n: Maximum number of results per user or query item, best first.
        min_ratings: Minimum number of training ratings of a result. The default depends on the
            model.
        only: Return only these items: ids and full titles, or a table of them.
        exclude: Never return these items, in the same forms as `only`.
        where: Conditions on item attributes, such as `{"genres": "Comedy"}`.
        new: Return only cold-start items, which have attributes and no training rating.
        include_seen: Also rank the items that the user has rated.
        columns: The input table's column for each role, by name or index, such as
            `{"user": "who", "item": 2}`. By default the columns are detected.
        missing: The rating values that mean "not rated".
        device: "cpu", "cuda" or "cuda:INDEX". The default is the device of `module`.

    Attributes:
        user_ids: The id of each user row, as an Arrow array.
        item_ids: The id of each item row, as an Arrow array.
        metrics: The final metrics, by name.
        history: The metrics of each epoch.

    Example:
        The methods' examples use this model of the demo data.

        >>> model = mf_torch.train(k=8, epochs=2)
    """

    def recommend(
        self,
        user: Any = None,
        n: int = 10,
        *,
        ratings: History | None = None,
        explain: bool = False,
        include_seen: bool = False,
        fallback: bool = False,
        min_ratings: int | None = None,
        only: Items = None,
        exclude: Items = None,
        where: Where = None,
        new: bool = False,
        columns: ColumnChoice = None,
        missing: Missing = None,
    ) -> pd.DataFrame:
        """Recommend the top `n` unrated items for one or more users.

        See the class docstring for `n`, `include_seen`, `min_ratings`, `only`, `exclude`, `where`,
        `new`, `columns` and `missing`.

        Args:
            user: A user id or a sequence of ids. None recommends from `ratings` alone.
            ratings: A table or an {id or title: rating} dict; for events, also a list of items. It
                is folded in, without retraining, as a new user's history or added to that of
                `user`. A table with a user column may hold several users.
            explain: Add the column `because`: the user's items that contribute most to the score.
            fallback: Return popular items for an unknown user instead of raising an error.

        Returns:
            A DataFrame with the columns `user`, `item`, `title`, `score` and `ratings` (the item's
            training rating count).

        Example:
            >>> model.recommend(7, n=3).columns.tolist()
            ['user', 'item', 'title', 'score', 'ratings']
            >>> len(model.recommend(ratings={"Horror Night 3": 5}, n=3))
            3
        """
        if user is None and ratings is None:
            raise UserError("Give a user, or else a new user's ratings.")
        candidates = self._select_candidates(
            self.recommendation_selector,
            n,
            _CandidateOptions(min_ratings, only, exclude, where, new),
        )
        reader = QueryReader(self.kind, columns, missing)
        user_batches = build_user_batches(self, user, ratings, reader, fallback=fallback, new=new)
        frames = [
            frame
            for user_batch in user_batches
            for frame in self._stream_recommendations(
                user_batch, n, candidates, explain, include_seen
            )
        ]
        return pd.concat(frames, ignore_index=True) if len(frames) > 1 else frames[0]

    def recommend_all(
        self,
        n: int = 10,
        *,
        explain: bool = False,
        include_seen: bool = False,
        min_ratings: int | None = None,
        only: Items = None,
        exclude: Items = None,
        where: Where = None,
        new: bool = False,
        device: Device = None,
    ) -> Iterator[pd.DataFrame]:
        """Stream recommendations for every trained user, in bounded memory.

        See the class docstring for `n`, `include_seen`, `min_ratings`, `only`, `exclude`, `where`,
        `new` and `device`.

        Args:
            explain: Add the column `because`, as in `recommend`.

        Returns:
            An iterator of DataFrames with the columns of `recommend`. Each holds all the rows of
            a batch of users.

        Example:
            >>> recommendations = pd.concat(model.recommend_all(n=5))
        """
        candidates = self._select_candidates(
            self.recommendation_selector,
            n,
            _CandidateOptions(min_ratings, only, exclude, where, new),
        )
        user_batch = build_trained_user_batch(
            self, sort_rated_rows(self.user_ids, self.trained.row_counts)
        )
        backend = self.select_backend(device)
        return self._stream_recommendations(
            user_batch, n, candidates, explain, include_seen, backend
        )

    def explain(self, user: object, item: object, *, title: bool = False) -> pd.DataFrame:
        """Attribute an item's recommendation score to the items in a user's history.

        It requires a model trained with `solver="ials"` or `ranker="ials"`.

        Args:
            user: A user id.
            item: An item id, a title or part of a title.
            title: Interpret `item` as a title, never as an id.

        Returns:
            A DataFrame with one row per history item, in descending order of `contribution`.

        Example:
            >>> model.explain(7, "Horror Night 3").columns.tolist()
            ['item', 'title', 'contribution']
        """
        (user_batch,) = build_user_batches(self, format_single_id(user), None, QueryReader())
        history = user_batch.get_history(user_batch.users[0])
        row = self._find_item_row(item, title=title)
        user_row = user_batch.users[0]
        contributions = compute_contributions(self.list_factors, user_row, history, row)[:, 0]
        order = np.argsort(-contributions, kind="stable")
        return self._build_frame(
            self._get_item_columns(history.indices[order]) | {"contribution": contributions[order]}
        )

    def similar(
        self,
        item: object,
        n: int = 10,
        *,
        by: str = "both",
        user: bool = False,
        title: bool = False,
        min_ratings: int | None = None,
        only: Items = None,
        exclude: Items = None,
        where: Where = None,
        new: bool = False,
    ) -> pd.DataFrame:
        """Find the nearest neighbours of an item or a user, by the cosine similarity of factors.

        See the class docstring for `n`, `min_ratings`, `only`, `exclude`, `where` and `new`.

        Args:
            item: An item id, a title or part of a title; with `user=True`, a user id.
            by: The factors to compare: "ratings", "ranking", or "both" for the mean of the two
                cosine similarities.
            user: Find similar users instead of items. The item filters then do not apply.
            title: Interpret `item` as a title, never as an id.

        Returns:
            A DataFrame with the columns `query`, `item`, `title`, `score` and `ratings`. With
            `user=True`, the column `user` replaces `item` and `title`.

        Example:
            >>> len(model.similar("Space Opera 1", n=5, exclude=["Space Opera 2"]))
            5
        """
        if user not in (True, False) or (user and title):
            raise UserError(f"Find similar users by an id alone, with {format_flag('user', True)}.")
        row = self._find_user_row(item) if user else self._find_item_row(item, title=title)
        candidate_options = _CandidateOptions(min_ratings, only, exclude, where, new)
        return next(
            self._stream_neighbors(row, n, by, "user" if user else "item", candidate_options)
        )

    def similar_all(
        self,
        n: int = 10,
        *,
        by: str = "both",
        user: bool = False,
        min_ratings: int | None = None,
        only: Items = None,
        exclude: Items = None,
        where: Where = None,
        new: bool = False,
        device: Device = None,
    ) -> Iterator[pd.DataFrame]:
        """Stream the nearest neighbours of every trained item or user, in bounded memory.

        See the class docstring for `n`, `min_ratings`, `only`, `exclude`, `where`, `new` and
        `device`.

        Args:
            by: The factors to compare, as in `similar`.
            user: Find similar users instead of items.

        Returns:
            An iterator of DataFrames with the columns of `similar`. Each holds all the rows of a
            batch of queries.

        Example:
            >>> neighbors = pd.concat(model.similar_all(n=5))
        """
        side: EntityType = "user" if user else "item"
        rows = sort_rated_rows(self.get_ids(side), self.get_counts(side))
        candidate_options = _CandidateOptions(min_ratings, only, exclude, where, new)
        return self._stream_neighbors(
            rows, n, by, side, candidate_options, self.select_backend(device)
        )

    def predict(
        self,
        user: Any = None,
        item: Any = None,
        *,
        pairs: Table | None = None,
        title: bool = False,
        raw: bool = False,
        std: bool = False,
        columns: ColumnChoice = None,
    ) -> Any:
        """Predict ratings.

        An unknown user or item contributes 0, which leaves the mean and the other side's bias.

        Args:
            user: A user id or a sequence of ids. A table, without `item`, is taken as `pairs`.
            item: An item id, a title or part of a title; or a sequence of ids and full titles.
            pairs: A table of users and items (ids or full titles), instead of `user` and `item`.
            title: Interpret the items as titles rather than ids.
            raw: Do not clip to the rating scale. Required for a model that only ranks.
            std: Also return each rating's standard deviation. Requires `solver="bayes"`.
            columns: The columns of `pairs`; see the class docstring.

        Returns:
            A float for one user and one item, or an array if either is a sequence; with `std`, a
            (prediction, std) tuple of those. For `pairs`, a DataFrame with the columns `user`,
            `item`, `prediction`, `std` (if requested), `known_user` and `known_item`.

        Example:
            >>> rating = model.predict(7, "Space Opera 1")
            >>> model.predict([7, 8], [1, 2]).shape
            (2,)
        """
        if (
            pairs is None
            and item is None
            and is_table(user := materialize_source(user))
            and not isinstance(user, str)
        ):
            pairs = user
            user = None
        if (user is None, item is None) != (pairs is not None, pairs is not None):
            raise UserError("Give a user and an item, or else pairs.")
        if pairs is not None:
            user, item = QueryReader(columns=columns).read_pairs(pairs)
        predictions = Predictions(self, user, item, title=title, raw=raw, std=std)
        if pairs is not None:
            return predictions.to_frame()
        results: list[Any] = [predictions.values, *[predictions.std] * std]
        if not (is_list_like(user) or is_list_like(item)):
            results = [array.item() for array in results]
        return tuple(results) if std else results[0]

    def evaluate(
        self,
        ratings: Table | None = None,
        n: int = 10,
        *,
        threshold: float | None = None,
        include_seen: bool = False,
        min_ratings: int | None = None,
        columns: ColumnChoice = None,
        missing: Missing = None,
        device: Device = None,
    ) -> pd.DataFrame:
        """Compute the rating errors and the top-`n` ranking metrics on a test set.

        See the class docstring for `n`, `include_seen`, `min_ratings`, `columns`, `missing` and
        `device`.

        Args:
            ratings: Table of test ratings or events. None selects the model's stored test set.
            threshold: The lowest rating that counts as relevant. By default, the top quarter of the
                rating scale is relevant. Every event is relevant.

        Returns:
            A DataFrame with one row per `metric`: the model's `value`, and those of the baselines
            `biases_only` and `most_popular`.

        Example:
            >>> model.evaluate(n=5)["metric"].tolist()[:3]
            ['rmse', 'mae', 'precision@5']
        """
        candidates = self._select_candidates(
            self.recommendation_selector, n, _CandidateOptions(min_ratings)
        )
        reader = QueryReader(self.kind, columns, missing)
        backend = self.select_backend(device)
        test_rows = None if ratings is None else reader.read_ratings(ratings)
        return build_evaluation_report(
            self, test_rows, n, candidates, backend, threshold=threshold, include_seen=include_seen
        )

    def update(
        self,
        ratings: Table | None = None,
        *,
        items: Table | None = None,
        users: Table | None = None,
        columns: ColumnChoice = None,
        item_columns: ColumnChoice = None,
        missing: Missing = None,
    ) -> Self:
        """Update a copy of the model with new ratings, events or attributes.

        Only the affected users and items are refitted. See the class docstring for `columns` and
        `missing`.

        Args:
            ratings: Table of new ratings or events.
            items: Table of new or changed item attributes.
            users: Table of new or changed user attributes.
            item_columns: The columns of `items`, as for `mf_torch.train`.

        Returns:
            The updated model. Its `changed` lists the refitted rows, and its `metrics["update"]`
            has this model's metrics on the new ratings.

        Example:
            >>> ratings = pd.DataFrame({"user": "ann", "item": [1, 2], "rating": [5, 2]})
            >>> len(model.update(ratings).recommend("ann", n=3))
            3
        """
        from mf_torch.updates.update import update_model  # numba is slow to import

        tables = (
            materialize_source(ratings, self.kind),
            materialize_source(items),
            materialize_source(users),
        )
        return update_model(self, *tables, QueryReader(self.kind, columns, missing), item_columns)

    @property
    def user_factors(self) -> Floats:
        """Read-only rating factors (else the only factor set), one row for each of `user_ids`."""
        return _view_read_only(self.factors.users)

    @property
    def item_factors(self) -> Floats:
        """Read-only rating factors (else the only factor set), one row for each of `item_ids`."""
        return _view_read_only(self.factors.items)

    @property
    def changed(self) -> pd.DataFrame:
        """The `kind` and `id` of each row that the last update changed, and whether it is `new`."""
        if self.changes is None:
            raise UserError("This model was trained, not updated, so all of its rows are new.")
        return self.changes.to_pandas()

    def export(
        self, path: str | PathLike[str], overwrite: bool = False, *, vectors: str | None = None
    ) -> None:
        """Write the embeddings, ids, titles, biases and rating counts to one file.

        Args:
            path: Output file. Its extension sets the format: .npz, .parquet or .csv.
            overwrite: Replace `path` if it exists.
            vectors: "recommend" or "similar" writes vectors whose dot products are that query's
                scores, for a nearest-neighbour index.

        Example:
            >>> model.export("embeddings.parquet")
        """
        export_model(self, Path(path).expanduser(), overwrite=overwrite, vectors=vectors)

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Save the model, for `mf_torch.load`.

        Args:
            folder: New or empty output directory.
            overwrite: Replace `folder` if it contains a saved model and nothing else.

        Example:
            >>> model.save("my-model")
        """
        write_model(self, Path(folder).expanduser(), overwrite=overwrite)

    def __repr__(self) -> str:
        user_count = len(self.user_ids)
        item_count = len(self.item_ids)
        return f"<Recommender: {user_count:,} users, {item_count:,} items, k={self.fitted.k}>"

    def _select_candidates(
        self, selector: CandidateSelector, n: int, candidate_options: _CandidateOptions
    ) -> Candidates:
        only, exclude = (
            None
            if items is None
            else self.catalog.find_listed(*QueryReader.read_items(items), option)
            for option, items in [
                ("only", candidate_options.only),
                ("exclude", candidate_options.exclude),
            ]
        )
        if (matching_rows := self.filters.select_rows(candidate_options.where)) is not None:
            only = matching_rows if only is None else np.intersect1d(only, matching_rows)
        if candidate_options.new and candidate_options.min_ratings:
            raise UserError(
                f"{format_flag('new', True)} selects items with no ratings, "
                f"so {format_flag('min_ratings')} must not be set."
            )
        return (self.new_item_selector if candidate_options.new else selector).select_candidates(
            n, candidate_options.min_ratings, only, exclude
        )

    def _find_user_row(self, user: object) -> Rows:
        if (row := self.find_known_users([user]))[0] < 0:
            raise create_unknown_user_error(self, user)
        return row

    def _find_item_row(self, item: object, *, title: bool) -> Rows:
        row = np.array([self.catalog.find(item, title=title)], np.int32)
        if self.mask_unknown_items(row)[0] < 0:
            raise UserError(self.catalog.explain_unknown(item, row[0]))
        return row

    def _stream_recommendations(
        self,
        user_batch: UserBatch,
        n: int,
        candidates: Candidates,
        explain: bool,
        include_seen: bool,
        backend: Backend = CPU,
    ) -> Iterator[pd.DataFrame]:
        scorer = user_batch.scorer or user_batch.factors
        excluded = [] if include_seen else user_batch.seen
        top_k_batches = stream_top_items(scorer, candidates, user_batch.users, n, excluded, backend)
        for users, items, scores in top_k_batches:
            is_valid = items >= 0
            columns = {"user": user_batch.ids.take(users.repeat(is_valid.sum(1)))}
            columns |= self._get_scored_item_columns(items[is_valid], scores[is_valid])
            if explain:
                columns["because"] = format_explanations(self.catalog, user_batch, users, items)
            yield self._build_frame(columns)

    def _stream_neighbors(
        self,
        rows: Rows,
        n: int,
        by: str,
        side: EntityType,
        candidate_options: _CandidateOptions,
        backend: Backend = CPU,
    ) -> Iterator[pd.DataFrame]:
        if side == "user" and candidate_options.has_item_filter:
            options = ", ".join(map(format_flag, ("only", "exclude", "where", "new")))
            raise UserError(f"These options filter items and do not apply to users: {options}")
        candidates = self._select_candidates(
            self.user_selector if side == "user" else self.neighbor_selector, n, candidate_options
        )
        ids = self.get_ids(side)
        factors = self.get_cosine_factors(side, by)

        def build_neighbor_frame(queries: Rows, neighbors: Rows, cosines: Floats) -> pd.DataFrame:
            is_valid = neighbors >= 0
            columns = {"query": ids.take(queries.repeat(is_valid.sum(1)))}
            neighbors = neighbors[is_valid]
            scores = cosines[is_valid].clip(-1, 1)  # rounding error can exceed the range
            if side == "item":
                return self._build_frame(columns | self._get_scored_item_columns(neighbors, scores))
            counts = self.get_counts(side)[neighbors]
            return self._build_frame(
                columns | {"user": ids.take(neighbors), "score": scores, "ratings": counts}
            )

        top_k_batches = stream_top_items(
            factors, candidates, rows, n, [self.self_exclusions], backend
        )
        return starmap(build_neighbor_frame, top_k_batches)

    def _get_scored_item_columns(self, items: Rows, scores: Floats) -> dict[str, Any]:
        return self._get_item_columns(items) | {"score": scores, "ratings": self.item_counts[items]}

    def _get_item_columns(self, items: Rows) -> dict[str, Any]:
        return {"item": self.item_ids.take(items), "title": self.catalog.titles.take(items)}

    @staticmethod
    def _build_frame(columns: dict[str, Any]) -> pd.DataFrame:
        return pa.table(columns).to_pandas(use_threads=False)


def _view_read_only(table: Floats) -> Floats:
    """Queries cache values derived from the factors, so writes must go through `module`."""
    view = table.view()
    view.flags.writeable = False
    return view
