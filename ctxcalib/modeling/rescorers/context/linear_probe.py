"""Reducing each detection's embedding to a few features, by linear discriminant analysis and ridge regression.

Both have a closed form, need few examples of a class, and read the embeddings only once.
Shapes: F fold models, D detections, K classes, C channels. An embedding is three C-vectors (box, ring, image),
optionally followed by boundary features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.modeling.ensemble import select_out_of_fold
from ctxcalib.modeling.image_features.pooling import BOUNDARY_FEATURE_COUNT, STRIP_FEATURES, STRIPS
from ctxcalib.structures.segments import split_rows

EDGE_PROPOSAL_COUNT = len(STRIPS)
_LINEAR_FEATURE_COUNT = 9
# Multiples of the mean variance that are added to the diagonal: of the discriminants' covariance, and of the
# regression's scatter matrix.
_SHRINKAGE = 0.5
_RIDGE_PENALTY = 6000
_CHUNK_SIZE = 4096


class LinearProbe(nn.Module):
    """Its linear outputs are K + 1 class scores from the box vector, K + 1 from all three, and one regression."""

    weight: Tensor
    bias: Tensor

    def __init__(self, fold_count: int, embedding_width: int, class_count: int, boundary_feature_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.feature_count = _LINEAR_FEATURE_COUNT + boundary_feature_count
        output_count = 2 * (class_count + 1) + 1
        self.register_buffer("weight", torch.zeros(fold_count, embedding_width - boundary_feature_count, output_count))
        self.register_buffer("bias", torch.zeros(fold_count, 1, output_count))

    def fit(self, embeddings: Tensor, labels: Tensor, residuals: Tensor, weights: Tensor, folds: Tensor) -> None:
        """Solve for every fold model.

        Args:
            embeddings: (D, embedding_width), possibly memory-mapped on the CPU.
            labels: (D,) the true classes, K for background.
            residuals: (D,) the regression target: the true-positive rate less what the score alone predicts.
            weights: (D,) sample weights.
            folds: (D,).
        """
        fold_count, width, _ = self.weight.shape
        column_count = width + self.class_count + 2
        moments = self.weight.new_zeros(fold_count, width, column_count, dtype=torch.float64)
        sums = moments.new_zeros(fold_count, column_count)
        for start in range(0, len(labels), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            vectors = self._normalize(embeddings[chunk].to(labels.device))
            table = torch.column_stack([vectors, F.one_hot(labels[chunk], self.class_count + 1), residuals[chunk]])
            for fold in folds[chunk].unique().tolist():
                rows = folds[chunk] == fold
                weighted = table[rows] * weights[chunk][rows, None]
                moments[fold] += weighted[:, :width].T @ table[rows]
                sums[fold] += weighted.sum(0)
        for fold in range(fold_count):
            self._solve(fold, moments.sum(0) - moments[fold], sums.sum(0) - sums[fold])

    def forward(self, embeddings: Tensor, labels: Tensor, folds: Tensor) -> Tensor:
        """Return (D, feature_count) for the detected (D,) `labels`. `folds` is (D,)."""
        chunks = zip(*(split_rows(column, _CHUNK_SIZE) for column in (embeddings, labels, folds)), strict=True)
        return torch.cat([self._compute_features(chunk.to(labels.device), *columns) for chunk, *columns in chunks])

    def _solve(self, fold: int, moments: Tensor, sums: Tensor) -> None:
        width = len(moments)
        class_weights = sums[width:-1]
        total_weight = class_weights.sum().clamp(min=1e-6)
        mean = sums[:width] / total_weight
        scatter, class_sums, residual_sums = (moments - mean[:, None] * sums).split([width, self.class_count + 1, 1], 1)
        # The mean of a class with very few examples is shrunk to the overall mean.
        class_means = class_sums / (class_weights + 1)
        within_class = (scatter - class_means @ class_sums.T) / total_weight
        mean_variance = scatter.diag().mean() / total_weight + 1e-9
        diagonal = torch.eye(width, dtype=scatter.dtype, device=scatter.device) * mean_variance
        columns = []
        offsets = []
        for count in (width // 3, width):
            directions = torch.linalg.solve((within_class + _SHRINKAGE * diagonal)[:count, :count], class_means[:count])
            columns.append(F.pad(directions, (0, 0, 0, width - count)))
            offsets.append(-(directions * class_means[:count]).sum(0) / 2)
        columns.append(torch.linalg.solve(scatter + _RIDGE_PENALTY * diagonal, residual_sums))
        weight = torch.cat(columns, 1)
        self.weight[fold] = weight
        self.bias[fold, 0] = F.pad(torch.cat(offsets), (0, 1)) - mean @ weight

    def _compute_features(self, embeddings: Tensor, labels: Tensor, folds: Tensor) -> Tensor:
        outputs = select_out_of_fold(self._normalize(embeddings) @ self.weight + self.bias, folds)
        scores = outputs[:, :-1].unflatten(1, (2, -1))
        index = labels[:, None, None].expand(-1, 2, 1)
        detected = scores.gather(2, index)[..., 0]
        background = scores[..., -1]
        best_other = scores[..., :-1].scatter(2, index, -1e3).amax(2).maximum(background - 50)
        margins = [detected - background, detected - best_other, best_other - background]
        margins.append(detected - best_other.maximum(background))
        boundary_features = embeddings[:, self.weight.shape[1] :].float()
        return torch.column_stack([(torch.cat(margins, 1) / 4).asinh(), 10 * outputs[:, -1], boundary_features])

    def _normalize(self, embeddings: Tensor) -> Tensor:
        """Scale each of the three vectors to unit length, since a mean over few cells is longer than one over many."""
        return F.normalize(embeddings[:, : self.weight.shape[1]].float().unflatten(1, (3, -1)), dim=2).flatten(1)


def compute_edge_proposals(embeddings: Tensor) -> Tensor:
    """Return (D, EDGE_PROPOSAL_COUNT, 4) outward deltas, proportional to each strip's similarity to the box's core.

    All four edges thus share the box head's weights.
    """
    strips = embeddings[:, -BOUNDARY_FEATURE_COUNT:][:, STRIP_FEATURES].float().unflatten(1, (4, -1)).transpose(1, 2)
    return (strips - strips.mean(2, keepdim=True) / 2) * strips.new_tensor([-1, -1, 1, 1])
