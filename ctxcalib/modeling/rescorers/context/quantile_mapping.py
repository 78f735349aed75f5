"""Mapping a new ranking onto the distribution of the detector's scores."""

import torch
from torch import Tensor, nn

KNOT_COUNT = 200
_EPSILON = 1e-7
_MAX_LOGIT = 34.5


class QuantileMapping(nn.Module):
    """A strictly increasing function, shared by all classes and piecewise linear in logits."""

    input_knots: Tensor
    output_knots: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("input_knots", "output_knots"):
            self.register_buffer(name, torch.linspace(-1, 1, KNOT_COUNT + 2, dtype=torch.float64))

    def fit(self, new_scores: Tensor, raw_scores: Tensor) -> None:
        """Map the quantiles of (D,) `new_scores` to those of (D,) `raw_scores`."""
        # The knots are denser at high scores, where users set their thresholds.
        levels = 1 - torch.linspace(1, 0, KNOT_COUNT, dtype=torch.float64, device=new_scores.device).square()
        for knots, scores in ((self.input_knots, new_scores), (self.output_knots, raw_scores)):
            logits = scores.double().logit(_EPSILON).sort().values
            index = levels * (len(logits) - 1)
            quantiles = torch.lerp(logits[index.floor().long()], logits[index.ceil().long()], index.frac())
            # Tied quantiles are separated, and beyond the ends the function continues with slope 1.
            quantiles = quantiles + 1e-4 * torch.arange(KNOT_COUNT, device=scores.device)
            knots.copy_(torch.cat([quantiles[:1] - 100, quantiles, quantiles[-1:] + 100]))

    def forward(self, new_scores: Tensor) -> Tensor:
        """Map (D,) scores in [0, 1] to (D,) float64."""
        logits = new_scores.double().logit().clamp(-_MAX_LOGIT, _MAX_LOGIT)
        segment_index = torch.bucketize(logits, self.input_knots[1:-1])
        knots = torch.stack([self.input_knots, self.output_knots], 1)
        x0, y0, x1, y1 = torch.cat([knots[:-1], knots[1:]], 1).index_select(0, segment_index).unbind(1)
        return y0.lerp(y1, (logits - x0) / (x1 - x0)).sigmoid()
