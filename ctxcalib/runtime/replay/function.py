"""When a function is recorded, and how each device replays it."""

from collections.abc import Callable

import torch

from ctxcalib.runtime.replay.binding import bind_operations
from ctxcalib.runtime.replay.cuda_graph import capture_cuda_graph
from ctxcalib.runtime.replay.recording import Outputs, record_operations

# A recording is repaid after about this many calls. A GPU's first call also loads the kernels that a capture needs.
_CALLS_BEFORE_RECORDING = {"cpu": 8, "cuda": 1}


class ReplayedFunction:
    """Each call has the effect of one call of `function`, and may overwrite the outputs of the previous one.

    `function` gets its inputs from tensors that the caller modifies in place. None of its shapes, branches or Python
    numbers may change between calls.
    """

    def __init__(self, function: Callable[[], Outputs], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._call_count = 0
        self._replay: Callable[[], Outputs] | None = None

    def __call__(self) -> Outputs:
        if self._replay is not None:
            return self._replay()
        if self._call_count != _CALLS_BEFORE_RECORDING.get(self._device.type):
            self._call_count += 1
            return self._function()
        if self._device.type == "cuda":
            outputs, self._replay = capture_cuda_graph(self._function, self._device)
        else:
            operations, outputs = record_operations(self._function)
            self._replay = bind_operations(operations, outputs)
        return outputs
