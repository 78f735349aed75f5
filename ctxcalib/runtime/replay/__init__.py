"""Recording a function of many small operations once, so that later calls do not run its Python."""

from ctxcalib.runtime.replay.function import ReplayedFunction
from ctxcalib.runtime.replay.padding import PaddedFunction, mask_padding
from ctxcalib.runtime.replay.recording import Outputs

__all__ = ["Outputs", "PaddedFunction", "ReplayedFunction", "mask_padding"]
