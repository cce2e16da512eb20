"""Runs contenders in turn, each in a fresh process, and keeps their figures."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.files import Files
from benchmarks.worker import MARK, Figures

Trial = Callable[[], Figures]

US = "mf-torch"

_SECONDS_FOR_ONE_RUN = 40  # a longer one averages out the drift by itself


@dataclass(frozen=True)
class ReportRow:
    """One line of the report: our figures, and those that they are set against."""

    work: str
    unit: str
    ours: list[float]
    rival: str = ""
    baseline_results: list[float] = field(default_factory=list)


@dataclass
class Runner:
    files: Files
    peers_python: Path | None
    threads: int
    repeats: int
    rows: list[ReportRow] = field(default_factory=list)
    curves: list[dict[str, Any]] = field(default_factory=list)  # for the plot

    def create_own_trial(
        self, function: str, *, env: Mapping[str, str] = {}, ranks: int = 1, **arguments: Any
    ) -> Trial:
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = ["-m", *torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
        return self.create_python_trial(
            *launcher, *_build_worker_call("ours", function, arguments), env=env
        )

    def create_worker_trial(self, module: str, function: str, **arguments: Any) -> Trial:
        return self.create_python_trial(*_build_worker_call(module, function, arguments))

    def create_peer_trial(self, function: str, **arguments: Any) -> Trial | None:
        call = [str(self.peers_python), *_build_worker_call("peers", function, arguments)]
        return (lambda: self._run(call, {})) if self.peers_python else None

    def create_command_trial(self, *arguments: str, env: Mapping[str, str] = {}) -> Trial:
        return self.create_python_trial("-m", "mf_torch", *arguments, env=env)

    def create_python_trial(self, *arguments: str, env: Mapping[str, str] = {}) -> Trial:
        return lambda: self._run([sys.executable, *arguments], env)

    def run_interleaved(self, trials: Mapping[str, Trial | None]) -> dict[str, pd.DataFrame]:
        """Run each trial in turn, several times over, so that a drift in speed touches all."""
        figures: dict[str, list[Figures]] = {name: [] for name, trial in trials.items() if trial}
        for _ in range(self.repeats):
            for name, results in figures.items():
                if not results or results[0]["wall"] <= _SECONDS_FOR_ONE_RUN:
                    results.append(trials[name]())
        return {name: pd.DataFrame(results) for name, results in figures.items()}

    def report(
        self,
        work: str,
        unit: str,
        figure: str,
        results: Mapping[str, pd.DataFrame],
        *,
        ours: str = US,
        rival: str = "",
    ) -> None:
        work = re.sub(r"synthetic-\w+", lambda shape: self.files.get_label(shape[0]), work)
        baseline_results = results[rival][figure].tolist() if rival in results else []
        self.rows.append(
            ReportRow(
                work,
                unit,
                results[ours][figure].tolist(),
                rival if baseline_results else "",
                baseline_results,
            )
        )
        print(self.rows[-1], file=sys.stderr)

    def _run(self, command: list[str], env: Mapping[str, str]) -> Figures:
        """Return the figures that a command printed, and its winner's RMSE if it was a sweep."""
        figures = {}
        with tempfile.TemporaryDirectory() as directory:
            output = self._execute(command, env, Path(directory))
            for metrics in Path(directory).glob("outputs/*/metrics.json"):
                stored = json.loads(metrics.read_bytes())
                figures |= {name: stored.get(name) for name in ("fit_seconds", "ranker_seconds")}
            for board in Path(directory).glob("outputs/*/leaderboard.csv"):
                figures["rmse"] = pd.read_csv(board)["valid_rmse"][0]
        for line in output.splitlines():
            figures |= json.loads(line.removeprefix(MARK)) if line.startswith(MARK) else {}
        return figures

    def _execute(self, command: list[str], env: Mapping[str, str], directory: Path) -> str:
        """Return the end of a process's output, then its wall time and its peak memory in GB."""
        names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
        search_path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        limits = dict.fromkeys(names, str(self.threads))
        limits |= {"PYTHONPATH": os.pathsep.join(search_path), "GLOO_SOCKET_IFNAME": "lo"}
        with (directory / "log").open("w+b") as log:
            watched = [sys.executable, "-m", "benchmarks.stopwatch", *command]
            environment = {**os.environ, **limits, **env}
            status = subprocess.call(
                watched, cwd=directory, env=environment, stdout=log, stderr=log
            )
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2**16))
            output = log.read().decode(errors="replace")
        if status:
            raise RuntimeError(f"{' '.join(command)} failed:\n{output}")
        return output


def _build_worker_call(module: str, function: str, arguments: Mapping[str, Any]) -> list[str]:
    """Return what to give Python, for it to run a worker's function."""
    return ["-m", f"benchmarks.{module}", function, json.dumps(arguments)]
