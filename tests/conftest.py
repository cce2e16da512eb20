import json
import logging
import os

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and OpenMP threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
if not os.environ.get("MF_TORCH_TEST_GPU"):  # which only `make test-gpu` sets
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"

from mf_torch.cli.main import main
from tests.planted import make_low_rank_ratings
from tests.simulated_gpu import use_device

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


class Crashes(logging.Handler):
    """A crash in a command raises, but one in a sweep's job is only logged."""

    count = 0

    def emit(self, record):
        self.count += record.exc_info is not None


class Command:
    def __init__(self, capsys, crashes):
        self.capsys = capsys
        self.crashes = crashes

    def __call__(self, *words):
        main(list(map(str, words)))
        return self._output()

    def rows(self, *words):
        return json.loads(self(*words, "--format", "json"))

    def fails(self, *words):
        with pytest.raises(SystemExit) as stop:
            self(*words)
        assert not self._output() and stop.value.code
        return self.err

    def _output(self):
        out, self.err = self.capsys.readouterr()
        assert not self.crashes.count, self.err
        return out


@pytest.fixture
def command(capsys):
    log = logging.getLogger("mf_torch")
    crashes = Crashes()
    log.addHandler(crashes)
    yield Command(capsys, crashes)
    log.removeHandler(crashes)


@pytest.fixture
def gpu():
    """Make `cuda` available: the real GPU under `make test-gpu`, or else the simulated one."""
    with use_device("cuda") as simulated_gpu:
        yield simulated_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with use_device(request.param):
        yield request.param


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working folder, but for planted ratings in ratings.csv."""
    monkeypatch.chdir(tmp_path)
    make_low_rank_ratings().to_csv("ratings.csv", index=False)
    return tmp_path
