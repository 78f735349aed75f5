"""The box head and the score head. Both are initialised to change nothing.

Shapes: F fold models, D detections, C features, M delta proposals, T IoU thresholds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.modeling.ensemble import EnsembleLinear, select_class_rows
from ctxcalib.structures.matching import IOU_THRESHOLDS

# Wider or deeper heads gained nothing, and neither did boosted trees on the same features.
HIDDEN_WIDTH = 32
_CLASS_EMBEDDING_WIDTH = 4


class ScoreHead(nn.Module):
    def __init__(self, fold_count: int, feature_count: int) -> None:
        super().__init__()
        self.hidden = EnsembleLinear(fold_count, feature_count, HIDDEN_WIDTH, gain=0.5)
        self.output = EnsembleLinear(fold_count, HIDDEN_WIDTH, len(IOU_THRESHOLDS), gain=0)

    def forward(self, features: Tensor) -> Tensor:
        """Map (D, C) features to (F, D, T) the change in the true-positive logit at each IoU threshold."""
        logit_deltas = self.output(F.silu(self.hidden(features)))
        # This doubles the learning rate of the component that all thresholds share.
        return logit_deltas + logit_deltas.mean(2, keepdim=True)


class BoxRegressionHead(nn.Module):
    def __init__(self, fold_count: int, feature_count: int, proposal_count: int, class_count: int) -> None:
        super().__init__()
        self.class_embedding = nn.Parameter(torch.zeros(fold_count, class_count, _CLASS_EMBEDDING_WIDTH))
        self.class_projection = EnsembleLinear(fold_count, _CLASS_EMBEDDING_WIDTH, HIDDEN_WIDTH)
        self.hidden = EnsembleLinear(fold_count, feature_count, HIDDEN_WIDTH, gain=0.5)
        self.output = EnsembleLinear(fold_count, HIDDEN_WIDTH, 4 + 2 * proposal_count, gain=0)

    def forward(self, features: Tensor, delta_proposals: Tensor, labels: Tensor) -> Tensor:
        """Predict an offset plus a weighted sum of the proposals.

        Args:
            features: (D, C).
            delta_proposals: (D, M, 4).
            labels: (D,).

        Returns:
            (F, D, 4) edge deltas, as fractions of the box's width and height.
        """
        hidden = self.hidden(features) + self.class_projection(select_class_rows(self.class_embedding, labels))
        offsets, weights = self.output(F.silu(hidden)).split([4, 2 * delta_proposals.shape[1]], 2)
        basis = torch.cat([delta_proposals / 2, delta_proposals * delta_proposals.abs()], 1)
        return 0.05 * offsets + torch.bmm(weights.transpose(0, 1), basis).transpose(0, 1)
