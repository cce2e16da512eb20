"""Conversion of Python keyword arguments to the config keys of `mf-torch train`."""

from collections.abc import Mapping
from typing import Any

from mf_torch.errors import UserError
from mf_torch.io import materialize_source
from mf_torch.option_formatting import KEYWORDS
from mf_torch.training.settings import flatten


def convert_to_config_keys(
    tables: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    if isinstance(test_fraction := tables["test"], float):
        raise UserError(
            "test must be a table of ratings. To hold out a fraction, "
            f'pass **{{"split.test_fraction": {test_fraction}}}.'
        )
    keys: dict[str, Any] = {}
    for name, value in settings.items():
        keys |= flatten({KEYWORDS.get(name, name.removesuffix("_")): value})
    if "solver.loss" in keys:
        keys.setdefault("solver", "autograd")
    kind = keys.get("data.kind", "auto")
    table_keys = {
        KEYWORDS[name]: materialize_source(table, kind)
        for name, table in tables.items()
        if table is not None
    }
    return table_keys | keys
