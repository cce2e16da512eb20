"""The sweep driver, shared by `mf-torch train -m` and `mf_torch.sweep`."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from mf_torch.errors import UserError, format_user_error
from mf_torch.evaluation.metrics import NDCG, format_score
from mf_torch.option_formatting import format_setting
from mf_torch.runs.records import RunRecord, SweepRecord
from mf_torch.runs.run_directory import RunDirectory, claim_directory, lock_directory
from mf_torch.runs.sweep import NoBestTrialError, SweepDirectory, TrialResult
from mf_torch.training.job import Job
from mf_torch.training.results import build_basic_metrics
from mf_torch.training.run import ProgressCallback, run_training
from mf_torch.training.settings import SOLVER_KEYS, Settings
from mf_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepDriver:
    """Runs the steps that all sweeps share. The caller supplies the loop over the jobs."""

    swept_keys: list[str]
    first_settings: Settings  # of the first valid job

    @classmethod
    def plan(cls, swept_keys: list[str], job_settings: Iterable[Settings]) -> Self:
        """Check that `swept_keys` affect the metric, before any data is read or file written."""
        remaining_settings = iter(job_settings)
        first_settings = next(remaining_settings)
        _check_metric_is_affected(first_settings, remaining_settings, swept_keys)
        return cls(swept_keys, first_settings)

    def run(
        self, sweep: SweepDirectory, record: SweepRecord, run_jobs: Callable[[], None]
    ) -> tuple[pd.DataFrame, TrialResult | NoBestTrialError]:
        """Lock the sweep directory, write `record`, call `run_jobs` and rank the jobs.

        `run_jobs` calls `run_job` once per job, in any process. A sweep that cannot resume requires
        an unused directory. Return the leaderboard, and the best job or the reason there is none.
        """
        with lock_directory(sweep.path) if record.resumes else claim_directory(sweep.path):
            record.write(sweep.path)
            run_jobs()
            replace(record, finished=True).write(sweep.path)
            return sweep.write_summary(self.swept_keys)


def run_job(
    sweep: SweepDirectory,
    record: RunRecord,
    prepare: Callable[[], Job],
    *,
    hydra_files: Callable[[], Mapping[str, str]] = dict,
    watch: ProgressCallback | None = None,
) -> TrialResult | None:
    """Train a job unless it has already finished or diverged. Record any exception as a failure."""
    assert record.swept_parameters is not None
    job_directory = sweep.get_job_directory(record.swept_parameters)
    # A search may launch the same job twice concurrently.
    with lock_directory(job_directory.path, wait=True):
        result = TrialResult.read(job_directory)
        already_completed = result is not None and result.status != "failed"
        if not already_completed:
            job_directory.delete_results()
            try:
                trainer = Trainer(prepare())
                files = hydra_files()
                run_training(
                    trainer,
                    job_directory,
                    record=record,
                    hydra_files=files,
                    watch=watch,
                    sweep=sweep,
                )
            except Exception as error:
                _record_failure(error, job_directory, record)
            result = TrialResult.read(job_directory)
    sweep.write_leaderboard([*record.swept_parameters])
    if result is not None:  # None if the job directory was deleted concurrently
        suffix = " (done before)" if already_completed else ""
        logger.info(f"{job_directory.path.name}: {_describe_result(result)}{suffix}")
    return result


def _check_metric_is_affected(
    settings: Settings, other_settings: Iterable[Settings], keys: list[str]
) -> None:
    """Raise `UserError` if none of the swept `keys` can change the validation metric."""
    if not keys or not settings.ranker:
        return
    sweeps_only_solver_keys = all(
        key in SOLVER_KEYS or key.partition(".")[0] == "solver" for key in keys
    )
    if (
        settings.metric is NDCG
        and sweeps_only_solver_keys
        and all(other.ranker for other in other_settings)
    ):
        raise UserError(
            f"metric=ndcg scores the ranker's recommendations, which {keys[0]} does not affect. "
            "Sweep keys such as ranker.k and ranker.lambda, or use "
            f"{format_setting('solver', 'ials')}, or add {format_setting('ranker', 'none')}."
        )
    if settings.metric is not NDCG and all(key.startswith("ranker") for key in keys):
        raise UserError(
            f"{keys[0]} does not affect the {settings.metric.title}. "
            f"Add {format_setting('metric', 'ndcg')}."
        )


def format_swept_value(value: Any) -> Any:
    """Convert a swept value to a number or a string, for the leaderboard and TensorBoard."""
    if value is None:
        return "null"
    return value if isinstance(value, int | float) else str(value)


def _record_failure(error: Exception, job_directory: RunDirectory, record: RunRecord) -> None:
    if (message := format_user_error(error)) is None:
        logger.error(f"{job_directory.path.name} crashed:", exc_info=error)
        job_directory.write_traceback(error)  # a cluster's job has no console
    if not job_directory.read_record():
        record.write(job_directory.path)
    metrics = job_directory.read_metrics() or build_basic_metrics("failed")
    if metrics["status"] == "ok":  # training succeeded, but saving the model failed
        metrics = build_basic_metrics("failed")
    job_directory.write_metrics(metrics | {"error": message or repr(error)})


def _describe_result(result: TrialResult) -> str:
    if result.score is None:
        return result.metrics.get("error", "no score")
    return f"{result.metric.format_key('valid')} {format_score(result.score)}"
