"""The peers' side of each comparison. It runs in their own environment."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.worker import (
    THREADS,
    EpochTimer,
    Figures,
    Part,
    compute_rmse,
    get_shape,
    load,
    serve,
    time_call,
)

GRID = {"k": [16, 48, 80], "gamma": [0.005, 0.01], "lambda": [0.05, 0.1]}  # around Surprise's best


def measure_libmf_rate(data: str, k: int, epochs: int) -> Figures:
    """The difference of two fits leaves the setting up out."""
    train, _ = load(data)
    short, long = (_run_libmf(train, k, count, 0.05)[0] for count in (1, 1 + epochs))
    return {"rate": len(train.values) * epochs / (long - short) / 1e6}


def fit_libmf(data: str, epochs: int, eta: float, decay: float) -> Figures:
    train, test = load(data)
    seconds, model = _run_libmf(train, 80, epochs, decay, eta)
    # The wrapper's own predict gives wrong numbers.
    p = model.p_factors()
    q = model.q_factors()
    predictions = np.einsum(
        "ij,ij->i", p.take(test.users, 0, mode="clip"), q.take(test.items, 0, mode="clip")
    )
    return {"seconds": seconds, "rmse": compute_rmse(predictions, train, test)}


def _run_libmf(
    train: Part, k: int, epochs: int, decay: float, eta: float = 0.1
) -> tuple[float, Any]:
    from libmf import mf

    decays = {"lambda_p1": 0, "lambda_q1": 0, "lambda_p2": decay, "lambda_q2": decay}
    bins = max(20, 2 * THREADS + 1)
    model = mf.MF(
        k=k, nr_threads=THREADS, nr_bins=bins, nr_iters=epochs, eta=eta, quiet=True, **decays
    )
    return time_call(model.fit, np.column_stack(train).astype(np.float32))[0], model


def fit_cmfrec(data: str, epochs: int, decay: float) -> Figures:
    from cmfrec import CMF
    from scipy.sparse import coo_matrix

    train, test = load(data)
    shape = get_shape(train, test)
    model = CMF(
        k=80,
        lambda_=decay,
        scale_lam=True,
        niter=epochs,
        use_cg=True,
        finalize_chol=False,
        precompute_for_predictions=False,
        nthreads=THREADS,
        verbose=False,
    )
    seconds, _ = time_call(model.fit, coo_matrix((train.values, (train.users, train.items)), shape))
    return {
        "seconds": seconds,
        "rmse": compute_rmse(model.predict(test.users, test.items), train, test),
    }


def fit_myfm(data: str, epochs: int) -> Figures:
    """Bayesian MF with "who rated what" on both sides, in myFM's fast relational form."""
    import myfm
    from scipy import sparse

    train, test = load(data)
    users, items = get_shape(train, test)
    rated = sparse.csr_matrix((np.ones(len(train.users)), train[:2]), (users, items))

    def build_features(matrix: Any) -> Any:
        weights = sparse.diags(np.maximum(matrix.getnnz(axis=1), 1) ** -0.5)
        return sparse.hstack([sparse.identity(matrix.shape[0]), weights @ matrix], format="csr")

    sides = build_features(rated), build_features(rated.T.tocsr())

    def build_blocks(part: Part) -> list[Any]:
        return [myfm.RelationBlock(rows, side) for rows, side in zip(part[:2], sides, strict=True)]

    model = myfm.MyFMRegressor(rank=32)
    options = {"n_iter": epochs, "group_shapes": [users, items, items, users]}
    seconds, _ = time_call(
        model.fit, None, train.values.astype(float), build_blocks(train), **options
    )
    return {
        "seconds": seconds,
        "rmse": compute_rmse(model.predict(None, build_blocks(test)), train, test),
    }


def fit_implicit(
    data: str, weight: float, decay: float, epochs: int, with_curve: bool = False
) -> Figures:
    """Its objective is ours over `weight`, with one penalty for rows of all counts."""
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    train, test = load(data)
    events = _build_event_matrix(train, test)
    penalty = (
        decay * (events.nnz / weight / np.prod(events.shape) + 1) * np.prod(events.shape) ** 0.5
    )
    with threadpool_limits(1, "blas"):  # as it asks
        clock = EpochTimer(train, test, epochs, with_curve)
        model = AlternatingLeastSquares(
            128, penalty, 1 + 1 / weight, iterations=epochs, num_threads=THREADS, random_state=0
        )
        model.fit(
            events,
            False,
            lambda *_: clock.record_epoch(lambda: (model.user_factors, model.item_factors)),
        )
    return clock.get_figures()


def fit_irspack(
    data: str, weight: float, decay: float, epochs: int, with_curve: bool = False
) -> Figures:
    from irspack import IALSRecommender

    train, test = load(data)
    events = _build_event_matrix(train, test)
    options = {"alpha0": weight, "reg": decay, "n_threads": THREADS}
    clock = EpochTimer(train, test, epochs, with_curve)
    model = IALSRecommender(events, 128, **options)
    model.start_learning()
    for _ in range(epochs):
        model.run_epoch()
        clock.record_epoch(lambda: (model.get_user_embedding(), model.get_item_embedding()))
    return clock.get_figures()


def _build_event_matrix(train: Part, test: Part) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((np.ones_like(train.values), train[:2]), get_shape(train, test))


def train_surprise(csv: str, epochs: int) -> Figures:
    """Read a CSV, train on it and save the factors."""
    import surprise

    loading, ratings = time_call(lambda: _load_surprise_data(csv).build_full_trainset())
    fitting, model = time_call(surprise.SVD(n_factors=80, n_epochs=epochs).fit, ratings)
    np.savez("model.npz", model.pu, model.qi, model.bu, model.bi)
    return {"seconds": loading, "fit_seconds": fitting}


def predict_surprise(csv: str, pairs: int) -> Figures:
    import surprise

    data = _load_surprise_data(csv)
    model = surprise.SVD(n_factors=80, n_epochs=1).fit(data.build_full_trainset())
    asked = [rating[:3] for rating in data.raw_ratings[:pairs]]
    return {"seconds": time_call(model.test, asked)[0]}


def sweep_surprise(csv: str) -> Figures:
    import surprise
    from surprise.model_selection import GridSearchCV

    grid = {"n_factors": GRID["k"], "lr_all": GRID["gamma"], "reg_all": GRID["lambda"]}
    search = GridSearchCV(surprise.SVD, grid, measures=["rmse"], cv=5, refit=True, n_jobs=THREADS)
    search.fit(_load_surprise_data(csv))
    return {"rmse": search.best_score["rmse"]}


def _load_surprise_data(csv: str) -> Any:
    import pandas as pd
    import surprise

    frame = pd.read_csv(csv, usecols=[0, 1, 2])
    scale = frame["rating"].min(), frame["rating"].max()
    return surprise.Dataset.load_from_df(frame, surprise.Reader(rating_scale=scale))


def train_cornac(csv: str, epochs: int) -> Figures:
    """As `train_surprise`. A seed would hold Cornac to one thread, so it gets none."""
    import cornac
    import pandas as pd

    start_time = time.perf_counter()
    rows = pd.read_csv(csv, usecols=[0, 1, 2]).itertuples(index=False, name=None)
    ratings = cornac.data.Dataset.from_uir(list(rows))
    loading = time.perf_counter() - start_time
    fitting, model = time_call(
        cornac.models.MF(k=80, max_iter=epochs, num_threads=THREADS).fit, ratings
    )
    np.savez("model.npz", model.u_factors, model.i_factors, model.u_biases, model.i_biases)
    return {"seconds": loading, "fit_seconds": fitting}


def time_faiss_search(export: str, kind: str) -> Figures:
    """faiss is spared the hiding of rated items, and the ids."""
    # Its own OpenBLAS does not know the newest processors, and would run three times slower.
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    import faiss

    with np.load(export) as vectors:
        items = vectors["item_vectors"]
        queries = items if kind == "similar" else vectors["user_vectors"]
    index = faiss.IndexFlatIP(items.shape[1])
    index.add(items)
    return {"seconds": min(time_call(index.search, queries, 10)[0] for _ in range(3))}


def time_sparse_svd(data: str) -> Figures:
    """The centred matrix is never made dense. It gets the quicker of scipy's two exact methods."""
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import aslinearoperator, svds
    from threadpoolctl import threadpool_limits

    train, _ = load(data)
    matrix = csr_array((train.values.astype(float), train[:2]))
    ones = np.ones((matrix.shape[0], 1))
    center = matrix.mean(axis=0)[None]
    centred = aslinearoperator(matrix) - aslinearoperator(ones) @ aslinearoperator(center)
    with threadpool_limits(1, "blas"):  # which is the fastest on such thin products
        seconds = [time_call(svds, centred, 50, solver=name)[0] for name in ("arpack", "propack")]
    return {"seconds": min(seconds)}


if __name__ == "__main__":
    serve(globals())
