"""A simulated CUDA device, on which the GPU tests run where there is no GPU.

Its tensors are CPU tensors whose storage is tagged. They report the device cuda:0. An operation
fails if it mixes them with host arrays, or reads one as a numpy array. Transfers are counted.
"""

import os
import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from mf_torch.cli.main import main

HAS_REAL_GPU = bool(os.environ.get("MF_TORCH_TEST_GPU"))
GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")

_TRITON_MODULES = ["mf_torch.kernels.triton.sgd"]
_ATTRIBUTES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_HOST_ONLY = {"numpy", "__array__", "pin_memory"}
# torch.device, and the calls by which nn.Module.to replaces a parameter's data
_BOOKKEEPING = {"device", "_parse_to", "_has_compatible_shallow_copy_type", "__set__"}
_TRANSFERS = {"to", "cpu", "cuda", "tensor", "as_tensor", "asarray"}
_SCALAR_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}

needs_real_gpu = pytest.mark.skipif(not HAS_REAL_GPU, reason="needs a GPU: make test-gpu")


class DeviceError(RuntimeError):
    pass


def flatten_arguments(values):
    """Yield the items of nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from flatten_arguments(value)
        else:
            yield value


def get_storage(tensor):
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and hasattr(get_storage(value), "is_on_gpu")


def tag_tensors(result):
    for value in flatten_arguments([result]):
        if isinstance(value, torch.Tensor):
            get_storage(value).is_on_gpu = True
    return result


def is_device(value, kind):
    return isinstance(value, torch.device | str) and str(value).startswith(kind)


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.transferred_bytes = 0
        self.free_bytes = 2**36

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        values = [*flatten_arguments([*args, *kwargs.values()])]
        has_gpu_input = any(map(is_on_gpu, values))
        has_gpu_target = name == "cuda" or any(is_device(value, "cuda") for value in values)
        if has_gpu_input and name in _ATTRIBUTES:
            return _ATTRIBUTES[name]
        if has_gpu_input and name in _HOST_ONLY:
            raise DeviceError(f"{name} was called on a GPU tensor.")
        if name == "pin_memory":
            return args[0].clone()
        if name in _BOOKKEEPING or not (has_gpu_input or has_gpu_target):
            return function(*args, **kwargs)

        args = [CPU if is_device(value, "cuda") else value for value in args]
        if is_device(kwargs.get("device"), "cuda"):
            kwargs = kwargs | {"device": CPU}
        if name in _TRANSFERS:
            has_host_target = name == "cpu" or any(is_device(value, "cpu") for value in values)
            result = args[0] if name == "cuda" else function(*args, **kwargs)
            if has_host_target == has_gpu_input:
                result = result.clone()
                self.transferred_bytes += result.nbytes
            return result if has_host_target else tag_tensors(result)
        if name == "copy_":
            self.transferred_bytes += args[1].nbytes * (is_on_gpu(args[0]) != is_on_gpu(args[1]))
            return function(*args, **kwargs)
        if name in _SCALAR_READS:
            self.transferred_bytes += args[0].nbytes
        for value in values:
            is_host_tensor = isinstance(value, torch.Tensor) and not is_on_gpu(value)
            if isinstance(value, np.ndarray) or (is_host_tensor and value.ndim):
                raise DeviceError(f"{name} got a GPU tensor and a host {type(value).__name__}.")
        return tag_tensors(function(*args, **kwargs))


def update_with_numba(ratings, starts, tables, *constants, guarded):
    """Stand in for the Triton kernel, whose interpreter does 2,000 ratings a second."""
    from mf_torch.kernels.numba.sgd import build_sgd_kernel

    blocks = starts.unfold(0, 2, 1).contiguous()
    arrays = [tensor.numpy() for tensor in (*ratings, blocks, *tables)]
    build_sgd_kernel(tables[0].shape[1], guarded=guarded)(*arrays, *constants)


def as_gpu_kernel(function):
    """Wrap a kernel launcher, so that it gets only GPU tensors and may read their memory."""

    def launch(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            for value in flatten_arguments([*args, *kwargs.values()]):
                if isinstance(value, torch.Tensor) and not is_on_gpu(value):
                    raise DeviceError("A kernel got a host tensor.")
            return tag_tensors(function(*args, **kwargs))

    return launch


@contextmanager
def simulate_gpu(*, gpu_count=1, interprets_triton=False):
    """Make `cuda` available in this thread, and yield the `SimulatedGpu`."""
    gpu = SimulatedGpu()
    replacements = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: gpu_count,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.mem_get_info": lambda device: (gpu.free_bytes, 2**36),
        "torch.cuda.memory_reserved": lambda device: 0,
        "torch.cuda.memory_allocated": lambda device: 0,
        "torch.cuda.get_rng_state": lambda device: None,
        "torch.cuda.set_rng_state": lambda state, device: None,
        "mf_torch.solvers.sgd._check_triton": lambda: None,
    }
    with pytest.MonkeyPatch.context() as patch:
        for target, replacement in replacements.items():
            patch.setattr(target, replacement)
        if interprets_triton:
            for module in map(import_module, _TRITON_MODULES):
                patch.setattr(module, "launch", as_gpu_kernel(module.launch))
        else:
            stand_in = SimpleNamespace(launch=as_gpu_kernel(update_with_numba))
            patch.setitem(sys.modules, _TRITON_MODULES[0], stand_in)
        with gpu:
            yield gpu


def use_device(device, **options):
    """Return a context in which `device` is available. It yields any `SimulatedGpu`."""
    return nullcontext() if device == "cpu" or HAS_REAL_GPU else simulate_gpu(**options)


def run_rank():
    """Run the command line as one of torchrun's ranks, with Gloo in place of NCCL."""
    initialize = torch.distributed.init_process_group
    with (
        mock.patch("torch.distributed.init_process_group", lambda *_, **__: initialize("gloo")),
        mock.patch("torch.distributed.is_nccl_available", lambda: True),
        mock.patch("torch.cuda.set_device"),
        simulate_gpu(gpu_count=int(os.environ["LOCAL_WORLD_SIZE"])),
    ):
        main()


if __name__ == "__main__":
    run_rank()
