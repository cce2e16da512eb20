"""The learning curve of a run and the score plot of a sweep."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mf_torch.evaluation.metrics import Metric
from mf_torch.io.files import write_atomically

_COLOURS = {"train": "tab:blue", "valid": "tab:green", "test": "tab:orange"}


def plot_learning_curve(history: pd.DataFrame, metric: Metric, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4))
    axes = figure.add_axes((0.12, 0.13, 0.85, 0.83), xlabel="epoch", ylabel=metric.title)
    for part, colour in _COLOURS.items():
        if (scores := history.get(metric.format_key(part))) is not None and scores.notna().any():
            label = f"{part}: {scores.iloc[-1]:#.4g}"
            axes.plot(history["epoch"], scores, "o-", markevery=[-1], color=colour, label=label)
    if axes.lines:
        axes.legend(loc="lower right" if metric.higher_is_better else "upper right")
    else:
        axes.text(0.5, 0.5, "No held-out ratings to evaluate on.", ha="center")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.3)
    _save_figure(figure, path)


def plot_sweep(
    leaderboard: pd.DataFrame, keys: Sequence[str], metric: Metric, path: Path, *, has_winner: bool
) -> None:
    """Plot the validation score against each swept key. The leaderboard is best first."""
    column = metric.format_key("valid")
    leaderboard = leaderboard.dropna(subset=column)
    figure = Figure(figsize=(1 + 3 * len(keys), 3.6), layout="constrained")
    panels = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, keys, strict=True):
        values = pd.to_numeric(leaderboard[key], errors="coerce")
        if values.isna().any():
            values = leaderboard[key].astype(str).str[-24:].str.replace("$", r"\$")  # not mathtext
        elif values.max() > 20 * values.min() > 0:
            axes.set_xscale("log")
        axes.plot(values, leaderboard[column], "o", alpha=0.6)
        if has_winner:
            best = values[:1], leaderboard[column][:1]
            axes.plot(*best, "*", markersize=15, color="tab:orange", label="best")
        if values.nunique() <= 8:
            axes.set_xticks(values.unique(), [f"{value}" for value in values.unique()])
            axes.minorticks_off()
        axes.set_xlabel(key)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(f"validation {metric.title}")
    if has_winner:
        panels[-1].legend()
    _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path, warnings.catch_warnings():
        # This warning prints the character that the font lacks, even a terminal's escape.
        warnings.filterwarnings("ignore", "Glyph ")
        figure.savefig(temporary_path, pil_kwargs={"compress_level": 1})
