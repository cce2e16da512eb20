"""A run's settings, as validated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, field_serializer, field_validator

from mf_torch.data.entities import Kind
from mf_torch.evaluation.metrics import NDCG, RMSE, Metric
from mf_torch.io import Columns
from mf_torch.options import Options
from mf_torch.preprocessing.events import find_kind
from mf_torch.preprocessing.features import FeatureChoice
from mf_torch.preprocessing.splits import AnySplit
from mf_torch.solvers.base import Count, NotNegative, Solver, SolverOptions
from mf_torch.solvers.ials import Ials, IalsOptions
from mf_torch.solvers.problem import Problem

SOLVER_KEYS = ("k", "gamma", "lambda", "epochs")  # solver options that are top-level keys

_RANKER_TARGET = "mf_torch.solvers.ials.Ials"
SHARED_WITH_RANKER = ("seed", "clip_strays")

# These keys set how a run is executed and where its files are, and not what it computes.
INCIDENTAL_KEYS = (
    "threads",
    "device",
    "checkpoint_seconds",
    "data.path",
    "data.test_path",
    "data.items_path",
    "data.users_path",
)


class ItemColumns(Options):
    item: str | int | None = None
    title: str | int | None = None


class DataOptions(Options):
    name: str
    kind: Literal["auto"] | Kind
    path: Any  # each of these four is a path, a DataFrame or None
    test_path: Any
    items_path: Any
    users_path: Any = None
    columns: Columns
    item_columns: ItemColumns = ItemColumns()
    item_features: FeatureChoice = "auto"
    user_features: FeatureChoice = "auto"
    missing: list[float] | None
    detect_strays: bool
    url: str | None
    checksum: str | None

    def find_kind(self) -> Kind:
        """Return `kind`, detected if it is "auto". The demo and the named datasets are ratings."""
        if self.kind != "auto":
            return self.kind
        return "ratings" if self.path is None else find_kind(self.path, self.columns, self.missing)

    @field_validator("path", "test_path", "items_path", "users_path")
    @classmethod
    def _make_absolute(cls, source: Any) -> Any:
        """A run may be resumed from another working directory."""
        if isinstance(source, str) and source == "auto":
            return None
        return Path(source).expanduser().absolute() if isinstance(source, str | Path) else source

    @field_validator("missing", mode="before")
    @classmethod
    def _wrap_single_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value

    @field_validator("item_features", "user_features", mode="before")
    @classmethod
    def _wrap_single_column(cls, value: Any) -> Any:
        if value is None or value == "none":
            return []
        return [value] if isinstance(value, int | str) and value != "auto" else value

    @field_serializer("path", "test_path", "items_path", "users_path")
    def _format_source(self, source: Any) -> str | None:
        if source is None:
            return None
        return str(source) if isinstance(source, Path) else f"<{type(source).__name__}>"


class RunOptions(Options):
    device: Literal["auto", "cpu", "cuda"]
    threads: Annotated[int, Field(ge=1, le=4096)] | None
    metric: Literal["rmse", "ndcg"] | None = None
    patience: Count | None
    stop_at: Count | None
    validates: bool = Field(alias="validate")
    min_ratings: Annotated[int, Field(ge=0)] | None
    checkpoint_seconds: NotNegative
    data: DataOptions
    split: AnySplit


@dataclass(frozen=True)
class Settings:
    run: RunOptions
    solver: type[Solver[Any]]
    solver_target: str  # the config's `_target_`, which is what a run stores
    options: SolverOptions
    ranker: IalsOptions | None = None  # of the ranking factors that a rating solver's run also fits

    @property
    def solver_name(self) -> str:
        return self.solver.__name__.lower()

    @property
    def epochs(self) -> int:
        """The number of epochs to run, unless training stops early."""
        epoch_count = getattr(self.options, "epochs", 1)
        return min(epoch_count, self.run.stop_at or epoch_count)

    @property
    def validates(self) -> bool:
        return self.run.validates or self.run.patience is not None

    @property
    def only_ranks(self) -> bool:
        return self.solver.is_ranking_only(self.options)

    @property
    def metric(self) -> Metric:
        """The metric for early stopping and for ranking a sweep's jobs."""
        return NDCG if self.only_ranks or self.run.metric == NDCG.name else RMSE

    @property
    def needs_ages(self) -> bool:
        return any(options and options.needs_times for options in (self.options, self.ranker))

    def resolve_options(self, kind: Kind, problem: Problem, device: torch.device) -> Self:
        """Return the settings with `data.kind` and the data-dependent solver options set."""
        run = self.run.model_copy(update={"data": self.run.data.model_copy(update={"kind": kind})})
        return replace(
            self, run=run, options=self.solver.resolve_options(self.options, problem, device)
        )

    def create_ranker_settings(self) -> "Settings":
        """Return the settings that fit the ranker as if it were the solver."""
        assert self.ranker
        run = self.run.model_copy(update={"patience": None, "stop_at": None})
        return Settings(run, Ials, _RANKER_TARGET, self.ranker)

    def to_config(self) -> dict[str, Any]:
        """Return the plain config that gives these settings."""
        solver = self.options.model_dump(mode="json")
        top_level = {key: solver.pop(key, None) for key in (*SOLVER_KEYS, "seed")}
        target = {"_target_": self.solver_target}
        ranker: dict[str, Any] = {"name": "ials" if self.ranker else "none"}
        if self.ranker:
            ranker |= self.ranker.model_dump(mode="json", exclude={*SHARED_WITH_RANKER})
        return (
            top_level
            | self.run.model_dump(mode="json")
            | {"solver": target | solver, "ranker": ranker}
        )


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested config's values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat
