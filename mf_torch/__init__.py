"""Matrix factorization for ratings and events: `train` a model or `load` one, then query it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mf_torch.errors import UserError

if TYPE_CHECKING:
    from mf_torch.api.estimator import RatingRegressor as RatingRegressor
    from mf_torch.api.sweep import sweep
    from mf_torch.api.train import train
    from mf_torch.model import MatrixFactorization
    from mf_torch.recommender import Recommender
    from mf_torch.runs.discovery import load
    from mf_torch.solvers.losses import RankingLoss

__version__ = "0.2.0"
# RatingRegressor is left out, since `import *` would then need scikit-learn.
__all__ = [
    "MatrixFactorization",
    "RankingLoss",
    "Recommender",
    "UserError",
    "load",
    "sweep",
    "train",
]

_MODULE_BY_NAME = {
    "MatrixFactorization": "model",
    "RankingLoss": "solvers.losses",
    "RatingRegressor": "api.estimator",
    "Recommender": "recommender",
    "load": "runs.discovery",
    "sweep": "api.sweep",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `mf-torch --help` does not wait for torch.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
