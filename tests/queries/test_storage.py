import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import mf_torch
from mf_torch import UserError
from mf_torch.fold_in.svd import SvdFoldIn
from mf_torch.storage import checksums, model_format
from tests.queries.models import make_random_model, to_dense


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_save_and_load_preserve_all_fields(model, tmp_path):
    arrays = {field.name: np.float32([np.inf, 2]) for field in dataclasses.fields(SvdFoldIn)}
    model.fitted = dataclasses.replace(model.fitted, fold_in=SvdFoldIn(**arrays))
    model.min_ratings = 3
    model.predicts_ratings = False
    model.save(tmp_path)
    loaded = mf_torch.load(tmp_path)

    torch.testing.assert_close(
        loaded.module.state_dict(), model.module.state_dict(), rtol=0, atol=0
    )
    field_names = ["user_ids", "item_ids", "titles", "scale", "predicts_ratings", "min_ratings"]
    for name in [*field_names, "metrics", "settings"]:
        assert getattr(loaded, name) == getattr(model, name)
    np.testing.assert_array_equal(to_dense(loaded.trained), to_dense(model.trained))
    np.testing.assert_array_equal(
        *(to_dense(instance.held_out["test"]) for instance in (loaded, model))
    )
    pd.testing.assert_frame_equal(loaded.history, model.history)
    assert isinstance(loaded.factors.fold_in, SvdFoldIn)
    np.testing.assert_equal(vars(loaded.factors.fold_in), arrays)


def test_the_safetensors_library_reads_the_weights(model, saved):
    weights = safetensors.torch.load_file(saved / "weights.safetensors")
    torch.testing.assert_close(weights, model.module.state_dict(), rtol=0, atol=0)


def test_format_1_still_opens():
    model = mf_torch.load(Path(__file__).with_name("format-1"))
    assert model.predict("ann", "Alien") == 4.75  # 3.5 + 0.25 + 0.5 + (1, 0)·(0.5, 0)
    assert model.predict("unknown", "007") == 3.25
    similar = model.similar("Alien")
    assert similar["title"].tolist() == ["Amélie (2001)", ""]
    assert similar["score"].tolist() == pytest.approx([0.6, 0])
    assert model.recommend("ann")[["item", "score", "ratings"]].values.tolist() == [["c", 3.75, 1]]
    assert model.recommend(ratings={"a": 5}, n=1)["score"][0] == pytest.approx(3.5 + 4 / 9)
    assert model.history["train_rmse"].tolist() == [0.9, 0.5]


@pytest.mark.parametrize("corruption", ["missing", "cut off", "damaged"])
def test_corrupt_file_is_named_in_the_error(saved, corruption):
    for path in sorted(saved.iterdir()):
        original_bytes = path.read_bytes()
        if corruption == "missing":
            path.unlink()
        elif corruption == "cut off":
            path.write_bytes(original_bytes[:-9])
        else:
            flip_bit(path, 0 if path.name == "model.json" else len(original_bytes) // 2)
        with pytest.raises(UserError, match=f"{path.name} is ({corruption}|damaged)"):
            mf_torch.load(saved)
        path.write_bytes(original_bytes)


def test_single_user_query_verifies_only_its_blocks(tmp_path, monkeypatch, command):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 256)
    model = make_random_model(200, 10, users=[str(row) for row in range(200)])
    model.save(tmp_path)
    weights = tmp_path / "weights.safetensors"
    row = model.module.user_factors.weight[150].detach().numpy().tobytes()
    flip_bit(weights, weights.read_bytes().index(row))
    item = model.item_ids[1].as_py()
    assert command.rows("predict", 1, item, "--run", tmp_path)[0]["known_user"]
    assert "damaged" in command.fails("predict", 150, item, "--run", tmp_path)


def test_newer_format_version_requires_an_upgrade(saved):
    (saved / "model.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match=r"format version 3.*Upgrade"):
        mf_torch.load(saved)


def test_save_replaces_a_model_only_with_overwrite(saved):
    other = make_random_model(5, 6)
    with pytest.raises(UserError, match="overwrite=True"):
        other.save(saved)
    other.save(saved, overwrite=True)
    assert mf_torch.load(saved).item_ids == other.item_ids


def test_save_never_deletes_anything_but_a_model(model, saved):
    (saved / "notes.txt").write_text("existing content")
    Path("project").mkdir()
    Path("project/model.json").write_text("{}")
    for target in (saved, saved.parent, saved / "notes.txt", "project"):
        with pytest.raises(UserError, match="not just a saved model"):
            model.save(target, overwrite=True)
    assert (saved / "notes.txt").read_text() == "existing content"


def test_a_failed_save_leaves_the_earlier_model(model, saved, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(model_format, "write_manifest", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        make_random_model(5, 6).save(saved, overwrite=True)
    assert mf_torch.load(saved).item_ids == model.item_ids
    assert list(saved.parent.iterdir()) == [saved]


def test_saved_files_follow_the_umask(model, tmp_path):
    previous_umask = os.umask(0o022)
    try:
        model.save(tmp_path / "model")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o755
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("model/*")} == {0o644}
