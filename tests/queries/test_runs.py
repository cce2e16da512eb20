import json
import os
import shlex
import subprocess
import sys

import pytest

from mf_torch import UserError
from mf_torch.runs.discovery import find_model, find_newest_run
from mf_torch.runs.records import RunRecord, SweepRecord


def write_file(path, text="", *, mtime=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (mtime, mtime))


def write_finished_run(run, *, mtime):
    write_file(run / "model/model.json", mtime=mtime)


def write_sweep(directory, *, finished=True, mtime=0):
    SweepRecord(cli_overrides=[], config_dir=None, directory=".", finished=finished).write(
        directory
    )
    os.utime(directory / "sweep.json", (mtime, mtime))


def write_job(directory, score, metric="rmse", data="x", status="ok"):
    RunRecord(settings={"split": {}}, data=data, swept_parameters={}).write(directory)
    metrics = {"status": status, "metric": metric, f"valid_{metric}": score}
    write_file(directory / "metrics.json", json.dumps(metrics))
    if status == "ok":
        write_finished_run(directory, mtime=9)


def test_newest_run_is_selected_by_finish_time_at_any_depth(tmp_path):
    write_finished_run(tmp_path / "z", mtime=1)
    write_finished_run(tmp_path / "a/deep/run", mtime=2)
    write_finished_run(tmp_path / "unfinished/.model.draft", mtime=3)
    write_file(tmp_path / "diverged/metrics.json", '{"status": "diverged"}', mtime=4)
    write_file(tmp_path / "damaged/sweep.json", "{", mtime=5)
    assert find_newest_run(tmp_path) == tmp_path / "a/deep/run"


def test_only_finished_sweeps_count_as_runs_and_their_jobs_do_not(tmp_path):
    write_finished_run(tmp_path / "run", mtime=2)
    write_job(tmp_path / "sweep/0", 0.9)
    write_sweep(tmp_path / "sweep", finished=False, mtime=3)
    assert find_newest_run(tmp_path) == tmp_path / "run"
    write_sweep(tmp_path / "sweep", mtime=3)
    assert find_newest_run(tmp_path) == tmp_path / "sweep"


@pytest.mark.parametrize(("metric", "best_job"), [("rmse", "+k=8"), ("ndcg", "k=2")])
def test_best_job_is_selected_from_job_metrics_not_the_leaderboard(tmp_path, metric, best_job):
    write_sweep(tmp_path)
    for name, score in [("+k=8", 0.7), ("k=4", 0.8), ("k=2", 0.9)]:
        write_job(tmp_path / name, score, metric)
    write_job(tmp_path / "k=0", None, status="failed")
    write_file(tmp_path / "leaderboard.csv", "status,valid_rmse,run\nok,0.1,k=4\n")
    assert find_model(tmp_path) == tmp_path / best_job / "model"


@pytest.mark.parametrize(
    ("jobs", "reason"),
    [
        ([(None,), (None,)], "no job has a validation score"),
        ([(None,)], "no job has a validation score"),
        ([(0.9,), (None,)], "same metric"),
        ([(0.9,), (0.2, "ndcg")], "same metric"),
        ([(0.8,), (0.9, "rmse", "other data")], "same ratings"),
    ],
)
def test_newest_sweep_without_a_best_job_does_not_fall_back(tmp_path, jobs, reason):
    write_finished_run(tmp_path / "older", mtime=1)
    write_sweep(tmp_path / "sweep", mtime=3)
    for index, job in enumerate(jobs):
        write_job(tmp_path / f"sweep/{index}", *job)
    with pytest.raises(UserError, match=f"{reason}.* mf_torch.load.*sweep/0..$"):
        find_model(find_newest_run(tmp_path))


@pytest.mark.parametrize(
    ("create_files", "message"),
    [
        (lambda directory: write_job(directory, None, status="diverged"), "its run diverged"),
        (write_sweep, "no job with status ok"),
        (
            lambda directory: write_file(directory / "sweep.json", '{"unrelated": 1}'),
            "not the directory of a run",
        ),
        (lambda directory: write_file(directory / "run.json", "{"), "Cannot read"),
    ],
)
def test_directory_without_a_model_reports_the_reason(tmp_path, create_files, message):
    create_files(tmp_path)
    with pytest.raises(UserError, match=message):
        find_model(tmp_path)
    with pytest.raises(UserError, match="mf-torch train"):
        find_newest_run(tmp_path)


def test_unfinished_run_error_has_a_shell_quoted_resume_command(tmp_path):
    directory = tmp_path / "it's (1)"
    RunRecord().write(directory)
    with pytest.raises(UserError) as error:
        find_model(directory)
    resume_command = str(error.value).partition("stopped: ")[2]
    assert shlex.split(resume_command) == ["mf-torch", "train", f"resume={directory}"]


def test_discovery_imports_no_heavy_dependency():
    script = "import sys, mf_torch.runs.discovery; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "matplotlib", "pydantic", "hydra", "filelock"} & set(loaded)
