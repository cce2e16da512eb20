"""Type aliases for arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int32]  # indices of users or items
Integers = NDArray[np.int64]  # offsets, counts and times
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

Array: TypeAlias = Any  # of a backend: a numpy array on the CPU, or a tensor on a torch device
