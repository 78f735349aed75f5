"""The box and score heads' inputs from the RoI head's output. Shapes: D detections."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.modeling.image_features.roi_head import Refinement

REFINEMENT_FEATURE_COUNT = 20
REFINEMENT_PROPOSAL_COUNT = 4


def compute_refinement_features(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return (D, REFINEMENT_FEATURE_COUNT) features and (D, REFINEMENT_PROPOSAL_COUNT, 4) delta proposals."""
    deltas, log_scales, quality_logits, log_probabilities = Refinement.from_embeddings(embeddings)
    detected, background, best_other = log_probabilities.unbind(2)
    features = [
        (deltas.abs().mean(2) + 0.005).log(),
        log_scales.mean(2),
        log_scales.amax(2),
        quality_logits.flatten(1),
        quality_logits[..., 1].sigmoid(),
        detected.exp(),
        ((detected - background) / 4).asinh(),
        ((detected - best_other) / 4).asinh(),
        F.logsigmoid(quality_logits[..., 0]) + detected,
    ]
    shrunk = deltas / (1 + (log_scales.exp() / 0.04).square())
    return torch.cat(features, 1), torch.cat([deltas, shrunk], 1).clamp(-1, 1)
