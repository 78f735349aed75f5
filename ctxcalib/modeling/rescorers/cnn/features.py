"""Table 1: the variables of each (target, support) pair of boxes.

Shapes: D detections, T targets, P pairs, K classes, N = 4(K + 1) + 33 variables.
"""

import math

import torch
from torch import Tensor

from ctxcalib.structures import Detections, box_ops
from ctxcalib.structures.segments import compute_offsets, expand_segments, invert_permutation

MAX_SUPPORTS = 99
EDGE_MARGIN = 0.01


def count_features(class_count: int) -> int:
    return 4 * (class_count + 1) + 33


def has_support(detections: Detections) -> Tensor:
    """Return (D,) false for an image's only box, whose input tensor would be all padding."""
    return detections.count_per_image()[detections.image_index] > 1


class SupportPairs:
    """The pairs of a set of detections, without padding. A target's supports are its image's 99 best other boxes."""

    def __init__(self, detections: Detections) -> None:
        self.labels = detections.labels
        self.label_count = len(detections.categories) + 1
        self.order = detections.argsort_by_score()
        per_image = detections.count_per_image()
        self.image_offsets = compute_offsets(per_image)[detections.image_index]
        self.rank = invert_permutation(self.order) - self.image_offsets
        self.counts = (per_image[detections.image_index] - 1).clamp(max=MAX_SUPPORTS)

        sizes = detections.image_sizes[detections.image_index]
        self.boxes = box_ops.normalize_boxes(detections.boxes, sizes)
        # Distances, angles and aspects are measured in pixels, not in normalized coordinates.
        self.centers = box_ops.compute_center(self.boxes) * sizes / sizes.norm(dim=1, keepdim=True)
        self.image_aspect = _compute_aspect_ratio(sizes)
        near_edge = torch.cat([self.boxes[:, :2], 1 - self.boxes[:, 2:]], 1) <= EDGE_MARGIN
        self.box_features = torch.column_stack(
            [
                self.boxes,
                box_ops.compute_center(self.boxes),
                box_ops.compute_area(self.boxes),
                detections.scores.float(),
                _compute_aspect_ratio(box_ops.compute_box_size(self.boxes) * sizes),
                near_edge[:, [0, 2, 1, 3]].float(),
            ]
        )

    def compute_features(self, targets: Tensor) -> Tensor:
        """Return (P, N) for (T,) `targets`: each target's `counts[target]` pairs in turn, supports by falling score."""
        segment_index, index = expand_segments(self.counts[targets])
        target = targets[segment_index]
        support = self.order[self.image_offsets[target] + index + (index >= self.rank[target])]
        target_boxes = self.boxes[target]
        support_boxes = self.boxes[support]
        overlaps = box_ops.compute_overlaps(target_boxes, support_boxes)
        target_area = box_ops.compute_area(target_boxes)
        dx, dy = (self.centers[support] - self.centers[target]).unbind(1)
        scalars = torch.column_stack(
            [
                self.box_features[target],
                self.box_features[support],
                box_ops.safe_divide(target_area, target_area + box_ops.compute_area(support_boxes)),
                torch.hypot(dx, dy),
                (torch.atan2(dy, dx) / (2 * math.pi)).remainder(1),
                *overlaps,
                self.image_aspect[target],
            ]
        )

        support_labels = self.labels[support]
        per_target = scalars.new_zeros(len(targets), 4, self.label_count)
        cell = segment_index * 4 * self.label_count + support_labels
        per_target.view(-1).index_add_(0, cell, torch.ones_like(dx))
        per_target.view(-1).index_add_(0, cell + self.label_count, (overlaps[0] > 0).float())
        per_target /= MAX_SUPPORTS
        per_target[:, 2].scatter_(1, self.labels[targets, None], 1.0)
        per_class = per_target.index_select(0, segment_index)
        per_class[:, 3].scatter_(1, support_labels[:, None], 1.0)
        return torch.cat([scalars, per_class.flatten(1)], 1)


def pad_pairs(features: Tensor, counts: Tensor, row_count: int = MAX_SUPPORTS) -> Tensor:
    """Return (T, row_count, N) from the (P, N) pairs of T targets, padded with zeros."""
    padded = features.new_zeros(len(counts), row_count, features.shape[1])
    padded[expand_segments(counts)] = features
    return padded


def support_tensor(detections: Detections) -> Tensor:
    """Build the paper's input tensor.

    | Columns | Variables |
    |---|---|
    | 0-12 | The target: x1, y1, x2, y2, centre x and y, area, score, aspect, on the left, right, top, bottom edge |
    | 13-25 | The same for the support |
    | 26-32 | Area ratio, distance, angle, IoU, overlap over the target, overlap over the support, the image's aspect |
    | then 4 x (K + 1) | Supports by class, overlapping supports by class, the target's label, the support's label |

    Args:
        detections: D rows.

    Returns:
        (D, 99, N), all in [0, 1], with zero rows where an image has fewer than 99 other boxes.
    """
    detections.check()
    pairs = SupportPairs(detections)
    return pad_pairs(pairs.compute_features(torch.arange(len(detections), device=detections.device)), pairs.counts)


def _compute_aspect_ratio(sizes: Tensor) -> Tensor:
    return box_ops.safe_divide(sizes[:, 0], sizes.sum(1))
