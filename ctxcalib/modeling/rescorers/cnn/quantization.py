"""Linear layers in int8, for x86 CPUs without bf16. Shapes: P rows, C inputs, O outputs."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ctxcalib.runtime.fingerprint import WeightChangeDetector

_MAX_INPUT = 255
# Without VNNI instructions, two products are summed in 16 bits, which larger weights would overflow.
_MAX_WEIGHT = 63
_MIN_RANGE = 1e-12


class Int8Weight(NamedTuple):
    """A weight in oneDNN's layout, with (O,) the scale of each output."""

    packed: Tensor
    scales: Tensor

    @classmethod
    def from_float(cls, weight: Tensor) -> "Int8Weight":
        scales = weight.abs().amax(1).clamp(min=_MIN_RANGE) / _MAX_WEIGHT
        return cls(torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round().to(torch.int8), None), scales)

    def apply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """Map non-negative (P, C) `rows` to (P, O). Each row has its own scale, so it depends on no other row."""
        row_scales = rows.amax(1, keepdim=True).clamp_(min=_MIN_RANGE) / _MAX_INPUT
        inputs = (rows * row_scales.reciprocal()).round_().to(torch.int16).to(torch.uint8)
        zero_points = torch.zeros_like(self.scales, dtype=torch.long)
        # torch 2.1 takes a flag for the output's dtype.
        output_dtype = torch.float32 if torch.__version__ >= "2.2" else True
        outputs = torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, 0, self.packed, self.scales, zero_points, None, 1.0, 0, output_dtype, "none", [], ""
        )
        return outputs.mul_(row_scales) if bias is None else torch.addcmul(bias, outputs, row_scales, out=outputs)


class Int8WeightCache:
    """Quantizing takes longer than a small image does. A copy or a pickle of the cache is empty."""

    def __init__(self) -> None:
        self._change_detector = WeightChangeDetector()
        self._weights: list[Int8Weight] = []

    def __reduce__(self) -> tuple:
        return Int8WeightCache, ()

    def get_weights(self, layers: nn.ModuleList) -> Sequence[Int8Weight]:
        if self._change_detector.has_changed(layers):
            self._weights = [Int8Weight.from_float(cast(Tensor, layer.weight).detach()) for layer in layers]
        return self._weights
