"""Migrations of `run.json`, `sweep.json` and `metrics.json`. Only their readers call these.

When a new default or preset changes what is trained, raise the version of each record that it
affects, and add a migration step that writes the previous values into the record.
"""

from typing import Any

from mf_torch.evaluation.metrics import NDCG, RMSE

Json = dict[str, Any]

# A record with no "version" key has version 1.
RUN_VERSION = 2
SWEEP_VERSION = 3

# The keys that version 2 added, each with the value that reproduces version 1.
_VERSION_1_DEFAULTS: Json = {
    "data.detect_strays": False,
    "data.item_features": [],
    "data.kind": "ratings",
    "data.user_features": [],
    "ranker": {"name": "none"},
    "solver.clip_strays": False,
    "solver.loss": "mse",
    "solver.max_error": None,
    "split.valid_on": "all",
}
# Added keys that only some solvers accept, each with a version 1 option that identifies those
# solvers. Unlike `_target_`, the option also identifies a user's subclass.
_IDENTIFYING_OPTIONS = {"solver.loss": "batch_size", "solver.max_error": "schedule"}

_VERSION_1_PRESETS = {
    "experiment=topn": ["solver=svd", "++solver.fill=zero", "k=16"],
    "search=optuna": ["search=optuna", "hydra.sweeper.n_jobs=1"],
}
_VERSION_2_PRESETS = {"experiment=topn": ["solver=ials"]}


def migrate_run(stored: Json) -> Json:
    """Return the content of a `run.json` with a value for every current setting."""
    version = stored.get("version", 1)
    if version < 2 and isinstance(stored.get("settings"), dict):
        stored = stored | {"settings": _add_version_1_defaults(stored["settings"])}
    return stored | {"version": max(version, RUN_VERSION)}


def migrate_sweep(stored: Json) -> Json:
    """Return the content of a `sweep.json` with the defaults and presets of its version pinned."""
    version = stored.get("version", 1)
    if version < 2:
        stored = stored | {
            "pinned_defaults": _VERSION_1_DEFAULTS,
            "pinned_presets": _VERSION_1_PRESETS,
        }
    elif version < 3:
        stored = stored | {"pinned_presets": _VERSION_2_PRESETS}
    return stored | {"version": max(version, SWEEP_VERSION)}


def migrate_metrics(stored: Json) -> Json:
    """Return the content of a `metrics.json` with the "metric" key, which version 1 lacks."""
    if not stored or "metric" in stored:
        return stored
    metric = NDCG if NDCG.format_key("valid") in stored else RMSE
    return stored | {"metric": metric.name}


def _add_version_1_defaults(settings: Json) -> Json:
    settings = dict(settings)
    for key, value in _VERSION_1_DEFAULTS.items():
        group, _, name = key.partition(".")
        options = settings.get(group, {})
        if key in _IDENTIFYING_OPTIONS and _IDENTIFYING_OPTIONS[key] not in options:
            continue
        defaults = {name: value} if name else value
        settings[group] = defaults | options
    return settings
