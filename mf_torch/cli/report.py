"""What `mf-torch train` prints: progress on stderr, then a summary and suggested commands."""

import logging
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from mf_torch.cli.output import print_frames
from mf_torch.cli.terminal import escape_controls
from mf_torch.evaluation.metrics import NDCG, RMSE, Metric, format_score
from mf_torch.recommender import Recommender
from mf_torch.runs.records import Json
from mf_torch.runs.sweep import NoBestTrialError, SweepDirectory, TrialResult
from mf_torch.training.progress import format_epoch_scores, get_epoch_label, show_bar
from mf_torch.training.trainer import EpochMetrics, Trainer

logger = logging.getLogger(__name__)

_MAX_PRINTED_JOBS = 30
_UNKNOWN_FRACTION_THRESHOLD = 0.05  # above this, known users and items get a separate score
# Baseline descriptions by metric key suffix, as in test_rmse_of_mean.
_BASELINES = {"mean": "always guessing the mean", "popular": "the most popular items"}


def show_epochs(trainer: Trainer, epochs: Iterator[EpochMetrics]) -> Iterator[EpochMetrics]:
    """Show a bar on a terminal, and a line for each epoch elsewhere."""
    if sys.stderr.isatty():
        yield from show_bar(trainer, epochs, leave=True)
        return
    for metrics in epochs:
        epoch = f"{get_epoch_label(trainer)} {metrics['epoch']}/{trainer.job.settings.epochs}"
        logger.info(f"{epoch}  {format_epoch_scores(trainer, metrics)}")
        yield metrics


def print_run_summary(model: Recommender, directory: Path) -> None:
    metrics = model.metrics
    epochs = f" {metrics['epochs']} epochs" if metrics["epochs"] > 1 else ""
    lines = [f"Trained{epochs} in {metrics['fit_seconds']:.2f} s."]
    if metrics["best_epoch"] != metrics["epochs"]:
        lines[0] += f" Kept epoch {metrics['best_epoch']}, the best on validation."
    if values := metrics.get("singular_values"):
        formatted_values = ", ".join(f"{value:.4g}" for value in values[:5]) + ", ..." * (
            len(values) > 5
        )
        explained_variance = sum(metrics["explained_variance"])
        lines.append(
            f"Singular values {formatted_values}; "
            f"the {len(values)} explain {explained_variance:.1%} of the variance."
        )
    if not model.predicts_ratings:
        lines.append("This model ranks items. It does not predict ratings.")
    lines += _format_final_scores(metrics, RMSE)
    if ials_settings := metrics.get("ials"):
        lines.append(_format_ials_settings(ials_settings, metrics.get("ranker_seconds")))
        if "test_ratings" in metrics and metrics["test_ndcg"] is None:
            lines.append(
                "There is no test NDCG: no known user has a relevant item in the test set."
            )
    lines += _format_final_scores(metrics, NDCG)
    if sampled := metrics.get("test_sampled_users"):
        lines.append(
            f"The NDCG is of a fixed sample of {sampled:,} users. `evaluate` scores them all."
        )

    item = model.item_ids[int(model.item_counts.argmax())].as_py()
    user = model.user_ids[int(model.trained.row_counts.argmax())].as_py()
    queries = [["similar", item]]
    if model.predicts_ratings:
        queries.append(["predict", user, item])
    if model.ranking or not model.predicts_ratings:
        queries.append(["recommend", user])
    commands = [_format_query_command(name, directory, ids) for name, *ids in queries]
    _print_lines(
        "",
        *lines,
        f"Saved in {directory}",
        "",
        "Next:",
        *commands,
        _format_tensorboard_command(directory),
    )


def print_sweep_summary(
    directory: SweepDirectory,
    table: pd.DataFrame,
    result: TrialResult | NoBestTrialError,
    retrain: list[str],
) -> None:
    visible_table = table.drop(columns=["run", "fit_seconds"]).dropna(axis="columns", how="all")
    swept = visible_table.select_dtypes(object).columns  # which may mix numbers and text
    if len(visible_table):
        print()
        print_frames(
            [visible_table.head(_MAX_PRINTED_JOBS).astype(dict.fromkeys(swept, str))], "table"
        )
    _print_lines("", f"The leaderboard is {directory.leaderboard}")
    if isinstance(result, NoBestTrialError):
        _print_lines(f"No winner: {result.reason}.")
    else:
        values = " ".join(
            f"{key}={value}" for key, value in (result.record.swept_parameters or {}).items()
        )
        has_test = any(argument.startswith("data.test_path=") for argument in retrain)
        _print_lines(
            f"The winner by {result.metric.format_key('valid')} is {values or 'the only job'}",
            f"To retrain it on all the {'training file' if has_test else 'data'}:",
            f"  {shlex.join(retrain)}",
        )
    _print_lines("To compare the jobs:", _format_tensorboard_command(directory.path))


def _format_ials_settings(ials_settings: Json, ranker_seconds: float | None) -> str:
    if ranker_seconds is None:
        return "It used k={k} lambda={lambda} solver.unseen_weight={unseen_weight}".format_map(
            ials_settings
        )
    keys = " ".join(f"ranker.{key}={value}" for key, value in ials_settings.items())
    return f"Fitted the ranker in {ranker_seconds:.2f} s, with {keys}"


def _format_final_scores(metrics: Json, metric: Metric) -> Iterator[str]:
    valid = metric.format_key("valid")
    test = metric.format_key("test")
    for part in ("train", "valid", "test"):
        if (score := metrics.get(key := metric.format_key(part))) is None:
            continue
        heading = f"{part.title()} {metric.title}".ljust(len(f"Train {metric.title}"))
        line = f"{heading} {format_score(score)}"
        if deviation := metrics.get(f"{key}_std"):
            line += f" ± {format_score(deviation)}"
        for name, description in _BASELINES.items():
            if (baseline := metrics.get(f"{key}_of_{name}")) is not None:
                line += f"  ({description}: {format_score(baseline)})"
        yield line
    if (score := metrics.get(f"{valid}_all")) is not None:
        yield (
            f"That validation {metric.title} is of known users and items. "
            f"With the unknown ones it is {format_score(score)}."
        )
    score = metrics.get(f"{test}_known")
    if (
        score is not None
        and metrics["test_unknown"] > _UNKNOWN_FRACTION_THRESHOLD * metrics["test_ratings"]
    ):
        yield f"Test {metric.title} of known users and items  {format_score(score)}"


def _format_query_command(name: str, directory: Path, ids: list[str]) -> str:
    separator = ["--"] * any(entity_id.startswith("-") for entity_id in ids)
    return "  " + shlex.join(["mf-torch", name, "--run", str(directory), *separator, *ids])


def _format_tensorboard_command(directory: Path) -> str:
    return f"  tensorboard --logdir {shlex.quote(str(directory))}"


def _print_lines(*lines: str) -> None:
    print(*map(escape_controls, lines), sep="\n")
