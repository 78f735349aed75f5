"""Which boxes of a crowded image are compared with which, so that the cost per box is bounded.

Shapes: N boxes, more than `MAX_NEIGHBORS` and normalized to the image; B tiles.
"""

import torch
from torch import Tensor

from ctxcalib.structures import box_ops
from ctxcalib.structures.segments import invert_permutation

TILE_SIZE = 32
# In an image with no more boxes than this, all pairs are compared.
MAX_NEIGHBORS = 128


class Tiling:
    """Attributes:
    targets: (B, TILE_SIZE) indices of spatially adjacent boxes. The last tile is padded with repeats.
    slots: (N,) each box's index in the flattened `targets`.
    """

    def __init__(self, boxes: Tensor, scores: Tensor, is_padding: Tensor) -> None:
        """The rows with (N,) `is_padding` are never targets, and are neighbours only if other rows are too few."""
        self._centers = box_ops.compute_center(boxes).T.contiguous().unbind(0)
        self._sizes = (box_ops.compute_box_size(boxes) + 1e-3).T.contiguous().unbind(0)
        self._distance_factors = (1.2 - scores.sqrt()).masked_fill(is_padding, torch.inf)
        count = (~is_padding).sum().clamp(min=1)
        column_length = TILE_SIZE * (count / TILE_SIZE).ceil().sqrt().ceil().long()
        x, y = (centers.masked_fill(is_padding, torch.inf) for centers in self._centers)
        column = invert_permutation(x.argsort(stable=True)) // column_length
        order = (2 * column + y.double()).argsort(stable=True)
        tile_count = (boxes.shape[0] + TILE_SIZE - 1) // TILE_SIZE
        padded_index = torch.arange(tile_count * TILE_SIZE, device=boxes.device).minimum(count - 1)
        self.targets = order[padded_index].reshape(-1, TILE_SIZE)
        self.slots = invert_permutation(order)

    def find_neighbors(self, targets: Tensor) -> Tensor:
        """Return (B, MAX_NEIGHBORS) the boxes nearest to the B tiles, for their size and score."""
        gaps = []
        for centers, sizes in zip(self._centers, self._sizes, strict=True):
            target_centers = centers[targets]
            lower = target_centers.amin(1, keepdim=True)
            upper = target_centers.amax(1, keepdim=True)
            gaps.append(torch.maximum(lower - centers, centers - upper) / sizes)
        distances = (torch.maximum(*gaps).clamp_(min=0) + 0.1) * self._distance_factors
        distances = distances.scatter(1, targets, torch.zeros_like(targets, dtype=distances.dtype))
        return distances.topk(MAX_NEIGHBORS, 1, largest=False, sorted=False).indices
