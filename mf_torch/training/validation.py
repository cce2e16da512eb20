"""Convert a plain config to `Settings`, or raise an error that names the user's key."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from importlib import resources
from pkgutil import resolve_name
from typing import Any

import yaml
from pydantic import ValidationError

from mf_torch.errors import UserError
from mf_torch.option_formatting import format_setting
from mf_torch.solvers.base import Solver
from mf_torch.solvers.ials import IalsOptions
from mf_torch.training.settings import (
    SHARED_WITH_RANKER,
    SOLVER_KEYS,
    RunOptions,
    Settings,
    flatten,
)

logger = logging.getLogger(__name__)

Config = dict[str, Any]

GROUPS = ("data", "split", "solver", "ranker", "experiment")  # keys that choose a config by name


def validate(config: Config, *, strict_keys: Collection[str] = ()) -> Settings:
    """Validate `config`. A key of another solver is an error if it is in `strict_keys`."""
    config = dict(config)
    options = dict(config.pop("solver"))
    ranker = dict(config.pop("ranker"))
    target = options.pop("_target_")
    solver = find_solver(target)
    for key in options.keys() & {*SOLVER_KEYS, "seed"}:
        raise UserError(f"There is no key 'solver.{key}'. Did you mean {key}?")
    options["seed"] = config.pop("seed")
    options |= {key: value for key in SOLVER_KEYS if (value := config.pop(key, None)) is not None}
    if config.pop("resume", None) is not None:
        raise UserError("resume works only on the command line: mf-torch train resume=DIR")

    supported_keys = list_solver_keys(solver)
    unsupported_keys = [
        key for key in map(_format_solver_key, options) if key not in supported_keys
    ]
    if "epochs" not in supported_keys:
        unsupported_keys += [key for key in ("patience", "stop_at") if config.get(key) is not None]
    for key in unsupported_keys:
        if key not in list_known_keys():
            raise create_unknown_key_error(key)
        message = f"solver={solver.__name__.lower()} has no use for {key}"
        if key in strict_keys:
            if (
                ranker_key := key.replace("solver.", "ranker.")
            ) != key and ranker_key in list_known_keys():
                message += f", though a ranker has {ranker_key}"
            raise UserError(f"{message}. Leave it out, or choose another solver.")
        logger.info(f"Note: {message}, and ignores it.")
        options.pop(key.removeprefix("solver."), None)
        config |= {key: None} if key in config else {}

    has_count_key = config["split"]["name"] in ("per_user", "latest")
    test_size_keys = (
        ["split.test_fraction", "split.n"] if has_count_key else ["split.test_fraction"]
    )
    if config["data"]["test_path"] is not None:
        for key in set(test_size_keys).intersection(strict_keys):
            raise UserError(f"data.test_path replaces the split's test set, so leave {key} out.")

    with _translate_validation_errors(lambda path: path):
        run = RunOptions.model_validate(config)
    if run.data.kind == "ratings" and run.data.columns.count is not None:
        alternatives = format_setting("data.columns.rating"), format_setting("data.kind", "events")
        raise UserError(f"Only events have counts. Use {', or '.join(alternatives)}.")
    if options.get("loss", "") is None:
        options["loss"] = "softmax" if run.data.find_kind() == "events" else "mse"
    for key in ("negatives", "temperature") if options.get("loss") == "mse" else ():
        if f"solver.{key}" in strict_keys and "solver.loss" not in strict_keys:
            raise UserError(f"solver.{key} needs a solver.loss that ranks: bpr or softmax.")
    with _translate_validation_errors(_format_solver_key):
        settings = Settings(run, solver, target, solver.options_type.model_validate(options))
    settings = replace(settings, ranker=_validate_ranker(ranker, settings, strict_keys))
    if run.device == "cuda" and not (solver.runs_on_cuda or settings.ranker):
        raise UserError(
            f"solver={settings.solver_name} runs only on the CPU, and this run has no ranker for "
            "the GPU. Leave device out."
        )
    _check_metric(settings)
    return settings


def _validate_ranker(
    options: Config, settings: Settings, strict_keys: Collection[str]
) -> IalsOptions | None:
    is_disabled = options.pop("name") == "none"
    if is_disabled or settings.only_ranks:
        subject = (
            "ranker=none" if is_disabled else f"solver={settings.solver_name} ranks by itself, and"
        )
        for key in strict_keys:
            if key.startswith("ranker.") or (key == "ranker" and not is_disabled):
                raise UserError(f"{subject} has no use for {key}. Leave it out.")
        return None
    shared = settings.options.model_dump(include={*SHARED_WITH_RANKER})
    with _translate_validation_errors("ranker.{}".format):
        return IalsOptions.model_validate(options | shared)


def _check_metric(settings: Settings) -> None:
    run = settings.run
    if run.metric == "rmse" and settings.only_ranks:
        raise UserError(f"This solver={settings.solver_name} only ranks, so it has no RMSE.")
    if run.metric == "ndcg" and run.patience and settings.ranker:
        raise UserError(
            f"patience stops solver={settings.solver_name}, but metric=ndcg scores the ranker's "
            "recommendations, which that solver does not affect. Use "
            f"{format_setting('solver', 'ials')}, or add {format_setting('ranker', 'none')}."
        )


@cache
def list_known_keys() -> frozenset[str]:
    """Return every key of the packaged configs."""
    root = resources.files("mf_torch.configs")
    keys = {*GROUPS, "launcher", "search"}
    for group, prefix in [("", ""), ("solver", ""), ("split", "split."), ("ranker", "ranker.")]:
        for file in (root / group).iterdir():
            if file.name.endswith(".yaml"):
                keys |= flatten(yaml.safe_load(file.read_text("utf-8")), prefix).keys()
    return frozenset(key for key in keys if not key.startswith(("hydra.", "defaults")))


def find_solver(target: str) -> type[Solver[Any]]:
    try:
        solver = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import solver._target_={target}.") from error
    if not (isinstance(solver, type) and issubclass(solver, Solver)):
        raise UserError(f"solver._target_={target} is not a subclass of Solver.")
    return solver


def list_solver_keys(solver: type[Solver[Any]]) -> set[str]:
    fields = solver.options_type.model_fields
    return {_format_solver_key(field.alias or name) for name, field in fields.items()}


def _format_solver_key(name: str) -> str:
    """Return the key by which users set a solver's option."""
    return name if name in (*SOLVER_KEYS, "seed") else f"solver.{name}"


def create_unknown_key_error(key: str) -> UserError:
    keys = list_known_keys()
    if key in keys:
        group = key.split(".")[0]
        return UserError(f"This {group} has no use for {key}. Leave it out, or choose another.")
    nested_keys = [known_key for known_key in keys if known_key.endswith(f".{key}")]
    suggestion = " or ".join(sorted(nested_keys or get_close_matches(key, keys, 1)))
    hint = (
        f"Did you mean {suggestion}?" if suggestion else "The manual's page on training lists them."
    )
    return UserError(f"There is no key '{key}'. {hint}")


@contextmanager
def _translate_validation_errors(format_key: Callable[[str], str]) -> Iterator[None]:
    """Raise pydantic's first error as a `UserError` that names the config key."""
    try:
        yield
    except ValidationError as errors:
        error = errors.errors()[0]
        path = [str(part) for part in error["loc"]]
        if path[0] == "split" and len(path) > 2:
            del path[1]  # pydantic names the kind of split too
        key = format_key(".".join(path[: 3 if path[1:2] in (["columns"], ["item_columns"]) else 2]))
        if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise create_unknown_key_error(key) from errors
        if error["type"] == "missing":
            raise UserError(f"{key} needs a value.") from errors
        rule = error["msg"].replace("Input should", "it should")
        raise UserError(f"{key}={error['input']} is not allowed: {rule}.") from errors
