"""Who reaches a peer's best test RMSE first."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from benchmarks.runner import US, Runner

Setting = dict[str, Any]

_TOLERANCE = 0.001  # of RMSE, so that the peer need not wait for its last digit
_EPOCHS = (3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40)


class Contender(NamedTuple):
    name: str
    function: str
    settings: list[Setting]
    epochs: Sequence[int] = _EPOCHS
    probes: Sequence[int] = ()  # shorter runs that each setting gets too, since it may overfit


def compare_with_libmf(bench: Runner) -> None:
    """Each side has six settings, which span its best on validation parts of both data sets."""
    baseline_results = _build_grid(eta=[0.05, 0.1], decay=[0.03, 0.05, 0.07])
    ours = _build_grid(gamma=[0.04, 0.06], **{"lambda": [0.03, 0.04]})
    ours += _build_grid(gamma=[0.04, 0.06], **{"lambda": [0.02], "solver.init_std": [0.002]})
    sides = [("LIBMF", "fit_libmf", baseline_results), (US, "fit", ours)]
    for shape in ("synthetic-10m", "synthetic-1m"):
        _compare_time_to_accuracy(
            bench, "sgd", shape, *(Contender(*side, probes=[12, 20]) for side in sides)
        )


def compare_with_cmfrec(bench: Runner) -> None:
    cmfrec = Contender("cmfrec", "fit_cmfrec", _build_grid(decay=[0.035, 0.05]), [3, 4, 6, 10], [6])
    settings = _build_grid(solver=["als"], **{"lambda": [0.02, 0.03]})
    _compare_time_to_accuracy(
        bench, "als", "synthetic-10m", cmfrec, Contender(US, "fit", settings, _EPOCHS[:9], [6])
    )


def compare_with_myfm(bench: Runner) -> None:
    myfm = Contender("myFM", "fit_myfm", [{}], [30, 50, 75, 100])
    ours = Contender(US, "fit", [{"solver": "bayes"}], [10, 15, 20, 30, 50, 75, 100])
    _compare_time_to_accuracy(bench, "bayes", "synthetic-1m", myfm, ours)


def _build_grid(**values: list[Any]) -> list[Setting]:
    return [
        dict(zip(values, combination, strict=True)) for combination in product(*values.values())
    ]


def _compare_time_to_accuracy(
    bench: Runner, solver: str, shape: str, peer: Contender, ours: Contender
) -> None:
    """Find each side's quickest way to the goal, by one and the same search, then time those.

    Both sides choose among their settings by the test RMSE. That is fair in a race, and no way to
    measure accuracy.
    """
    work = f"{solver} to within {_TOLERANCE} of {peer.name}'s best RMSE, {shape}"
    searches = [
        _EpochSearch(bench, shape, side) for side in [peer] * bool(bench.peers_python) + [ours]
    ]
    goal = searches[0].find_best_rmse() + _TOLERANCE
    winners = {search.side.name: search.find_fastest(goal) for search in searches}
    for search in searches:
        setting = winners[search.side.name]["setting"]
        points = [point for point in search.points.values() if point["setting"] == setting]
        bench.curves += [
            x | {"race": f"{solver}, {bench.files.get_label(shape)}"}
            for x in sorted(points, key=lambda x: x["epochs"])
        ]
    results = bench.run_interleaved({who: point["trial"] for who, point in winners.items()})
    missed = " (not reached)" * (winners[US]["rmse"] > goal)
    bench.report(work + missed, "s", "seconds", results, rival=peer.name)
    bench.report("test RMSE at that point", "RMSE", "rmse", results, rival=peer.name)


class _EpochSearch:
    def __init__(self, bench: Runner, shape: str, side: Contender) -> None:
        self.bench = bench
        self.data = bench.files.get_arrays(shape)
        self.side = side
        self.points: dict[tuple[int, int], Setting] = {}

    def find_best_rmse(self) -> float:
        lengths = [*self.side.probes, self.side.epochs[-1]]
        return min(
            self._run_trial(*combination)["rmse"]
            for combination in product(range(len(self.side.settings)), lengths)
        )

    def find_fastest(self, goal: float) -> Setting:
        """Shorten the runs for as long as one reaches the goal; or else return the best."""
        self.find_best_rmse()
        while reached := [key for key, point in self.points.items() if point["rmse"] <= goal]:
            fewest = min(epochs for _, epochs in reached)
            shorter = [epochs for epochs in self.side.epochs if epochs < fewest][-1:]
            able = sorted({n for n, _ in reached}, key=lambda n: (n, fewest) not in reached)
            if not any(
                self._run_trial(*combination)["rmse"] <= goal
                for combination in product(able, shorter)
            ):
                return next(self.points[key] for key in reached if key[1] == fewest)
        return min(self.points.values(), key=lambda point: point["rmse"])

    def _run_trial(self, number: int, epochs: int) -> Setting:
        if (number, epochs) not in self.points:
            side = self.side
            setting = self.side.settings[number]
            make = self.bench.create_own_trial if side.name == US else self.bench.create_peer_trial
            trial = make(side.function, data=self.data, epochs=epochs, **setting)
            point = {"who": side.name, "setting": setting, "epochs": epochs, **(figures := trial())}
            # It counts as the first timing, since some peers take minutes.
            pending_results = [figures]
            self.points[number, epochs] = point | {
                "trial": lambda: pending_results.pop() if pending_results else trial()
            }
        return self.points[number, epochs]
