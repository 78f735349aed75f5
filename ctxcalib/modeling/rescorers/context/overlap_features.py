"""Features of each box from the boxes that overlap it, and box voting.

Shapes: B batches, each of T targets and N neighbours, which include the targets. Boxes are normalized to the image.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.structures import box_ops

# The groups of neighbours: same class with a higher score, same class with a lower one, and the same for other classes.
GROUP_COUNT = 4
MEASURE_COUNT = 7
VOTE_COUNT = 7


class BoxBatch(NamedTuple):
    """All fields are floats, which is faster than comparing integers. Padding has zero area and zero score.

    Attributes:
        boxes: (B, N, 4).
        scores, labels: (B, N).
        ranks: (B or 1, N) by falling score.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    ranks: Tensor


def compute_overlap_features(targets: BoxBatch, neighbors: BoxBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Compare every target with every neighbour.

    Returns:
        (B, T, GROUP_COUNT, MEASURE_COUNT) the maximum of each overlap measure in each group, and the first two results
        of `compute_box_votes`.
    """
    # With each coordinate contiguous, the elementwise operations are vectorized.
    neighbor_boxes = neighbors.boxes.transpose(1, 2).contiguous().transpose(1, 2)
    iou, target_coverage, neighbor_coverage = box_ops.compute_overlaps(
        targets.boxes[:, :, None], neighbor_boxes[:, None]
    )
    rank_differences = targets.ranks[:, :, None] - neighbors.ranks[:, None]
    rank_masks = torch.stack([rank_differences, -rank_differences]).clamp(0, 1)
    is_other_class = (targets.labels[:, :, None] - neighbors.labels[:, None]).abs_().clamp_(max=1)

    scores = neighbors.scores[:, None]
    iou2 = iou * iou
    iou4 = iou2 * iou2
    weighted_iou = iou * scores
    weighted_iou4 = iou4 * scores
    weighted_coverages = target_coverage * scores, neighbor_coverage * scores
    # Other classes get a negative sign, so that one product serves two groups.
    signs = rank_masks * torch.rsub(is_other_class, 1, alpha=2)

    def compute_extremes(measure: Tensor) -> Tensor:
        signed = signs * measure.unsqueeze(-4)
        return torch.cat([signed.amax(-1), signed.amin(-1)], -3)

    measures = [iou, target_coverage, neighbor_coverage, weighted_iou, weighted_iou4, *weighted_coverages]
    maxima, minima = _map_planes(compute_extremes, measures).split(2, 1)
    max_overlaps = torch.cat([maxima, -minima], 1).permute(2, 3, 1, 0)

    higher_score_mask, lower_score_mask = signs.clamp(min=0).unbind(0)
    same_class_mask = higher_score_mask + lower_score_mask
    same_class_weights = same_class_mask * weighted_iou4
    other_class_weights = is_other_class * weighted_iou4
    lower_score_weights = lower_score_mask * iou2
    kernels = [
        same_class_mask * weighted_iou * (2 * iou).clamp_(max=1),
        same_class_weights,
        same_class_weights * iou4,
        other_class_weights,
        other_class_weights * iou4,
        *(lower_score_weights * coverage for coverage in weighted_coverages),
    ]
    return max_overlaps, *compute_box_votes(kernels, neighbors.boxes, targets.boxes, targets.scores)[:2]


def _map_planes(function: Callable[[Tensor], Tensor], planes: Tensor | Sequence[Tensor]) -> Tensor:
    """Stack `function(plane)` for each of `planes`. It must also accept them stacked.

    A CPU is fastest while its operands fit in its cache, and a GPU with the fewest kernels.
    """
    if isinstance(planes, Tensor):
        return function(planes)
    if planes[0].is_cpu:
        return torch.stack([function(plane) for plane in planes])
    return function(torch.stack(list(planes)))


def compute_box_votes(
    kernels: Tensor | Sequence[Tensor], neighbor_boxes: Tensor, target_boxes: Tensor, target_scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Average the neighbours' boxes under each kernel.

    Args:
        kernels: VOTE_COUNT (B, T, N) weights.
        neighbor_boxes: (B, N, 4).
        target_boxes: (B, T, 4).
        target_scores: (B, T).

    Returns:
        (B, T, VOTE_COUNT, 4) edge deltas as fractions of the target's size, shrunk where the total weight is small;
        (B, T, 3 * VOTE_COUNT) each vote's confidence, magnitude and dispersion; and (VOTE_COUNT, B, T) total weights.
    """
    # Double precision, since a small box's variance is a difference of nearly equal squares.
    coordinates = neighbor_boxes.double().transpose(1, 2)
    moments = torch.cat([coordinates, coordinates * coordinates, torch.ones_like(coordinates[:, :1])], 1)
    # Targets are the last axis from here on, so that operations run on long contiguous rows.
    sums = _map_planes(lambda kernel: moments @ kernel.double().transpose(-2, -1), kernels)
    total_weight = sums[:, :, 8:]
    mean, mean_square = (sums[:, :, :8] * total_weight.clamp(min=1e-30).reciprocal()).split(4, 2)
    variance = (mean_square - mean * mean).float()
    total_weight = total_weight.float()
    edges = target_boxes.transpose(1, 2).contiguous()
    sizes = box_ops.compute_box_size(target_boxes).clamp(min=1e-3).transpose(1, 2)
    sizes = torch.cat([sizes, sizes], 1)
    confidence = total_weight / (total_weight + (0.1 * target_scores[:, None] + 1e-4))
    votes = ((mean.float() - edges) / sizes).clamp_(-1, 1) * confidence
    dispersion = (variance.clamp_(min=0).sqrt() / sizes).mean(2, keepdim=True).clamp_(max=1) * confidence
    agreement = torch.cat([confidence, votes.abs().mean(2, keepdim=True), dispersion])
    return votes.permute(1, 3, 0, 2), agreement[:, :, 0].permute(1, 2, 0), total_weight[:, :, 0]
