"""Which device computes, and reading a GPU's tensors without stalling it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ctxcalib.errors import InputError


def select_device(name: str, prefers_gpu: bool = True) -> torch.device:
    """Return the device `name`. `auto` is a CUDA GPU if there is one and `prefers_gpu` is set, and else the CPU."""
    if name == "auto":
        return torch.device("cuda" if prefers_gpu and torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device {name!r} is not available: {error}; use --device cpu") from error


def select_float64_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU in place of MPS, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def get_stream_id(device: torch.device) -> int:
    return torch.cuda.current_stream(device).stream_id if device.type == "cuda" else 0


def copy_to_device(values: Sequence[float], like: Tensor) -> Tensor:
    """As `like.new_tensor(values)`, without waiting for a GPU."""
    return start_device_copy(torch.tensor(values, dtype=like.dtype), like.device)


def pin_for_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a CPU `tensor`, in pinned memory if `device` is a GPU. Only a copy from there is asynchronous."""
    if device.type != "cuda":
        return tensor
    # A new thread would otherwise create a context on the first GPU.
    with torch.cuda.device(device):
        return tensor.pin_memory()


def start_device_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)` for a CPU `tensor`, without waiting for a GPU."""
    return pin_for_device(tensor, device).to(device, non_blocking=device.type != "mps")


def start_host_copy(tensors: dict[str, Tensor], device: torch.device) -> Callable[[], dict[str, Tensor]]:
    """Start copying `tensors` from `device` (not MPS) to the CPU, and return a function that returns the copies.

    That function waits for the copies alone, not for work that was queued after them, so the device stays busy.
    """
    copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
    event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait_for_copies() -> dict[str, Tensor]:
        if event is not None:
            event.synchronize()
        return copies

    return wait_for_copies


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return `tensor` on the host. On a few values, NumPy's operations take a fraction of the time of torch's."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
