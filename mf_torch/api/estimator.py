"""`mf_torch.RatingRegressor`, for scikit-learn's searches, pipelines and cross-validation."""

from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from mf_torch.api.train import train
from mf_torch.arrays import Floats
from mf_torch.errors import UserError
from mf_torch.io import Columns, materialize_source, read_pairs
from mf_torch.io.schema.columns import count_names

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError(
        'RatingRegressor needs scikit-learn: pip install "mf-torch[sklearn]"'
    ) from error


class RatingRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn regressor that predicts the rating y from a user and an item column of X.

    It trains on all of X and fits no ranker. A parameter that is None takes the solver's default.

    Args:
        k: Number of latent factors.
        gamma: Learning rate.
        lambda_: Regularization strength.
        epochs: Number of training epochs.
        solver: Name of the solver, such as "sgd", "als" or "bayes".
        seed: Random seed.
        items: Table of item attributes.
        users: Table of user attributes.
        columns: The "user" and "item" columns of X, by name or index. By default they are detected
            from the column names, or else are the first two.
        settings: Any other keyword arguments of `mf_torch.train`.

    Attributes:
        model_: The trained `Recommender`, set by `fit`.

    Example:
        >>> X = [[1, 10], [1, 20], [2, 10], [2, 30]]
        >>> regressor = mf_torch.RatingRegressor(k=2).fit(X, [5, 3, 4, 1])
        >>> regressor.predict([[1, 30], [2, 20]]).shape
        (2,)
    """

    def __init__(
        self,
        k: int | None = None,
        *,
        gamma: float | None = None,
        lambda_: float | None = None,
        epochs: int | None = None,
        solver: str = "sgd",
        seed: int = 0,
        items: Any = None,
        users: Any = None,
        columns: dict[str, str | int] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.k = k
        self.gamma = gamma
        self.lambda_ = lambda_
        self.epochs = epochs
        self.solver = solver
        self.seed = seed
        self.items = items
        self.users = users
        self.columns = columns
        self.settings = settings

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Train `model_`.

        Args:
            X: Table or 2-D array with a user and an item column.
            y: The rating of each row of `X`.

        Returns:
            This estimator.
        """
        users, items = self._build_pairs(X)
        if len(ratings := np.asarray(y, float).ravel()) != len(users):
            raise UserError(f"X has {len(users):,} pairs, and y {len(ratings):,} ratings.")
        parameters = {
            name: value for name, value in self.get_params(deep=False).items() if value is not None
        }
        parameters.pop("columns", None)
        keywords: dict[str, Any] = {
            "split": "none",
            "ranker": "none",
            "kind": "ratings",
            "progress": False,
        }
        keywords |= parameters.pop("settings", {}) | parameters
        self.model_ = train(pa.table({"user": users, "item": items, "rating": ratings}), **keywords)
        return self

    def predict(self, X: Any) -> Floats:  # noqa: N803
        """Predict ratings, clipped to the rating scale.

        Args:
            X: Table or 2-D array with a user and an item column.

        Returns:
            The predicted rating of each row of `X`.
        """
        check_is_fitted(self)
        return self.model_.predict(*self._build_pairs(X))

    def __sklearn_is_fitted__(self) -> bool:
        # The default check mistakes `lambda_` for a fitted attribute.
        return hasattr(self, "model_")

    def _build_pairs(self, X: Any) -> tuple[pa.Array, pa.Array]:  # noqa: N803
        if not isinstance(table := materialize_source(X), pa.Table | pd.DataFrame):
            table = pd.DataFrame(X)
        names = table.column_names if isinstance(table, pa.Table) else table.columns
        positional_columns = {} if count_names([*map(str, names)]) else {"user": 0, "item": 1}
        return read_pairs(table, columns=Columns(**self.columns or positional_columns))
