import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mf_torch.training.interrupts import defer_interrupts
from tests.planted import assert_same_weights, make_low_rank_ratings, read_curve, read_metrics

EPOCHS = 2000  # the log fills the pipe, so a run cannot end before the test stops it
TRAIN = ("train", "data.path=ratings.csv", "k=8", f"epochs={EPOCHS}")


def start_command(*arguments):
    argv = [sys.executable, "-m", "mf_torch", *arguments]
    return subprocess.Popen(argv, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)


def stop_after_an_epoch(process, signal_number, delay=0):
    for line in process.stderr:
        if line.startswith("Epoch"):
            break
    time.sleep(delay)
    process.send_signal(signal_number)
    return process.communicate()[1]


@pytest.fixture
def interrupted_run(working_directory, command, monkeypatch):
    """A run in interrupted/, stopped by Ctrl-C during its first epoch."""
    with monkeypatch.context() as patch:
        patch.setattr(
            "mf_torch.cli.report.format_epoch_scores", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        assert "mf-torch train resume=interrupted" in command.fails(
            *TRAIN, "hydra.run.dir=interrupted"
        )


def test_a_run_survives_being_terminated_and_killed(working_directory, command):
    command(*TRAIN, "hydra.run.dir=uninterrupted")
    process = start_command(*TRAIN, "hydra.run.dir=interrupted")
    assert (
        "resume=interrupted" in stop_after_an_epoch(process, signal.SIGTERM) and process.returncode
    )
    assert (
        Path("interrupted/checkpoint.safetensors").exists()
        and not Path("interrupted/model").exists()
    )
    for seed in range(2):
        process = start_command("train", "resume=interrupted", "checkpoint_seconds=0")
        stop_after_an_epoch(process, signal.SIGKILL, delay=random.Random(seed).uniform(0, 0.1))
    command("train", "resume=interrupted", "threads=1")
    assert_same_weights("uninterrupted", "interrupted")
    assert read_curve("interrupted", "rmse/test") == read_curve("uninterrupted", "rmse/test")
    assert not [*Path("interrupted").glob("*checkpoint*"), *Path("interrupted").glob(".*draft*")]


def test_a_failed_write_leaves_the_earlier_checkpoint_usable(interrupted_run, command):
    before = Path("interrupted/checkpoint.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))  # as a full disk would
    try:
        error = command.fails("train", "resume=interrupted", "checkpoint_seconds=0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write interrupted/checkpoint.safetensors" in error
    assert Path("interrupted/checkpoint.safetensors").read_bytes() == before
    command("train", "resume=interrupted", "checkpoint_seconds=60")
    assert "Epoch 1/" not in command.err and read_metrics("interrupted")["status"] == "ok"


def test_resuming_refuses_changes_but_follows_a_moved_file(interrupted_run, command):
    assert "resume=interrupted" in command.fails(*TRAIN, "hydra.run.dir=interrupted")
    assert "leave k out" in command.fails("train", "resume=interrupted", "k=3")
    make_low_rank_ratings().sample(frac=1, random_state=0).to_parquet("moved.parquet")
    changed = make_low_rank_ratings()
    changed.loc[7, "rating"] += 1
    changed.to_csv("ratings.csv", index=False)
    assert "data has changed" in command.fails("train", "resume=interrupted")
    command("train", "resume=interrupted", "data.path=moved.parquet")
    assert read_metrics("interrupted")["epochs"] == EPOCHS
    command("train", "resume=interrupted")
    assert "already finished" in command.err


def test_a_truncated_checkpoint_is_a_clear_error(interrupted_run, command):
    path = Path("interrupted/checkpoint.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    assert "is damaged" in command.fails("train", "resume=interrupted")


def test_a_second_ctrl_c_raises_immediately():
    with defer_interrupts() as stop_requested:
        signal.raise_signal(signal.SIGINT)
        assert stop_requested.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
