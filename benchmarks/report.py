"""The table and the plot."""

from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.runner import ReportRow

_SCORES = ("RMSE", "NDCG")  # units whose ratio says nothing


def format_table(rows: list[ReportRow]) -> str:
    lines = [
        "| Work | Unit | mf-torch | Against | Theirs | Advantage |",
        "|---|---|---|---|---|---|",
    ]
    for row in rows:
        cells = [row.work, row.unit, _format_range(row.ours, row.unit), row.rival]
        lines.append(
            "| "
            + " | ".join(
                [*cells, _format_range(row.baseline_results, row.unit), _format_ratio(row)]
            )
            + " |"
        )
    return "\n".join(lines) + "\n"


def plot(curves: list[dict[str, Any]], path: Path) -> None:
    races = pd.DataFrame(curves).groupby("race", sort=False)
    figure = Figure(figsize=(9, 3.2 * ((len(races) + 1) // 2)), layout="constrained")
    for number, (race, points) in enumerate(races, 1):
        axes = figure.add_subplot((len(races) + 1) // 2, 2, number)
        for who, line in points.groupby("who", sort=False):
            axes.plot(line["seconds"], line["rmse"], "o-", label=who)
        axes.set(xlabel="seconds", ylabel="test RMSE", xlim=0)
        axes.set_title(str(race), fontsize=9)
        axes.legend()
    figure.savefig(path)


def _format_range(figures: list[float], unit: str) -> str:
    if not figures:
        return ""
    if unit in _SCORES:
        return f"{median(figures):.4f}"
    if len(figures) == 1:
        return f"{figures[0]:.3g}"
    return f"{median(figures):.3g} ({min(figures):.3g}–{max(figures):.3g})"


def _format_ratio(row: ReportRow) -> str:
    """Above 1 is in our favour, whichever way the unit runs."""
    if not row.baseline_results or row.unit in _SCORES or not median(row.ours):
        return ""
    ratio = median(row.baseline_results) / median(row.ours)
    return f"{1 / ratio if row.unit.endswith('/s') else ratio:.2f}×"
