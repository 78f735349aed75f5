"""Precision-recall curves, reliability diagrams and thresholds, at IoU 0.5 and pooled over all classes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.evaluation.classification import count_by_threshold
from ctxcalib.evaluation.thresholds import OperatingPoint, Sample, list_operating_points
from ctxcalib.structures.segments import scatter_sum

_POINT_COUNT = 200
_BIN_COUNT = 10
_MIN_BIN_SIZE = 5


class Curves(NamedTuple):
    """(recall, precision) points, (mean value, precision) points, and the threshold for each criterion."""

    precision: list[list[float]]
    reliability: list[list[float]]
    thresholds: dict[str, OperatingPoint | None]


def compute_curves(sample: Sample, object_groups: Tensor, confidence: float) -> Curves:
    """Compute the report's curves for one kind of score.

    Args:
        sample: the (D,) scores or probabilities of the detections that are not ignored.
        object_groups: (N,) the group of each annotated object. N is the denominator of recall.
        confidence: the confidence level of the minimum precisions and recalls.

    Returns:
        The curves and thresholds.
    """
    values = sample.values.double()
    is_true_positive = sample.is_true_positive
    bin_sums = scatter_sum(
        torch.stack([values, is_true_positive.double(), torch.ones_like(values)], 1),
        (values * _BIN_COUNT).long().clamp(max=_BIN_COUNT - 1),
        _BIN_COUNT,
    )
    bin_sums = bin_sums[bin_sums[:, 2] >= _MIN_BIN_SIZE]
    _, true_positive_counts, prediction_counts = (column[1:] for column in count_by_threshold(values, is_true_positive))
    points = torch.stack(
        [true_positive_counts / max(len(object_groups), 1), true_positive_counts / prediction_counts], 1
    )
    sampled_counts = torch.linspace(1, max(int(is_true_positive.sum()), 1), _POINT_COUNT).round().long()
    rows = torch.searchsorted(true_positive_counts, sampled_counts).unique()
    return Curves(
        precision=points[rows[rows < len(points)]].tolist(),
        reliability=(bin_sums[:, :2] / bin_sums[:, 2:]).tolist(),
        thresholds=list_operating_points(sample, object_groups, confidence),
    )
