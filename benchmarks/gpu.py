"""A GPU beside plain PyTorch, implicit's CUDA code and the CPU. These run only when named."""

from importlib.util import find_spec

import pandas as pd

from benchmarks.runner import US, Runner

DEVICE = "cuda"

_IMPLICIT = "implicit on the GPU"
_PLAIN = "plain PyTorch"
_BATCH_SIZES = [8192, 16384, 32768, 65536]
_AS_ACCURATE = 0.003  # of RMSE


def compare_sgd(bench: Runner) -> None:
    """Plain PyTorch takes its fastest batch size that is as accurate, or else its most accurate."""
    for shape, epochs in [("synthetic-100m", 5), ("synthetic-10m", 19), ("synthetic-hot", 19)]:
        job = {"path": bench.files.get_parquet(shape), "epochs": epochs}
        trials = {US: bench.create_own_trial("measure_rate", **job, device=DEVICE)}
        results = bench.run_interleaved(
            trials | {"CPU": bench.create_own_trial("measure_rate", **job, device="cpu")}
        )
        if shape != "synthetic-hot":  # where batches of these sizes diverge
            job = {"data": bench.files.get_arrays(shape), "epochs": epochs, "device": DEVICE}
            trial = bench.create_worker_trial(
                "plain_torch", "measure_rates", **job, batch_sizes=_BATCH_SIZES
            )
            sizes = pd.DataFrame(trial()["sizes"])
            goal = max(results[US]["rmse"].max() + _AS_ACCURATE, sizes["rmse"].min())
            results[_PLAIN] = sizes[sizes["rmse"] <= goal].nlargest(1, "rate")
        for rival in [*results][1:]:
            bench.report(f"sgd on the GPU, {shape}", "M updates/s", "rate", results, rival=rival)
            bench.report("its test RMSE", "RMSE", "rmse", results, rival=rival)


def compare_ials(bench: Runner) -> None:
    """Each side has k=128 and two conjugate-gradient steps."""
    for shape in ("synthetic-100m", "synthetic-10m"):
        job = {"data": bench.files.get_arrays(shape), "k": 128, "epochs": 4, "steps": 2}
        trials = {US: bench.create_own_trial("time_ials", **job, device=DEVICE)}
        trials["CPU"] = bench.create_own_trial("time_ials", **job, device="cpu")
        if find_spec("implicit"):
            trials[_IMPLICIT] = bench.create_worker_trial("implicit_cuda", "time_ials", **job)
        results = bench.run_interleaved(trials)
        for work, figure in [("An epoch of ials", "epoch"), ("Every user's top 10", "top_k")]:
            for rival in [*results][1:]:
                bench.report(f"{work} on the GPU, {shape}", "s", figure, results, rival=rival)


def compare_commands(bench: Runner) -> None:
    for shape in ("synthetic-100m", "synthetic-10m"):
        train = "train", f"data.path={bench.files.get_parquet(shape)}"
        trials = {US: f"device={DEVICE}", "CPU": "device=cpu"}
        results = bench.run_interleaved(
            {who: bench.create_command_trial(*train, key) for who, key in trials.items()}
        )
        bench.report(f"The default `train` on the GPU, {shape}", "s", "wall", results, rival="CPU")
        bench.report("of that, sgd", "s", "fit_seconds", results, rival="CPU")
        bench.report("of that, the ranker", "s", "ranker_seconds", results, rival="CPU")
