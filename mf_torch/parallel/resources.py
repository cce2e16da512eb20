"""The CPU and memory limits of this process, from cgroups, ulimits and Slurm."""

import errno
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

# The limit file, the usage file and the key prefix in memory.stat: cgroup v2, then v1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]

# Bytes of address space reserved for later mappings. LLVM and OpenBLAS abort if mmap fails.
_RESERVED_ADDRESS_SPACE = 2**28

# Allocation failures that have no exception type or errno: torch's CPU allocator (RuntimeError),
# the dynamic loader (ImportError), and thread stacks in Python (RuntimeError) and Arrow.
_FAILED_ALLOCATION = re.compile(
    "can(no|')t allocate memory|(out of|not enough) memory|bad_alloc|failed to map segment"
    "|can't start new thread|failed to launch worker thread",
    re.IGNORECASE,
)


def count_cores() -> int:
    """Return the number of cores that the CPU affinity, CPU quotas and Slurm allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(
        filter(None, [allowed or 1, _read_env_int("SLURM_CPUS_PER_TASK"), *_read_cpu_quotas()])
    )


def count_threads(*, processes: int = 1, index: int = 0) -> int:
    """Return the thread count of process `index`: 3, 3 and 2 for three on eight cores.

    NUMBA_NUM_THREADS, or else OMP_NUM_THREADS, sets the count if `processes` is 1, and otherwise
    caps it.
    """
    core_count = max(1, len(range(index, count_cores(), processes)))
    openmp = _read_env_int("OMP_NUM_THREADS")
    if openmp == 1 and _read_env_int("LOCAL_WORLD_SIZE") > 1:
        openmp = 0  # torchrun's default, not a user setting
    requested = _read_env_int("NUMBA_NUM_THREADS") or openmp or core_count
    return requested if processes == 1 else min(requested, core_count)


def get_free_memory() -> int:
    """Return the bytes that this process can still allocate within all memory limits."""
    usage = psutil.Process().memory_info()
    free_bytes = [psutil.virtual_memory().available, *_read_cgroup_free_bytes(usage.rss)]
    per_cpu_total = _read_env_int("SLURM_MEM_PER_CPU") * (
        _read_env_int("SLURM_CPUS_ON_NODE") or count_cores()
    )
    # Some clusters enforce this limit by polling, without a cgroup.
    if mebibytes := _read_env_int("SLURM_MEM_PER_NODE") or per_cpu_total:
        free_bytes.append(mebibytes * 2**20 - usage.rss)
    if psutil.LINUX:
        free_bytes.append(get_address_space_limit() - usage.vms - _RESERVED_ADDRESS_SPACE)
        free_bytes.append(_get_ulimit(psutil.RLIMIT_DATA) - usage.data)
    return max(0, min(free_bytes))


def get_address_space_limit() -> int:
    """Return the `ulimit -v` limit in bytes, which includes libraries and thread stacks."""
    return _get_ulimit(psutil.RLIMIT_AS) if psutil.LINUX else sys.maxsize


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an error in its chain of causes, is a failed allocation."""
    if error is None:
        return False
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM or is_out_of_memory(error.__cause__)
    may_quote_data = isinstance(error, ValueError | LookupError)
    message_matches = not may_quote_data and _FAILED_ALLOCATION.search(str(error)) is not None
    return isinstance(error, MemoryError) or message_matches or is_out_of_memory(error.__cause__)


def _read_env_int(variable: str) -> int:
    """Return an environment variable as an integer, or 0. Of a list such as `4,2`, the first."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def _get_ulimit(resource: int) -> int:
    limit = psutil.Process().rlimit(resource)[0]
    return sys.maxsize if limit == psutil.RLIM_INFINITY else limit


def _find_cgroups(controller: str) -> set[Path]:
    """Return the directories of this process's cgroups and their ancestors, whose limits apply.

    Some may not exist: in a container, the process's cgroup is mounted at the root.
    """
    names = ["."]
    with suppress(OSError):  # not Linux
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                names.append(name.lstrip("/"))
    groups = [group for name in map(Path, names) for group in (name, *name.parents)]
    return {root / group for root in (_CGROUPS, _CGROUPS / controller) for group in groups}


def _read_cpu_quotas() -> Iterator[int]:
    """Yield each cgroup's quota in cores. `joblib.cpu_count` reads only the root cgroup's."""
    for group in _find_cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (
                    int(field) for file in files for field in _read_fields(group / file)
                )
                if quota > 0:
                    yield math.ceil(quota / period)


def _read_cgroup_free_bytes(process_rss: int) -> Iterator[int]:
    for group in _find_cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            usage = process_rss
            with suppress(OSError, ValueError, KeyError):
                usage = int((group / usage_file).read_text())
                fields = _read_fields(group / "memory.stat")
                stats = dict(zip(fields[::2], map(int, fields[1::2]), strict=True))
                # The page cache counts as usage, but is reclaimed before an OOM kill.
                usage -= stats[f"{prefix}inactive_file"] + stats.get(f"{prefix}active_file", 0)
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((group / limit_file).read_text()) - usage


def _read_fields(file: Path) -> list[str]:
    return file.read_text().split()
