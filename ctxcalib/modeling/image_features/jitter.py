"""Training examples from annotations alone: boxes with a detector's kinds of error, and their targets.

A detector has overfitted its training set, so its detections there would teach little. Shapes: N boxes, K classes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.structures import Detections, GroundTruth, box_ops
from ctxcalib.structures.matching import is_exhaustively_annotated, iterate_overlaps
from ctxcalib.structures.segments import compute_offsets, scatter_argmax, scatter_max

# The standard deviation of each edge's noise, as a fraction of the box's size, is log-uniform in this range. The lower
# end is the typical error of a fine-tuned detector.
_MIN_NOISE = 0.008
_MAX_NOISE = 0.2
_LARGE_NOISE = 0.4
# The fractions of the boxes with large noise, from another image, around two objects, and with another label.
_LARGE_NOISE_RATE = 0.14
_FOREIGN_BOX_RATE = 0.1
_UNION_RATE = 0.04
_FOREIGN_LABEL_RATE = 0.08
_CLASS_IOU = 0.5
_MIN_SIZE = 2


class TrainingBoxes(NamedTuple):
    """Attributes:
    proposals: the N boxes, each with the label that a detector might have given it.
    target_boxes: (N, 4) the best-overlapping object of that label, in pixels. It is arbitrary where `iou` is 0.
    iou: (N,) the overlap with that object.
    class_targets: (N,) the class of the best-overlapping object of any class, K for background, or -1 if unknown.
    """

    proposals: Detections
    target_boxes: Tensor
    iou: Tensor
    class_targets: Tensor


def sample_training_boxes(ground_truth: GroundTruth, image_indices: Tensor, boxes_per_image: int) -> TrainingBoxes:
    """Draw boxes around random objects.

    Args:
        ground_truth: the annotations. Crowd regions give no boxes, and boxes in them have no class target.
        image_indices: (B,) images that have an object. They may repeat.
        boxes_per_image: how many consecutive boxes each of them gets.

    Returns:
        N = B * `boxes_per_image` boxes, on the device of `ground_truth`. The draws use the CPU's generator.
    """
    device = ground_truth.device
    ground_truth = ground_truth.to("cpu")
    ground_truth = ground_truth.replace(boxes=ground_truth.boxes.float())
    objects = ground_truth[~ground_truth.crowd]
    objects = objects[objects.image_index.argsort(stable=True)]
    proposals = _sample_proposals(objects, image_indices.repeat_interleave(boxes_per_image))
    iou, target_rows, class_targets = _assign_targets(ground_truth, proposals)
    targets = (column.to(device) for column in (ground_truth.boxes[target_rows], iou, class_targets))
    return TrainingBoxes(proposals.to(device), *targets)


def _sample_proposals(objects: GroundTruth, image_index: Tensor) -> Detections:
    count = len(image_index)
    object_counts = objects.count_per_image()
    first_rows = compute_offsets(object_counts)[image_index]
    rows, second_rows = first_rows + (torch.rand(2, count, dtype=torch.float64) * object_counts[image_index]).long()
    foreign_rows = torch.randint(len(objects), (count,))
    kind = torch.rand(count)
    is_foreign = kind < _FOREIGN_BOX_RATE
    is_union = ~is_foreign & (kind < _FOREIGN_BOX_RATE + _UNION_RATE)
    has_large_noise = kind > 1 - _LARGE_NOISE_RATE

    bounds = objects.get_clip_bounds()
    normalized = objects.boxes / bounds
    boxes = normalized[torch.where(is_foreign, foreign_rows, rows)]
    second = normalized[second_rows]
    unions = torch.cat([boxes[:, :2].minimum(second[:, :2]), boxes[:, 2:].maximum(second[:, 2:])], 1)
    boxes = torch.where(is_union[:, None], unions, boxes)
    noise = torch.empty(count).uniform_(math.log(_MIN_NOISE), math.log(_MAX_NOISE)).exp()
    # A detector's errors are heavy-tailed: often one edge is far off while the others fit.
    edge_noise = noise.masked_fill(has_large_noise, _LARGE_NOISE)[:, None] * (0.5 * torch.randn(count, 4)).exp()
    boxes = boxes + edge_noise * torch.randn(count, 4) * box_ops.compute_box_size(boxes).repeat(1, 2)

    corners = (boxes.clamp(0, 1) * bounds[rows]).unflatten(1, (2, 2)).sort(1).values
    boxes = torch.cat([corners[:, 0], corners[:, 1].maximum(corners[:, 0] + _MIN_SIZE)], 1)
    has_foreign_label = is_foreign | (torch.rand(count) < _FOREIGN_LABEL_RATE)
    return Detections(
        boxes=boxes,
        labels=objects.labels[torch.where(has_foreign_label, foreign_rows, rows)],
        scores=torch.ones(count),
        image_index=image_index,
        images=objects.images,
        categories=objects.categories,
    )


def _assign_targets(ground_truth: GroundTruth, proposals: Detections) -> tuple[Tensor, Tensor, Tensor]:
    """Return (N,) the IoU with the best object of each proposal's label, that object's row, and the class target."""
    count = len(proposals)
    background = len(ground_truth.categories)
    iou = torch.zeros(count)
    target_rows = torch.zeros(count, dtype=torch.long)
    class_targets = torch.full((count,), background)
    is_known = is_exhaustively_annotated(ground_truth, proposals)
    # Each chunk holds all pairs of its proposals.
    for pairs in iterate_overlaps(proposals, ground_truth):
        is_crowd = ground_truth.crowd[pairs.right]
        object_labels = ground_truth.labels[pairs.right]
        object_iou = pairs.iou * ~is_crowd
        is_known &= scatter_max(pairs.of_left * is_crowd, pairs.left, count) < _CLASS_IOU
        best = scatter_argmax(object_iou * (object_labels == proposals.labels[pairs.left]), pairs.left, count)
        best = best[best >= 0]
        iou[pairs.left[best]] = pairs.iou[best]
        target_rows[pairs.left[best]] = pairs.right[best]
        best = scatter_argmax(object_iou * (object_iou >= _CLASS_IOU), pairs.left, count)
        best = best[best >= 0]
        class_targets[pairs.left[best]] = object_labels[best]
    return iou, target_rows, class_targets.masked_fill((class_targets == background) & ~is_known, -1)
