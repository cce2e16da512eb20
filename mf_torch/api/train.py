"""`mf_torch.train`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, overload

import torch

from mf_torch import config
from mf_torch.api.keywords import convert_to_config_keys
from mf_torch.api.trained_module import TrainedModule
from mf_torch.errors import UserError
from mf_torch.io import Source
from mf_torch.recommender import Recommender
from mf_torch.runs.run_directory import claim_directory
from mf_torch.solvers.autograd import Autograd, CustomComponents, ModuleFactory, OptimizerFactory
from mf_torch.solvers.autograd_objectives import Loss
from mf_torch.solvers.losses import RankingLoss
from mf_torch.training.job import Job, choose_thread_count, use_threads
from mf_torch.training.progress import is_interactive, show_bar
from mf_torch.training.results import build_recommender
from mf_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)

_CUSTOM_MODULE_SOLVER_KEYS = ("loss", "schedule", "batch_size", "shuffle", "negatives")


@overload
def train(*tables: Source, module: ModuleFactory, **settings: Any) -> TrainedModule: ...


@overload
def train(*tables: Source, module: None = None, **settings: Any) -> Recommender: ...


def train(  # type: ignore[misc]
    ratings: Source = None,
    items: Source = None,
    test: Source = None,
    *,
    users: Source = None,
    folder: str | PathLike[str] | None = None,
    module: ModuleFactory | None = None,
    loss: str | Loss | None = None,
    optimizer: OptimizerFactory | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Recommender | TrainedModule:
    """Train a model on ratings or events.

    A table is a path, a DataFrame, an object with Arrow's stream interface, or a sparse matrix.

    Args:
        ratings: Table of ratings or events. None selects the demo data.
        items: Table of item titles and attributes.
        test: Table of test ratings. By default the test set is split from `ratings`.
        users: Table of user attributes.
        folder: New output directory for the run. By default nothing is written.
        module: A custom `nn.Module` that maps user and item row indices to scores, or a function
            that creates one from the user count and the item count.
        loss: "mse", "bpr", "softmax", a function of predictions and ratings, or a `RankingLoss`.
        optimizer: A function from the parameters to a `torch.optim.Optimizer`, such as its class.
        progress: Whether to show a progress bar. By default, in a notebook or on a terminal.
        **settings: The config keys of `mf-torch train`, with the same defaults: `k=64`,
            `lambda_=0.04`, `solver="bayes"`, `split="temporal"`. Keywords such as
            `columns={"user": "Customer"}`, `missing=[-1]` and `item_features=["genres"]` set those
            keys of `data`. Pass any other dotted key as `**{"split.seed": 1}`.

    Returns:
        A `Recommender`, or a `TrainedModule` if `module` is set.

    Raises:
        UserError: If a table or a setting is invalid.

    Example:
        >>> ratings = pd.DataFrame({"user": [1, 1, 2], "item": [7, 8, 7], "rating": [5, 2, 4]})
        >>> mf_torch.train(ratings, k=2, split="none")
        <Recommender: 2 users, 2 items, k=2>
    """
    custom = CustomComponents(module, None if isinstance(loss, str) else loss, optimizer)
    if loss is not None:  # a custom loss takes the defaults of the built-in loss of its kind
        builtin_loss = "softmax" if isinstance(loss, RankingLoss) else "mse"
        settings = {"loss": builtin_loss if custom.loss else loss} | settings
    keys = convert_to_config_keys(
        {"ratings": ratings, "items": items, "test": test, "users": users}, settings
    )
    if is_custom := custom != CustomComponents():
        custom = replace(custom, keeps_learning_rate=optimizer is not None and "gamma" not in keys)
        keys = _resolve_custom_keys(keys, custom)
    resolved_settings = config.from_keywords(keys)

    with use_threads(choose_thread_count(resolved_settings)):
        job = Job.prepare(resolved_settings)
        logger.log(logging.WARNING if job.inputs.left_out else logging.INFO, job.inputs.description)
        progress_callback = (
            show_bar if (is_interactive() if progress is None else progress) else None
        )
        if is_custom:
            with _use_seeded_rng(job):
                trainer = Trainer(job, partial(Autograd, custom=custom))
                model = _run_training(trainer, folder, progress_callback)
        else:
            model = _run_training(Trainer(job), folder, progress_callback)
    return model if module is None else TrainedModule(model)


def _resolve_custom_keys(keys: dict[str, Any], custom: CustomComponents) -> dict[str, Any]:
    if keys.get("solver", "autograd") != "autograd" or "experiment" in keys:
        raise UserError('A custom module, loss or optimizer requires solver="autograd".')
    if custom.module is None:
        return {"solver": "autograd"} | keys
    for key in keys:
        group, _, name = key.partition(".")
        is_unused = group == "solver" and name not in ("", *_CUSTOM_MODULE_SOLVER_KEYS)
        if key == "k" or is_unused or (group == "ranker" and keys[key] != "none"):
            raise UserError(f"A custom module has no use for {key}.")
    no_features: dict[str, Any] = {"data.item_features": [], "data.user_features": []}
    return {"solver": "autograd", "ranker": "none"} | keys | no_features


def _run_training(
    trainer: Trainer, output_directory: str | PathLike[str] | None, progress_callback: Any
) -> Recommender:
    def run_epochs(trainer: Trainer) -> Trainer:
        epochs = trainer.run_epochs()
        for epoch_metrics in progress_callback(trainer, epochs) if progress_callback else epochs:
            logger.debug("%s", epoch_metrics)
        return trainer

    if output_directory is None:
        return build_recommender(
            run_epochs(trainer), lambda job: run_epochs(Trainer(job.resolve_settings()))
        )

    from mf_torch.training.run import run_training  # TensorBoard and matplotlib are slow to import

    with claim_directory(Path(output_directory).expanduser()) as run_directory:
        return run_training(trainer, run_directory, watch=progress_callback)


@contextmanager
def _use_seeded_rng(job: Job) -> Iterator[None]:
    with torch.random.fork_rng([job.device] if job.device.type == "cuda" else []):
        # torch.manual_seed would also reseed the other GPUs, whose state is not restored.
        torch.default_generator.manual_seed(job.settings.options.seed)
        if job.device.type == "cuda":
            torch.cuda.manual_seed(job.settings.options.seed)
        yield
