"""Config composition with Hydra, shared by the command line and the Python API."""

import copy
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from mf_torch.errors import UserError
from mf_torch.option_formatting import format_setting
from mf_torch.runs.records import RunRecord
from mf_torch.training.settings import DataOptions, Settings
from mf_torch.training.validation import (
    GROUPS,
    Config,
    create_unknown_key_error,
    find_solver,
    list_solver_keys,
    validate,
)

PRIMARY = "config"  # configs/config.yaml
SOLVER_GROUPS = ("solver", "experiment")  # both config groups select the solver
SOLVER_FOR_EVENTS = "ials"
_GROUP_HINTS = {
    "data": " To read a file, use data.path=FILE.",
    "split": " For the size of the test set, use split.test_fraction.",
}

_hydra_lock = threading.RLock()  # Hydra keeps its state in singletons


@cache
def get_loader() -> ConfigLoader:
    """Return Hydra's loader for the packaged configs.

    Hydra exposes a loader only through its global state, which the calling program may also use,
    so that state is saved and restored.
    """
    # Hydra 1.3 warns without version_base, and 1.4 warns with it.
    options = {"version_base": "1.3"} if hydra.__version__.startswith("1.3.") else {}
    with _hydra_lock:
        state = GlobalHydra.instance()
        base = VersionBase.instance()
        job = JobRuntime.instance()
        saved_hydra = state.hydra
        saved_version_base = base.version_base
        saved_job_name = job.get("name")
        state.clear()
        try:
            hydra.initialize_config_module("mf_torch.configs", "train", **options)
            return state.config_loader()
        finally:
            state.hydra = saved_hydra
            base.version_base = saved_version_base
            job.set("name", saved_job_name)


def compose_config(overrides: Sequence[str], *, sweep: bool = False) -> DictConfig:
    """Compose the packaged config. With `sweep`, an override may list several values."""
    mode = RunMode.MULTIRUN if sweep else RunMode.RUN
    with _hydra_lock, translate_hydra_errors():
        return get_loader().load_configuration(PRIMARY, list(overrides), mode)


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    with translate_hydra_errors():
        return OverridesParser.create().parse_overrides(list(overrides))


def format_override(key: str, value: Any) -> str:
    """Format `key` and `value` as a Hydra override: `solver.max_error=null`, not `None`."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def quote_value(text: str) -> str:
    """Quote a value, so that Hydra's override grammar reads it as one string."""
    return QuotedString(text, Quote.single).with_quotes()


def resolve_config(config: DictConfig) -> Config:
    """Return `config` as a dict, with interpolations resolved and without the `hydra` node."""
    with translate_hydra_errors():
        job_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        return OmegaConf.to_container(job_config, resolve=True)  # type: ignore[return-value]


def build_hydra_files(config: Config, hydra_node: Any) -> dict[str, str]:
    """Return the text of each `.hydra/` file, to be written after the directory is checked."""
    files = {
        "config.yaml": config,
        "hydra.yaml": {"hydra": OmegaConf.to_container(hydra_node, enum_to_str=True)},
        "overrides.yaml": OmegaConf.to_container(hydra_node.overrides.task),
    }
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)  # OmegaConf's dumper is much slower
    return {
        name: yaml.dump(content, Dumper=dumper, sort_keys=False, allow_unicode=True)
        for name, content in files.items()
    }


def from_record(record: RunRecord, changes: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings that a run was trained with, after applying `changes`."""
    assert record.settings is not None
    return validate(apply_changes(record.settings, changes or {}))


def apply_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """Return `config` with the dotted keys of `defaults` set, except those its solver rejects."""
    solver_keys = list_solver_keys(find_solver(config["solver"]["_target_"]))
    applicable_defaults = {
        key: value
        for key, value in defaults.items()
        if key in solver_keys or not key.startswith("solver.")
    }
    return apply_changes(config, applicable_defaults)


def from_keywords(keywords: Mapping[str, Any], *, strict: bool = True) -> Settings:
    """Return the settings for Python values, which need none of Hydra's quoting."""
    group_choices = {key: str(keywords[key]) for key in GROUPS if keywords.get(key) is not None}
    for group, choice in group_choices.items():
        check_choice(group, choice)
    values = {key: value for key, value in keywords.items() if key not in GROUPS}

    def get_defaults(groups: Mapping[str, str]) -> Config:
        return _compose_defaults(tuple(map("=".join, groups.items())))

    if not group_choices.keys() & SOLVER_GROUPS:
        data_values = {key: value for key, value in values.items() if key.startswith("data.")}
        if has_events(apply_changes(get_defaults(group_choices), data_values)):
            group_choices["solver"] = SOLVER_FOR_EVENTS
            values["data.kind"] = "events"
    strict_keys = list(values)
    if group_choices.get("ranker", "none") != "none":
        strict_keys.append("ranker")
    return validate(
        apply_changes(get_defaults(group_choices), values),
        strict_keys=strict_keys if strict else [],
    )


def has_events(config: Config) -> bool:
    """Return whether the data kind is events; False for invalid keys, which `validate` reports."""
    try:
        return DataOptions.model_validate(config["data"]).find_kind() == "events"
    except ValidationError:
        return False


def check_choice(group: str, choice: str) -> None:
    """Raise `UserError` if `choice` for the config `group` is a number, a boolean or a path."""
    if choice in ("null", "true", "false") or not re.fullmatch(r"[A-Za-z_][^/]*", choice):
        raise UserError(f"{group} takes a name, not '{choice}'.{_GROUP_HINTS.get(group, '')}")


def apply_changes(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with the dotted keys of `values` set."""
    config = copy.deepcopy(config)
    for key, value in values.items():
        *parents, last = key.split(".")
        node = config
        for parent in parents:
            node = node.get(parent)  # type: ignore[assignment]
            if not isinstance(node, dict):
                raise create_unknown_key_error(key)
        node[last] = value
    return config


@contextmanager
def translate_hydra_errors() -> Iterator[None]:
    """Convert Hydra and OmegaConf exceptions to `UserError`."""
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        choices = ", ".join(error.options or [])
        hint = _GROUP_HINTS.get(group, "")
        if (group, choice) == ("experiment", "topn"):
            hint = f" For top-k recommendations, use {format_setting('solver', 'ials')}."
        raise UserError(f"There is no {group}={choice}. Choose from: {choices}.{hint}") from error
    except OverrideParseException as error:
        raise UserError(f"Cannot read '{error.override}'. Write settings as key=value.") from error
    except (HydraException, OmegaConfBaseException) as error:
        text = str(error)
        if text.startswith("Could not override '"):
            raise create_unknown_key_error(text.split("'")[1]) from error
        if text.startswith("Ambiguous value"):
            text = f"{text.splitlines()[0]}. To sweep over several values, add -m."
        raise UserError("\n  ".join(text.splitlines())) from error


@cache
def _compose_defaults(groups: tuple[str, ...]) -> Config:
    return resolve_config(compose_config(groups))
