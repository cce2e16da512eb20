"""Synthetic ratings in the shapes of public data sets, for timing. Accuracy needs real data."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_RANK = 32
_CHUNK = 1_000_000


class Shape(NamedTuple):
    users: int
    items: int
    ratings: int
    head: float = 0.01  # the share of the items that are about as popular as the first

    def scale_by(self, fraction: float) -> "Shape":
        """Return a shape with this share of the ratings, and the same density."""
        users, items = (max(300, int(rows * fraction**0.5)) for rows in (self.users, self.items))
        return Shape(users, items, max(5000, int(self.ratings * fraction)), self.head)


SHAPES = {
    "synthetic-100k": Shape(943, 1_682, 100_000),
    "synthetic-1m": Shape(6_040, 3_706, 1_000_000),
    "synthetic-10m": Shape(69_878, 10_677, 10_000_000),
    "synthetic-32m": Shape(200_948, 84_432, 32_000_000),
    "synthetic-100m": Shape(480_189, 17_770, 100_000_000),
    "synthetic-sparse": Shape(2_000_000, 500_000, 10_000_000),
    "synthetic-hot": Shape(2_000_000, 20_000, 10_000_000, head=0.0002),
    "synthetic-tail": Shape(40_000, 1_500_000, 820_000, head=0.003),
    "synthetic-wide": Shape(100_000, 20_000, 5_000_000, head=0.2),
    "synthetic-catalogue": Shape(1_100_000, 500_000, 10_000_000, head=0.2),
}


def make_ratings(shape: Shape, seed: int = 0) -> pd.DataFrame:
    """Return half stars from a biased low-rank model, grouped by user, with heavy-tailed counts."""
    rng = np.random.default_rng(seed)
    user, item = np.divmod(_draw_distinct_pairs(rng, shape), shape.items)
    strength = np.arange(1, _RANK + 1) ** -0.5
    strength *= 0.55 / np.linalg.norm(strength)
    tastes = (rng.standard_normal((shape.users, _RANK)) * strength).astype(np.float32)
    traits = rng.standard_normal((shape.items, _RANK)).astype(np.float32)
    score = 3.5 + rng.normal(0, 0.4, shape.users)[user] + rng.normal(0, 0.45, shape.items)[item]
    for start in range(0, shape.ratings, _CHUNK):
        rows = slice(start, start + _CHUNK)
        score[rows] += np.einsum("ij,ij->i", tastes[user[rows]], traits[item[rows]])
    columns = {
        "userId": user + 1,
        "movieId": item + 1,
        "rating": np.clip(np.round(2 * (score + rng.normal(0, 0.75, shape.ratings))) / 2, 0.5, 5),
        "timestamp": rng.integers(9 * 10**8, 16 * 10**8, shape.ratings),
    }
    return pd.DataFrame(columns)


def _draw_distinct_pairs(rng: np.random.Generator, shape: Shape) -> NDArray[np.int64]:
    """Return sorted, distinct keys `user * items + item`."""
    users, items, count, head = shape
    activity = np.minimum(rng.lognormal(0, 1.1, users), 60)
    popularity = rng.permutation((np.arange(items) + items * head) ** -1.3)
    keys = np.empty(0, np.int64)
    while len(keys) < count:
        more = int(1.2 * (count - len(keys))) + 1000
        user = np.repeat(np.arange(users), rng.multinomial(more, activity / activity.sum()))
        item = rng.choice(items, more, p=popularity / popularity.sum())
        keys = np.sort(np.concatenate([keys, user * items + item]))
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
    return np.delete(keys, rng.choice(len(keys), len(keys) - count, replace=False))
