import numpy as np

from mf_torch import config
from mf_torch.training.job import Job

TABLES = ["user_factors", "item_factors", "user_bias", "item_bias"]


def build_solver(frame, **settings):
    """Return an untrained solver for all the ratings in `frame`."""
    keywords = {"data.path": frame, "data.missing": [], "split": "none"} | settings
    job = Job.prepare(config.from_keywords(keywords))
    return job.settings.solver(job.settings.options, job.inputs.problem, job.device)


def copy_tables(model):
    """Return copies of p, q, b_u and b_i in double precision."""
    p, q, b_u, b_i = (getattr(model, name).weight.data.cpu().double().numpy() for name in TABLES)
    return [p, q, b_u[:, 0], b_i[:, 0]]


def assert_close(actual, expected, atol=1e-5):
    for actual_table, expected_table in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_table, expected_table, atol=atol)


def compute_objective(solver, lambda_=0.04):
    """Return the default objective on standardised ratings, as the manual defines it."""
    ratings = solver.problem.ratings
    p, q, b_u, b_i = copy_tables(solver.model)
    users = ratings.expand_rows()
    items = ratings.indices
    values = ratings.data.astype(float)
    deviation = values.std()
    errors = values - values.mean() - b_u[users] - b_i[items] - (p[users] * q[items]).sum(1)
    total = np.square(errors / deviation).sum()
    for factors, bias, rows in [(p, b_u, users), (q, b_i, items)]:
        total += (lambda_ * np.bincount(rows) + 4) @ np.square(factors).sum(1) / deviation
        total += 3 * np.square(bias / deviation).sum()
    return total
