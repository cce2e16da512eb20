"""Conversion between `Factors` and torch modules, and scoring with a custom module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from mf_torch.arrays import Array, Floats, Integers, Rows
from mf_torch.backends.base import Backend, Search, TopK
from mf_torch.backends.cpu import CPU
from mf_torch.backends.cuda import find_device
from mf_torch.backends.torch import TorchBackend, get_backend, pad_scores
from mf_torch.data.csr import CSRMatrix
from mf_torch.model import MatrixFactorization
from mf_torch.scoring.factors import Factors

_BATCH_PAIRS = 2**17


def create_module(factors: Factors) -> MatrixFactorization:
    """Return a module that shares its weights with `factors`, until it is moved or cast."""
    biases = factors.user_bias[:, None], factors.item_bias[:, None]
    users, items, user_bias, item_bias = map(
        torch.from_numpy, (factors.users, factors.items, *biases)
    )
    return MatrixFactorization(users, items, user_bias, item_bias, factors.mean)


def find_backend(device: str | torch.device) -> Backend:
    """Validate `device` and return its backend."""
    return get_backend(find_device(device))


def view_factors(module: MatrixFactorization) -> Factors:
    """Return the module's weights on its device: the same memory, if they are float32."""
    layers = module.user_factors, module.item_factors, module.user_bias, module.item_bias
    users, items, user_bias, item_bias = (_view_table(layer.weight) for layer in layers)
    backend = get_backend(module.mean.device)
    mean = float(module.mean)
    return Factors(users, items, user_bias[:, 0], item_bias[:, 0], mean, backend=backend)


@dataclass(frozen=True, eq=False)
class ModuleScorer:
    """The `Scorer` of a custom module."""

    module: nn.Module
    user_counts: Integers  # of training ratings
    item_counts: Integers
    default: float  # the score of a pair whose user or item has no training rating

    backend = CPU

    def to(self, backend: Backend) -> Self:
        """The module stays on its device, and the arguments and results in host memory."""
        return self

    def predict(self, users: Rows, items: Rows) -> Floats:
        is_known = np.ones(len(users), bool)
        for rows, counts in [(users, self.user_counts), (items, self.item_counts)]:
            is_known &= (rows >= 0) & (rows < len(counts)) & (counts.take(rows, mode="clip") > 0)
        scores = np.full(len(users), self.default, np.float32)
        scores[is_known] = _predict_in_batches(self.module, users[is_known], items[is_known])
        return scores

    def create_search(self, penalty: Floats, query_count: int) -> Search:
        backend = TorchBackend(next(self.module.parameters()).device)
        has_score_matrix = callable(getattr(self.module, "score_matrix", None))
        pair_count = _BATCH_PAIRS * (32 if has_score_matrix else 1)
        item_batches = torch.arange(len(penalty), device=backend.device).split(pair_count)
        bias = backend.to_device(penalty)

        @torch.no_grad()
        def compute_scores(users: Tensor) -> Tensor:
            batches = [score_matrix(self.module, users, items) for items in item_batches]
            scores = torch.cat(batches, 1).float() + bias
            # NaN would sort first. An infinite score of an excluded item also gives one.
            return pad_scores(scores.masked_fill_(scores.isnan(), -torch.inf))

        search_on_device = backend.search_scores(compute_scores, max(1, pair_count // len(bias)))

        def search(users: Rows, n: int, excluded: Sequence[CSRMatrix]) -> TopK:
            matrices = [backend.to_matrix(ratings, with_values=False) for ratings in excluded]
            items, scores = search_on_device(backend.to_device(users).long(), n, matrices)
            return backend.to_host(items), backend.to_host(scores)

        return search


@torch.no_grad()
def _predict_in_batches(module: nn.Module, users: Rows, items: Rows) -> Floats:
    device = next(module.parameters()).device
    scores = np.empty(len(users), np.float32)
    for start in range(0, len(users), _BATCH_PAIRS):
        batch = slice(start, start + _BATCH_PAIRS)
        pairs = (
            torch.from_numpy(rows[batch].astype(np.int64)).to(device) for rows in (users, items)
        )
        scores[batch] = module(*pairs).reshape(-1).float().cpu().numpy()
    return scores


def score_matrix(module: nn.Module, users: Tensor, items: Tensor) -> Tensor:
    """Return the (users, items) score matrix, from `module.score_matrix` if that is defined."""
    if callable(method := getattr(module, "score_matrix", None)):
        return method(users, items)
    return module(*torch.cartesian_prod(users, items).T).reshape(len(users), len(items))


def _view_table(weight: Tensor) -> Array:
    table = weight.detach().float()
    table = table if table.stride(1) == 1 else table.contiguous()  # as kernels need it
    return table.numpy() if table.is_cpu else table
