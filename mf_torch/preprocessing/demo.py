"""Synthetic films and ratings with latent genre preferences, for use without a download."""

import numpy as np
import pandas as pd

GENRES = [
    "Space Opera",
    "Horror Night",
    "Romantic Comedy",
    "Western Trail",
    "Crime Story",
    "Cartoon Adventure",
    "War Epic",
    "Nature Documentary",
]
NUM_USERS = 1000
FILMS_PER_GENRE = 50
RATINGS_PER_USER = 60


def make_demo() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the ratings and the films. A user's genre affinity drives exposure and rating."""
    rng = np.random.default_rng(0)
    number, genre = np.divmod(np.arange(len(GENRES) * FILMS_PER_GENRE), len(GENRES))
    names = [GENRES[index] for index in genre]
    titles = [f"{name} {n} ({1980 + n % 45})" for name, n in zip(names, number + 1, strict=True)]
    films = {"item": 1 + np.arange(len(genre)), "title": titles, "genre": names}
    affinity = rng.normal(0, 0.8, (NUM_USERS, len(GENRES)))
    item_bias = rng.normal(0, 0.3, len(genre))
    user_bias = rng.normal(0, 0.3, NUM_USERS)

    frames = []
    for user in range(NUM_USERS):
        exposure = np.exp(affinity[user, genre]) / np.sqrt(number + 5)
        items = rng.choice(len(genre), RATINGS_PER_USER, replace=False, p=exposure / exposure.sum())
        frames.append(np.column_stack([np.full(len(items), user), items]))
    users, items = np.concatenate(frames).T
    mean_ratings = 3 + user_bias[users] + item_bias[items] + affinity[users, genre[items]]
    ratings = {
        "user": users + 1,
        "item": items + 1,
        "rating": np.clip(np.round(rng.normal(mean_ratings, 0.5)), 1, 5),
        "timestamp": rng.integers(1_500_000_000, 1_700_000_000, len(users)),
    }
    return pd.DataFrame(ratings), pd.DataFrame(films)
