"""Capturing a function as a CUDA graph."""

import logging
from collections.abc import Callable

import torch

from ctxcalib.runtime.replay.recording import Outputs

logger = logging.getLogger("ctxcalib")


def capture_cuda_graph(function: Callable[[], Outputs], device: torch.device) -> tuple[Outputs, Callable[[], Outputs]]:
    """Call `function` once. Return its outputs, and a function that repeats its kernels in one launch."""
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # This restores the caller's stream, which `torch.cuda.graph` does not do after a failed capture.
        with torch.cuda.stream(stream):
            # Libraries allocate a workspace on their first use of a stream, which a capture does not allow.
            first_outputs = function()
            stream.synchronize()
            try:
                # The default mode would fail calls in other threads, such as a data loader's.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    outputs = function()
            except RuntimeError as error:
                logger.warning("the model runs without a CUDA graph, and so more slowly: %s", error)
                return first_outputs, function

    def replay_graph() -> Outputs:
        graph.replay()
        return outputs

    return first_outputs, replay_graph
