"""Exceptions that are reported to users without a traceback."""

import sys

from mf_torch.parallel import resources


class UserError(ValueError):
    """Invalid input or settings. The commands print the message without a traceback."""


class DivergedError(UserError):
    """Raised when the weights or predictions of a training run diverge."""


def format_user_error(error: Exception) -> str | None:
    """Return the message for an `error` that users can fix, or None for an internal error."""
    torch = sys.modules.get("torch")  # queries on the CPU never import it
    if torch and isinstance(error, torch.OutOfMemoryError):
        return "Out of GPU memory. Lower k, stop other processes on the GPU, or use the device cpu."
    if resources.is_out_of_memory(error):
        return "Out of memory. Lower k or threads, use less data, or raise the memory limit."
    return str(error) if isinstance(error, UserError) else None
