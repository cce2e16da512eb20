import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

import mf_torch
from mf_torch import config
from mf_torch.parallel import resources, threads
from mf_torch.parallel.distributed import join_process_group
from mf_torch.solvers.sgd import Sgd
from mf_torch.training import job

MB = 2**20


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Return a function that sets up the control groups of a machine with 16 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "self")
    for name in list(os.environ):
        if name.startswith("SLURM_") or name.endswith("_NUM_THREADS"):
            monkeypatch.delenv(name)

    def set_up(entries):
        for name, text in entries.items():
            if name.isupper():
                monkeypatch.setenv(name, str(text))
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{text}\n")

    return set_up


V1_CPU = {"self": "3:cpu,cpuacct:/docker/abc", "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("entries", "threads"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"self": "0::/job/step", "job/cpu.max": "50000 100000", "job/step/cpu.max": "max 1"}, 1),
        (V1_CPU | {"cpu/cpu.cfs_quota_us": 400000}, 4),
        (V1_CPU | {"cpu/cpu.cfs_quota_us": -1}, 16),
        ({"SLURM_CPUS_PER_TASK": 8}, 8),
        ({"OMP_NUM_THREADS": "5,2"}, 5),
        ({"cpu.max": "100000 100000", "NUMBA_NUM_THREADS": 6, "OMP_NUM_THREADS": 2}, 6),
    ],
)
def test_the_threads_follow_the_limits(system, entries, threads):
    system(entries)
    assert resources.count_threads() == threads


def test_training_and_queries_obey_a_quota(system, working_directory, command, monkeypatch):
    system({"cpu.max": "300000 100000"})
    used = []
    monkeypatch.setattr(Sgd, "run_epoch", lambda *_: used.append(threads.get_thread_count()))
    monkeypatch.setattr("mf_torch.cli.queries.print_frames", Sgd.run_epoch)
    command("train", "epochs=1")
    command("similar", 1)
    assert used == [3, 3]


def test_processes_share_the_cores_once(system):
    def get_thread_counts():
        return [resources.count_threads(processes=3, index=index) for index in range(3)]

    assert get_thread_counts() == [6, 5, 5]
    system({"OMP_NUM_THREADS": 1})
    assert get_thread_counts() == [1, 1, 1]
    system({"LOCAL_WORLD_SIZE": 3})  # torchrun sets both
    assert get_thread_counts() == [6, 5, 5]


@pytest.mark.parametrize(
    "entries",
    [
        {
            "self": "0::/slurm/job/step",
            "slurm/job/memory.max": 90 * MB,
            "slurm/job/memory.current": 80 * MB,
            "slurm/job/memory.stat": f"anon 1\ninactive_file {25 * MB}\nactive_file {5 * MB}",
            "slurm/job/step/memory.max": "max",
        },
        {
            "self": "4:memory:/slurm/job\n0::/",
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job/memory.limit_in_bytes": 90 * MB,
            "memory/slurm/job/memory.usage_in_bytes": 80 * MB,
            "memory/slurm/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MB}",
        },
        {"self": "4:memory:/docker/abc", "memory/memory.limit_in_bytes": 50 * MB},
        {"SLURM_MEM_PER_NODE": 50},
        {"SLURM_MEM_PER_CPU": 25, "SLURM_CPUS_ON_NODE": 2},
    ],
)
def test_the_free_memory_follows_the_limits(system, entries, monkeypatch):
    used = SimpleNamespace(rss=10 * MB, vms=0, data=0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    system(entries)
    assert resources.get_free_memory() == 40 * MB


def test_a_model_past_ulimit_is_refused(working_directory):
    script = """
import psutil, resource, mf_torch, pandas
from mf_torch.cli.main import main
mf_torch.train(epochs=1)
pandas.DataFrame({"user": range(10**5), "item": 1, "rating": [1, 5] * 50000}).to_csv("wide.csv")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, -1))
main("train data.path=wide.csv k=4096 threads=1 epochs=1 split=none".split())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and "Lower k" in result.stderr.splitlines()[-1], result.stderr


def test_a_ulimit_too_low_for_the_libraries_is_one_line(working_directory):
    call = ["sh", "-c", 'ulimit -v 650000; exec "$0" -m mf_torch train', sys.executable]
    result = subprocess.run(call, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("Error: ulimit -v allows 0.666 GB")


@pytest.mark.parametrize("allocate", [bytearray, np.empty, torch.empty, pa.allocate_buffer])
def test_a_failed_allocation_is_one_line(allocate, working_directory, command, monkeypatch):
    monkeypatch.setattr(Sgd, "run_epoch", lambda *_: allocate(2**58))
    assert command.fails("train").splitlines()[-1].startswith("Error: Out of memory")


def test_os_errors_are_classified_by_errno():
    assert resources.is_out_of_memory(OSError(errno.ENOMEM, "Nicht genügend Hauptspeicher"))
    assert not resources.is_out_of_memory(
        OSError(errno.ENOENT, "No such file", "out of memory.csv")
    )


def test_another_fault_keeps_its_traceback(working_directory, command, monkeypatch):
    monkeypatch.setattr(Sgd, "run_epoch", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        command("train")


def test_blocks_that_torch_keeps_are_free_gpu_memory(monkeypatch):
    monkeypatch.setattr(job, "choose_device", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 100 * MB)
    prepared = job.Job.prepare(config.from_keywords({}))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    prepared.check_size()
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100 * MB)
    with pytest.raises(mf_torch.UserError, match="GPU memory"):
        prepared.check_size()


@pytest.mark.parametrize(("has_nccl", "backend"), [(False, "gloo"), (True, "cpu:gloo,cuda:nccl")])
def test_nccl_is_asked_for_only_where_it_exists(has_nccl, backend, monkeypatch):
    def start(backend, timeout):
        raise ConnectionError(backend)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", start)
    with pytest.raises(ConnectionError, match=f"^{backend}$"), join_process_group():
        pass
