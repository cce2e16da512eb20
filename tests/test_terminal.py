import errno
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mf_torch
from tests.planted import make_low_rank_ratings

FULL = "Error: Cannot write the output: No space left on device."
NAMES = ["a\x1b[2Jb", "a\nError: b", "a\rb", "a\x9bb"]


class FillingDisk(io.RawIOBase):
    """Takes what fits of a write, as a disk does, and refuses only the next."""

    def __init__(self, room):
        self.room = room

    def writable(self):
        return True

    def write(self, data):
        if not self.room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        taken = min(len(data), self.room)
        self.room -= taken
        return taken


@pytest.fixture
def trained(working_directory):
    mf_torch.train(make_low_rank_ratings(), k=2, epochs=1).save("outputs/run/model")


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        "recommend --all --format csv",
        "similar --all --format json",
        "predict 1 1",
        "train epochs=1",
        "train --cfg job",
    ],
)
def test_output_that_lacks_its_last_byte_is_an_error(words, buffered, trained, command):
    disk = FillingDisk(len(command(*words.split()).encode()) - 1 - 20 * ("epochs" in words))
    with pytest.MonkeyPatch.context() as patch:
        file = io.BufferedWriter(disk) if buffered else disk
        patch.setattr(sys, "stdout", io.TextIOWrapper(file, "utf-8", write_through=not buffered))
        error = command.fails(*words.split())
    assert error.splitlines()[-1] == FULL and error.count("Error") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_python_adds_nothing_to_that_error_at_exit(unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    with Path("/dev/full").open("w") as full:
        call = [sys.executable, "-m", "mf_torch", "--help"]
        result = subprocess.run(call, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, f"{FULL}\n")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_cannot_steer_the_terminal(name, working_directory, command, recwarn):
    shutil.copy("ratings.csv", f"{name}.csv")
    train = ("train", "epochs=1", f"data.path={name}.csv")
    shown = [
        command(*train, f"hydra.run.dir=outputs/{name}") + command.err,
        command("similar", 1) + command.err,
        command.fails(*train, f"hydra.run.dir=outputs/{name}"),
        command.fails("train", f"data.path={name}.absent"),
        command.fails("train", f"--{name.replace(' ', '')}"),
        command.fails("evaluate", f"{name}.absent"),
        command(*train[:2], "-m", f"{train[2]},ratings.csv") + command.err,
    ]
    for text in shown:
        assert ascii(name)[1:4] in text and name[:3] not in text.replace("data\n", "")
    assert not any(name[1] in str(warning.message) for warning in recwarn)
