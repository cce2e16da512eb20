"""iALS beside implicit and irspack: the time of an epoch, and the time to their best lists."""

from typing import Any

import numpy as np

from benchmarks.runner import US, Runner, Trial
from benchmarks.worker import load
from mf_torch.solvers.ials_defaults import estimate_noise_level

_PEERS = {"implicit": "fit_implicit", "irspack": "fit_irspack"}
_SHARES_OF_NOISE = (0.06, 0.12, 0.25, 0.4, 0.55)  # the regularizations that every side tries
_MOST_EPOCHS = 15
_NEAR_ENOUGH = 0.995  # of a peer's best NDCG, so that it need not wait for its last digit


def compare_epochs(bench: Runner) -> None:
    job = {
        "data": bench.files.get_arrays("synthetic-10m"),
        "weight": 0.1,
        "decay": 0.005,
        "epochs": 4,
    }
    results = bench.run_interleaved({who: _create_trial(bench, who, job) for who in (*_PEERS, US)})
    for rival in _PEERS:
        bench.report("an epoch of ials, synthetic-10m, k=128", "s", "epoch", results, rival=rival)


def compare_time_to_accuracy(bench: Runner) -> None:
    """Each side takes its best setting by the test NDCG, which is fair in a race and only there."""
    for name, data in bench.files.get_event_sets().items():
        train, _ = load(data)
        users, items = (n[n > 0] for n in map(np.bincount, (train.users, train.items)))
        weight = (len(train.users) / len(users) / len(items)) ** 0.5
        decays = [
            fraction * estimate_noise_level(users, items, weight) for fraction in _SHARES_OF_NOISE
        ]
        jobs = [{"data": data, "weight": weight, "decay": decay} for decay in decays]
        ours = _collect_points(bench, US, jobs)
        for rival in _PEERS:
            baseline_results = _collect_points(bench, rival, jobs)
            goal = _NEAR_ENOUGH * max(ndcg for ndcg, _ in baseline_results or ours)
            sides = {rival: baseline_results, US: ours}
            results = bench.run_interleaved(
                {
                    who: _create_trial(bench, who, _find_earliest(points, goal))
                    for who, points in sides.items()
                    if points
                }
            )
            missed = " (not reached)" * (max(ndcg for ndcg, _ in ours) < goal)
            work = f"ials to {rival}'s best NDCG@10, {name}{missed}"
            bench.report(work, "s", "seconds", results, rival=rival)
            bench.report("NDCG@10 at that point", "NDCG", "ndcg", results, rival=rival)


def _create_trial(bench: Runner, who: str, job: dict[str, Any]) -> Trial | None:
    return (
        bench.create_own_trial("fit_ials", **job)
        if who == US
        else bench.create_peer_trial(_PEERS[who], **job)
    )


def _collect_points(
    bench: Runner, who: str, jobs: list[dict[str, Any]]
) -> list[tuple[float, dict[str, Any]]]:
    """Return the NDCG after each epoch of each job, with the job that stops there."""
    return [
        (ndcg, job | {"epochs": epoch})
        for job in jobs
        if (trial := _create_trial(bench, who, job | {"epochs": _MOST_EPOCHS, "with_curve": True}))
        for epoch, ndcg in enumerate(trial()["curve"], 1)
    ]


def _find_earliest(points: list[tuple[float, dict[str, Any]]], goal: float) -> dict[str, Any]:
    """Return the job that reaches the goal in the fewest epochs, or else the best."""
    return min(
        points, key=lambda point: (0, point[1]["epochs"]) if point[0] >= goal else (1, -point[0])
    )[1]
