"""A progress bar for the epochs, on a terminal or in a notebook."""

import sys
from collections.abc import Iterator

from tqdm import tqdm

from mf_torch.evaluation.metrics import format_score
from mf_torch.training.trainer import EpochMetrics, Trainer

_SECONDS_BEFORE_A_BAR = 0.5
_BAR_FORMAT = "{desc} {n}/{total} |{bar:24}| {elapsed}<{remaining}{postfix}"


def is_interactive() -> bool:
    """Return whether stderr can redraw a line: in a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def show_bar(
    trainer: Trainer, epochs: Iterator[EpochMetrics], *, leave: bool = False
) -> Iterator[EpochMetrics]:
    """Yield from `epochs` with a progress bar, which appears after a delay unless `leave`."""
    with tqdm(
        desc=get_epoch_label(trainer),
        total=trainer.job.settings.epochs,
        initial=len(trainer.history),
        leave=leave,
        delay=0 if leave else _SECONDS_BEFORE_A_BAR,
        bar_format=_BAR_FORMAT,
    ) as bar:
        for epoch_metrics in epochs:
            bar.set_postfix_str(format_epoch_scores(trainer, epoch_metrics), refresh=False)
            bar.update()
            yield epoch_metrics


def get_epoch_label(trainer: Trainer) -> str:
    return "Ranker epoch" if trainer.job.is_ranker else "Epoch"


def format_epoch_scores(trainer: Trainer, epoch_metrics: EpochMetrics) -> str:
    texts = []
    for metric, (monitor, *_) in trainer.monitors.items():
        scores = {part: epoch_metrics[metric.format_key(part)] for part in monitor.curves}
        formatted_scores = [
            f"{part} {format_score(score)}" for part, score in scores.items() if score is not None
        ]
        texts += [f"{metric.title} " + "  ".join(formatted_scores)] if formatted_scores else []
    return "    ".join(texts)
