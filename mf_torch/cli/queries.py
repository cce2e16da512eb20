"""The query commands: each opens the model, calls the Python API and prints the result."""

import logging
from argparse import Namespace
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

from mf_torch.cli.arguments import COLUMN_ROLES
from mf_torch.cli.output import print_frames
from mf_torch.cli.update import run_update_command
from mf_torch.errors import UserError
from mf_torch.inference.predictions import Predictions
from mf_torch.recommender import Recommender
from mf_torch.runs.discovery import find_model, find_newest_run
from mf_torch.runs.run_directory import RunDirectory
from mf_torch.storage.model_format import read_model

logger = logging.getLogger(__name__)

Frames = Iterable[pd.DataFrame]


def run(arguments: Namespace) -> None:
    if writer := {"export": _run_export, "update": _run_update}.get(arguments.command):
        writer(arguments)
        return
    query = {
        "similar": _run_similar,
        "predict": _run_predict,
        "recommend": _run_recommend,
        "evaluate": _run_evaluate,
    }[arguments.command]
    print_frames(query(arguments), arguments.format)


def _run_similar(arguments: Namespace) -> Frames:
    model = _open_model(arguments, users=None if arguments.user else [])
    options = _get_query_options(arguments)
    if arguments.all:
        return model.similar_all(user=arguments.user, **options)
    return [model.similar(arguments.item, user=arguments.user, title=arguments.title, **options)]


def _run_predict(arguments: Namespace) -> Frames:
    options = {"title": arguments.title, "raw": arguments.raw, "std": arguments.std}
    if arguments.pairs and arguments.user is None:
        model = _open_model(arguments)
        columns = _get_columns(arguments)
        return [model.predict(pairs=arguments.pairs, columns=columns, **options)]
    if arguments.pairs or arguments.item is None:
        raise UserError("Give a user and an item, as in `mf-torch predict USER ITEM`, or --pairs.")
    model = _open_model(arguments, users=[arguments.user])
    pair = arguments.user, arguments.item
    return [Predictions(model, *pair, **options).to_frame()]


def _run_recommend(arguments: Namespace) -> Frames:
    users = arguments.users
    ratings = arguments.ratings
    options = _get_query_options(arguments)
    if arguments.all == bool(users or ratings):
        raise UserError("Give users, --ratings FILE or both; or else --all.")
    if arguments.all and arguments.fallback:
        raise UserError("--all lists the trained users. For --fallback, name the users.")
    if arguments.all:
        return _open_model(arguments).recommend_all(**options)
    options |= {"fallback": arguments.fallback, **_get_read_options(arguments)}
    return [
        _open_model(arguments, users=users).recommend(users or None, ratings=ratings, **options)
    ]


def _run_evaluate(arguments: Namespace) -> Frames:
    options = _get_query_options(arguments) | _get_read_options(arguments)
    return [_open_model(arguments).evaluate(arguments.file, **options)]


def _run_export(arguments: Namespace) -> None:
    _open_model(arguments).export(arguments.out, arguments.overwrite, vectors=arguments.vectors)
    logger.info("Wrote %s", arguments.out)


def _run_update(arguments: Namespace) -> None:
    directory = _find_model_directory(arguments.run)
    with ThreadPoolExecutor(1) as pool:  # overlap the disk reads with the import
        fields = pool.submit(read_model, directory)
        import_module("mf_torch.updates.update")
        model = Recommender(**fields.result())
    source = directory.parent if RunDirectory(directory.parent).model == directory else directory
    run_update_command(model, source, arguments, **_get_read_options(arguments))


def _open_model(arguments: Namespace, *, users: list[str] | None = None) -> Recommender:
    """Open the model, loading only the rows of `users`, or of all users if it is None."""
    extras = ["item_attributes"] if getattr(arguments, "where", None) else []
    return Recommender(
        **read_model(_find_model_directory(arguments.run), users=users, extras=extras)
    )


def _find_model_directory(directory: Path | None) -> Path:
    run_directory = directory or find_newest_run()
    model_directory = find_model(run_directory)
    if run_directory not in (model_directory, model_directory.parent):
        logger.info("Using %s, the winner of its sweep", model_directory.parent)
    elif directory is None:
        logger.info("Using %s", run_directory)
    return model_directory


def _get_query_options(arguments: Namespace) -> dict[str, Any]:
    """Return the parsed flags that map to API keyword arguments of the same name."""
    names = ["n", "min_ratings", "only", "exclude", "where", "new"]
    names += ["by", "explain", "include_seen", "threshold"]
    if arguments.device is not None:
        if not getattr(arguments, "all", True):
            raise UserError("--device needs --all. Queries for a few ids are faster on the CPU.")
        names.append("device")
    return {name: getattr(arguments, name) for name in names if name in arguments}


def _get_read_options(arguments: Namespace) -> dict[str, Any]:
    return {"columns": _get_columns(arguments), "missing": arguments.missing}


def _get_columns(arguments: Namespace) -> dict[str, str | int]:
    columns = {role: getattr(arguments, f"{role}_column", None) for role in COLUMN_ROLES}
    return {role: column for role, column in columns.items() if column is not None}
