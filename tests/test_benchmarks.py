"""Our side of the benchmarks, on tiny inputs and in this process, so that it cannot rot."""

import json
import math
import time
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import gpu, ours, plain_torch, races, report
from benchmarks.files import Files
from benchmarks.runner import US, ReportRow, Runner
from benchmarks.worker import MARK
from mf_torch.cli.main import main

GROUPS = benchmarks.GROUPS | benchmarks.GPU_GROUPS
WORKERS = {"benchmarks.ours": ours, "benchmarks.plain_torch": plain_torch}
STOPWATCH = {"wall": 12.5, "memory": 34.5}  # stand-ins for what only a subprocess has


@pytest.fixture(autouse=True)
def _short_races(monkeypatch):
    race = races._compare_time_to_accuracy

    def short(bench, solver, shape, peer, ours):
        race(
            bench,
            solver,
            shape,
            peer,
            ours._replace(settings=ours.settings[:2], epochs=[2, 4], probes=[2]),
        )

    monkeypatch.setattr(races, "_compare_time_to_accuracy", short)


class InProcess(Runner):
    def _execute(self, command, env, directory):
        figures = dict(STOPWATCH)
        with chdir(directory):
            if worker := WORKERS.get(command[-3]):
                figures |= getattr(worker, command[-2])(**json.loads(command[-1]))
            elif "mf_torch" in command and not command[-1].startswith("--"):
                main(command[3:])
        return MARK + json.dumps(figures)


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_runs_and_gives_plausible_figures(group, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "DEVICE", "cpu")
    monkeypatch.setattr(gpu, "_BATCH_SIZES", [100, 400])
    bench = InProcess(Files(tmp_path, 0.0001, {}), None, threads=2, repeats=1)
    start_time = time.perf_counter()
    GROUPS[group](bench)
    elapsed_seconds = time.perf_counter() - start_time
    bounds = {
        "RMSE": (0.5, 2),  # of ratings from 1 to 5
        "NDCG": (0, 1),
        "s": (0, elapsed_seconds),
        "ms": (0, 1000 * elapsed_seconds),
        "GB": (-1e-9, STOPWATCH["memory"]),  # added memory is 0 if this process has peaked before
    }
    stand_ins = {"s": STOPWATCH["wall"], "GB": STOPWATCH["memory"]}
    assert bench.rows
    for row in bench.rows:
        (figure,) = row.ours
        low, high = bounds.get(row.unit, (0, math.inf))
        assert figure == stand_ins.get(row.unit) or low < figure < high, row
        # A stand-in under another unit means that the row reports the wrong figure.
        assert (figure in STOPWATCH.values()) == (figure == stand_ins.get(row.unit)), row


def test_a_race_finds_the_fewest_epochs_of_any_setting():
    class Curves:
        files = Files(Path(), 1, {})

        def create_own_trial(self, _function, data, epochs, rate, floor):
            return lambda: {"rmse": floor + rate**epochs}

    settings = [
        {"rate": 0.8, "floor": 0.8},
        {"rate": 0.5, "floor": 0.85},
        {"rate": 0.1, "floor": 1},
    ]
    with mock.patch.object(Files, "get_arrays"):
        search = races._EpochSearch(Curves(), "", races.Contender(US, "", settings))
    fastest = search.find_fastest(0.87)
    assert (fastest["setting"], fastest["epochs"]) == (settings[1], 6)


def test_a_process_is_measured_apart_from_this_one_and_may_not_fail(tmp_path):
    bench = Runner(Files(tmp_path, 1, {}), None, threads=3, repeats=1)
    report_threads = f"""print('{MARK}{{"threads": %s}}' % os.environ['OMP_NUM_THREADS'])"""
    figures = bench.create_python_trial("-c", f"import os; held = b'x' * 10**8; {report_threads}")()
    assert figures.keys() == {"threads", "wall", "memory"}
    assert figures["threads"] == 3 and 0.1 < figures["memory"] < 0.15
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        bench.create_python_trial("-c", "1 / 0")()


def test_the_advantage_is_ours_above_one_whichever_way_the_unit_runs():
    rows = [
        ReportRow("a", "s", [1, 2, 9], "them", [6]),
        ReportRow("b", "M updates/s", [2], "them", [8]),
    ]
    assert report.format_table(rows).splitlines()[2:] == [
        "| a | s | 2 (1–9) | them | 6 | 3.00× |",
        "| b | M updates/s | 2 | them | 8 | 0.25× |",
    ]


def test_the_command_takes_a_file_and_writes_a_table_and_a_plot(working_directory, monkeypatch):
    monkeypatch.setattr(
        "sys.argv", ["benchmarks", "--quick", "--only", "cmfrec", "--ratings", "ratings.csv"]
    )
    monkeypatch.setattr(benchmarks, "Runner", InProcess)
    benchmarks.main()
    assert "| als to" in Path("outputs/benchmarks/results.md").read_text()
    assert Path("outputs/benchmarks/rmse_against_seconds.png").exists()
