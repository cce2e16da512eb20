import json
import shlex
import shutil
import signal
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import mf_torch
from mf_torch.solvers.sgd import Sgd
from mf_torch.training import job
from tests.planted import (
    assert_same_weights,
    make_low_rank_ratings,
    read_metrics,
    read_tensorboard_events,
)

pytestmark = pytest.mark.usefixtures("working_directory")
SWEEP = ("train", "-m", "data.path=ratings.csv", "hydra.sweep.dir=sweep")


def read_leaderboard(directory="sweep"):
    return pd.read_csv(Path(directory, "leaderboard.csv"))


def read_sweep_files():
    return {path: path.read_bytes() for path in Path("sweep").rglob("*") if path.is_file()}


def read_hyperparameter_names(run):
    content = read_tensorboard_events(run).PluginTagToContent("hparams")[
        "_hparams_/session_start_info"
    ]
    return set(parse_session_start_info_plugin_data(content).hparams)


def test_a_diverged_job_is_marked_and_last_and_queries_use_the_best_trial(command):
    out = command(*SWEEP, "gamma=0.01,50,0.02", "k=4")
    assert read_leaderboard()[["gamma", "status"]].to_numpy().tolist() == [
        [0.02, "ok"],
        [0.01, "ok"],
        [50, "diverged"],
    ]
    assert read_leaderboard()["valid_rmse"][0] == pytest.approx(
        read_metrics("sweep/gamma=0.02")["valid_rmse"]
    )
    assert read_leaderboard()["run"][0] == "gamma=0.02" and Path("sweep/sweep.png").exists()
    assert command("similar", 1, "--run", "sweep") == command(
        "similar", 1, "--run", "sweep/gamma=0.02"
    )

    retrain = next(line for line in out.splitlines() if line.startswith("  mf-torch train"))
    command(*shlex.split(retrain)[1:], "hydra.run.dir=final")
    assert_same_weights(
        "final", mf_torch.train(make_low_rank_ratings(), gamma=0.02, k=4, split="none")
    )


def test_a_failed_job_does_not_stop_the_others(command):
    command(
        "train",
        "-m",
        "data.path=absent.csv,ratings.csv",
        "k=0,2",
        "epochs=1",
        "hydra.sweep.dir=sweep",
    )
    assert read_leaderboard()["status"].tolist() == ["ok", "failed", "failed", "failed"]
    assert "absent.csv" in command.err and "k=0 is not allowed" in command.err


def test_a_sweep_with_no_successful_job_fails(command):
    with pytest.raises(SystemExit, match="1"):
        command(*SWEEP, "gamma=50,60")
    assert read_leaderboard()["status"].tolist() == ["diverged"] * 2


def test_a_sweep_over_solvers_is_two_runs_with_every_column(command):
    out = command(*SWEEP, "solver=sgd,svd", "gamma=0.04", "solver.blocks=2", "k=4")
    assert "solver=svd has no use for gamma" in command.err and "solver.blocks=2" in out
    runs = sorted(path.parent for path in Path("sweep").rglob("events.out.tfevents.*"))
    assert [run.name for run in runs] == ["solver=sgd", "solver=svd"]
    for run in runs:
        assert {"solver", "k"} <= read_hyperparameter_names(run)
        assert {"final/valid_rmse", "final/test_rmse"} <= set(
            read_tensorboard_events(run).Tags()["scalars"]
        )


def test_models_that_only_rank_are_chosen_by_ndcg(command):
    command("train", "-m", "solver=ials", "k=1,8", "hydra.sweep.dir=sweep")
    assert (
        read_leaderboard()["k"].tolist() == [8, 1]
        and read_leaderboard()["valid_ndcg"].is_monotonic_decreasing
    )


def test_the_test_set_affects_neither_the_best_trial_nor_the_stopping_epoch(command):
    frame = make_low_rank_ratings(density=0.25)
    frame[frame.index % 5 > 0].to_csv("ratings.csv", index=False)
    test = frame[::5]
    other = pd.concat(
        [test.assign(rating=9 - 2 * test["rating"]), test.assign(user=test["user"] + 500)]
    )
    for name, ratings in [("first", test), ("second", other)]:
        ratings.to_csv("test.csv", index=False)
        overfitting = [
            "solver.factor_prior=0",
            "solver.schedule=constant",
            "epochs=80",
            "patience=2",
        ]
        out = command(
            *SWEEP[:3],
            "data.test_path=test.csv",
            "lambda=0,0.01,0.3",
            *overfitting,
            f"hydra.sweep.dir={name}",
        )
    selection_columns = ["lambda", "valid_rmse", "best_epoch"]
    pd.testing.assert_frame_equal(
        read_leaderboard("first")[selection_columns], read_leaderboard("second")[selection_columns]
    )
    assert not read_leaderboard("first")["test_rmse"].equals(
        read_leaderboard("second")["test_rmse"]
    )
    assert f"stop_at={read_leaderboard('first')['best_epoch'][0]}" in out


def test_a_stopped_sweep_keeps_its_leaderboard_and_resumes_the_remaining_jobs(command, monkeypatch):
    Path("outputs").symlink_to(".")
    trained = []
    run_epoch = Sgd.run_epoch

    def record_and_interrupt(self, epoch):
        trained.append((self.options.k, epoch))
        if trained[-1] == (3, 0):
            signal.raise_signal(signal.SIGINT)
        run_epoch(self, epoch)

    monkeypatch.setattr(Sgd, "run_epoch", record_and_interrupt)
    assert "resume=sweep" in command.fails(*SWEEP, "k=2,3,4", "epochs=2")
    assert read_leaderboard()["k"].tolist() == [2]
    assert "no finished run" in command.fails("similar", 1)
    Path("elsewhere").mkdir()
    with chdir("elsewhere"):
        command("train", "resume=../sweep")
    command(*SWEEP, "k=2,3,4,5", "epochs=2")
    assert trained == [(k, epoch) for k in (2, 3, 4, 5) for epoch in (0, 1)]
    assert sorted(read_leaderboard()["k"]) == [2, 3, 4, 5]


def test_the_directory_of_another_sweep_is_rejected_and_unchanged(command):
    command(*SWEEP, "k=2,3", "epochs=1")
    before = read_sweep_files()
    assert "epochs=1" in command.fails(*SWEEP, "k=2,3", "epochs=2")
    assert "a sweep over k" in command.fails(*SWEEP, "lambda=0.1,0.2", "epochs=1")
    assert "holds a sweep" in command.fails("train", "hydra.run.dir=sweep")
    make_low_rank_ratings(seed=1).to_csv("ratings.csv", index=False)
    assert "other data" in command.fails(*SWEEP, "k=2,3", "epochs=1")
    assert read_sweep_files() == before


def test_jobs_share_the_data_until_the_file_changes(command, monkeypatch):
    loads = []
    load = job.load_inputs
    run_epoch = Sgd.run_epoch

    def modify_data_file(self, epoch):
        if self.options.k == 3:
            make_low_rank_ratings(users=99).to_csv("ratings.csv", index=False)
        run_epoch(self, epoch)

    monkeypatch.setattr(job, "load_inputs", lambda *args: loads.append(1) or load(*args))
    monkeypatch.setattr(Sgd, "run_epoch", modify_data_file)
    out = command(*SWEEP, "k=2,3,4,5", "epochs=1")
    assert [read_metrics(f"sweep/k={k}")["users"] for k in (2, 3, 4, 5)] == [150, 150, 99, 99]
    assert len(loads) == 2 and "No winner" in out


def test_optuna_searches_a_range_and_continues_after_a_diverged_job(command):
    search = [
        "search=optuna",
        "hydra.sweeper.n_trials=5",
        "gamma=tag(log,interval(0.01,99))",
        "k=4",
    ]
    command(*SWEEP, *search)
    assert len(read_leaderboard()) == 5 and set(read_leaderboard()["status"]) == {"ok", "diverged"}
    assert read_leaderboard()["gamma"].between(0.01, 99).all()


@pytest.mark.parametrize(
    "swept",
    [
        "split.seed=0,1",
        "solver=ials,sgd solver.group_size=2",
        "experiment=pca,funk solver.group_size=2",
        "split=kfold split.n=2,3",
    ],
)
def test_incomparable_jobs_have_no_best_trial(swept, command):
    assert "No winner" in command(*SWEEP, *swept.split(), "k=2")
    assert read_leaderboard()["status"].tolist() == ["ok", "ok"]
    with pytest.raises(mf_torch.UserError, match="no winner"):
        mf_torch.load("sweep")
    advice = shlex.split(command.fails("similar", 1, "--run", "sweep").partition("as in")[2])
    assert command.rows("similar", 1, *advice)


@pytest.mark.parametrize("search", [[], ["search=optuna", "hydra.sweeper.n_trials=2"]])
def test_jobs_with_no_score_have_no_best_trial(search, command, monkeypatch):
    monkeypatch.setattr("mf_torch.evaluation.evaluation_set.EvaluationSet.relevance_threshold", 99)
    command("train", "data.path=ratings.csv", "epochs=1")
    out = command("train", "-m", "data.path=ratings.csv", "solver=ials", "k=2,3", *search)
    assert "No winner: no job has a validation score" in out and "retrain" not in out
    assert not list(Path("outputs").rglob("optimization_results.yaml"))
    assert "no job has a validation score" in command.fails("similar", 1)


def test_an_interval_of_an_integer_key_gives_integers(command):
    intervals = ["k=interval(4,16)", "epochs=tag(log,interval(1,3))", "lambda=interval(0,1)"]
    command(*SWEEP, "search=optuna", "hydra.sweeper.n_trials=3", *intervals)
    assert read_leaderboard()["status"].tolist() == ["ok"] * 3
    assert read_leaderboard()[["k", "epochs", "lambda"]].dtypes.tolist() == [int, int, float]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search=optuna k=2,3 hydra.sweeper.direction=maximize", "direction out"),
        ("search=optuna k=2,3 hydra.sweeper.direction=[minimize,minimize]", "direction out"),
        ("search=optuna k=2,3 hydra.sweeper.n_trials=0", "1 or more"),
        ("search=optuna k=interval(16,4)", "lower end first"),
        ("search=optuna lambda=tag(log,interval(0,1))", "above 0"),
        ("k=interval(4,16)", "search=optuna"),
        ("launcher=slurm device=cuda solver=svd ranker=none k=2,3", "only on the CPU"),
    ],
)
def test_an_invalid_search_is_rejected_before_any_job(arguments, message, command):
    (line,) = command.fails(*SWEEP, *arguments.split()).splitlines()
    assert message in line and not Path("sweep").exists()


def test_a_crash_in_a_job_keeps_its_traceback_and_fails_a_test(command, monkeypatch):
    run_epoch = Sgd.run_epoch

    def crash_if_k_is_3(self, epoch):
        return self.no_such_thing if self.options.k == 3 else run_epoch(self, epoch)

    monkeypatch.setattr(Sgd, "run_epoch", crash_if_k_is_3)
    with pytest.raises(AssertionError, match="k=3 crashed"):
        command(*SWEEP, "k=2,3", "epochs=1")
    assert read_leaderboard()["status"].tolist() == ["ok", "failed"]
    assert (
        "in crash_if_k_is_3" in command.err
        and "in crash_if_k_is_3" in Path("sweep/k=3/traceback.txt").read_text()
    )


def test_a_job_that_runs_out_of_memory_is_no_crash(command, monkeypatch):
    monkeypatch.setattr(Sgd, "run_epoch", lambda *_: bytearray(2**60))
    with pytest.raises(SystemExit, match="1"):
        command(*SWEEP, "k=2,3")
    assert read_metrics("sweep/k=2")["error"].startswith("Out of memory")


def test_the_retrain_command_can_be_pasted_wherever_the_sweep_was_resumed(command):
    make_low_rank_ratings().rename(columns={"user": "who, exactly"}).to_csv(
        "my ratings, v2.csv", index=False
    )
    cli_overrides = ["data.path=my ratings, v2.csv", "data.columns.user='who, exactly'", "epochs=1"]
    cli_overrides += [
        "data.missing=[98,99],[97,99]",
        "solver.max_error=null",
        "hydra.sweep.dir=a ${b}",
    ]
    Path("a ${b}").mkdir()
    command("train", "-m", *cli_overrides)
    Path("elsewhere").mkdir()
    with chdir("elsewhere"):
        out = command("train", "resume=../a ${b}")
        retrain = next(line for line in out.splitlines() if line.startswith("  mf-torch train"))
        command(*shlex.split(retrain)[1:], "hydra.run.dir=final")
    final, best_trial = (
        mf_torch.load(directory).settings for directory in ("elsewhere/final", "a ${b}")
    )
    assert (final["data"], final["solver"]) == (best_trial["data"], best_trial["solver"])


@pytest.mark.parametrize(
    ("arguments", "scores"),
    [
        ("epochs=1", "valid_rmse test_rmse"),
        ("epochs=1 split=kfold split.n=2", "valid_rmse valid_rmse_std test_rmse"),
        ("solver=ials", "valid_rmse valid_ndcg test_rmse test_ndcg"),
    ],
)
def test_the_leaderboard_adds_the_chosen_metric_to_the_documented_columns(
    arguments, scores, command
):
    command(*SWEEP, "k=2,3", *arguments.split())
    assert list(read_leaderboard()) == [
        "k",
        "status",
        *scores.split(),
        "best_epoch",
        "fit_seconds",
        "run",
    ]


def write_version_2_sweep(*overrides):
    """Write the sweep.json of a version 2 sweep that has run no job, and return its argv."""
    cli_overrides = [*SWEEP[2:], "epochs=2", *overrides]
    record = {
        "version": 2,
        "resumes": True,
        "typed": cli_overrides,
        "config_dir": None,
        "directory": ".",
    }
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json.dumps(record | {"finished": False}))
    return ["train", "-m", *cli_overrides]


@pytest.mark.parametrize(
    ("overrides", "job_name"),
    [
        ("experiment=topn k=2,3", "k=2"),
        ("experiment=topn,funk k=2 solver.group_size=2", "experiment=topn"),
        ("experiment=glob(t*) k=2", "experiment=topn"),
    ],
)
def test_a_version_2_sweep_resumes_with_topn_as_ials(overrides, job_name, command):
    original_command = write_version_2_sweep(*overrides.split())
    expected = mf_torch.train(make_low_rank_ratings(), solver="ials", k=2, epochs=2, validate=True)
    command("train", "resume=sweep")
    assert set(read_leaderboard()["status"]) == {"ok"}
    assert_same_weights(f"sweep/{job_name}", expected)

    shutil.rmtree(f"sweep/{job_name}")
    command(*original_command)  # now from the migrated sweep.json
    assert command.err.count("done before") == len(read_leaderboard()) - 1
    assert_same_weights(f"sweep/{job_name}", expected)


def test_the_retrain_command_of_a_version_2_sweep_replaces_topn(command):
    write_version_2_sweep("experiment=topn", "k=2,3")
    output = command("train", "resume=sweep")
    assert "solver=ials" in output and "topn" not in output


@pytest.mark.parametrize(
    "overrides", ["experiment=topn", "-m experiment=topn k=2,3", "-m experiment=funk,topn"]
)
def test_a_new_command_with_topn_is_told_to_use_ials(overrides, command):
    assert "use solver=ials" in command.fails("train", *overrides.split())


def test_a_python_call_with_topn_is_told_to_use_ials():
    with pytest.raises(mf_torch.UserError, match='use solver="ials"'):
        mf_torch.train(make_low_rank_ratings(), experiment="topn")
