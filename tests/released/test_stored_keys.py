"""This version writes the keys that the releases wrote, whatever its identifiers are."""

import json
import shutil
from pathlib import Path

import pyarrow.feather
import pytest
from safetensors.numpy import load_file

import mf_torch
from mf_torch import config
from mf_torch.runs.records import RunRecord, SweepRecord
from mf_torch.storage.checksums import MANIFEST, write_manifest
from mf_torch.training.job import Job
from mf_torch.training.trainer import Trainer

RELEASED = Path(__file__).parent
MODULE_KEYS = {
    "mean",
    "user_factors.weight",
    "item_factors.weight",
    "user_bias.weight",
    "item_bias.weight",
}


def read_json(path):
    return json.loads(path.read_text())


def read_contents(directory):
    """Return the stored values of a model by their file and key."""
    contents = {
        ("about.json", key): value for key, value in read_json(directory / "about.json").items()
    }
    for path in directory.glob("*.safetensors"):
        contents |= {(path.name, key): array.tobytes() for key, array in load_file(path).items()}
    for path in directory.glob("*.arrow"):
        columns = pyarrow.feather.read_table(path).to_pydict()
        contents |= {(path.name, key): values for key, values in columns.items()}
    return contents


@pytest.mark.parametrize(
    "name", ["format-2/bayes", "format-2/softmax", "format-2/updated-events", "models/svd"]
)
def test_saving_a_released_model_keeps_every_key_and_value(name, tmp_path):
    mf_torch.load(RELEASED / name).save(tmp_path / "model")
    expected = read_contents(RELEASED / name)
    actual = read_contents(tmp_path / "model")
    assert {key: actual.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("record_type", "name"), [(RunRecord, "stopped/ranker"), (SweepRecord, "stopped/sweep")]
)
def test_rewriting_a_released_record_keeps_every_key_and_value(record_type, name, tmp_path):
    record_type.read(RELEASED / name).write(tmp_path)
    expected = read_json(RELEASED / name / record_type.FILE)
    assert read_json(tmp_path / record_type.FILE).items() >= expected.items()


@pytest.mark.parametrize(
    ("settings", "target", "extra_keys"),
    [
        ({"solver": "sgd"}, "sgd.Sgd", ""),
        ({"solver": "als"}, "als.Als", ""),
        ({"solver": "ials"}, "ials.Ials", "penalty typical"),
        ({"solver": "svd"}, "svd.Svd", "center singular_values shares"),
        (
            {"solver": "bayes"},
            "bayes.Bayes",
            "users.rows users.implicit users.y users.center users.precision users.y_precision "
            "users.reliability users.spread items.rows items.implicit items.y items.center "
            "items.precision items.y_precision items.reliability items.spread items.w "
            "items.w_penalties noise_precision",
        ),
        ({"solver": "autograd"}, "autograd.Autograd", ""),
        (
            {"solver": "autograd", "solver.loss": "bpr"},
            "autograd.Autograd",
            "trained.users.weight trained.items.weight adagrad.users.weight adagrad.items.weight",
        ),
    ],
)
def test_a_checkpoint_has_the_released_keys(settings, target, extra_keys):
    keywords = {"k": 2} | settings  # the demo data, whose items have features
    trainer = Trainer(Job.prepare(config.from_keywords(keywords)))
    assert trainer.job.settings.to_config()["solver"]["_target_"] == f"mf_torch.solvers.{target}"
    assert set(trainer.state_dict()) == {f"0/{key}" for key in MODULE_KEYS | {*extra_keys.split()}}


@pytest.mark.parametrize("key", ["fold_in", "ranking.fold_in", "kind"])
def test_an_unknown_stored_value_is_an_error(key, tmp_path):
    directory = shutil.copytree(RELEASED / "format-2/bayes", tmp_path / "model")
    about = read_json(directory / "about.json")
    (directory / "about.json").write_text(json.dumps(about | {key: "Unknown"}))
    (directory / MANIFEST).unlink()
    write_manifest(directory)
    with pytest.raises(mf_torch.UserError, match=f"has {key}=Unknown, .* Upgrade"):
        mf_torch.load(directory)
