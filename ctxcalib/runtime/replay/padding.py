"""Replaying a function on tensors of varying length."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from ctxcalib.runtime.devices import get_stream_id, pin_for_device
from ctxcalib.runtime.replay.function import ReplayedFunction
from ctxcalib.runtime.replay.recording import Outputs

_MAX_RECORDING_COUNT = 16


class PaddedFunction:
    """Copies its inputs into buffers of a few lengths, and records `function` on each. A copy of it has no recording.

    `function` takes a float32 tensor of scalars and then the buffers, whose rows beyond the inputs' are arbitrary.
    Each of its outputs has a row for each row of the first buffer.
    """

    def __init__(self, function: Callable[..., Outputs], lengths: Sequence[int]) -> None:
        """`lengths` is ascending. No input may be longer than the last."""
        self._function = function
        self._lengths = lengths
        self._lock = threading.Lock()
        self._get_recording = lru_cache(_MAX_RECORDING_COUNT)(partial(_build_recording, function))

    def __reduce__(self) -> tuple:
        return PaddedFunction, (self._function, self._lengths)

    def get_length(self, row_count: int) -> int:
        """Return the length of the buffer for an input of `row_count` rows."""
        return self._lengths[bisect_left(self._lengths, row_count)]

    def __call__(self, scalars: Sequence[float], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return new tensors, without the padding. On a GPU, this does not wait for the device."""
        device = inputs[0].device
        shapes = [tensor.shape for tensor in inputs]
        layouts = tuple(
            ((self.get_length(shape[0]), *shape[1:]), tensor.dtype)
            for shape, tensor in zip(shapes, inputs, strict=True)
        )
        with self._lock:
            scalar_buffer, buffers, function = self._get_recording(len(scalars), layouts, device, get_stream_id(device))
            scalar_buffer.copy_(pin_for_device(torch.tensor(scalars, dtype=torch.float32), device), non_blocking=True)
            for buffer, shape, tensor in zip(buffers, shapes, inputs, strict=True):
                buffer[: shape[0]] = tensor
            return [output[: shapes[0][0]].clone() for output in function()]


def mask_padding(buffer: Tensor, row_count: Tensor, value: float) -> Tensor:
    """Return `buffer` with `value` in the rows from `row_count` on, which is one of the function's scalars."""
    rows = torch.arange(len(buffer), dtype=row_count.dtype, device=buffer.device)
    return torch.where((rows < row_count).reshape(-1, *[1] * (buffer.ndim - 1)), buffer, value)


# A later call may be outside the caller's inference mode.
@torch.inference_mode(False)
def _build_recording(
    function: Callable[..., Outputs],
    scalar_count: int,
    layouts: Sequence[tuple[tuple[int, ...], torch.dtype]],
    device: torch.device,
    stream_id: int,
) -> tuple[Tensor, list[Tensor], ReplayedFunction]:
    """`stream_id` is part of the cache key, since calls on two streams must not share buffers."""
    scalars = torch.zeros(scalar_count, dtype=torch.float32, device=device)
    buffers = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in layouts]

    # In inference mode a recording would have composite operators, which are slower to replay.
    @torch.inference_mode(False)
    @torch.no_grad()
    def run() -> Outputs:
        return function(scalars, *buffers)

    return scalars, buffers, ReplayedFunction(run, device)
