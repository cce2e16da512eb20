"""Everything that is timed, apart from the races to an RMSE."""

import tempfile
from typing import Any

from benchmarks.peers import GRID
from benchmarks.runner import US, Runner
from benchmarks.worker import Figures

_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2"}
_NO_RANKER = "ranker=none"  # where the peers only predict ratings
_TORCH = "import torch"


def compare_update_rates(bench: Runner) -> None:
    cases = [("synthetic-10m", k, {}) for k in (32, 80, 128, 50)]
    cases += [("synthetic-sparse", 80, {}), ("synthetic-hot", 80, {}), ("synthetic-10m", 80, _AVX2)]
    for shape, k, env in cases:
        epochs = 20 if shape == "synthetic-10m" else 8
        results = bench.run_interleaved(
            {
                "LIBMF": bench.create_peer_trial(
                    "measure_libmf_rate", data=bench.files.get_arrays(shape), k=k, epochs=epochs
                ),
                US: bench.create_own_trial(
                    "measure_rate", path=bench.files.get_csv(shape), k=k, epochs=epochs, env=env
                ),
            }
        )
        work = f"sgd on {shape}, k={k}" + ", AVX2 only" * bool(env)
        bench.report(work, "M updates/s", "rate", results, rival="LIBMF")


def compare_train_command(bench: Runner) -> None:
    csv = bench.files.get_csv("synthetic-10m")
    trials = {
        "Surprise": bench.create_peer_trial("train_surprise", csv=csv, epochs=20),
        "Cornac": bench.create_peer_trial("train_cornac", csv=csv, epochs=20),
        US: bench.create_command_trial("train", f"data.path={csv}", "split=none", _NO_RANKER),
        "with the ranker": bench.create_command_trial("train", f"data.path={csv}", "split=none"),
        "reading": bench.create_own_trial("read", path=csv, split="none"),
    }
    results = bench.run_interleaved(trials)
    for rival in ("Surprise", "Cornac"):
        bench.report("`train`, synthetic-10m CSV to saved model", "s", "wall", results, rival=rival)
        bench.report("of that, loading", "s", "seconds", results, ours="reading", rival=rival)
        bench.report("of that, fitting", "s", "fit_seconds", results, rival=rival)
    bench.report("peak memory of that `train`", "GB", "memory", results, rival="Cornac")
    for work, unit, figure in [
        ("the same with its ranker", "s", "wall"),
        ("its peak memory", "GB", "memory"),
    ]:
        results[_NO_RANKER] = results[US]
        bench.report(work, unit, figure, results, ours="with the ranker", rival=_NO_RANKER)
    results = bench.run_interleaved({US: bench.create_own_trial("time_checkpoint", path=csv)})
    bench.report("checkpoints, synthetic-10m", "% of a run", "percent", results)


def compare_reading(bench: Runner) -> None:
    kinds = {
        "colons": "with `::`",
        "text": "with text ids",
        "long": "with 32-character ids",
        "shuffled": "in shuffled order",
        "tenth": "a tenth of the rows",
    }
    paths = {kind: bench.files.get_variant("synthetic-10m", kind) for kind in kinds}
    paths["plain CSV"] = bench.files.get_csv("synthetic-10m")
    results = bench.run_interleaved(
        {kind: bench.create_own_trial("read", path=path) for kind, path in paths.items()}
    )
    for kind, how in kinds.items():
        bench.report(
            f"reading synthetic-10m, {how}", "s", "seconds", results, ours=kind, rival="plain CSV"
        )
    bench.report("its added memory", "GB", "added_memory", results, ours="tenth", rival="plain CSV")


def measure_large_data(bench: Runner) -> None:
    paths = {
        US: bench.files.get_parquet("synthetic-100m"),
        "synthetic-10m": bench.files.get_parquet("synthetic-10m"),
    }
    results = bench.run_interleaved(
        {
            n: bench.create_command_trial("train", f"data.path={p}", _NO_RANKER)
            for n, p in paths.items()
        }
    )
    bench.report(
        "`train` on synthetic-100m, 100M ratings from Parquet",
        "s",
        "wall",
        results,
        rival="synthetic-10m",
    )
    bench.report("its peak memory", "GB", "memory", results)
    results = bench.run_interleaved(
        {n: bench.create_own_trial("measure_rate", path=p, epochs=5) for n, p in paths.items()}
    )
    bench.report(
        "sgd on synthetic-100m, k=80", "M updates/s", "rate", results, rival="synthetic-10m"
    )


def measure_small_commands(bench: Runner) -> None:
    csv = bench.files.get_csv("synthetic-100k")

    def measure_first_run() -> Figures:
        with tempfile.TemporaryDirectory() as cache:
            return bench.create_command_trial(
                "train", f"data.path={csv}", env={"NUMBA_CACHE_DIR": cache}
            )()

    with tempfile.TemporaryDirectory() as model:
        bench.create_own_trial("save", csv=csv, directory=model)()
        trials = {
            "`train` on synthetic-100k": bench.create_command_trial("train", f"data.path={csv}"),
            "the same, on the first run": measure_first_run,
            "`similar`": bench.create_command_trial("similar", "1", "--run", model),
            "`predict`": bench.create_command_trial("predict", "1", "1", "--run", model),
            "`recommend`": bench.create_command_trial("recommend", "1", "--run", model),
            "`--help`": bench.create_command_trial("--help"),
            "`--version`": bench.create_command_trial("--version"),
        }
        results = bench.run_interleaved(trials | {_TORCH: bench.create_python_trial("-c", _TORCH)})
    for name in trials:
        bench.report(name, "s", "wall", results, ours=name, rival=_TORCH)


def compare_sweeps(bench: Runner) -> None:
    csv = bench.files.get_csv("synthetic-1m")
    # The two count gamma and lambda in other units, so each gets a range around its own best.
    grid = GRID | {"gamma": [0.03, 0.05], "lambda": [0.02, 0.04]}
    swept = [f"{key}={','.join(map(str, values))}" for key, values in grid.items()]
    trials = {
        "Surprise": bench.create_peer_trial("sweep_surprise", csv=csv),
        US: bench.create_command_trial(
            "train", "-m", f"data.path={csv}", "split=kfold", _NO_RANKER, *swept
        ),
    }
    results = bench.run_interleaved(trials)
    bench.report(
        "a sweep of 12 jobs × 5 folds, synthetic-1m", "s", "wall", results, rival="Surprise"
    )
    bench.report("its winner's validation RMSE", "RMSE", "rmse", results, rival="Surprise")


def compare_queries(bench: Runner) -> None:
    asked = {"csv": bench.files.get_csv("synthetic-1m"), "pairs": 10**6}
    trials = {
        "Surprise": bench.create_peer_trial("predict_surprise", **asked),
        US: bench.create_own_trial("predict", **asked),
    }
    bench.report(
        "`model.predict`, 1M pairs", "s", "seconds", bench.run_interleaved(trials), rival="Surprise"
    )
    with tempfile.TemporaryDirectory() as directory:
        ranking = {"solver": "ials", "k": 128, "lambda": 0.005}
        for factors, settings in [("rating", {"epochs": 20}), ("ranking", ranking)]:
            bench.create_own_trial(
                "save", csv=bench.files.get_csv("synthetic-10m"), directory=directory, **settings
            )()
            for kind in ("recommend", "similar"):
                trials = {
                    "faiss": bench.create_peer_trial(
                        "time_faiss_search", export=f"{directory}/{kind}.npz", kind=kind
                    ),
                    US: bench.create_own_trial("time_lists", directory=directory, kind=kind),
                }
                work = f"`model.{kind}_all`, {factors} factors, synthetic-10m"
                bench.report(work, "s", "seconds", bench.run_interleaved(trials), rival="faiss")
        bench.create_own_trial(
            "save", csv=bench.files.get_csv("synthetic-wide"), directory=directory
        )()
        stream = bench.create_command_trial(
            "recommend", "--all", "--format=csv", "--run", directory
        )
        results = bench.run_interleaved({US: stream})
        bench.report("`recommend --all`, 100,000 × 20,000", "s", "wall", results)
        bench.report("its peak memory", "GB", "memory", results)


def measure_latency(bench: Runner) -> None:
    results = bench.run_interleaved(
        {
            US: bench.create_own_trial(
                "measure_latency", path=bench.files.get_parquet("synthetic-catalogue")
            )
        }
    )
    for work, figure, rival in [
        ("one `recommend`, 1M users × 500,000 items", "recommend", "numpy product"),
        ("one `similar`", "similar", "numpy product"),
        ("`recommend` with 100 items in `exclude`", "exclude", "recommend"),
        ("`recommend` for a new user's 10 ratings", "new user", "recommend"),
        ("`predict` for 9 pairs", "predict", ""),
    ]:
        sides = {US: figure} | ({rival: rival} if rival else {})
        columns = {who: results[US].assign(ms=results[US][name]) for who, name in sides.items()}
        bench.report(work, "ms", "ms", columns, rival=rival)


def compare_svd(bench: Runner) -> None:
    data = bench.files.get_arrays("synthetic-1m")
    trials = {
        "scipy": bench.create_peer_trial("time_sparse_svd", data=data),
        US: bench.create_own_trial("fit", data=data, experiment="pca"),
    }
    results = bench.run_interleaved(trials)
    results[US]["seconds"] = results[US]["fit_seconds"]  # scipy is spared building its matrix too
    bench.report("`experiment=pca` fit, synthetic-1m", "s", "seconds", results, rival="scipy")


def measure_sparse_bayes(bench: Runner) -> None:
    shapes = {US: "synthetic-tail", "dense data": "synthetic-1m"}
    trials = {
        who: bench.create_own_trial(
            "fit", data=bench.files.get_arrays(shape), solver="bayes", epochs=100
        )
        for who, shape in shapes.items()
    }
    work = "bayes on synthetic-tail, against synthetic-1m"
    bench.report(work, "µs a rating", "each", bench.run_interleaved(trials), rival="dense data")


def measure_update(bench: Runner) -> None:
    old, new = (bench.files.get_variant("synthetic-10m", kind) for kind in ("old", "new"))
    with tempfile.TemporaryDirectory() as run:
        bench.create_command_trial("train", f"data.path={old}", f"hydra.run.dir={run}")()
        trials = {
            US: bench.create_command_trial("update", new, "--run", run),
            "`train`": bench.create_command_trial("train", f"data.path={old}"),
        }
        results = bench.run_interleaved(trials)
    bench.report("`update` of synthetic-10m with 1%", "s", "wall", results, rival="`train`")


def compare_rank_counts(bench: Runner) -> None:
    def compare_with_one_rank(ranks: int, **job: Any) -> dict[str, Any]:
        trials = {
            US: bench.create_own_trial("measure_rate", ranks=ranks, **job),
            "1 process": bench.create_own_trial("measure_rate", **job),
        }
        return bench.run_interleaved(trials)

    results = compare_with_one_rank(
        2, path=bench.files.get_csv("synthetic-10m"), epochs=20, threads=1
    )
    work = "2 ranks of 1 thread, synthetic-10m"
    bench.report(work, "M updates/s", "rate", results, rival="1 process")
    results = compare_with_one_rank(
        4, path=bench.files.get_parts("synthetic-32m"), epochs=1, threads=1, ranker="ials"
    )
    for work, unit, figure in [
        ("the most that one of 4 ranks reads, synthetic-32m in 8 parts", "GB", "read"),
        ("its memory beyond the imports", "GB", "added_memory"),
        ("the ranker's NDCG@10", "NDCG", "ndcg"),
    ]:
        bench.report(work, unit, figure, results, rival="1 process")
