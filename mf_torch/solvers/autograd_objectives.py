"""The objectives that `Autograd` minimizes, and the module that it trains with a ranking loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, normalize
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from mf_torch.data.randomness import derive_salt
from mf_torch.inference.torch_modules import score_matrix
from mf_torch.model import MatrixFactorization
from mf_torch.solvers.grid import Batch
from mf_torch.solvers.losses import RankingLoss
from mf_torch.solvers.objective import DescentOptions
from mf_torch.solvers.problem import Problem

Loss = RankingLoss | Callable[[Tensor, Tensor], Tensor]  # a function takes (predictions, ratings)


class RankingModule(nn.Module):
    """Scores a pair by p·q, or by cos(p, q) / `temperature` if that is set."""

    def __init__(self, users: Tensor, items: Tensor, temperature: float | None) -> None:
        super().__init__()
        self.users = nn.Embedding.from_pretrained(users, freeze=False, sparse=True)
        self.items = nn.Embedding.from_pretrained(items, freeze=False, sparse=True)
        self.temperature = temperature

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return (self._embed_users(users) * self._normalize(self.items(items))).sum(dim=1)

    def score_matrix(self, users: Tensor, items: Tensor) -> Tensor:
        return self._embed_users(users) @ self._normalize(self.items(items)).T

    def copy_factors_to(self, model: MatrixFactorization) -> None:
        """Give `model` factors whose dot products rank the items as this module does."""
        model.user_factors.weight.data[:] = self._normalize(self.users.weight.data)
        model.item_factors.weight.data[:] = self._normalize(self.items.weight.data)

    def _normalize(self, rows: Tensor) -> Tensor:
        return normalize(rows) if self.temperature else rows

    def _embed_users(self, users: Tensor) -> Tensor:
        return self._normalize(self.users(users)) / (self.temperature or 1)


class SgdObjective:
    """The objective of `solver=sgd`, summed over a batch: `batch_size=1` is the SGD update rule.

    Weight decay is in the loss, where it touches only the batch's rows. An optimizer's
    `weight_decay` would shrink every row at every step, which is another model.
    """

    def __init__(
        self,
        module: MatrixFactorization,
        options: DescentOptions,
        problem: Problem,
        device: torch.device,
    ) -> None:
        self.module = module
        self.options = options
        self.scale = options.get_scale(problem)
        self.max_error = options.get_error_limit(problem) or torch.finfo(torch.float32).max
        self.user_decay = torch.from_numpy(options.compute_decays(problem.ratings.row_counts)).to(
            device
        )
        self.item_decay = torch.from_numpy(options.compute_decays(problem.item_counts)).to(device)

    def start_epoch(self, epoch: int) -> None:
        gamma = self.options.compute_gamma(epoch)
        self.learning_rates = [gamma / self.scale] * 2 + [gamma] * 2  # factors, then biases

    def train_batch(self, batch: Batch) -> None:
        module = self.module
        users, items, ratings = batch
        loss = 2 * huber_loss(module(users, items), ratings, reduction="sum", delta=self.max_error)
        loss += self._compute_penalty(users, self.user_decay, module.user_factors, module.user_bias)
        loss += self._compute_penalty(items, self.item_decay, module.item_factors, module.item_bias)
        tables = [module.user_factors, module.item_factors, module.user_bias, module.item_bias]
        gradients = torch.autograd.grad(loss / 2, [table.weight for table in tables])
        for table, gradient, rate in zip(tables, gradients, self.learning_rates, strict=True):
            if gradient.is_cuda:  # index_add_ sums duplicate indices in a nondeterministic order
                gradient = gradient.coalesce()
            table.weight.data.index_add_(0, gradient._indices()[0], gradient._values(), alpha=-rate)

    def _compute_penalty(
        self, rows: Tensor, decay: Tensor, factors: nn.Module, bias: nn.Module
    ) -> Tensor:
        factor_decay, bias_decay = decay[rows].T
        factor_squares = factors(rows).square().sum(1)
        bias_squares = bias(rows).square().sum(1)
        return self.scale * factor_decay @ factor_squares + bias_decay @ bias_squares


class MeanLossObjective:
    """A batch's mean of `loss + lambda ‖outputs of the module's embeddings‖²`, for any module.

    The learning rates that `optimizer` comes with are scaled by the schedule of `options`.
    """

    def __init__(
        self,
        module: nn.Module,
        options: DescentOptions,
        problem: Problem,
        *,
        loss: Loss,
        optimizer: Optimizer,
        negative_count: int,
    ) -> None:
        self.module = module
        self.options = options
        self.loss = loss
        self.optimizer = optimizer
        self.negative_count = negative_count
        self.initial_rates = [group["lr"] for group in optimizer.param_groups]
        self.rated_items = torch.from_numpy(problem.item_counts).nonzero()[:, 0]
        self.generator = torch.Generator()

    def start_epoch(self, epoch: int) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.initial_rates, strict=True):
            group["lr"] = rate * self.options.compute_gamma(epoch) / self.options.gamma
        self.generator.manual_seed(int(derive_salt("negatives", self.options.seed, epoch)))

    def train_batch(self, batch: Batch) -> None:
        with _record_embedding_outputs(self.module) as outputs:
            loss = self._compute_loss(batch)
        if self.options.lambda_:
            squares = sum(rows.square().sum() for rows in outputs)
            loss = loss + self.options.lambda_ * squares / len(batch.values)
        self.optimizer.zero_grad()
        loss.backward()
        if not isinstance(self.optimizer, SGD | Adagrad | SparseAdam):  # accept sparse gradients
            for parameter in self.module.parameters():
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
        self.optimizer.step()

    def _compute_loss(self, batch: Batch) -> Tensor:
        users = batch.users.long()
        items = batch.items.long()
        scores = self.module(users, items).reshape(batch.values.shape)
        if not isinstance(self.loss, RankingLoss):
            return self.loss(scores, batch.values).mean()
        sample = torch.randint(
            len(self.rated_items), [self.negative_count], generator=self.generator
        )
        negatives = self.rated_items[sample].to(items.device)  # one sample for the whole batch
        negative_scores = score_matrix(self.module, users, negatives)
        negative_scores = negative_scores.masked_fill(items[:, None] == negatives, -torch.inf)
        return (self.loss.function(scores, negative_scores) * batch.values).mean()


@contextmanager
def _record_embedding_outputs(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list to which every `nn.Embedding` in `module` appends its outputs."""
    outputs: list[Tensor] = []
    hooks = [
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output))
        for layer in module.modules()
        if isinstance(layer, nn.Embedding)
    ]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()
