"""A sweep directory: its jobs, their ranking and the best job.

Everything is read from the job directories, since any process may have run the jobs.
"""

import hashlib
import math
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from mf_torch.errors import UserError
from mf_torch.evaluation.metrics import METRICS, RMSE, Metric
from mf_torch.io.spreadsheet import write_csv
from mf_torch.option_formatting import format_open_command
from mf_torch.runs.records import Json, RunRecord, SweepRecord
from mf_torch.runs.run_directory import (
    LEADERBOARD,
    SEARCH_RESULTS,
    SWEEP_PLOT,
    RunDirectory,
    lock_directory,
)

_REQUIRED_METRICS = (RMSE,)  # the documented columns, whichever metric the jobs are ranked by
_STATUSES = ("ok", "failed", "diverged")  # in the leaderboard's order
_MAX_NAME_LENGTH = 120
_RANKERS = ".rankers"


class NoBestTrialError(UserError):
    """Raised when a sweep has no best job, so a query must name a job directory."""

    def __init__(self, sweep: Path, reason: str, job: RunDirectory | None = None) -> None:
        hint = f" Name a job directory, as in {format_open_command(job.path)}" if job else ""
        super().__init__(f"The sweep in {sweep} has no winner: {reason}.{hint}")
        self.reason = reason


@dataclass(frozen=True)
class TrialResult:
    """The record and metrics of a job that has ended."""

    directory: RunDirectory
    record: RunRecord
    metrics: Json

    @classmethod
    def read(cls, directory: RunDirectory) -> Self | None:
        """Return None unless `directory` holds a sweep's job that has ended."""
        record = directory.read_record()
        metrics = directory.read_metrics()
        if not record or record.swept_parameters is None or metrics.get("status") not in _STATUSES:
            return None
        outcome = cls(directory, record, metrics)
        return None if outcome.status == "ok" and not directory.is_finished else outcome

    @property
    def status(self) -> str:
        return self.metrics["status"]

    @property
    def metric(self) -> Metric:
        return METRICS[self.metrics["metric"]]

    @property
    def score(self) -> float | None:
        """The validation score. Test scores never affect the ranking."""
        return self.metrics.get(self.metric.format_key("valid"))

    @property
    def loss(self) -> float:
        """The score as a loss to minimise; infinity if there is no score."""
        return math.inf if self.score is None else self.metric.to_loss(self.score)

    def is_comparable_with(self, other: Self) -> bool:
        return self.score is not None and self._get_validation_key() == other._get_validation_key()

    def _get_validation_key(self) -> tuple[Any, ...]:
        """Return the metric, data fingerprint and split. The fingerprint omits the folds."""
        split = (self.record.settings or {}).get("split", {})
        return self.metric.name, self.record.data, split


@dataclass(frozen=True)
class SweepDirectory:
    path: Path

    @property
    def leaderboard(self) -> Path:
        return self.path / LEADERBOARD

    def read_record(self) -> SweepRecord | None:
        return SweepRecord.read(self.path)

    def get_job_directory(self, swept: Json) -> RunDirectory:
        """Return the job directory for `swept`. A sanitised name gets a checksum to stay unique."""
        full_name = ",".join(f"{key}={value}" for key, value in swept.items()) or "job"
        name = re.sub(r"[^\w.,=+-]", "_", full_name, flags=re.ASCII)[-_MAX_NAME_LENGTH:].lstrip(
            ".-"
        )
        if name != full_name:
            name += f"-{zlib.crc32(full_name.encode()):08x}"
        return RunDirectory(self.path / name)

    def get_ranker_checkpoint(self, identity: str) -> Path:
        """Return the checkpoint path shared by jobs with the same ranker settings and data."""
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return self.path / _RANKERS / digest / "checkpoint.safetensors"

    def list_jobs(self) -> list[RunDirectory]:
        return [RunDirectory(file.parent) for file in sorted(self.path.glob(f"*/{RunRecord.FILE}"))]

    def read_ranked_results(self) -> list[TrialResult]:
        """Return the jobs that have ended, best first, and those of one metric together."""

        def get_sort_key(job: TrialResult) -> tuple[float, ...]:
            metric = list(METRICS).index(job.metric.name)
            # Jobs may share their ranker.
            rmse = job.metrics.get(RMSE.format_key("valid")) or math.inf
            return _STATUSES.index(job.status), job.score is None, metric, job.loss, rmse

        return sorted(filter(None, map(TrialResult.read, self.list_jobs())), key=get_sort_key)

    def find_best_trial(self, ranking: list[TrialResult] | None = None) -> TrialResult:
        """Return the job with the best score, if all the scores can be compared."""
        finished = [job for job in ranking or self.read_ranked_results() if job.status == "ok"]
        if not finished:
            raise NoBestTrialError(self.path, "it has no job with status ok")
        best = finished[0]
        if best.score is None:
            raise NoBestTrialError(self.path, "no job has a validation score", best.directory)
        if not all(job.is_comparable_with(best) for job in finished):
            reason = "the jobs were not validated on the same ratings by the same metric"
            raise NoBestTrialError(self.path, reason, best.directory)
        return best

    def write_leaderboard(self, keys: list[str]) -> pd.DataFrame:
        """Write the ranking, with a column for each swept key, and return it."""
        with lock_directory(self.path, wait=True, name=".leaderboard.lock"):
            table = _build_leaderboard(self.read_ranked_results(), keys)
            write_csv(table, self.leaderboard)
        return table

    def write_summary(self, keys: list[str]) -> tuple[pd.DataFrame, TrialResult | NoBestTrialError]:
        """Write the final leaderboard and plot. Return the table, and the best job or an error."""
        from mf_torch.runs.plots import plot_sweep  # a query does not wait for matplotlib

        shutil.rmtree(self.path / _RANKERS, ignore_errors=True)
        table = self.write_leaderboard(keys)
        ranking = self.read_ranked_results()
        result: TrialResult | NoBestTrialError
        try:
            result = self.find_best_trial(ranking)
        except NoBestTrialError as error:
            result = error
            (self.path / SEARCH_RESULTS).unlink(missing_ok=True)  # it would name a best job
        if keys and (scored := [job for job in ranking if job.score is not None]):
            has_winner = isinstance(result, TrialResult)
            plot_sweep(table, keys, scored[0].metric, self.path / SWEEP_PLOT, has_winner=has_winner)
        return table, result


def _build_leaderboard(ranking: list[TrialResult], keys: list[str]) -> pd.DataFrame:
    metrics = dict.fromkeys([*_REQUIRED_METRICS, *(job.metric for job in ranking)])
    numeric_columns = []
    for metric in metrics:
        numeric_columns.append(metric.format_key("valid"))
        deviation = f"{metric.format_key('valid')}_std"  # over folds
        if any(job.metrics.get(deviation) is not None for job in ranking):
            numeric_columns.append(deviation)
    numeric_columns += [
        *(metric.format_key("test") for metric in metrics),
        "best_epoch",
        "fit_seconds",
    ]
    rows = [
        job.metrics | (job.record.swept_parameters or {}) | {"run": job.directory.path.name}
        for job in ranking
    ]
    table = pd.DataFrame(rows, columns=[*keys, "status", *numeric_columns, "run"], dtype=object)
    return table.astype(dict.fromkeys(numeric_columns, float) | {"best_epoch": "Int64"})
