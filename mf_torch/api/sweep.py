"""`mf_torch.sweep`: a grid search, with the same jobs and leaderboard as `train -m`."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from mf_torch import config
from mf_torch.api.keywords import convert_to_config_keys
from mf_torch.errors import UserError
from mf_torch.io import Source
from mf_torch.recommender import Recommender
from mf_torch.runs.discovery import load
from mf_torch.runs.records import RunRecord, SweepRecord
from mf_torch.runs.sweep import SweepDirectory, TrialResult
from mf_torch.training.job import Job, SharedInputs, choose_thread_count, use_threads
from mf_torch.training.progress import is_interactive
from mf_torch.training.sweeping import SweepDriver, format_swept_value, run_job

logger = logging.getLogger(__name__)

_LIST_VALUED_KEYS = ("data.missing", "data.item_features", "data.user_features")


@dataclass(frozen=True, eq=False)
class SweepResult:
    """The result of `mf_torch.sweep`.

    Attributes:
        leaderboard: One row per job, with its swept values, status and metrics, best first.
        winner: The best job's model and swept values, or the reason that no job is best. In the
            latter case `best` and `best_settings` raise `UserError`.

    Example:
        >>> result = mf_torch.sweep(k=[4, 8], epochs=2, ranker="none")
        >>> list(result.best_settings)
        ['k']
        >>> final_model = mf_torch.train(split="none", epochs=2, **result.best_settings)
    """

    leaderboard: pd.DataFrame
    winner: tuple[Recommender, dict[str, Any]] | str

    @property
    def best(self) -> Recommender:
        """The model with the best validation score."""
        return self._get_best_job()[0]

    @property
    def best_settings(self) -> dict[str, Any]:
        """The best job's value of each swept key, as keywords for `mf_torch.train`."""
        return self._get_best_job()[1]

    def _get_best_job(self) -> tuple[Recommender, dict[str, Any]]:
        if isinstance(self.winner, str):
            raise UserError(f"The sweep has no winner: {self.winner}.")
        return self.winner


def sweep(
    ratings: Source = None,
    items: Source = None,
    test: Source = None,
    *,
    users: Source = None,
    folder: str | PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> SweepResult:
    """Train every combination of the list-valued settings, and rank the jobs on validation data.

    Args:
        ratings: Table of ratings or events, as for `train`. None selects the demo data.
        items: Table of item titles and attributes.
        test: Table of test ratings.
        users: Table of user attributes.
        folder: Unused output directory for each job's run and TensorBoard logs. By default a
            temporary directory is used and deleted.
        progress: Whether to show a progress bar. By default, in a notebook or on a terminal.
        **settings: The settings of `train`. A list, tuple, range or array is swept. A setting whose
            value is itself a list, such as `missing`, is swept by a list of lists.

    Returns:
        The leaderboard, and the best job's model and settings.

    Example:
        >>> result = mf_torch.sweep(k=[4, 8], lambda_=[0.02, 0.05], epochs=2, ranker="none")
        >>> len(result.leaderboard)
        4
    """
    keys = convert_to_config_keys(
        {"ratings": ratings, "items": items, "test": test, "users": users}, settings
    )
    grid = {
        key: values for key in keys if (values := _get_swept_values(key, keys[key])) is not None
    }
    jobs = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    strict = not grid.keys() & {*config.SOLVER_GROUPS, "ranker"}
    job_settings = [
        config.from_keywords(keys | job | {"validate": True}, strict=strict) for job in jobs
    ]
    driver = SweepDriver.plan([*grid], job_settings)
    shared = SharedInputs()
    show_progress = is_interactive() if progress is None else progress

    def run_jobs(directory: SweepDirectory) -> None:
        progress_bar = tqdm(jobs, "Jobs", disable=not show_progress)
        for job, resolved_settings in zip(progress_bar, job_settings, strict=True):
            swept_parameters = _format_swept_values(job)
            overrides = [
                config.format_override(key, value) for key, value in swept_parameters.items()
            ]
            prepare = partial(Job.prepare, resolved_settings, shared=shared)
            trial = run_job(
                directory,
                RunRecord(swept_parameters=swept_parameters, overrides=overrides),
                prepare,
            )
            if trial and "error" in trial.metrics:
                logger.warning("%s: %s", " ".join(overrides), trial.metrics["error"])

    with use_threads(choose_thread_count(driver.first_settings)), ExitStack() as stack:
        logger.info(Job.prepare(driver.first_settings, shared=shared).inputs.description)
        path = Path(folder or stack.enter_context(TemporaryDirectory())).expanduser()
        directory = SweepDirectory(path)
        record = SweepRecord(
            cli_overrides=[], config_dir=None, directory=str(Path.cwd()), resumes=False
        )
        leaderboard, result = driver.run(directory, record, partial(run_jobs, directory))
        if not isinstance(result, TrialResult):
            return SweepResult(leaderboard.infer_objects(), result.reason)
        best_job = next(
            job
            for job in jobs
            if directory.get_job_directory(_format_swept_values(job)) == result.directory
        )
        return SweepResult(leaderboard.infer_objects(), (load(result.directory.model), best_job))


def _format_swept_values(job: dict[str, Any]) -> dict[str, Any]:
    return {key: format_swept_value(value) for key, value in job.items()}


def _get_swept_values(key: str, argument: Any) -> list[Any] | None:
    if not isinstance(argument, list | tuple | range | np.ndarray) or key.endswith("path"):
        return None
    values = [value.item() if isinstance(value, np.generic) else value for value in argument]
    if key in _LIST_VALUED_KEYS and not any(isinstance(value, list | tuple) for value in values):
        return None
    if not values:
        raise UserError(f"{key} has no values.")
    return values
