"""The `mf-torch` entry point: dispatch the command, and map errors to exit codes."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mf_torch.cli.arguments import parse_arguments
from mf_torch.cli.terminal import guard_stdout, log_to_stderr
from mf_torch.errors import format_user_error
from mf_torch.option_formatting import use_interface

logger = logging.getLogger("mf_torch")


def run_program() -> None:
    """Run `main` as the process's entry point, with infrequent garbage collection.

    Imports create about 500,000 long-lived objects. At the default threshold, scanning them during
    import and at exit takes longer than training a small model.
    """
    gc.set_threshold(500_000)
    try:
        main()
    finally:
        gc.freeze()


def main(argv: list[str] | None = None) -> None:
    with log_to_stderr():
        try:
            with guard_stdout():
                _dispatch_command(sys.argv[1:] if argv is None else argv)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:
            sys.exit(141)  # 128 + SIGPIPE, as when piped to `head`
        except Exception as error:
            if (message := format_user_error(error)) is None:
                raise
            logger.error("Error: %s", message)
            sys.exit(1)


def _dispatch_command(argv: list[str]) -> None:
    if argv[:2] in (["-m", "train"], ["--multirun", "train"]):
        argv = ["train", "-m", *argv[2:]]
    # The commands are imported late, so that --help and a mistyped flag do not wait for torch.
    if argv[:1] == ["train"]:
        with _suspend_gc():
            from mf_torch.cli.train import main as train
        with use_interface("train"):
            train(argv[1:])
    else:
        arguments = parse_arguments(argv)
        with _suspend_gc():
            from mf_torch.cli import queries
        with use_interface("query"):
            queries.run(arguments)


@contextmanager
def _suspend_gc() -> Iterator[None]:
    """Disable garbage collection during an import, then freeze the objects that it created."""
    if "torch" in sys.modules:  # called from another program: leave its collector unchanged
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
