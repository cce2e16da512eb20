"""Defer interrupts to the end of an epoch, where the state is consistent and can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """A run stopped on request, after writing its checkpoint."""


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into an event. A second Ctrl-C stops the run immediately."""
    stop_requested = threading.Event()

    def handle_signal(signal_number: int, _frame: Any) -> None:
        if stop_requested.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_requested.set()

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        signal_numbers = []  # Python delivers signals only to the main thread
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in signal_numbers
    }
    try:
        yield stop_requested
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
