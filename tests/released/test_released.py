"""Released models give the same query results, and released runs resume to the same metrics."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import mf_torch
from mf_torch.runs.records import RunRecord, SweepRecord
from mf_torch.training.validation import find_solver, list_solver_keys
from tests.planted import read_metrics

RELEASED = Path(__file__).parent
EXPECTED_RESULTS = json.loads((RELEASED / "answers.json").read_text())
EXPECTED_METRICS = json.loads((RELEASED / "reached.json").read_text())
SWEEPS = ["stopped/sweep", "stopped/topn-sweep"]


@pytest.fixture
def stopped_runs(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "stopped", tmp_path / "stopped")
    shutil.copy(RELEASED / "ratings.csv", tmp_path)
    monkeypatch.chdir(tmp_path)


def read_sweep_command(sweep):
    return ["train", "-m", *json.loads(Path(sweep, "sweep.json").read_text())["typed"]]


def assert_expected_metrics(directory):
    expected = {
        run: scores
        for run, scores in EXPECTED_METRICS.items()
        if Path(run).is_relative_to(directory)
    }
    assert expected
    for run, scores in expected.items():
        assert {key: read_metrics(run)[key] for key in scores} == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("directory", EXPECTED_RESULTS)
def test_a_released_model_gives_the_same_results(directory):
    model = mf_torch.load(RELEASED / directory)
    expected = EXPECTED_RESULTS[directory]
    results = {
        "similar": model.similar("i3", n=3),
        "recommend": model.recommend("u4", n=3),
        "newcomer": model.recommend(ratings={"i1": 5, "i2": 1, "i5": 4}, n=3),
    }
    for name, actual in results.items():
        assert actual["item"].tolist() == expected[name]["item"]
        assert actual["score"].tolist() == pytest.approx(expected[name]["score"], abs=1e-4)
    assert model.predicts_ratings == ("predict" in expected)
    if model.predicts_ratings:
        predicted = model.predict(["u1", "u7", "u20"], ["i2", "i11", "i0"])
        assert list(predicted) == pytest.approx(expected["predict"], abs=1e-4)


@pytest.mark.parametrize("name", ["sgd", "als", "bayes", "patience", "ranker"])
def test_a_stopped_run_reaches_the_same_scores(name, stopped_runs, command):
    command("train", f"resume=stopped/{name}")
    assert "Epoch 1/" not in command.err and "Note:" not in command.err
    assert_expected_metrics(f"stopped/{name}")


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("by_resume", [True, False])
def test_a_stopped_sweep_keeps_its_defaults_for_every_job(sweep, by_resume, stopped_runs, command):
    out = command(*(["train", f"resume={sweep}"] if by_resume else read_sweep_command(sweep)))
    assert_expected_metrics(sweep)
    assert "The winner by" in out and command.err.count("done before") == 1
    command(*read_sweep_command(sweep))  # now with jobs of both versions
    assert command.err.count("done before") == 3


@pytest.mark.parametrize(
    ("record_type", "name"), [(RunRecord, "stopped/sgd"), (SweepRecord, "stopped/topn-sweep")]
)
def test_reading_an_old_record_returns_a_current_one(record_type, name, tmp_path):
    record = record_type.read(RELEASED / name)
    assert record.version == record_type.VERSION
    record.write(tmp_path)
    assert record_type.read(tmp_path) == record


@pytest.mark.parametrize("solver", ["sgd", "autograd", "als", "bayes", "svd"])
def test_a_migrated_run_has_the_added_options_that_its_solver_accepts(solver, tmp_path):
    settings = mf_torch.load(RELEASED / "models" / solver).settings
    (tmp_path / RunRecord.FILE).write_text(json.dumps({"settings": settings}))
    migrated = RunRecord.read(tmp_path).settings["solver"]
    accepted_keys = list_solver_keys(find_solver(migrated["_target_"]))
    added = {"clip_strays": False, "loss": "mse", "max_error": None}
    expected = {name: value for name, value in added.items() if f"solver.{name}" in accepted_keys}
    assert migrated == settings["solver"] | expected


def test_a_resumed_topn_sweep_uses_the_released_svd_settings(stopped_runs, command):
    command("train", "resume=stopped/topn-sweep")
    unstarted = mf_torch.load("stopped/topn-sweep/solver.item_power=1").settings
    solver = unstarted["solver"]
    assert (unstarted["k"], solver["fill"], solver["_target_"][-4:]) == (16, "zero", ".Svd")


def test_the_retrain_command_keeps_the_pinned_defaults_of_the_best_trial(stopped_runs, command):
    out = command("train", "resume=stopped/sweep")
    retrain = next(line for line in out.splitlines() if line.startswith("  mf-torch train"))
    command(*shlex.split(retrain)[1:], "hydra.run.dir=final")
    final, best = (mf_torch.load(directory).settings for directory in ("final", "stopped/sweep"))
    assert final["k"] == best["k"] and not final["data"]["detect_strays"]
    assert (final["solver"]["clip_strays"], final["solver"]["max_error"]) == (False, None)


def test_resume_rejects_an_override_of_a_pinned_default(stopped_runs, command):
    error = command.fails("train", "resume=stopped/sweep", "solver.clip_strays=true")
    assert "was trained with solver.clip_strays=false" in error


@pytest.mark.parametrize("directory", ["stopped/sgd", "stopped/sweep"])
def test_resume_rejects_changed_data_with_the_reason(directory, stopped_runs, command):
    pd.read_csv("ratings.csv")[1:].to_csv("ratings.csv", index=False)
    error = command.fails("train", f"resume={directory}")
    assert "data has changed, or this version of mf-torch reads the file differently" in error


@pytest.mark.parametrize("record", ["stopped/sgd/run.json", "stopped/sweep/sweep.json"])
def test_resume_of_a_newer_record_version_requires_an_upgrade(record, stopped_runs, command):
    file = Path(record)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    assert "Upgrade" in command.fails("train", f"resume={file.parent}")
