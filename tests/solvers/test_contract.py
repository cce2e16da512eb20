"""What every solver in configs/solver/ must do, on each device that it runs on."""

from importlib import resources

import numpy as np
import pandas as pd
import pytest

import mf_torch
from mf_torch.parallel import threads
from mf_torch.training.interrupts import Interrupted
from mf_torch.training.trainer import Trainer
from tests.planted import (
    assert_same_weights,
    collect_held_out,
    make_low_rank_ratings,
    read_curve,
    read_weights,
)
from tests.simulated_gpu import use_device

SOLVERS = sorted(
    file.name[:-5] for file in (resources.files("mf_torch.configs") / "solver").iterdir()
)
PREDICTORS = [solver for solver in SOLVERS if solver != "ials"]
FRAME = make_low_rank_ratings(density=0.75)


def pair_with_devices(solvers):
    """`autograd` is slow on the simulated GPU, so tests/test_gpu.py has its GPU cases."""
    on_gpu = [solver for solver in solvers if solver in ("sgd", "als", "ials")]
    return [
        *(pytest.param((solver, "cpu"), id=solver) for solver in solvers),
        *(pytest.param((s, "cuda"), id=f"{s}-cuda", marks=pytest.mark.gpu) for s in on_gpu),
    ]


@pytest.fixture(scope="module", params=pair_with_devices(PREDICTORS))
def model(request):
    solver, device = request.param
    with use_device(device):
        return mf_torch.train(FRAME, solver=solver, k=5, ranker="none", device=device)


@pytest.fixture(params=pair_with_devices(SOLVERS))
def solver_keys(request):
    solver, device = request.param
    with use_device(device):
        yield {"solver": solver, "device": device}


for_predictors = pytest.mark.parametrize(
    "solver_keys", pair_with_devices(PREDICTORS), indirect=True
)


def make_fast_config(solver, **settings):
    epochs = {} if solver == "svd" else {"epochs": 6}
    return {"solver": solver, "k": 5, "ranker": "none"} | epochs | settings


def test_solver_learns_a_low_rank_matrix(model):
    assert model.metrics["test_rmse"] < 0.6 * model.metrics["test_rmse_of_mean"]


def test_reported_metrics_match_the_saved_model(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = mf_torch.load(tmp_path / "model")
    test = model.held_out["test"]
    assert_same_weights(model, loaded)
    errors = (
        loaded.predict(model.user_ids.take(test.expand_rows()), model.item_ids.take(test.indices))
        - test.data
    )
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(model.metrics["test_rmse"], abs=1e-5)
    assert np.abs(errors).mean() == pytest.approx(model.metrics["test_mae"], abs=1e-5)
    assert model.history["test_rmse"].iloc[-1] == pytest.approx(model.metrics["test_rmse"])
    pd.testing.assert_frame_equal(loaded.similar(3), model.similar(3))
    pd.testing.assert_frame_equal(loaded.recommend(3), model.recommend(3))


def test_fold_in_of_a_trained_user_gives_correlated_scores(model):
    user_ratings = FRAME[FRAME["user"] == 3].drop(columns="user")
    known, new = (
        scores.set_index("item")["score"].sort_index()
        for scores in (model.recommend(3, n=80), model.recommend(ratings=user_ratings, n=80))
    )
    assert known.index.equals(new.index) and np.corrcoef(known, new)[0, 1] > 0.95


def test_rows_that_are_only_in_the_test_set_stay_zero_and_are_counted(solver_keys):
    test = pd.DataFrame(
        {"user": ["new", "0", "new"], "item": ["0", "new", "new"], "rating": [1, 3, 5]}
    )
    model = mf_torch.train(FRAME, test=test, **make_fast_config(**solver_keys))
    assert solver_keys["solver"] == "ials" or np.isfinite(model.metrics["test_rmse"])
    assert model.metrics["test_ratings"] == model.metrics["test_unknown"] == 3
    for side, ids in [("user", model.user_ids), ("item", model.item_ids)]:
        row = ids.to_pylist().index("new")
        assert not any(
            read_weights(model)[f"{side}_{name}.weight"][row].any() for name in ("factors", "bias")
        )


@for_predictors
@pytest.mark.parametrize(("factor", "offset"), [(1e9, 0), (5, -15), (1e-9, 0)])
def test_the_error_scales_with_the_ratings(solver_keys, factor, offset):
    scaled = FRAME.assign(rating=FRAME["rating"] * factor + offset)
    baseline, modified = (
        mf_torch.train(frame, **make_fast_config(**solver_keys, k=20)) for frame in (FRAME, scaled)
    )
    assert modified.metrics["test_rmse"] / factor == pytest.approx(
        baseline.metrics["test_rmse"], rel=1e-4
    )
    new_user_ratings = FRAME[:9].set_index("item")["rating"]
    scores = modified.recommend(ratings=new_user_ratings * factor + offset)["score"]
    np.testing.assert_allclose(
        (scores - offset) / factor, baseline.recommend(ratings=new_user_ratings)["score"], 1e-3
    )


@pytest.mark.parametrize("split", ["random", "temporal"])
def test_the_held_out_values_change_no_weight(solver_keys, split):
    settings = make_fast_config(**solver_keys, split=split, validate=True, missing=[])
    model = mf_torch.train(FRAME, **settings)
    held_out_pairs = collect_held_out(model)
    is_held_out = [
        (str(u), str(i)) in held_out_pairs for u, i in FRAME[["user", "item"]].to_numpy()
    ]
    modified = mf_torch.train(
        FRAME.assign(rating=FRAME["rating"].mask(is_held_out, 40)), **settings
    )
    assert_same_weights(model, modified)
    assert modified.scale == model.scale and modified.held_out["valid"].data.min() == 40


@pytest.mark.parametrize("outlier", [55, -1234567])
def test_an_outlier_is_clipped_to_the_rating_scale(solver_keys, outlier):
    stars = FRAME.assign(rating=FRAME["rating"].round().clip(1, 5))
    models = []
    for value in (outlier, np.clip(outlier, 1, 5)):
        stars.loc[0, "rating"] = value
        models.append(
            mf_torch.train(stars[:-500], test=stars[-500:], **make_fast_config(**solver_keys))
        )
    assert_same_weights(*models)
    pd.testing.assert_frame_equal(*(model.evaluate(stars[-500:]) for model in models))


@for_predictors
def test_heavy_tails_do_not_diverge(solver_keys):
    values = np.ceil(np.random.default_rng(0).lognormal(1, 2, len(FRAME)))
    scores = mf_torch.train(FRAME.assign(rating=values), **solver_keys, missing=[]).metrics
    assert (
        scores["test_rmse"]
        < (1.05 if solver_keys["solver"] == "sgd" else 1.3) * scores["test_rmse_of_mean"]
    )


@for_predictors
def test_constant_ratings_are_predicted(solver_keys):
    frame = pd.DataFrame({"user": ["a", "b"], "item": ["x", "y"], "rating": 4})
    model = mf_torch.train(frame, **solver_keys, split="none", kind="ratings")
    assert model.predict("a", "y") == 4 and model.metrics["train_rmse"] == 0
    assert np.isfinite(model.recommend(ratings={"x": 4})["score"]).all()


@pytest.mark.parametrize("solver", sorted(set(SOLVERS) - {"autograd"}))
def test_weights_are_independent_of_the_thread_count(solver, monkeypatch):
    """A low `_RATINGS_PER_THREAD` makes the sort, the split and the grid use threads too."""
    threaded_callers = set()
    map_parallel = threads.map_parallel

    def record_map_parallel(function, tasks, **work):
        if len(tasks) > 1 and threads.get_thread_count() > 1:
            threaded_callers.add(function.__qualname__.split(".")[0])
        return (
            map_parallel(function, tasks[::-1], **work)[::-1]
            if threads.get_thread_count() > 1
            else map_parallel(function, tasks)
        )

    monkeypatch.setattr(threads, "map_parallel", record_map_parallel)
    monkeypatch.setattr(threads, "_RATINGS_PER_THREAD", 100)
    frame = make_low_rank_ratings(600, 300).sample(frac=1, random_state=0)
    assert_same_weights(
        *(mf_torch.train(frame, **make_fast_config(solver, threads=n)) for n in (1, 3))
    )
    assert {"group_by_key_order", "sort_rows", "draw_pairs"} <= threaded_callers
    assert solver != "sgd" or {"_sort_on_cpu", "Sgd"} <= threaded_callers


@pytest.mark.parametrize("extra", [[], ["split=kfold", "split.n=2", "patience=9"]])
def test_a_stopped_run_resumes_to_the_same_weights(
    solver_keys, extra, working_directory, command, monkeypatch
):
    settings = [f"{key}={value}" for key, value in make_fast_config(**solver_keys).items()]
    arguments = [
        "train",
        "data.path=ratings.csv",
        *settings,
        *extra[: 2 if solver_keys["solver"] == "svd" else 3],
    ]
    command(*arguments, "hydra.run.dir=uninterrupted")

    def interrupt_epochs(trainer, epochs=Trainer.run_epochs):
        for epoch_metrics in epochs(trainer):
            yield epoch_metrics
            if epoch_metrics["epoch"] == min(5, trainer.job.settings.epochs):
                raise Interrupted

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epochs", interrupt_epochs)
        command.fails(*arguments, "checkpoint_seconds=0", "hydra.run.dir=interrupted")
    assert not (working_directory / "interrupted/model").exists()
    command("train", "resume=interrupted")
    assert "Epoch 1/" not in command.err
    assert_same_weights("uninterrupted", "interrupted")
    tag = (
        "rmse/train"
        if solver_keys["solver"] in PREDICTORS
        else "ndcg/valid"
        if extra
        else "ndcg/test"
    )
    assert read_curve("interrupted", tag) == read_curve("uninterrupted", tag)
    np.testing.assert_equal(
        *(vars(mf_torch.load(run).factors.fold_in) for run in ("uninterrupted", "interrupted"))
    )
