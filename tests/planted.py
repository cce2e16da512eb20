"""Ratings with a known answer, and ways to look at what was made of them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mf_torch.inference.torch_modules import create_module

NOISE = 0.2
SOLVERS = ("sgd", "als", "bayes", "svd", "autograd")  # that predict ratings


def make_low_rank_ratings(users=150, items=80, density=0.5, seed=0):
    """A rank-3 matrix with biases, plus noise. Its deviation is about 1."""
    rng = np.random.default_rng(seed)
    full = rng.normal(0, 0.7, (users, 3)) @ rng.normal(0, 0.7, (3, items))
    full += 3 + rng.normal(0, 0.3, (users, 1)) + rng.normal(0, 0.3, items)
    user, item = np.nonzero(rng.random(full.shape) < density)
    rating = rng.normal(full[user, item], NOISE).round(3)
    time = 10**9 + rng.permutation(len(user))
    return pd.DataFrame({"user": user, "item": item, "rating": rating, "timestamp": time})


def make_clicks(users=200, items=90, each=12, seed=0):
    """Events of users who keep to one of three groups of items, but for one click in ten."""
    rng = np.random.default_rng(seed)
    user = np.arange(users).repeat(each)
    group = np.where(rng.random(len(user)) < 0.9, user % 3, rng.integers(0, 3, len(user)))
    item = 3 * (rng.random(len(user)) ** 1.5 * (items // 3)).astype(int) + group
    return pd.DataFrame({"user": user, "item": item, "time": 10**9 + rng.permutation(len(user))})


def make_ratings_with_attributes(users=120, items=120, seed=0):
    """Ratings, items and users. A user watches and likes the genre of their id modulo 3."""
    rng = np.random.default_rng(seed)
    is_own = np.arange(users)[:, None] % 3 == np.arange(items) % 3
    user, item = np.nonzero(rng.random(is_own.shape) < np.where(is_own, 0.6, 0.15))
    rating = rng.normal(2 + 2.5 * is_own[user, item], NOISE).round(1)
    films = [
        (n, f"Film {n} ({1990 + n % 7})", f"G{n % 3}", f"t{n % 4}|u{n % 5}") for n in range(items)
    ]
    return (
        pd.DataFrame({"user": user, "item": item, "rating": rating}),
        pd.DataFrame(films, columns=["item", "title", "genre", "tags"]),
        pd.DataFrame({"user": range(users), "group": [f"fan of {n % 3}" for n in range(users)]}),
    )


def index_by_pair(ratings, user_ids, item_ids):
    """Return a Ratings matrix as {(user id, item id): rating}."""
    users = user_ids.take(ratings.expand_rows())
    items = item_ids.take(ratings.indices)
    pairs = zip(users.to_pylist(), items.to_pylist(), strict=True)
    return dict(zip(pairs, ratings.data.tolist(), strict=True))


def collect_held_out(model):
    """Return the validation and test ratings, as `triples` does."""
    parts = (
        index_by_pair(part, model.user_ids, model.item_ids) for part in model.held_out.values()
    )
    return {pair: rating for part in parts for pair, rating in part.items()}


def read_weights(model):
    """Return the tensors of a model, or of the one in a run's folder, as arrays."""
    if isinstance(model, str | Path):
        return load_file(Path(model, "model/weights.safetensors"))
    arrays = _read_state(model.module)
    if second := getattr(model, "ranking", None):
        arrays |= {f"ranking.{name}": x for name, x in _read_state(create_module(second)).items()}
    return arrays


def _read_state(module):
    return {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def assert_same_weights(first, second):
    np.testing.assert_equal(read_weights(first), read_weights(second))


def read_metrics(run_directory):
    return json.loads(Path(run_directory, "metrics.json").read_text())


def read_tensorboard_events(run_directory):
    return EventAccumulator(str(run_directory), purge_orphaned_data=False).Reload()


def read_curve(run_directory, tag):
    return [
        (event.step, event.value) for event in read_tensorboard_events(run_directory).Scalars(tag)
    ]
