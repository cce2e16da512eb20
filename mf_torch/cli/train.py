"""`mf-torch train`: its flags and help. The work is in `train_one.py` and `sweep.py`."""

import argparse
from pathlib import Path

from mf_torch.cli.arguments import Parser
from mf_torch.errors import UserError
from mf_torch.parallel import resources

_MIN_ADDRESS_SPACE = 1.5e9  # bytes of address space, even with torch's CPU build

_HELP = """\
Train a model, or with -m a sweep of them. Settings are Hydra overrides: key=value.

data:
  data=ml-100k           a named set: demo (default), ml-100k, ml-1m, ml-10m, ml-20m,
                         ml-25m, ml-32m, ml-latest-small
  data.path=FILE         your ratings or events: a file, a directory of parts, or MovieLens' zip
  data.items_path=FILE   titles, genres and other attributes; data.users_path for the users'
  data.item_features=auto   or the columns to learn from, as [genres,year]; also .user_features
  data.test_path=FILE    a test file, instead of the split
  data.columns.user=X    a column's name or position; also .item, .rating, .count, .time (or none)
  data.item_columns.title=X   the same in the file of titles; also .item
  data.kind=auto         or ratings, or events: clicks, plays, purchases
  data.missing=-1        a value that means "not rated"; several as "data.missing=[0,99]"
  split=random           or per_user, latest, temporal, kfold, none

model:
  solver=sgd             or bayes (the most accurate), als, svd, autograd; ials for events
  solver.loss=bpr        or softmax: with solver=autograd, factors that rank
  ranker=ials            or none: the factors that recommend, beside those that predict
  experiment=funk        or pca: the preset of a classic recipe
  k, gamma, lambda       the number of factors, the learning rate, the weight decay
  epochs, seed
  patience=3             stop after this many epochs with no gain on validation
  metric=rmse            or ndcg: what patience and sweeps choose by

running:
  device=auto            or cpu, cuda
  threads=N              the default is all the cores
  resume=DIR             resume a stopped run or sweep
  hydra.run.dir=DIR      the output directory; hydra.sweep.dir for a sweep
  launcher=joblib        or slurm: run a sweep's jobs in parallel
  search=optuna          search ranges, instead of a grid
"""
_EXAMPLES = """\
examples:
  mf-torch train
  mf-torch train data.path=ratings.csv data.items_path=movies.csv k=64 epochs=30
  mf-torch train data=ml-100k -m k=16,64 lambda=0.02,0.05
"""


def main(argv: list[str]) -> None:
    parser = Parser(
        "mf-torch train",
        description=_HELP,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values: k=16,64")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config")
    parser.add_argument("-cd", "--config-dir", type=Path, help="a directory of additional configs")
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        parser.error(f"there is no flag {unknown[0]}. Write settings as key=value, as in k=64.")

    if resources.get_address_space_limit() < _MIN_ADDRESS_SPACE:  # some abort instead of raising
        raise UserError(
            f"ulimit -v allows {resources.get_address_space_limit() / 1e9:.3g} GB of memory, and "
            f"the libraries alone need {_MIN_ADDRESS_SPACE / 1e9:.3g} GB or more. Raise it."
        )

    from mf_torch.cli.train_command import TrainCommand  # --help does not wait for torch

    command = TrainCommand.parse(arguments.overrides, arguments.config_dir, arguments.multirun)
    if arguments.cfg:
        print(command.format_yaml(arguments.cfg), end="")
    elif command.is_sweep:
        from mf_torch.cli.sweep import run_sweep_command

        run_sweep_command(command)
    else:
        from mf_torch.cli.train_one import train_one

        train_one(command)
