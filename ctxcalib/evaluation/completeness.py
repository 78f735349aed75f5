"""Unannotated classes and images, whose detections must not be trained on as false positives.

Shapes: D detections, I images, K classes. Detections have the images and categories of the annotations.
"""

import torch
from torch import Tensor

from ctxcalib.structures.box_table import Detections, GroundTruth
from ctxcalib.structures.matching import IOU_THRESHOLDS, compute_image_class_keys, get_federated_keys, match_detections
from ctxcalib.structures.segments import scatter_max, scatter_sum

_HIGH_PRECISION = 0.9
_MEDIUM_PRECISION = 0.5
_LOW_PRECISION = 0.1
# Fewer objects or images than this may be ordinary false positives.
_MIN_COUNT = 3
_MIN_HALF_WINDOW = 10
_HALF_WINDOW_FRACTION = 0.05


def find_unannotated_classes(ground_truth: GroundTruth, detections: Detections) -> Tensor:
    """Find the listed classes that have no annotation although their detections imply several objects.

    A rare class that is merely absent is not reported, nor one that an LVIS file verifies as absent anywhere.

    Args:
        ground_truth: the annotations.
        detections: D rows. Only the order of their scores matters.

    Returns:
        (K,) whether the class is unannotated.
    """
    class_count = len(ground_truth.categories)
    is_candidate = ground_truth.labels.bincount(minlength=class_count) == 0
    if ground_truth.federated is not None:
        is_candidate[get_federated_keys(ground_truth, ground_truth.federated.negative) % class_count] = False
    if not is_candidate[detections.labels].any():
        return torch.zeros_like(is_candidate)
    precision = _estimate_precision(ground_truth, detections)
    # False positives in one image are correlated, so each (image, class) contributes only its best detection.
    keys, key_index = compute_image_class_keys(detections).unique(return_inverse=True)
    best_precision = scatter_max(precision * (precision >= _MEDIUM_PRECISION), key_index, len(keys))
    return is_candidate & (scatter_sum(best_precision, keys % class_count, class_count) >= _MIN_COUNT)


def find_unlabeled_images(ground_truth: GroundTruth, detections: Detections) -> Tensor:
    """Find the images that have no annotation because they were never labelled. Background images are not reported.

    An image without annotations is unlabelled if it has several detections of a score that is nearly always correct,
    or if the images without annotations, taken together, are distributed mostly like the annotated ones.

    Args:
        ground_truth: the annotations.
        detections: D rows. Only the order of their scores matters.

    Returns:
        (I,) whether the image is unlabelled.
    """
    image_count = len(ground_truth.images)
    is_annotated = ground_truth.count_per_image() > 0
    is_candidate = ~is_annotated
    if ground_truth.federated is not None:
        is_candidate &= is_candidate.new_tensor(
            [image.id not in ground_truth.federated.negative for image in ground_truth.images]
        )
    if not is_annotated.any() or not is_candidate[detections.image_index].any():
        return torch.zeros_like(is_candidate)
    detections = detections[torch.isin(detections.labels, ground_truth.labels)]
    precision = _estimate_precision(ground_truth, detections)
    confident_counts = detections.image_index[precision >= _HIGH_PRECISION].bincount(minlength=image_count)
    best_precision = scatter_max(precision, detections.image_index, image_count)
    return is_candidate & (
        (confident_counts >= _MIN_COUNT) | _is_in_unlabeled_stratum(best_precision, is_annotated, is_candidate)
    )


def _is_in_unlabeled_stratum(best_precision: Tensor, is_annotated: Tensor, is_candidate: Tensor) -> Tensor:
    """Model the candidates as a mixture of background images and images like the annotated ones. All shapes are (I,).

    Images are stratified by `best_precision`. Background is rare in the top stratum, which gives the mixture weight.
    """
    # The top stratum holds at least half of the annotated images, also for a detector that is never very precise.
    top_edge = min(max(float(best_precision[is_annotated].median()), _MEDIUM_PRECISION), _HIGH_PRECISION)
    edges = best_precision.new_tensor([_LOW_PRECISION, _MEDIUM_PRECISION, top_edge])
    strata = torch.bucketize(best_precision, edges, right=True)
    annotated_counts = strata[is_annotated].bincount(minlength=len(edges) + 1)
    candidate_counts = strata[is_candidate].bincount(minlength=len(edges) + 1)
    if min(int(annotated_counts[-1]), int(candidate_counts[-1])) < _MIN_COUNT:
        return torch.zeros_like(is_candidate)
    unlabeled_counts = annotated_counts * candidate_counts[-1] / annotated_counts[-1]
    is_mostly_unlabeled = 2 * unlabeled_counts.sum() >= candidate_counts.sum()
    return is_mostly_unlabeled & (2 * unlabeled_counts >= candidate_counts)[strata]


def _estimate_precision(ground_truth: GroundTruth, detections: Detections) -> Tensor:
    """Return (D,) the precision at IoU 0.5 of detections with similar scores, in annotated images and classes."""
    matches = match_detections(ground_truth.with_ignored_as_crowd(), detections, IOU_THRESHOLDS[:1])
    is_reference = ~matches.is_ignored[:, 0] & (ground_truth.count_per_image() > 0)[detections.image_index]
    is_reference &= torch.isin(detections.labels, ground_truth.labels)
    scores, order = detections.scores[is_reference].sort()
    true_positive_counts = torch.nn.functional.pad(matches.is_true_positive[is_reference, 0][order].cumsum(0), (1, 0))
    # The window scales with the true positives, so that a long tail of low scores does not widen it.
    half_window = max(_MIN_HALF_WINDOW, int(_HALF_WINDOW_FRACTION * true_positive_counts[-1]))
    queries = detections.scores.contiguous()
    start = (torch.searchsorted(scores, queries) - half_window).clamp(min=0)
    stop = (torch.searchsorted(scores, queries, right=True) + half_window).clamp(max=len(scores))
    precision = (true_positive_counts[stop] - true_positive_counts[start]) / (stop - start).clamp(min=1)
    # Nothing is known about scores below those of the reference detections.
    return precision * (torch.searchsorted(scores, queries, right=True) > 0)
