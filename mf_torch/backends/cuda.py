"""GPU device lookup and free memory."""

import torch

from mf_torch.errors import UserError


def find_device(name: str | torch.device) -> torch.device:
    """Return the device for `cpu`, `cuda` or `cuda:INDEX`, or raise if there is no such device."""
    kind, has_index, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (has_index and not index.isdecimal()):
        raise UserError(f"The device must be cpu, cuda or cuda:INDEX, not '{name}'.")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"The device is {name}, but torch {torch.__version__} finds no GPU. Use the device "
            "cpu, or check the GPU driver and that this is a CUDA build of torch."
        )
    if has_index and int(index) >= (gpu_count := torch.cuda.device_count()):
        raise UserError(f"The device is {name}, but the highest GPU index is {gpu_count - 1}.")
    return torch.device("cuda", int(index) if has_index else torch.cuda.current_device())


def get_free_gpu_memory(device: torch.device) -> int:
    """Return the free bytes, including torch's cached blocks, which the driver counts as used."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
