"""`run.json` and `sweep.json`: the state needed to resume a run or a sweep."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from mf_torch.errors import UserError
from mf_torch.io.files import write_atomically
from mf_torch.runs import versions
from mf_torch.storage import stored_keys

Json = dict[str, Any]

# Why a fingerprint may differ from the recorded one. It cannot tell which.
OTHER_DATA = "the data has changed, or this version of mf-torch reads the file differently"


@dataclass(frozen=True, kw_only=True)
class _Record:
    FILE: ClassVar[str]
    KEYS: ClassVar[stored_keys.Keys]
    VERSION: ClassVar[int]
    migrate: ClassVar[Callable[[Json], Json]]

    version: int  # VERSION, unless a newer mf-torch wrote the file
    resumes: bool = True  # False if it needs objects of the Python program that began it

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Return the record in the current format, or None if it is absent or another program's."""
        stored = read_json(directory / cls.FILE)
        if not stored.keys() & (cls.KEYS.keys() - {"version", "resumes"}):
            return None
        try:
            return cls(**stored_keys.select_attributes(cls.migrate(stored), cls.KEYS))
        except TypeError:  # a required field is missing
            return None

    def write(self, directory: Path) -> None:
        write_json(directory / self.FILE, stored_keys.dump_attributes(self, self.KEYS))

    def check_resumes(self, directory: Path) -> None:
        if not self.resumes:
            raise UserError(
                f"{directory} needs the Python program that began it, so it cannot resume."
            )
        if self.version > self.VERSION:
            raise UserError(f"{directory} is from a newer mf-torch. Upgrade to resume it.")


@dataclass(frozen=True, kw_only=True)
class RunRecord(_Record):
    FILE = "run.json"
    KEYS = stored_keys.RUN_RECORD
    VERSION = versions.RUN_VERSION
    migrate = versions.migrate_run

    version: int = VERSION

    # These three are None for a sweep's job that failed before it began to train.
    settings: Json | None = None
    data: str | None = None  # the fingerprint of the ratings, as split
    threads: int | None = None

    # Only for a sweep's job: its value of each swept key, and the overrides that set them.
    swept_parameters: Json | None = None
    overrides: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class SweepRecord(_Record):
    FILE = "sweep.json"
    KEYS = stored_keys.SWEEP_RECORD
    VERSION = versions.SWEEP_VERSION
    migrate = versions.migrate_sweep

    version: int = VERSION
    cli_overrides: list[str]  # the overrides of its command
    config_dir: str | None
    directory: str  # the base of relative paths
    finished: bool = False

    # These keep all jobs of a sweep comparable when the packaged configs change.
    pinned_defaults: Json = field(default_factory=dict)  # by dotted key; `typed` takes precedence
    pinned_presets: dict[str, list[str]] = field(default_factory=dict)  # overrides by group=choice


def read_metrics(file: Path) -> Json:
    """Return a `metrics.json` in the current format, or an empty dict if there is no such file."""
    return versions.migrate_metrics(read_json(file))


def read_json(file: Path) -> Json:
    """Return an empty dict if there is no such file."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    return content if isinstance(content, dict) else {}


def write_json(file: Path, content: Json) -> None:
    with write_atomically(file) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n")
