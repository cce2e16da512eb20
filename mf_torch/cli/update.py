"""`mf-torch update`: write a new run from an old one and new data, and print a summary."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mf_torch.cli.terminal import escape_controls
from mf_torch.data.entities import ENTITY_TYPES
from mf_torch.evaluation.metrics import NDCG, RMSE, format_score
from mf_torch.recommender import Recommender
from mf_torch.runs.updates import CHANGED, check_output_path, write_update

_RETRAIN_GROWTH_THRESHOLD = 0.25


def run_update_command(
    old_model: Recommender, source: Path, arguments: Namespace, **read_options: Any
) -> None:
    if arguments.out:
        check_output_path(arguments.out, source)
    item_columns = {role: getattr(arguments, f"items_{role}_column") for role in ("item", "title")}
    read_options["item_columns"] = {
        role: column for role, column in item_columns.items() if column is not None
    }
    model = old_model.update(
        arguments.file, items=arguments.items, users=arguments.users, **read_options
    )
    output_directory = write_update(model, source, arguments.out)
    lines = [*_format_counts(model), *_format_scores(model), f"Saved in {output_directory}"]
    if len(model.changed):
        lines += [
            f"The ids whose factors changed are in {shlex.quote(str(output_directory / CHANGED))}"
        ]
    print(*map(escape_controls, lines), sep="\n")


def _format_counts(model: Recommender) -> Iterator[str]:
    summary = model.metrics["update"]
    changed = model.changed
    if summary["rows"]:
        noun = "pairs" if model.kind == "events" else "ratings"
        row_count = summary["rows"]
        new_count = summary["new_ratings"]
        yield f"{row_count:,} usable rows gave {new_count:,} new or altered {noun}."
    if moved_count := summary.get("no_longer_held_out"):
        yield f"{moved_count:,} pairs were in the validation or test set, and no longer are."
    yield from (f"Left out {count:,}: {reason}" for reason, count in summary["left_out"].items())
    for entity_type in ENTITY_TYPES:
        is_new = changed["new"][changed["kind"] == entity_type]
        yield f"{entity_type.title()}s: {is_new.sum():,} new, {(~is_new).sum():,} changed"


def _format_scores(model: Recommender) -> Iterator[str]:
    summary = model.metrics["update"]
    training_metrics = model.metrics["training"]
    for metric in (RMSE, NDCG):
        if (score := summary.get(metric.format_key("new"))) is None:
            continue
        reference_scores = {
            "the most popular items": summary.get(f"{metric.format_key('new')}_of_popular"),
            "its test part when it was trained": training_metrics.get(metric.format_key("test")),
        }
        notes = "; ".join(
            f"{label}: {format_score(value)}"
            for label, value in reference_scores.items()
            if value is not None
        )
        yield f"The old model's {metric.title} on the new rows  {format_score(score)}" + (
            notes and f"  ({notes})"
        )
    growth = len(model.trained) / (training_metrics.get("train_ratings") or len(model.trained)) - 1
    if growth > _RETRAIN_GROWTH_THRESHOLD:
        yield f"The data has grown by {growth:.0%} since training. A new run would fit it better."
