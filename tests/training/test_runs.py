import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import mf_torch
from mf_torch.evaluation.evaluator import ErrorMetrics, Evaluator
from mf_torch.runs.run_directory import create_unique_directory, lock_directory
from mf_torch.solvers.sgd import Sgd
from mf_torch.training import monitors
from tests.planted import (
    assert_same_weights,
    make_low_rank_ratings,
    read_curve,
    read_metrics,
    read_tensorboard_events,
    read_weights,
)

pytestmark = pytest.mark.usefixtures("working_directory")
TRAIN = ("train", "data.path=ratings.csv", "k=4")


def test_the_demo_is_labelled_synthetic_and_its_neighbours_share_a_genre(command):
    out = command("train")
    assert "synthetic" in command.err and "always guessing the mean" in out
    titles = [row["title"] for row in command.rows("similar", "Horror Night 3")]
    assert len(titles) == 10 and all(title.startswith("Horror Night") for title in titles)


def test_a_run_writes_its_directory_and_suggests_valid_commands(command):
    out = command(*TRAIN, "epochs=3")
    (run,) = Path("outputs").iterdir()
    scores = read_metrics(run)
    assert (scores["status"], scores["epochs"], scores["valid_rmse"]) == ("ok", 3, None)
    assert (scores["ratings"], scores["users"], scores["items"]) == (
        len(make_low_rank_ratings()),
        150,
        80,
    )
    for part in ("train", "test"):
        steps, values = zip(*read_curve(run, f"rmse/{part}"), strict=True)
        assert steps == (1, 2, 3) and values[-1] == pytest.approx(scores[f"{part}_rmse"])
    assert "custom_scalars__config__" in read_tensorboard_events(run).Tags()["tensors"]
    assert (run / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert yaml.safe_load((run / ".hydra/config.yaml").read_text())["k"] == 4
    suggested = [line.split()[1:] for line in out.splitlines() if line.startswith("  mf-torch")]
    assert len(suggested) == 3 and all(command.rows(*arguments) for arguments in suggested)


def test_the_projector_has_the_factors_and_one_line_a_title(command):
    pd.DataFrame({"item": [3], "title": ["Tab\there\nand there"]}).to_csv("titles.csv", index=False)
    command(*TRAIN, "data.items_path=titles.csv", "hydra.run.dir=run")
    labels = pd.read_csv("run/projector/items.tsv", sep="\t", dtype=str)
    assert len(labels) == 80 and "Tab here and there" in set(labels["title"])
    rows = [mf_torch.load("run").item_ids.to_pylist().index(item) for item in labels["item"]]
    factors = np.loadtxt("run/projector/factors.tsv", "f4")
    np.testing.assert_array_equal(factors, read_weights("run")["item_factors.weight"][rows])


def test_the_command_and_python_train_the_same_model(command):
    command(*TRAIN, "lambda=0.02", "split=temporal", "hydra.run.dir=run")
    assert_same_weights(
        "run", mf_torch.train(make_low_rank_ratings(), k=4, lambda_=0.02, split="temporal")
    )


@pytest.mark.parametrize("solver", ["sgd", "autograd"])
def test_a_diverging_run_reports_the_epoch_and_a_hint_and_saves_no_model(solver, command):
    error = command.fails(*TRAIN, f"solver={solver}", "gamma=50", "hydra.run.dir=run")
    assert "diverged in epoch 1" in error and "gamma=" in error
    assert read_metrics("run")["status"] == "diverged" and not Path("run/model").exists()
    command(*TRAIN, "hydra.run.dir=run")  # a diverged run may be overwritten
    assert len(read_curve("run", "rmse/test")) == 20


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e20])
def test_prediction_clipping_does_not_hide_divergence(value, monkeypatch):
    monkeypatch.setattr(
        Sgd, "run_epoch", lambda self, _: self.model.user_bias.weight.data[5].fill_(value)
    )
    with pytest.raises(mf_torch.UserError, match="diverged"):
        mf_torch.train(make_low_rank_ratings())


def test_patience_stops_training_and_keeps_the_best_epoch(monkeypatch):
    def run_epoch(self, epoch):
        self.model.mean.fill_(epoch + 1)

    def compute_errors(evaluator, factors):
        error = [1.0, 0.95, 0.96, 0.97, 0.5][int(factors.mean) - 1]
        return ErrorMetrics(error, error, 0)

    monkeypatch.setattr(Sgd, "run_epoch", run_epoch)
    monkeypatch.setattr(Evaluator, "compute_errors", compute_errors)
    model = mf_torch.train(make_low_rank_ratings(), patience=2)
    assert model.history["valid_rmse"].tolist() == [1.0, 0.95, 0.96, 0.97]
    assert (model.module.mean, model.metrics["best_epoch"], model.metrics["valid_rmse"]) == (
        2,
        2,
        0.95,
    )


def test_kfold_reports_the_folds_and_saves_a_model_of_all_the_ratings():
    model = mf_torch.train(make_low_rank_ratings(), k=4, split="kfold")
    assert_same_weights(model, mf_torch.train(make_low_rank_ratings(), k=4, split="none"))
    held_out = mf_torch.train(make_low_rank_ratings(), k=4, **{"split.test_fraction": 0.2}).metrics[
        "test_rmse"
    ]
    assert model.metrics["valid_rmse"] == pytest.approx(held_out, abs=0.03)
    assert model.metrics["valid_rmse"] == pytest.approx(model.history["valid_rmse"].iloc[-1])
    assert 0 < model.metrics["valid_rmse_std"] < 0.05 and model.metrics["test_rmse"] is None


def test_large_data_gets_curves_from_a_sample_and_metrics_from_all(monkeypatch):
    exact = mf_torch.train(make_low_rank_ratings(), k=4)
    monkeypatch.setattr(monitors, "_MAX_UNSAMPLED_RATINGS", 1000)
    monkeypatch.setattr(monitors, "_SAMPLE_SIZE", 1000)
    sampled = mf_torch.train(make_low_rank_ratings(), k=4)
    assert sampled.metrics["train_rmse"] == exact.metrics["train_rmse"]
    assert 0 < abs(sampled.history["train_rmse"].iloc[-1] - exact.metrics["train_rmse"]) < 0.03


def test_no_run_overwrites_another_or_a_users_files(command):
    command(*TRAIN, "epochs=1", "hydra.run.dir=run")
    before = read_weights("run")
    assert "finished run" in command.fails(*TRAIN, "hydra.run.dir=run")
    np.testing.assert_equal(read_weights("run"), before)
    for name in ["metrics.json", "projector", "sweep.json", "leaderboard.csv"]:
        Path(name).write_text("{}")
        for flags in ([], ["-m"]):
            assert f"already contains {name}" in command.fails(*TRAIN, *flags, "hydra.run.dir=.")
        Path(name).unlink()
    with lock_directory(Path("busy")):
        assert "Another run" in command.fails(*TRAIN, "hydra.run.dir=busy")
    assert [create_unique_directory(Path("second")).name for _ in range(3)] == [
        "second",
        "second-2",
        "second-3",
    ]


def test_an_uncreatable_output_directory_is_a_clear_error(command):
    assert "Cannot write" in command.fails(*TRAIN, "hydra.run.dir=ratings.csv/run")


@pytest.mark.parametrize(
    "name", ["my ratings (1), é [v2].csv", "a=b#c&d'e~.csv", "${x}.csv", "2024"]
)
@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_paths_need_no_quoting(name, flags, command):
    os.rename("ratings.csv", name)  # noqa: PTH104
    output_directory = "out, put (1)"
    directory_override = f"hydra.{'sweep' if flags else 'run'}.dir={output_directory}"
    command(
        "train",
        f"data.path={name}",
        *flags,
        "epochs=1",
        "data.columns.user=user",
        directory_override,
    )
    assert len(mf_torch.load(output_directory).user_ids) == 150


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gama=0.1", "Did you mean gamma?"),
        ("+lamda=0.1", "Did you mean lambda?"),
        ("path=x.csv", "Did you mean data.path?"),
        ("solver.block=2", "Did you mean solver.blocks?"),
        ("k=0", "k=0 is not allowed"),
        ("k=many", "k=many is not allowed"),
        ("k=100000", "4096"),
        ("gamma=nan", "gamma=nan"),
        ("lambda=-1", "lambda=-1"),
        ("split.test_fraction=2", "split.test_fraction=2"),
        ("split.n=2", "no use for split.n"),
        ("solver.init=zeros", "solver.init=zeros"),
        ("solver=sdg", "Choose from: als, autograd, bayes, ials, sgd, svd"),
        ("data=mine.csv", "data.path=FILE"),
        ("solver=bayes gamma=0.1", "solver=bayes has no use for gamma"),
        ("solver=svd epochs=3", "solver=svd has no use for epochs"),
        ("solver=svd patience=3", "solver=svd has no use for patience"),
        ("solver=als solver.blocks=3", "no use for solver.blocks"),
        ("solver=svd ranker=none device=cuda", "only on the CPU"),
        ("k=4,8", "add -m"),
        ("ranker.k=0", "ranker.k=0 is not allowed"),
        ("ranker=none ranker.k=8", "no use for ranker.k"),
        ("solver=ials ranker.k=8", "no use for ranker.k"),
        ("solver=ials metric=rmse", "no RMSE"),
        ("metric=ndcg patience=2", "does not affect"),
        ("-m metric=ndcg k=4,8", "which k does not affect"),
        ("-m ranker.k=4,8", "Add metric=ndcg"),
        ("data.kind=events solver=sgd", "Use solver=ials"),
        ("ratings.csv", "data.path=ratings.csv"),
        ("data.path=absent.csv", "absent.csv"),
        ("data.path=ratings.csv data.columns.user=Who", "Who"),
        ("data.test_path=ratings.csv", "data.path"),
        ("data.path=ratings.csv data.test_path=ratings.csv", "Nothing is left"),
        ("split=0.2", "split.test_fraction"),
        ("data=some/ratings.csv", "data.path=FILE"),
        ("solver=null", "solver takes a name"),
        ("~seed", "key=value"),
        ("data.path=", "has no value"),
        ("+solver.k=3", "Did you mean k?"),
        ("data.path=a data.test_path=b split.test_fraction=0.3", "leave split.test_fraction out"),
        ("-m k=range(8,4)", "has no values"),
        ("-m k=range(4,8,0)", "has no values"),
        ("resume=nowhere", "no run to resume"),
        ("-m kk=4,8", "Did you mean k?"),
        ("-m solver=svd gamma=0.1,0.2", "no use for gamma"),
    ],
)
def test_an_invalid_argument_is_reported_before_anything_is_written(arguments, cause, command):
    assert cause in command.fails("train", *arguments.split())
    assert not Path("outputs").exists()


def test_cuda_without_a_gpu_is_a_clear_error(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no GPU" in command.fails(*TRAIN, "device=cuda")


def test_a_model_that_cannot_fit_in_memory_is_refused(command, monkeypatch):
    monkeypatch.setattr("mf_torch.parallel.resources.get_free_memory", lambda: 10**6)
    assert "Lower k" in command.fails("train", "data.path=ratings.csv", "k=4000")
    assert not Path("outputs").exists()


def test_config_dir_adds_custom_configs(command):
    Path("custom/experiment").mkdir(parents=True)
    Path("custom/experiment/small.yaml").write_text("# @package _global_\nk: 3\nepochs: 2\n")
    command("train", "--config-dir", "custom", "experiment=small", "hydra.run.dir=run")
    assert (mf_torch.load("run").module.k, read_metrics("run")["epochs"]) == (3, 2)
    assert yaml.safe_load(command("train", "--cfg", "job", "experiment=funk"))["gamma"] == 0.001


def test_help_does_not_import_numpy():
    argv = [sys.executable, "-X", "importtime", "-m", "mf_torch", "train", "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "data.path" in result.stdout and "numpy" not in result.stderr


def test_input_summary_reports_columns_and_dropped_rows(command):
    rows = "a,x,5,200\na,x,2,100\na,y,0,100\nb,x,4,100\nb,y,1,100\nb,z,,100\n"
    Path("repeats.csv").write_text("User ID,item,rating,timestamp\n" + rows)
    command("train", "data.path=repeats.csv", "split=none", "hydra.run.dir=run")
    for fact in ["user = User ID", "4 ratings of 2 items by 2 users, from 0 to 5", "density 100%"]:
        assert fact in command.err
    assert "Left out 1: repeats" in command.err and "Left out 1: no rating" in command.err
    assert (
        read_weights("run")["mean"] == 2.5
        and json.dumps(read_metrics("run")["test_rmse"]) == "null"
    )


def test_data_too_small_to_split_suggests_split_none(command):
    Path("tiny.csv").write_text("user,item,rating\na,x,4\nb,y,4\n")
    assert "split=none" in command.fails("train", "data.path=tiny.csv")


def test_a_wide_scale_trains_with_the_defaults():
    ratings = [1, 200, 1, 650, 1, 400]
    frame = pd.DataFrame({"user": list("aabbcc"), "item": list("xyxyxy"), "rating": ratings})
    assert mf_torch.train(frame, split="none").metrics["train_rmse"] < np.std(ratings)


def test_a_tiny_rmse_is_not_printed_as_zero(command):
    make_low_rank_ratings().assign(rating=lambda frame: frame["rating"] * 1e-9).to_csv(
        "ratings.csv"
    )
    out = command(*TRAIN, "hydra.run.dir=run")
    assert f"Test RMSE  {read_metrics('run')['test_rmse']:.3e}" in out
    assert "e-09" in command("predict", 1, 2, "--run", "run")
