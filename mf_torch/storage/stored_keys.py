"""Every name that is written to a model or a run record, with the attribute that holds its value.

The keys are the file format and never change. To rename an attribute, change only its value here.
"""

from collections.abc import Callable, Mapping
from typing import Any

Keys = Mapping[str, str]  # from the stored key to the attribute name

# about.json
MODEL_SCALARS: Keys = {
    "predicts_ratings": "predicts_ratings",
    "min_ratings": "min_ratings",
    "metrics": "metrics",
    "settings": "settings",
    "kind": "kind",
    "ranks_rare_items": "ranks_rare_items",
    "columns": "columns",
    "date_order": "date_order",
    "fingerprints": "fingerprints",
}
# KEY.arrow, if the model has that table
MODEL_TABLES: Keys = {
    "item_attributes": "item_attributes",
    "user_attributes": "user_attributes",
    "changes": "changes",
}
# events.safetensors
EVENT_LOG: Keys = {
    "users": "users",
    "items": "items",
    "counts": "counts",
    "times": "times",
    "swapped_times": "swapped_times",
}
# fold_in.safetensors, with the prefixes `user_spread.` and `item_spread.`
POSTERIOR: Keys = {
    "of_rows": "row_spreads",
    "of_others": "default_spread",
    "precision": "precision",
    "squares": "squares",
}
# fold_in.safetensors, by the `fold_in` of about.json, which is a class's `stored_name`
FOLD_INS: Mapping[str, Keys] = {
    "Prior": {
        "mean": "mean",
        "precision": "precision",
        "precision_per_rating": "precision_per_rating",
    },
    "Projection": {
        "offset": "offset",
        "weights": "weights",
        "item_fill": "item_fill",
        "bias_decay": "bias_decay",
    },
    "Implicit": {
        "axes": "axes",
        "penalty": "penalty",
        "settings": "settings",
        "item_weights": "item_weights",
        "typical": "mean_user_factors",
        "target_fields": "target_fields",
    },
    "Averaging": {"weights": "weights", "length": "length", "target_fields": "target_fields"},
}

_RECORD: Keys = {"version": "version", "resumes": "resumes"}
# run.json
RUN_RECORD: Keys = {
    **_RECORD,
    "settings": "settings",
    "data": "data",
    "threads": "threads",
    "swept": "swept_parameters",
    "overrides": "overrides",
}
# sweep.json
SWEEP_RECORD: Keys = {
    **_RECORD,
    "typed": "cli_overrides",
    "config_dir": "config_dir",
    "directory": "directory",
    "finished": "finished",
    "pinned_defaults": "pinned_defaults",
    "pinned_presets": "pinned_presets",
}


def dump_attributes(source: object, keys: Keys, prefix: str = "") -> dict[str, Any]:
    """Return the attributes of `source` under their stored keys."""
    return {prefix + key: getattr(source, attribute) for key, attribute in keys.items()}


def load_attributes(read: Callable[[str], Any], keys: Keys, prefix: str = "") -> dict[str, Any]:
    """Return constructor arguments, from a function that reads a stored key."""
    return {attribute: read(prefix + key) for key, attribute in keys.items()}


def select_attributes(stored: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    """Return constructor arguments for the keys that `stored` has. Older versions lack some."""
    return {attribute: stored[key] for key, attribute in keys.items() if key in stored}
