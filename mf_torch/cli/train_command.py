"""The arguments of `mf-torch train`, validated and converted to Hydra overrides."""

import logging
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mf_torch import config
from mf_torch.errors import UserError
from mf_torch.runs.records import Json, SweepRecord
from mf_torch.training.validation import GROUPS

logger = logging.getLogger(__name__)

FILE_KEYS = ("data.path", "data.test_path", "data.items_path", "data.users_path")

_COLUMN_PREFIXES = ("data.columns.", "data.item_columns.")
_DIRECTORY_KEYS = ("resume", "hydra.run.dir", "hydra.sweep.dir")
_IGNORED_KEYS = ("hydra.job.chdir", "hydra.sweep.subdir", "hydra.output_subdir")


@dataclass(frozen=True)
class TrainCommand:
    cli_overrides: list[str]
    config_dir: str | None
    multirun: bool
    directory: Path = field(default_factory=Path.cwd)  # the base of relative paths
    # From the `SweepRecord` of the sweep that this command continues, if any.
    pinned_defaults: Json = field(default_factory=dict)
    pinned_presets: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, cli_overrides: list[str], config_dir: Path | None, multirun: bool) -> Self:
        cli_overrides = [text for text in cli_overrides if text != "experiment=null"]
        for text in cli_overrides:
            _check_override(text)
            if get_key(text) in _IGNORED_KEYS:
                logger.info(
                    f"Note: a run directory has a fixed layout and ignores {get_key(text)}."
                )
        if config_dir and not config_dir.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a directory.")
        command = cls(cli_overrides, str(config_dir.absolute()) if config_dir else None, multirun)

        path = (
            command.resumes
            or command._get_path("hydra.sweep.dir")
            or command._get_path("hydra.run.dir")
        )
        record = SweepRecord.read(path) if path else None
        if record is None and not command.resumes:
            command = command._select_default_solver()
            # A preset may set the directory.
            path, is_timestamped = command.get_output_directory("sweep")
            record = None if is_timestamped else SweepRecord.read(path)
        if path is None or record is None:
            return command
        record.check_resumes(path)
        command = replace(
            command, pinned_defaults=record.pinned_defaults, pinned_presets=record.pinned_presets
        )
        return (
            command._build_resume_command(record, path)
            if command.resumes
            else command._select_default_solver()
        )

    @cached_property
    def overrides(self) -> list[Override]:
        texts = [text for text in self.cli_overrides if get_key(text) not in _IGNORED_KEYS]
        lines = [quote_override(text, self.directory, multirun=self.multirun) for text in texts]
        if any(get_key(text) in config.SOLVER_GROUPS and "," in text for text in texts):
            # A key that only some of the solvers have must not fail the others.
            lines = [f"++{line}" if line.startswith("solver.") else line for line in lines]
        return config.parse_overrides(lines)

    @property
    def lines(self) -> list[str]:
        return [str(override.input_line) for override in self.overrides]

    @property
    def keys(self) -> list[str]:
        return [override.key_or_group for override in self.overrides]

    @property
    def resumes(self) -> Path | None:
        return self._get_path("resume")

    @property
    def search_path(self) -> list[str]:
        """The override, if any, that adds the configs of `--config-dir`."""
        if self.config_dir is None:
            return []
        return [f"hydra.searchpath=[{config.quote_value(f'file://{self.config_dir}')}]"]

    @cached_property
    def composed(self) -> DictConfig:
        return self.compose(self.lines, sweep=self.multirun or "search" in self.keys)

    @property
    def is_sweep(self) -> bool:
        return not self.resumes and (self.multirun or self.composed.hydra.mode == RunMode.MULTIRUN)

    def compose(self, lines: list[str], *, sweep: bool = False) -> DictConfig:
        """Compose other overrides with this command's configs, such as those of one job."""
        overrides = [*self.search_path, *self.expand_presets(lines)]
        composed = config.compose_config(overrides, sweep=sweep)
        # Job names come from these overrides, so presets stay unexpanded.
        composed.hydra.overrides.task = [
            line for line in lines if not get_key(line).startswith(("hydra.", "hydra/"))
        ]
        return composed

    def expand_presets(self, lines: list[str]) -> list[str]:
        """Replace each pinned preset with its overrides, except for keys that `lines` sets."""
        expanded = []
        for line in lines:
            choice = line.partition("=")[2].strip("'\"")
            overrides = self.pinned_presets.get(f"{get_key(line)}={choice}")
            if overrides is None:
                expanded.append(line)
                continue
            other_keys = {get_key(other) for other in lines if other != line}
            expanded += [override for override in overrides if get_key(override) not in other_keys]
        return expanded

    def get_output_directory(self, kind: str) -> tuple[Path, bool]:
        """Return the output directory of a "run" or a "sweep", and whether it is timestamped."""
        explicit_kinds = [
            name for name in (kind, "run", "sweep") if f"hydra.{name}.dir" in self.keys
        ]
        kind = explicit_kinds[0] if explicit_kinds else kind  # either key sets the output directory
        with config.translate_hydra_errors():
            node = self.composed.hydra[kind]
            is_timestamped = "${now:" in str(OmegaConf.to_container(node)["dir"])  # type: ignore[index, call-overload]
            return Path(str(node.dir)).expanduser(), is_timestamped

    def format_yaml(self, part: str) -> str:
        """Return what `--cfg` prints: the "job" part, the "hydra" part or "all"."""
        keys = [
            str(key) for key in self.composed if part in ("all", key if key == "hydra" else "job")
        ]
        return OmegaConf.to_yaml(OmegaConf.masked_copy(self.composed, keys))

    def _select_default_solver(self) -> Self:
        """Choose the solver for events, unless the command chooses one or `data.kind` is pinned."""
        if set(self.keys) & {*config.SOLVER_GROUPS} or "data.kind" in self.pinned_defaults:
            return self
        try:
            composed = self.composed
        except UserError:  # a key may belong to the events solver, so check the data keys alone
            data_overrides = [line for line in self.lines if get_key(line).startswith("data")]
            is_events = config.has_events(
                config.resolve_config(self.compose(data_overrides, sweep=self.multirun))
            )
        else:
            is_events = False
            with suppress(UserError):  # the run names it, and `--cfg` needs no data
                is_events = config.has_events(config.resolve_config(composed))
        if not is_events:
            return self
        return replace(
            self, cli_overrides=[*self.cli_overrides, f"solver={config.SOLVER_FOR_EVENTS}"]
        )

    def _get_path(self, key: str) -> Path | None:
        """Return the path that the command sets for `key`, or None if it is unset or swept."""
        matches = [override for override in self.overrides if override.key_or_group == key]
        if not matches or matches[-1].is_sweep_override() or not (value := get_value(matches[-1])):
            return None
        return Path(str(value)).expanduser()

    def _build_resume_command(self, record: SweepRecord, sweep_path: Path) -> Self:
        """Return the recorded command, with its original working directory and `sweep_path`."""
        original_directory = Path(record.directory).absolute()
        directory = original_directory if original_directory.is_dir() else Path.cwd()
        new_overrides = {
            get_key(text): text for text in self.cli_overrides if get_key(text) != "resume"
        }
        if directory != Path.cwd():
            sweep_path = sweep_path.absolute()
            file_paths = {key: path for key in FILE_KEYS if (path := self._get_path(key))}
            new_overrides |= {key: f"{key}={path.absolute()}" for key, path in file_paths.items()}
        recorded_overrides = [
            text
            for text in record.cli_overrides
            if get_key(text) not in (*_DIRECTORY_KEYS, *new_overrides)
        ]
        cli_overrides = [
            *recorded_overrides,
            *new_overrides.values(),
            f"hydra.sweep.dir={sweep_path}",
        ]
        return replace(
            self,
            cli_overrides=cli_overrides,
            config_dir=record.config_dir,
            multirun=True,
            directory=directory,
        )


def get_key(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def get_value(override: Override) -> Any:
    """Return an override's value, without the escape that `quote_override` adds to `${`."""
    value = override.value()
    return value.replace(r"\${", "${") if isinstance(value, str) else value


def quote_override(text: str, directory: Path, *, multirun: bool = False) -> str:
    """Quote a path or a column name, which Hydra's grammar would reject or split."""
    head, _, value = text.partition("=")
    key = get_key(text)
    is_column = key.startswith(_COLUMN_PREFIXES) and not re.fullmatch(r"\d+(,\d+)*", value)
    if not (is_column or key in FILE_KEYS + _DIRECTORY_KEYS) or value == "null":
        return text
    if (directory / Path(value).expanduser()).exists():
        values = [value.replace("${", r"\${")]
    elif re.fullmatch(r"""(['"]).*\1""", value):
        return text
    else:
        values = value.split(",") if multirun and key not in _DIRECTORY_KEYS else [value]
    return f"{head}=" + ",".join(map(config.quote_value, values))


def _check_override(text: str) -> None:
    key = get_key(text)
    value = text.partition("=")[2]
    if "=" not in text or text.startswith("~"):
        example = f"data.path={shlex.quote(text)}" if Path(text).exists() else "k=64"
        raise UserError(f"Cannot read '{text}'. Write settings as key=value: {example}")
    if not value:
        raise UserError(f"{key} has no value.")
    if key in GROUPS:
        for choice in value.split(",") if "(" not in value else []:
            config.check_choice(key, choice.strip("'\" "))
