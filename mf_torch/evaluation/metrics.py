"""The metrics. Curves, early stopping, leaderboards, searches and `evaluate` all use these."""

from dataclasses import dataclass

LIST_LENGTH = 10  # the k of the top-k metrics in training


@dataclass(frozen=True)
class Metric:
    name: str  # also its field in `ErrorMetrics` or `RankingMetrics`
    title: str
    higher_is_better: bool
    scores_lists: bool  # True for a top-k metric, False for a prediction error

    def format_key(self, split: str) -> str:
        """Return the metric's key in `metrics.json` for `split`, such as `valid_rmse`."""
        return f"{split}_{self.name}"

    def to_loss(self, score: float) -> float:
        """Return a number that is lower for a better score."""
        return -score if self.higher_is_better else score


RMSE = Metric("rmse", "RMSE", higher_is_better=False, scores_lists=False)
MAE = Metric("mae", "MAE", higher_is_better=False, scores_lists=False)
PRECISION = Metric("precision", "Precision", higher_is_better=True, scores_lists=True)
RECALL = Metric("recall", "Recall", higher_is_better=True, scores_lists=True)
NDCG = Metric("ndcg", "NDCG", higher_is_better=True, scores_lists=True)
COVERAGE = Metric("coverage", "Coverage", higher_is_better=True, scores_lists=True)

ERROR_METRICS = (RMSE, MAE)
RANKING_METRICS = (PRECISION, RECALL, NDCG, COVERAGE)
METRICS = {metric.name: metric for metric in (*ERROR_METRICS, *RANKING_METRICS)}


def format_score(score: float) -> str:
    """Format `score` with four decimals, or in scientific notation if very small or large."""
    return f"{score:.4f}" if not score or 1e-3 <= abs(score) < 1e7 else f"{score:.3e}"
