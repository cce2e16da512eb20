"""How every CPU kernel is compiled, and the arrays that kernels take."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numpy.typing import NDArray

Kernel = Callable[..., Any]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]


def compile_kernel(*, inline: bool = False) -> Callable[[Kernel], Kernel]:
    """Compile a function on first use, and cache the result on disk for later runs.

    There is no fast math. Left to fuse or reorder operations, LLVM chooses differently from one
    compilation to the next, and a seed's weights would differ in their last bits.
    """

    def decorate(function: Kernel) -> Kernel:
        options: dict[str, Any] = {
            "forceinline": inline,
            "error_model": "numpy",
            "nogil": True,
            "no_cfunc_wrapper": True,
        }
        try:
            return numba.njit(function, cache=True, **options)
        except RuntimeError:  # neither the package directory nor the user's cache is writable
            return numba.njit(function, **options)

    return decorate


def has_avx512() -> bool:
    """Return whether kernels are compiled for AVX-512. The disk cache is keyed by CPU features."""
    features = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    return "+avx512bw" in (llvm.get_host_cpu_features().flatten() if features is None else features)
