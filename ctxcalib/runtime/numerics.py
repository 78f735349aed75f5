"""Selection of the floating-point precision, and isolation from the caller's numerical settings."""

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch.backends.cpu import get_cpu_capability

from ctxcalib.settings import Precision


def select_dtype(precision: Precision, device: torch.device, allow_int8: bool = False) -> torch.dtype:
    """Return the dtype for `precision` on `device`. `auto` is bf16 only if native: emulation is slower than fp32."""
    if precision == "bf16" or (precision == "auto" and _has_fast_bf16(device)):
        return torch.bfloat16
    return torch.int8 if precision == "auto" and allow_int8 and _has_fast_int8(device) else torch.float32


def _has_fast_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and get_cpu_capability().startswith("AVX")


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and _cpu_has_bf16()


@cache
def _cpu_has_bf16() -> bool:
    # torch's check also accepts plain AVX-512, where bf16 is emulated.
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


@contextmanager
def use_deterministic_algorithms(device: torch.device) -> Iterator[None]:
    """Within the block, a GPU's sums have a fixed order wherever torch offers that, so that a seed gives one model.

    An operator without such an algorithm runs all the same, even if the caller has made that an error.
    """
    if device.type == "cpu":
        yield
        return
    previous_mode = torch.get_deterministic_debug_mode()
    was_benchmarking = torch.backends.cudnn.benchmark
    # `torch.use_deterministic_algorithms` also imports torch's compiler, which takes seconds.
    torch.set_deterministic_debug_mode("warn")
    torch.backends.cudnn.benchmark = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)
        torch.backends.cudnn.benchmark = was_benchmarking


@cache
def _load_openmp() -> ctypes.CDLL | None:
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "omp_set_dynamic") else None


@contextmanager
def disable_autocast_and_dynamic_threads(device: torch.device) -> Iterator[None]:
    """Disable the caller's autocast for `device`, and OpenMP's dynamic adjustment of the thread count.

    Importing OpenCV lets OpenMP start fewer threads on a busy machine, and oneDNN's bf16 matrix products then leave
    the missing threads' part of the output unwritten.
    """
    openmp = _load_openmp()
    was_dynamic = openmp is not None and openmp.omp_get_dynamic()
    if openmp and was_dynamic:
        openmp.omp_set_dynamic(0)
    try:
        with torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
            yield
    finally:
        if openmp and was_dynamic:
            openmp.omp_set_dynamic(1)
