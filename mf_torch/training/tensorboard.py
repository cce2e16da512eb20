"""TensorBoard output: learning curves, hyperparameters and the embedding projector."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from mf_torch.evaluation.metrics import NDCG, RMSE
from mf_torch.io.files import translate_write_errors
from mf_torch.recommender import Recommender
from mf_torch.training.monitors import RankingMonitor, RatingMonitor
from mf_torch.training.trainer import EpochMetrics

MAX_PROJECTED = 10_000

_CHARTS = {
    monitor_type.metric.title: {
        title: ["Multiline", [f"{monitor_type.metric.name}/{part}" for part in monitor_type.curves]]
    }
    for monitor_type, title in [
        (RatingMonitor, "train and test"),
        (RankingMonitor, "validation and test"),
    ]
}
# Keyed by the run's selection metric. The HParams table shows only five metrics by default.
_FINAL_METRIC_KEYS = {
    RMSE.name: ("train_rmse", "valid_rmse", "test_rmse", "test_mae", "fit_seconds"),
    NDCG.name: ("valid_ndcg", "test_ndcg", "valid_rmse", "test_rmse", "fit_seconds"),
}
_PROJECTOR_CONFIG = """embeddings {
  tensor_name: "items"
  tensor_path: "projector/factors.tsv"
  metadata_path: "projector/items.tsv"
}
"""


class TensorBoardWriter:
    """Writes a run's event file. SummaryWriter writes in a thread, which hides a full disk."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / f"events.out.tfevents.{time.time_ns() // 1000}"

    def start(self, hyperparameters: dict[str, Any]) -> None:
        """Replace any previous event file, so that a resume does not duplicate epochs."""
        with translate_write_errors(self.directory):
            for previous_file in self.directory.glob("events.out.tfevents.*"):
                previous_file.unlink()
        # Without the experiment's summary, TensorBoard joins the columns of all the runs.
        _, start, self._session_end = summary.hparams(hyperparameters, {})
        self._write_events(
            Event(file_version="brain.Event:2"),
            Event(summary=summary.custom_scalars(_CHARTS)),
            Event(summary=start),
        )

    def add_epoch(self, epoch_metrics: EpochMetrics) -> None:
        """Add `valid_rmse` as `rmse/valid`, and so on."""
        tags = {
            "/".join(key.split("_")[::-1]): epoch_metrics[key]
            for key in epoch_metrics
            if key != "epoch"
        }
        self._add_scalars(tags, epoch_metrics["epoch"])

    def add_final(self, metrics: Mapping[str, Any]) -> None:
        final = {
            f"final/{name}": metrics.get(name) for name in _FINAL_METRIC_KEYS[metrics["metric"]]
        }
        self._add_scalars(final, metrics["epochs"])
        self._write_events(Event(summary=self._session_end))

    def add_embeddings(self, model: Recommender) -> None:
        with translate_write_errors(self.directory):
            _write_projector(model, self.directory)

    def _add_scalars(self, scalars: Mapping[str, float | None], step: int) -> None:
        values = [
            Summary.Value(tag=tag, simple_value=scalar)
            for tag, scalar in scalars.items()
            if scalar is not None
        ]
        self._write_events(*(Event(step=step, summary=Summary(value=[value])) for value in values))

    def _write_events(self, *events: Event) -> None:
        with translate_write_errors(self.path), self.path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())


def _write_projector(model: Recommender, directory: Path) -> None:
    """torch's `add_embedding` is twenty times slower, and lets a title's tabs shift the columns."""
    counts = model.item_counts
    rows = np.argsort(-counts, kind="stable")[: min(MAX_PROJECTED, np.count_nonzero(counts))]
    factors = model.factors.items[rows]
    (directory / "projector").mkdir(exist_ok=True)
    table = pa.table(
        list(factors.T.copy()), names=[str(column) for column in range(factors.shape[1])]
    )
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    pyarrow.csv.write_csv(table, directory / "projector/factors.tsv", options)

    lines = ["title\titem\tratings"]
    titles, items = (
        column.take(rows).to_pylist() for column in (model.catalog.titles, model.item_ids)
    )
    for title, item, count in zip(titles, items, counts[rows], strict=True):
        cells = title or item, item, str(count)
        lines.append("\t".join(re.sub(r"\s", " ", cell) for cell in cells))
    (directory / "projector/items.tsv").write_text("\n".join(lines) + "\n", "utf-8")
    (directory / "projector_config.pbtxt").write_text(_PROJECTOR_CONFIG)
