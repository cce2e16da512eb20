"""The benchmarks' input files, made on first use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import md5
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.shapes import SHAPES, make_ratings
from mf_torch.io import read_ratings
from mf_torch.io.files import write_atomically

_REAL_NAMES = {
    "synthetic-100k": "ML-100K",
    "synthetic-1m": "ML-1M",
    "synthetic-10m": "your ratings",
}


@dataclass(frozen=True)
class Files:
    directory: Path
    scale: float  # the share of each shape's ratings
    real: dict[str, Path]  # ratings that stand in for a shape
    events: Sequence[Path] = ()  # folders with a train.csv and a test.csv

    def get_label(self, name: str) -> str:
        """Return what a report calls a shape, or the real data that stands in for it."""
        return _REAL_NAMES[name] if name in self.real else name

    def get_parts(self, name: str, count: int = 8) -> str:
        def write(directory: Path) -> None:
            frame = self._make_frame(name)
            directory.mkdir()
            for number, rows in enumerate(np.array_split(np.arange(len(frame)), count)):
                frame.iloc[rows].to_parquet(directory / f"{number}.parquet", index=False)

        return self._get_or_create(name, "-parts", write)

    def get_csv(self, name: str) -> str:
        return self._get_or_create(
            name, ".csv", lambda path: _write_csv(self._make_frame(name), path)
        )

    def get_parquet(self, name: str) -> str:
        return self._get_or_create(
            name, ".parquet", lambda path: self._make_frame(name).to_parquet(path)
        )

    def get_arrays(self, name: str) -> str:
        """Row numbers and ratings, as the peers want them. Every tenth row is the test set."""

        def write(path: Path) -> None:
            rows = read_ratings(self.get_parquet(name), missing=[])
            np.savez(path, users=rows.users, items=rows.items, values=rows.values)

        return self._get_or_create(name, ".npz", write)

    def get_event_sets(self) -> dict[str, str]:
        """Arrays for the races of lists, by name. With no real set, a shape stands in."""

        def write_arrays(directory: Path) -> str:
            parts = [
                pd.read_csv(directory / f"{name}.csv", dtype=str) for name in ("train", "test")
            ]
            users, items = (pd.factorize(pd.concat(parts).iloc[:, column])[0] for column in (0, 1))
            is_test = np.arange(len(users)) >= len(parts[0])
            path = self.directory / f"{directory.name}.npz"
            with write_atomically(path) as temporary_path:
                np.savez(
                    temporary_path,
                    users=users,
                    items=items,
                    values=np.ones(len(users), "f4"),
                    is_test=is_test,
                )
            return str(path)

        return {path.name: write_arrays(path) for path in self.events} or {
            self.get_label("synthetic-1m"): self.get_arrays("synthetic-1m")
        }

    def get_variant(self, name: str, kind: str) -> str:
        """With "colons", "text" or "long" ids; "shuffled"; a "tenth"; 1% "new", the rest "old"."""

        def write(path: Path) -> None:
            frame = pd.read_csv(self.get_csv(name))
            if kind in ("text", "long"):
                for column in ("userId", "movieId"):
                    codes, ids = pd.factorize(frame[column])
                    spelled = [
                        f"{column[0]}{raw_id}"
                        if kind == "text"
                        else md5(b"%d" % raw_id).hexdigest()
                        for raw_id in ids
                    ]
                    frame[column] = pd.Categorical.from_codes(codes, spelled)
            elif kind == "shuffled":
                frame = frame.sample(frac=1, random_state=0)
            elif kind in ("old", "new"):
                frame = frame[(frame.index % 100 == 0) == (kind == "new")]
            elif kind == "tenth":
                frame = frame.head(len(frame) // 10)
            _write_csv(frame, path)
            if kind == "colons":
                path.write_bytes(path.read_bytes().split(b"\n", 1)[1].replace(b",", b"::"))

        return self._get_or_create(name, f".{kind}.txt", write)

    def _make_frame(self, name: str) -> pd.DataFrame:
        if name not in self.real:
            return make_ratings(
                SHAPES[name] if self.scale == 1 else SHAPES[name].scale_by(self.scale)
            )
        rows = read_ratings(self.real[name])
        columns = {"userId": rows.users + 1, "movieId": rows.items + 1, "rating": rows.values}
        return pd.DataFrame(columns | {"timestamp": 10**9})

    def _get_or_create(self, name: str, suffix: str, write: Callable[[Path], object]) -> str:
        source = self.real.get(name)
        version = (
            f"{crc32(f'{source}{source.stat().st_mtime_ns}'.encode()):x}" if source else self.scale
        )
        path = self.directory / f"{name}-{version}{suffix}"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                write(temporary_path)
        return str(path)


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    with path.open("wb") as file:
        file.write((",".join(frame.columns) + "\n").encode())
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), file, options)
