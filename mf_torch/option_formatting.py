"""Formatting of options in messages, in the syntax of the interface that the user is calling."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Interface = Literal["python", "train", "query"]  # keywords; Hydra's keys; flags

# The keywords of `mf_torch.train` that are aliases of a dotted config key.
KEYWORDS = {
    "ratings": "data.path",
    "items": "data.items_path",
    "users": "data.users_path",
    "test": "data.test_path",
    "loss": "solver.loss",
    **{
        name: f"data.{name}"
        for name in ("kind", "columns", "missing", "item_columns", "item_features", "user_features")
    },
}

_interface: ContextVar[Interface] = ContextVar("interface", default="python")


@contextmanager
def use_interface(interface: Interface) -> Iterator[None]:
    token = _interface.set(interface)
    try:
        yield
    finally:
        _interface.reset(token)


def format_flag(name: str, value: object = None) -> str:
    """Format a query option: `--include-seen`, or `include_seen=True`."""
    if _interface.get() == "python":
        return f"{name}={'' if value is None else _format_literal(value)}"
    return f"--{name.replace('_', '-')}" + ("" if value in (None, True) else f" {value}")


def format_setting(key: str, value: object = None) -> str:
    """Format a training config key, with `value` if given. NAME and the like are placeholders."""
    parent, _, name = key.rpartition(".")
    if _interface.get() == "python":
        keywords = {full: short for short, full in KEYWORDS.items()} | {"lambda": "lambda_"}
        literal = "..." if value is None else _format_literal(value)
        if parent in keywords:
            return f'{keywords[parent]}={{"{name}": {literal}}}'
        if parent and key not in keywords:
            return key if value is None else f'**{{"{key}": {literal}}}'
        return f"{keywords.get(key, key)}={'' if value is None else literal}"
    joined_values = ",".join(map(str, value)) if isinstance(value, list) else None
    if _interface.get() == "query" and parent == "data.columns":
        key = f"--{name}-column"
    elif _interface.get() == "query" and parent == "data.item_columns":
        key = f"--items-{name}-column"
    elif _interface.get() == "query" and key == "data.missing":
        return f"--missing={joined_values or 'none'}"
    if joined_values is not None:
        return f'"{key}=[{joined_values}]"'  # zsh reads unquoted brackets as a glob pattern
    return key if value is None else f"{key}={shlex.quote(str(value))}"


def format_open_command(directory: object) -> str:
    """Format the call or the flag that opens the model in `directory`."""
    if _interface.get() == "python":
        return f"mf_torch.load({_format_literal(str(directory))})"
    return f"--run {shlex.quote(str(directory))}"


def _format_literal(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(str, value))}]"
    is_text = isinstance(value, str) and value not in ("NAME", "POSITION", "FILE")
    return json.dumps(value, ensure_ascii=False) if is_text else str(value)
