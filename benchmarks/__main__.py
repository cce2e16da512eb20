"""Times mf-torch beside its peers, and writes a table and a plot."""

import argparse
from pathlib import Path

from benchmarks import comparisons, gpu, races, ranking, report
from benchmarks.files import Files
from benchmarks.runner import Runner

GROUPS = {
    "updates": comparisons.compare_update_rates,
    "libmf": races.compare_with_libmf,
    "cmfrec": races.compare_with_cmfrec,
    "myfm": races.compare_with_myfm,
    "ials": ranking.compare_epochs,
    "ndcg": ranking.compare_time_to_accuracy,
    "command": comparisons.compare_train_command,
    "reading": comparisons.compare_reading,
    "large": comparisons.measure_large_data,
    "small": comparisons.measure_small_commands,
    "sweep": comparisons.compare_sweeps,
    "queries": comparisons.compare_queries,
    "latency": comparisons.measure_latency,
    "svd": comparisons.compare_svd,
    "sparse": comparisons.measure_sparse_bayes,
    "update": comparisons.measure_update,
    "ranks": comparisons.compare_rank_counts,
}
GPU_GROUPS = {
    "gpu-sgd": gpu.compare_sgd,
    "gpu-ials": gpu.compare_ials,
    "gpu-commands": gpu.compare_commands,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=GROUPS | GPU_GROUPS, default=GROUPS)
    add("--peers", type=Path, help="the Python of the peers' environment; without it, only we run")
    add("--ratings", type=Path, help="your own ratings, in place of the synthetic-10m shape")
    add("--ml-100k", type=Path, help="the real data set, in place of its shape")
    add("--ml-1m", type=Path, help="the real data set, in place of its shape")
    add("--events", type=Path, nargs="+", default=[], help="folders with train.csv and test.csv")
    add("--quick", action="store_true", help="a hundredth of the ratings, and one run of each")
    add("--threads", type=int, default=2)
    add("--repeats", type=int, default=3)
    add("--out", type=Path, default=Path("outputs/benchmarks"))
    options = parser.parse_args()

    real_data_options = {
        "synthetic-10m": options.ratings,
        "synthetic-100k": options.ml_100k,
        "synthetic-1m": options.ml_1m,
    }
    real = {name: path.absolute() for name, path in real_data_options.items() if path}
    files = Files(
        options.out.absolute() / "data", 0.01 if options.quick else 1, real, options.events
    )
    peers = options.peers and options.peers.absolute()
    bench = Runner(files, peers, options.threads, 1 if options.quick else options.repeats)
    for name in options.only:
        (GROUPS | GPU_GROUPS)[name](bench)
        (options.out / "results.md").write_text(report.format_table(bench.rows), "utf-8")
    if bench.curves:
        report.plot(bench.curves, options.out / "rmse_against_seconds.png")
    print(report.format_table(bench.rows))


if __name__ == "__main__":
    main()
