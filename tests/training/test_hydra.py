import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pandas as pd
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.experimental.callback import Callback

import mf_torch
from mf_torch import config
from tests.planted import make_low_rank_ratings

pytestmark = pytest.mark.usefixtures("working_directory")
SWEEP = ("train", "-m", "data.path=ratings.csv", "epochs=1")


class JobEndRecorder(Callback):
    def on_job_end(self, config, **_):
        Path(f"ended-{config.k}").touch()


def test_only_the_public_api_is_imported():
    sources = Path(mf_torch.__file__).parent.rglob("*.py")
    assert not [
        file for file in sources if re.search(r"hydra[\w.]*\._(?!_)", file.read_text("utf-8"))
    ]


@pytest.mark.filterwarnings("ignore:.*version_base")
def test_training_in_two_threads_preserves_a_host_programs_hydra_state(working_directory):
    def get_hydra_state():
        return GlobalHydra.instance().hydra, hydra.version.getbase(), JobRuntime().get("name")

    def train(split):
        return mf_torch.train(make_low_rank_ratings(), k=2, epochs=1, split=split).settings[
            "split"
        ]["name"]

    config.get_loader.cache_clear()
    config._compose_defaults.cache_clear()
    Path("config.yaml").write_text("host: 1")
    with hydra.initialize_config_dir(str(working_directory), job_name="host", version_base="1.3"):
        before = get_hydra_state()
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(train, ["per_user", "none"])) == ["per_user", "none"]
        assert get_hydra_state() == before and hydra.compose("config") == {"host": 1}


def test_more_jobs_need_no_more_compositions(command, monkeypatch):
    loader = config.get_loader()
    counts = []
    load = loader.load_configuration

    def count_loads(*args):
        counts[-1] += 1
        return load(*args)

    monkeypatch.setattr(loader, "load_configuration", count_loads)
    for values in ("2,3", "2,3,4,5"):
        counts.append(0)
        command(*SWEEP, f"k={values}")
    assert counts[0] == counts[1] > 0


def test_a_sweep_finds_custom_presets_by_glob(command):
    Path("my configs/experiment").mkdir(parents=True)
    for k in (2, 3):
        Path(f"my configs/experiment/k{k}.yaml").write_text(f"# @package _global_\nk: {k}\n")
    command(*SWEEP, "--config-dir", "my configs", "experiment=glob(k*)", "hydra.sweep.dir=sweep")
    assert sorted(pd.read_csv("sweep/leaderboard.csv")["experiment"]) == ["k2", "k3"]
    assert mf_torch.load("sweep/experiment=k3").settings["k"] == 3


@pytest.mark.filterwarnings("ignore:(?s).*whitelist")
def test_a_sweep_calls_hydras_callbacks(command):
    command(*SWEEP, "k=2,3", f"+hydra.callbacks.recorder._target_={__name__}.JobEndRecorder")
    assert sorted(map(str, Path().glob("ended-*"))) == ["ended-2", "ended-3"]
