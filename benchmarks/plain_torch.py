"""The update rule of `sgd` in plain PyTorch at its quickest: minibatches, and no autograd."""

import time

import torch

from benchmarks.worker import Figures, compute_rmse, get_shape, load, serve

# our defaults
_K = 80
_GAMMA = 0.05
_LAMBDA = 0.04
_FACTOR_PRIOR = 4
_BIAS_PRIOR = 3


def measure_rates(data: str, epochs: int, batch_sizes: list[int], device: str) -> Figures:
    """Return the updates a second after the first epoch, and the test RMSE, for each size."""
    train, test = load(data)
    mean = float(train.values.mean())
    deviation = float(train.values.std())
    torch.manual_seed(0)
    order = torch.randperm(len(train.values), device=device)
    users, items, values = (torch.from_numpy(column).to(device)[order] for column in train)
    values = (values - mean) / deviation
    sides = [*zip((users, items), get_shape(train, test), strict=True)]
    user_decay, item_decay = (_compute_decays(rows, size) for rows, size in sides)

    def fit(batch_size: int) -> Figures:
        # A row ends in its bias, so that a side takes one lookup and one update.
        p, q = (0.02 * torch.randn(size, _K + 1, device=device) for _, size in sides)
        batches = [
            *zip(*(column.split(batch_size) for column in (users, items, values)), strict=True)
        ]
        ends = []
        for epoch in range(1 + epochs):
            gamma = _GAMMA * (1 - epoch / (1 + epochs))
            for u, i, rating in batches:
                p_u = p.index_select(0, u)
                q_i = q.index_select(0, i)
                e = (rating - _compute_scores(p_u, q_i))[:, None]
                decay_p = user_decay.index_select(0, u).mul_(p_u)
                decay_q = item_decay.index_select(0, i).mul_(q_i)
                p_u[:, _K] = 1
                q_i[:, _K] = 1
                p.index_add_(0, u, decay_p.addcmul_(e, q_i, value=-1), alpha=-gamma)
                q.index_add_(0, i, decay_q.addcmul_(e, p_u, value=-1), alpha=-gamma)
            p[0].cpu()  # waits for the GPU
            ends.append(time.perf_counter())
        u, i = (torch.from_numpy(rows).to(device) for rows in test[:2])
        error = compute_rmse(
            mean + deviation * _compute_scores(p[u], q[i]).cpu().numpy(), train, test
        )
        return {"rate": len(values) * epochs / (ends[-1] - ends[0]) / 1e6, "rmse": error}

    return {"sizes": [fit(size) | {"batch_size": size} for size in batch_sizes]}


def _compute_scores(p_u: torch.Tensor, q_i: torch.Tensor) -> torch.Tensor:
    return (p_u[:, :_K] * q_i[:, :_K]).sum(1) + p_u[:, _K] + q_i[:, _K]


def _compute_decays(rows: torch.Tensor, size: int) -> torch.Tensor:
    counts = rows.bincount(minlength=size).clamp(min=1)[:, None]
    return torch.cat([(_LAMBDA + _FACTOR_PRIOR / counts).expand(-1, _K), _BIAS_PRIOR / counts], 1)


if __name__ == "__main__":
    serve(globals())
