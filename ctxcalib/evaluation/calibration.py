"""Calibration errors and LRP, each as its paper defines it. Shapes: D detections, K classes."""

import math

import torch
from torch import Tensor

from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import match_detections
from ctxcalib.structures.segments import compute_offsets, scatter_argmax, scatter_max, scatter_sum, sort_rows

DECE_MIN_SCORE = 0.3
_DECE_BINS = 20
_LAECE_BINS = 25
_TRUE_POSITIVE_IOU = 0.5
_LAECE_IOU = 0.1


def _compute_bin_index(values: Tensor, bin_count: int) -> Tensor:
    return (values.double() * bin_count).long().clamp(0, bin_count - 1)


def compute_detection_ece(confidence: Tensor, is_true_positive: Tensor, bin_count: int = _DECE_BINS) -> float:
    """Compute D-ECE (Kueppers et al., 2020): the mean difference between a bin's confidence and its precision.

    Args:
        confidence: (D,) in [0, 1].
        is_true_positive: (D,).
        bin_count: the number of equal-width confidence bins.

    Returns:
        The error in [0, 1], or NaN without detections.
    """
    errors = scatter_sum(
        confidence.double() - is_true_positive.double(), _compute_bin_index(confidence, bin_count), bin_count
    )
    return float(errors.abs().sum() / len(is_true_positive)) if len(is_true_positive) else math.nan


def _compute_optimal_lrp(
    scores: Tensor, labels: Tensor, iou: Tensor, object_counts: Tensor, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    """Return (K,) the lowest LRP error over all thresholds (Oksuz et al., 2018), and (D,) the rows kept there.

    `iou` (D,) is 0 for a false positive, and `object_counts` (K,) counts the annotations. As in the reference
    implementation, an annotated class without a true positive has no threshold and keeps all its detections.
    """
    order = scores.argsort(descending=True, stable=True)
    order = sort_rows(order, labels)
    sorted_labels = labels[order]
    sorted_iou = iou[order]
    sorted_scores = scores[order]
    is_true_positive = (sorted_iou > 0).double()
    totals = torch.nn.functional.pad(
        torch.stack(
            [is_true_positive, 1 - is_true_positive, is_true_positive * (1 - sorted_iou) / (1 - iou_threshold)]
        ).cumsum(1),
        (1, 0),
    )
    true_positives, false_positives, localization_error = (
        totals[:, 1:] - totals[:, compute_offsets(sorted_labels.bincount(minlength=len(object_counts)))[sorted_labels]]
    )
    quality = 1 - (localization_error + false_positives + object_counts[sorted_labels] - true_positives) / (
        false_positives + object_counts[sorted_labels]
    )
    # A threshold cannot separate equal scores.
    quality[:-1] *= (sorted_scores[:-1] != sorted_scores[1:]) | (sorted_labels[:-1] != sorted_labels[1:])
    best_row = scatter_argmax(quality, sorted_labels, len(object_counts))
    is_kept = torch.empty_like(order, dtype=torch.bool)
    is_kept[order] = (torch.arange(len(order)) <= best_row[sorted_labels]) | ((best_row < 0) & (object_counts > 0))[
        sorted_labels
    ]
    return 1 - scatter_max(quality, sorted_labels, len(object_counts)), is_kept


def _compute_laece(scores: Tensor, labels: Tensor, iou: Tensor, class_count: int) -> float:
    """Return LaECE (Oksuz et al., 2023): by class, the error of a bin's confidence against precision times IoU."""
    errors = scatter_sum(
        scores.double() - iou, labels * _LAECE_BINS + _compute_bin_index(scores, _LAECE_BINS), class_count * _LAECE_BINS
    )
    return float((errors.reshape(class_count, -1).abs().sum(1) / labels.bincount(minlength=class_count)).nanmean())


def compute_calibration_metrics(ground_truth: GroundTruth, detections: Detections) -> dict[str, float]:
    """Compute D-ECE, LaECE and LRP, and the D-ECE of `probability` if it is set.

    Args:
        ground_truth: the annotations.
        detections: D rows with the same images and categories.

    Returns:
        The metrics by name, in points. Lower is better.
    """
    matches = match_detections(
        ground_truth, detections, torch.tensor([_TRUE_POSITIVE_IOU, _LAECE_IOU], dtype=torch.float64)
    )
    object_counts = ground_truth.labels[~ground_truth.crowd].bincount(minlength=len(ground_truth.categories))
    strict_rows, loose_rows = (~matches.is_ignored).unbind(1)
    strict = detections[strict_rows]
    strict_iou = matches.iou[strict_rows, 0]
    loose = detections[loose_rows]
    loose_iou = matches.iou[loose_rows, 1]
    _, is_kept = _compute_optimal_lrp(loose.scores, loose.labels, loose_iou, object_counts, _LAECE_IOU)
    is_confident = strict.scores >= DECE_MIN_SCORE
    metrics = {
        "D-ECE": compute_detection_ece(strict.scores[is_confident], strict_iou[is_confident] > 0),
        "LaECE": _compute_laece(loose.scores[is_kept], loose.labels[is_kept], loose_iou[is_kept], len(object_counts)),
        "LRP": float(
            _compute_optimal_lrp(strict.scores, strict.labels, strict_iou, object_counts, _TRUE_POSITIVE_IOU)[0][
                object_counts > 0
            ].mean()
        ),
    }
    if strict.probability is not None:
        metrics["probability_D-ECE"] = compute_detection_ece(
            strict.probability[is_confident], strict_iou[is_confident] > 0
        )
    return {name: 100 * value for name, value in metrics.items()}
