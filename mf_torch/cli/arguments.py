"""The commands' arguments and help. Nothing here may import a heavy library."""

import re
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from textwrap import indent
from typing import NoReturn

from mf_torch import __version__
from mf_torch.cli.terminal import escape_controls

COLUMN_ROLES = ("user", "item", "rating", "count", "time")

_EXAMPLES = """\
mf-torch train
mf-torch train data.path=ratings.csv data.items_path=movies.csv
mf-torch similar "Toy Story"
mf-torch similar --help"""

_ITEM_HELP = "an id, a title, or part of a title"

# argv cannot contain NUL, so a NUL prefix stops argparse from reading an id like `-a1` as a flag.
_ESCAPE_PREFIX = "\0"
_DASHED_VALUE = re.compile(r"-(?!-|h$|n(=?-?\d+)?$).+", re.DOTALL)


def parse_arguments(argv: list[str]) -> Namespace:
    """Parse any command but `train`, whose arguments are Hydra's."""
    escaped = [
        _ESCAPE_PREFIX + argument if _DASHED_VALUE.fullmatch(argument) else argument
        for argument in argv[1:]
    ]
    return _build_parser().parse_args([*argv[:1], *escaped] or ["--help"])


class Parser(ArgumentParser):
    """A parser that escapes control characters in its error messages."""

    def error(self, message: str) -> NoReturn:
        message = message.replace(_ESCAPE_PREFIX, "").replace(escape_controls(_ESCAPE_PREFIX), "")
        # argparse prints the name of the `type` function, as in "invalid _parse_integer value".
        super().error(escape_controls(message.replace("invalid _parse_", "invalid ")))


def _build_parser() -> ArgumentParser:
    parser = Parser(
        prog="mf-torch",
        description="Train a matrix factorization on ratings or events, then ask it questions.",
        epilog=_format_examples(_EXAMPLES),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"mf-torch {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands.add_parser("train", help="Train a model, or sweep over settings with -m.")
    for name, add_arguments in [
        ("similar", _add_similar_arguments),
        ("predict", _add_predict_arguments),
        ("recommend", _add_recommend_arguments),
        ("evaluate", _add_evaluate_arguments),
        ("update", _add_update_arguments),
        ("export", _add_export_arguments),
    ]:
        summary, examples = _HELP[name]
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_format_examples(examples),
            formatter_class=RawDescriptionHelpFormatter,
        )
        add_arguments(command)
        command.add_argument(
            "--run",
            type=_parse_path,
            metavar="DIR",
            help="a run, a sweep (its winner) or a saved model; by default the newest in outputs/",
        )
        if add_arguments not in (_add_update_arguments, _add_export_arguments):  # which write files
            command.add_argument(
                "--format", choices=["table", "csv", "json"], default="table", help="default: table"
            )
    return parser


_HELP = {
    "similar": (
        "List the items most like an item, by the cosine of their factors.",
        'mf-torch similar "Toy Story" -n 5\nmf-torch similar --all --format csv > neighbours.csv',
    ),
    "predict": (
        "Predict a user's rating of an item.",
        "mf-torch predict 196 242\nmf-torch predict --pairs pairs.csv --format json",
    ),
    "recommend": (
        "List the best items that a user has not rated.",
        "mf-torch recommend 196 197 --explain\nmf-torch recommend --ratings mine.csv",
    ),
    "evaluate": (
        "Measure predictions and rankings on test ratings, beside two baselines.",
        "mf-torch evaluate\nmf-torch evaluate test.csv -n 20",
    ),
    "update": (
        "Add new ratings, events, users and items without retraining, and write a new run.",
        "mf-torch update today.csv\nmf-torch update --items new-films.csv --out outputs/tuesday",
    ),
    "export": (
        "Write the embeddings, with their ids, titles and biases.",
        "mf-torch export embeddings.npz\nmf-torch export index.parquet --vectors recommend",
    ),
}


def _add_similar_arguments(command: ArgumentParser) -> None:
    group = command.add_mutually_exclusive_group(required=True)
    group.add_argument("item", nargs="?", type=_parse_text, metavar="ITEM", help=_ITEM_HELP)
    group.add_argument("--all", action="store_true", help="the neighbours of every item")
    command.add_argument(
        "--by",
        choices=["both", "ratings", "ranking"],
        default="both",
        help="which factors to compare; default: the mean of both cosines",
    )
    command.add_argument("--user", action="store_true", help="ITEM is a user: list similar users")
    _add_title(command)
    _add_device(command, "with --all, ")
    _add_list_options(command)
    _add_filters(command)


def _add_predict_arguments(command: ArgumentParser) -> None:
    command.usage = "%(prog)s (USER ITEM | --pairs FILE) [options]"
    # With nargs="?", argparse would not let a flag stand between the two.
    command.add_argument(
        "user", type=_parse_text, metavar="USER", help="a user's id"
    ).required = False
    command.add_argument("item", type=_parse_text, metavar="ITEM", help=_ITEM_HELP).required = False
    command.add_argument(
        "--pairs", type=_parse_path, metavar="FILE", help="a table of users and items"
    )
    _add_title(command)
    command.add_argument(
        "--raw", action="store_true", help="unclipped scores, even if they are not ratings"
    )
    command.add_argument("--std", action="store_true", help="add the standard deviation (bayes)")
    _add_columns(command, ratings=False)


def _add_recommend_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("users", nargs="*", type=_parse_text, metavar="USER", help="a user's id")
    add("--all", action="store_true", help="a list for every user")
    add(
        "--ratings",
        type=_parse_path,
        metavar="FILE",
        help="a new user's items (ids or titles) and ratings, or fresh ones of USER",
    )
    add("--explain", action="store_true", help="add the user's items that led to each")
    add("--fallback", action="store_true", help="give an unknown user the most popular items")
    _add_device(command, "with --all, ")
    _add_include_seen(command)
    _add_list_options(command)
    _add_filters(command)
    _add_columns(command, ratings=True)


def _add_evaluate_arguments(command: ArgumentParser) -> None:
    text = "ratings to test the model on; by default the run's test set"
    command.add_argument("file", nargs="?", type=_parse_path, metavar="FILE", help=text)
    _add_include_seen(command)
    command.add_argument(
        "--threshold",
        type=_parse_number,
        metavar="RATING",
        help="the lowest rating that counts as relevant; by default the top quarter of the scale",
    )
    _add_device(command)
    _add_list_options(command)
    _add_columns(command, ratings=True)


def _add_update_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", nargs="?", type=_parse_path, metavar="FILE", help="new ratings or events")
    add(
        "--items",
        type=_parse_path,
        metavar="FILE",
        help="titles and attributes of new or altered items",
    )
    add("--users", type=_parse_path, metavar="FILE", help="attributes of new or altered users")
    for role in ("item", "title"):
        add(
            f"--items-{role}-column",
            type=_parse_column,
            metavar="COLUMN",
            help="in the file of --items",
        )
    add(
        "--out", type=_parse_path, metavar="DIR", help="a new directory; by default one in outputs/"
    )
    _add_columns(command, ratings=True)


def _add_export_arguments(command: ArgumentParser) -> None:
    command.add_argument(
        "out", type=_parse_path, metavar="OUT", help="a .npz, .parquet or .csv file"
    )
    command.add_argument(
        "--vectors",
        choices=["recommend", "similar"],
        help="write vectors whose inner products are that command's scores, for a vector index",
    )
    command.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def _add_include_seen(command: ArgumentParser) -> None:
    text = "also list what the user has already, as for repeat purchases"
    command.add_argument("--include-seen", action="store_true", help=text)


def _add_device(command: ArgumentParser, condition: str = "") -> None:
    text = f"{condition}where to compute: cpu (the default), cuda or cuda:INDEX"
    command.add_argument("--device", type=_parse_text, help=text)


def _add_title(command: ArgumentParser) -> None:
    command.add_argument("--title", action="store_true", help="read ITEM as a title, never an id")


def _add_list_options(command: ArgumentParser) -> None:
    command.add_argument(
        "-n", type=_parse_integer, default=10, help="the length of a list; default: 10"
    )
    command.add_argument(
        "--min-ratings",
        type=_parse_integer,
        metavar="N",
        help="list only items with N training ratings or more; the default suits the model",
    )


def _add_filters(command: ArgumentParser) -> None:
    for flag, action in [("--only", "list only"), ("--exclude", "never list")]:
        text = f"{action} the items in FILE, an id or a title on each line"
        command.add_argument(flag, type=_parse_path, metavar="FILE", help=text)
    command.add_argument(
        "--where",
        action="append",
        type=_parse_text,
        metavar="COLUMN=VALUE",
        help="list only items with this attribute, such as genres=Comedy; A,B means either",
    )
    command.add_argument("--new", action="store_true", help="list only items that nobody has rated")


def _add_columns(command: ArgumentParser, *, ratings: bool) -> None:
    group = command.add_argument_group("reading FILE, if its columns are not detected")
    for role in COLUMN_ROLES if ratings else COLUMN_ROLES[:2]:
        text = "a name, or a position from 0" + ", or none" * (role in ("time", "count"))
        group.add_argument(f"--{role}-column", type=_parse_column, metavar="COLUMN", help=text)
    if ratings:
        group.add_argument(
            "--missing",
            type=_parse_numbers,
            metavar="0,-1",
            help='values that mean "not rated", or none',
        )


def _format_examples(lines: str) -> str:
    return f"examples:\n{indent(lines, '  ')}"


def _parse_text(argument: str) -> str:
    return argument.removeprefix(_ESCAPE_PREFIX).encode(errors="replace").decode()


def _parse_path(argument: str) -> Path:
    return Path(argument.removeprefix(_ESCAPE_PREFIX)).expanduser()


def _parse_integer(argument: str) -> int:
    return int(_parse_text(argument))


def _parse_number(argument: str) -> float:
    return float(_parse_text(argument))


def _parse_numbers(argument: str) -> list[float]:
    return (
        [] if argument == "none" else [float(number) for number in _parse_text(argument).split(",")]
    )


def _parse_column(argument: str) -> str | int:
    return int(argument) if argument.isdecimal() else _parse_text(argument)
