"""Which detections count towards AP. Every AP in the package takes its limit from here."""

import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import compute_image_class_keys
from ctxcalib.structures.segments import expand_segments, invert_permutation, sort_rows

COCO_MAX_DETECTIONS = 100
LVIS_MAX_DETECTIONS = 300


def get_max_detections(ground_truth: GroundTruth, max_detections: int | None = None) -> int:
    """Return `max_detections`, or for None the default of the annotations' format: COCO's 100, or LVIS's 300."""
    if max_detections is None:
        return COCO_MAX_DETECTIONS if ground_truth.federated is None else LVIS_MAX_DETECTIONS
    if max_detections < 1:
        raise InputError(f"max_detections must be at least 1, got {max_detections}")
    return max_detections


def describe_max_detections(ground_truth: GroundTruth, max_detections: int | None = None) -> str:
    """Return the effective limit as text, such as "100 detections per image and class"."""
    scope = "image and class" if ground_truth.federated is None else "image"
    return f"{get_max_detections(ground_truth, max_detections)} detections per {scope}"


def is_within_limit(ground_truth: GroundTruth, detections: Detections, max_detections: int | None = None) -> Tensor:
    """Select the highest scores of each (image, class), or for LVIS of each image. The earlier row wins a tie.

    Args:
        ground_truth: the annotations, whose format decides the default limit and its scope.
        detections: D rows.
        max_detections: the limit, or None for the default.

    Returns:
        (D,) whether the detection counts towards AP.
    """
    limit = get_max_detections(ground_truth, max_detections)
    if (detections.count_per_image() <= limit).all():
        return torch.ones_like(detections.labels, dtype=torch.bool)
    keys = compute_image_class_keys(detections) if ground_truth.federated is None else detections.image_index
    order = detections.scores.argsort(descending=True, stable=True)
    order = sort_rows(order, keys)
    _, rank = expand_segments(torch.unique_consecutive(keys[order], return_counts=True)[1])
    return rank[invert_permutation(order)] < limit
