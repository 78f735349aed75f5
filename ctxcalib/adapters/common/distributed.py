"""Collective operations for runs with several processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# One rank may need hours for a fit, or for its images while another has its detections cached.
_TIMEOUT = timedelta(days=2)


def is_main_process() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def gather(value: T) -> list[T]:
    """Return the `value` of every rank, on every rank."""
    if not is_distributed():
        return [value]
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, value, _create_gloo_group(dist.group.WORLD))
    return by_rank


@lru_cache(1)
def _create_gloo_group(world: Any) -> Any:
    """Return a group of all of `world`'s ranks. NCCL would copy every rank's pickled value onto every GPU."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


@contextmanager
def propagate_rank_errors() -> Iterator[None]:
    """Raise on all ranks if the block raises on one, so that no rank blocks in the next collective operation."""
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    if failures := [failure for failure in gather("") if failure]:
        raise RuntimeError(f"another process failed with {failures[0]}")


@contextmanager
def join_process_group() -> Iterator[None]:
    """Initialize the process group for the duration of the block, if torchrun started several processes."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or is_distributed():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    # The frameworks' own collectives expect NCCL on GPUs, but Windows lacks it.
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("nccl" if has_nccl else "gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()
