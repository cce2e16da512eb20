"""The result of training a custom module."""

from typing import Any

import pandas as pd
from torch import nn

from mf_torch.inference.torch_modules import ModuleScorer
from mf_torch.recommender import Recommender


class TrainedModule:
    """The result of `mf_torch.train(module=...)`, with the queries that need only scores.

    A pair whose user or item has no training rating is predicted as the mean rating.

    Args:
        model: The `Recommender` whose scorer wraps the custom module.

    Attributes:
        module: The trained `nn.Module`; a copy, if `train` received an instance.
        user_ids: The id of each user row.
        item_ids: The id of each item row.
        metrics: The final metrics, by name.
        history: The metrics of each epoch.
        predict: See `Recommender.predict`.
        evaluate: See `Recommender.evaluate`.
        recommend: See `Recommender.recommend`. `ratings` and `explain` are not supported.
        recommend_all: See `Recommender.recommend_all`. `explain` is not supported.

    Example:
        >>> def create_module(user_count, item_count):
        ...     factors = (0.1 * torch.randn(count, 8) for count in (user_count, item_count))
        ...     return mf_torch.MatrixFactorization.without_biases(*factors, mean=3.5)
        >>> result = mf_torch.train(module=create_module, epochs=2)
        >>> len(result.recommend(7, n=3))
        3
    """

    def __init__(self, model: Recommender) -> None:
        assert isinstance(model.custom_scorer, ModuleScorer)
        self.module: nn.Module = model.custom_scorer.module
        self.user_ids: list[str] = model.user_ids.to_pylist()
        self.item_ids: list[str] = model.item_ids.to_pylist()
        self.metrics: dict[str, Any] = model.metrics
        self.history: pd.DataFrame = model.history
        self.predict = model.predict
        self.evaluate = model.evaluate
        self.recommend = model.recommend
        self.recommend_all = model.recommend_all

    def __repr__(self) -> str:
        user_count = len(self.user_ids)
        item_count = len(self.item_ids)
        class_name = type(self.module).__name__
        return f"<TrainedModule: {class_name}, {user_count:,} users, {item_count:,} items>"
