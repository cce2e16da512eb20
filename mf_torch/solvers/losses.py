"""Ranking losses: each compares a positive item's score with those of sampled negative items."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus


@dataclass(frozen=True)
class RankingLoss:
    """Marks a function as a ranking loss, for `mf_torch.train(loss=...)`.

    Args:
        function: Maps `(positives, negatives)` to the loss of each pair, of shape (batch_size,).
            `positives` has the pairs' scores, of shape (batch_size,). `negatives` has the scores of
            sampled items, of shape (batch_size, negative_count), with -inf where the sampled item
            is the pair's positive item.

    Example:
        >>> def compute_hinge_loss(positives, negatives):
        ...     return (1 - positives[:, None] + negatives).relu().mean(dim=1)
        >>> model = mf_torch.train(loss=mf_torch.RankingLoss(compute_hinge_loss), k=8, epochs=1)
    """

    function: Callable[[Tensor, Tensor], Tensor]


def bpr(positives: Tensor, negatives: Tensor) -> Tensor:
    """Bayesian personalized ranking: the mean of −log σ(positive − negative)."""
    return softplus(negatives - positives[:, None]).mean(dim=1)


def softmax(positives: Tensor, negatives: Tensor) -> Tensor:
    """Sampled softmax: the cross-entropy of the positive against the negatives."""
    return -torch.column_stack([positives, negatives]).log_softmax(dim=1)[:, 0]


RANKING_LOSSES = {"bpr": RankingLoss(bpr), "softmax": RankingLoss(softmax)}
