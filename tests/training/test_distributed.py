import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mf_torch
from tests.planted import (
    index_by_pair,
    make_clicks,
    make_low_rank_ratings,
    make_ratings_with_attributes,
    read_curve,
)

pytestmark = pytest.mark.usefixtures("working_directory")
TRAIN = ("train", "data.path=ratings.csv", "k=20")


def run_torchrun(ranks, *arguments, fails=False, module="mf_torch"):
    options = [
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
        f"--nproc-per-node={ranks}",
    ]
    argv = [sys.executable, "-m", "torch.distributed.run", *options, "-m", module, *arguments]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=200)
    assert bool(result.returncode) == fails, result.stderr
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_model(single_process_run, run):
    """The ranks add up iALS's sums in another order, and each appends its own unrated users."""
    first, second = (mf_torch.load(directory) for directory in (single_process_run, run))
    order = second.user_index.find(first.user_ids)
    assert first.item_ids == second.item_ids and sorted(order) == [*range(len(second.user_ids))]
    if first.predicts_ratings:
        np.testing.assert_equal(
            first.factors.copy_table("user"), second.factors.copy_table("user")[order]
        )
        np.testing.assert_equal(first.factors.copy_table("item"), second.factors.copy_table("item"))
    expected_factors = first.list_factors
    actual_factors = second.list_factors
    np.testing.assert_allclose(
        expected_factors.users @ expected_factors.items.T,
        actual_factors.users[order] @ actual_factors.items.T,
        atol=2e-3,
    )
    parts = [
        [index_by_pair(part, m.user_ids, m.item_ids) for part in m.rated] for m in (first, second)
    ]
    assert parts[0] == parts[1] and first.fingerprints == second.fingerprints
    for key, value in first.metrics.items():
        if not key.endswith("seconds"):
            assert second.metrics[key] == pytest.approx(value, abs=2e-3), key


def write_parts(frame, count):
    Path("parts").mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), count)):
        frame.iloc[rows].to_csv(f"parts/{number}.csv", index=False)


def test_ranks_that_share_one_file_write_the_model_of_one_process(command):
    frame = make_low_rank_ratings()
    frame.loc[len(frame)] = [0, 999, 5, 10**9]  # an item that only one rank sees
    frame.iloc[[*range(len(frame)), 0, 50]].to_csv("ratings.csv", index=False)
    arguments = [*TRAIN, "split=temporal", "epochs=4", "patience=2"]
    command(*arguments, "hydra.run.dir=single")
    result = run_torchrun(3, *arguments)
    (run,) = Path("outputs").iterdir()
    assert_same_model("single", run)
    assert result.stderr.count("Left out 2: repeats") == result.stdout.count("Test RMSE") == 1


def test_ranks_that_read_separate_files_with_attributes_match_one_process(command):
    ratings, items, users = make_ratings_with_attributes()
    ratings = ratings.query("user % 20 > 0 and item % 20 > 0").sample(frac=1, random_state=0)
    write_parts(pd.concat([ratings, ratings[:9].assign(rating=1.5)]), 5)
    for name, table in [("films.csv", items), ("people.csv", users)]:
        table.to_csv(name, index=False)
    arguments = [
        "train",
        "data.path=parts",
        "data.items_path=films.csv",
        "data.users_path=people.csv",
    ]
    command(*arguments, "k=4", "ranker.k=8", "hydra.run.dir=single")
    run_torchrun(2, *arguments, "k=4", "ranker.k=8", "hydra.run.dir=run", "checkpoint_seconds=0")
    assert_same_model("single", "run")


def test_events_train_across_ranks_and_can_be_updated(command):
    log = make_clicks(users=600).assign(
        time=lambda f: [f"{1 + 14 * n // len(f)}/1/2024" for n in f.index]
    )
    write_parts(log, 2)  # one rank has no file, and one file's dates are ambiguous
    arguments = ["train", "data.path=parts", "k=8", "solver.half_life=30"]
    command(*arguments, "hydra.run.dir=single")
    run_torchrun(3, *arguments, "hydra.run.dir=run")
    assert_same_model("single", "run")
    model = mf_torch.load("run")
    counts = (
        sum(part.data.sum() for part in version.rated) for version in (model, model.update(log[9:]))
    )
    assert [*counts] == [len(log)] * 2


def test_an_invalid_row_in_one_ranks_file_is_reported():
    write_parts(make_low_rank_ratings(), 4)
    with Path("parts/3.csv").open("a") as part:
        part.write("1,2,five,3\n")
    result = run_torchrun(2, "train", "data.path=parts", fails=True)
    assert "3.csv, line" in result.stderr and "communication failed" not in result.stderr


def test_when_a_rank_dies_the_other_exits_and_three_ranks_resume(command):
    arguments = [*TRAIN, "epochs=60", "solver.blocks=6"]
    command(*arguments, "hydra.run.dir=single")
    rendezvous = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "WORLD_SIZE": "2",
    }
    main_process, other = (  # without torchrun, which would stop the surviving rank
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "mf_torch",
                *arguments,
                "checkpoint_seconds=0",
                "hydra.run.dir=run",
            ],
            env=os.environ | rendezvous | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    )
    try:
        next(line for line in main_process.stderr if line.startswith("Epoch 3/"))
        other.kill()
        error = main_process.communicate(timeout=60)[1]
    finally:
        for process in (main_process, other):
            process.kill()
    assert (
        main_process.returncode == 1
        and "communication failed" in error
        and "Traceback" not in error
    )

    assert "Epoch 1/" not in run_torchrun(3, "train", "resume=run", "checkpoint_seconds=60").stderr
    assert_same_model("single", "run")
    assert [step for step, _ in read_curve("run", "rmse/test")] == list(range(1, 61))


def test_ranks_on_simulated_gpus_give_the_model_of_one_cpu_process(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    train = [*TRAIN, "solver.blocks=4", "epochs=3", "ranker.epochs=2"]
    command(*train, "device=cpu", "hydra.run.dir=single")
    run_torchrun(2, *train, "device=cuda", "hydra.run.dir=ranks", module="tests.simulated_gpu")
    assert_same_model("single", "ranks")
