"""The AP50 lost to each error type of TIDE (Bolya et al., "TIDE: A General Toolbox for Identifying Object Detection
Errors", 2020).

Shapes: D detections, N annotations.
"""

import torch
from torch import Tensor

from ctxcalib.evaluation.detection_limit import is_within_limit
from ctxcalib.evaluation.resampled_ap import ResampledAP
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import (
    IOU_THRESHOLDS,
    Matches,
    Overlaps,
    concat_overlaps,
    iterate_overlaps,
    match_detections,
)
from ctxcalib.structures.segments import invert_permutation, scatter_argmax, scatter_max

ERROR_TYPES = ("classification", "localization", "both", "duplicate", "background", "missed")
_FOREGROUND_IOU = 0.5
_BACKGROUND_IOU = 0.1


def compute_error_costs(
    ground_truth: GroundTruth, detections: Detections, max_detections: int | None = None
) -> dict[str, float]:
    """Compute the AP50 that is gained by fixing all errors of one type, and no others.

    Args:
        ground_truth: the annotations.
        detections: D rows with the images and categories of `ground_truth`.
        max_detections: as in `evaluate`.

    Returns:
        The gain in points for each of `ERROR_TYPES`. The gains do not sum to 100 - AP50.
    """
    ground_truth = ground_truth.to("cpu")
    detections = detections.to("cpu")
    detections = detections[is_within_limit(ground_truth, detections, max_detections)]
    pairs = concat_overlaps(
        chunk.filter_pairs(torch.where(ground_truth.crowd[chunk.right], chunk.of_left, chunk.iou) >= _BACKGROUND_IOU)
        for chunk in iterate_overlaps(detections.replace(boxes=detections.boxes.double()), ground_truth)
    )
    matches, is_detected = _match_annotations(ground_truth, detections, pairs)
    is_true_positive = matches.is_true_positive[:, 0]
    is_ignored = matches.is_ignored[:, 0]
    errors, targets = _classify_errors(ground_truth, detections, pairs, is_true_positive)

    # Among the errors that target one undetected annotation, only the highest-scoring can become a true positive.
    order = detections.scores.argsort(descending=True, stable=True)
    rows = order[targets[order] >= 0]
    rows = rows[~is_detected[targets[rows]]]
    best_index = scatter_argmax(torch.arange(len(rows), 0, -1), targets[rows], len(ground_truth))
    is_fixable = torch.zeros_like(is_true_positive).index_fill(0, rows[best_index[best_index >= 0]], True)
    is_missed = ~is_detected & (best_index < 0)

    def compute_fixed_ap(annotations: GroundTruth, is_error: Tensor) -> float:
        is_fixed = is_error & is_fixable
        labels = detections.labels.masked_scatter(is_fixed, ground_truth.labels[targets[is_fixed]])
        # An error that cannot be fixed is removed, which for AP equals ignoring it.
        fixed_matches = Matches(
            (is_true_positive | is_fixed).double()[:, None], ((is_ignored | is_error) & ~is_fixed)[:, None]
        )
        evaluator = ResampledAP(
            annotations, detections.replace(labels=labels), max_detections=len(detections) + 1, matches=fixed_matches
        )
        class_aps, object_counts = evaluator(torch.ones(len(annotations.images), dtype=torch.bool))
        return float(class_aps[object_counts > 0].mean()) if object_counts.any() else 100.0

    no_errors = torch.zeros_like(is_true_positive)
    baseline_ap = compute_fixed_ap(ground_truth, no_errors)
    fixed_aps = {name: compute_fixed_ap(ground_truth, is_error) for name, is_error in errors.items()}
    fixed_aps["missed"] = compute_fixed_ap(ground_truth[~is_missed], no_errors)
    return {name: max(fixed_aps[name] - baseline_ap, 0.0) for name in ERROR_TYPES}


def _match_annotations(ground_truth: GroundTruth, detections: Detections, pairs: Overlaps) -> tuple[Matches, Tensor]:
    """Return the (D, 1) matches at IoU 0.5, and (N,) whether each annotation is matched."""
    pairs = pairs.filter_pairs(detections.labels[pairs.left] == ground_truth.labels[pairs.right])
    # Replacing each IoU by its 1-based rank preserves the matching, and makes `Matches.iou` identify the pair.
    order = pairs.iou.argsort(stable=True)
    ranks = (invert_permutation(order) + 1).double() * (pairs.iou >= _FOREGROUND_IOU)
    matches = match_detections(ground_truth, detections, IOU_THRESHOLDS[:1], pairs._replace(iou=ranks))
    matched_pairs = order[matches.iou[matches.is_true_positive].long() - 1]
    return matches, torch.zeros_like(ground_truth.crowd).index_fill(0, pairs.right[matched_pairs], True)


def _classify_errors(
    ground_truth: GroundTruth, detections: Detections, pairs: Overlaps, is_true_positive: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """Return a (D,) mask for each type of false positive, and (D,) the annotation that a fix would match, or -1."""
    pairs = pairs.filter_pairs(~ground_truth.crowd[pairs.right])
    is_same_class = detections.labels[pairs.left] == ground_truth.labels[pairs.right]
    same_class_iou, other_class_iou = (
        scatter_max(pairs.iou * mask, pairs.left, len(detections)) for mask in (is_same_class, ~is_same_class)
    )
    # The first condition that holds gives the type.
    conditions = {
        "localization": (same_class_iou >= _BACKGROUND_IOU) & (same_class_iou <= _FOREGROUND_IOU),
        "classification": other_class_iou >= _FOREGROUND_IOU,
        "duplicate": same_class_iou >= _FOREGROUND_IOU,
        "background": other_class_iou <= _BACKGROUND_IOU,
        "both": torch.ones_like(is_true_positive),
    }
    errors = {}
    is_unclassified = ~is_true_positive
    for name, condition in conditions.items():
        errors[name] = is_unclassified & condition
        is_unclassified = is_unclassified & ~condition
    is_target = torch.where(is_same_class, errors["localization"][pairs.left], errors["classification"][pairs.left])
    best_pairs = scatter_argmax(pairs.iou * is_target, pairs.left, len(detections))
    return errors, torch.nn.functional.pad(pairs.right, (0, 1), value=-1)[best_pairs]
