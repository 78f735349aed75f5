"""One threshold for each class. Shapes: D detections, N annotated objects, K classes, P thresholds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.evaluation.thresholds import Criterion, Curve, Sample, measure_curve, select_sufficient_index
from ctxcalib.structures.segments import split_rows_by_key

CLASS_CURVE_POINTS = 60
# The pooled curve counts as this many detections, or objects, of a class that cannot guarantee its own threshold.
_PRIOR_COUNT = 5
_MIN_F1_TRUE_POSITIVES = 30


class ClassThreshold(NamedTuple):
    """`is_guaranteed` is false where the class's own data does not meet the criterion, and it borrows from all."""

    value: float
    is_guaranteed: bool


def measure_class_curves(
    samples: Sequence[Sample], labels: Sequence[Tensor], object_groups: Tensor, object_labels: Tensor, class_count: int
) -> Tensor:
    """Return (K, P, columns of `Curve`), with zeros for a class without a true positive.

    Args:
        samples, object_groups: as for `measure_curve`.
        labels: (D,) for each sample.
        object_labels: (N,).
        class_count: K.
    """
    table = torch.zeros(class_count, CLASS_CURVE_POINTS, len(Curve._fields))
    object_rows, *sample_rows = (split_rows_by_key(keys, class_count) for keys in (object_labels, *labels))
    for label in labels[0][samples[0].is_true_positive].unique().tolist():
        class_samples = [sample.select_rows(rows[label]) for sample, rows in zip(samples, sample_rows, strict=True)]
        curve = measure_curve(class_samples, object_groups[object_rows[label]], CLASS_CURVE_POINTS)
        table[label] = torch.stack(list(curve), 1)
    return table


def select_class_threshold(curve: Curve, pooled: Curve, pooled_value: float, criterion: Criterion) -> ClassThreshold:
    """Return the class's own threshold if `curve` supports one, and otherwise one at least as strict as the pooled.

    Args:
        curve, pooled: the curve of the class, and that of all classes.
        pooled_value: the threshold that meets `criterion` on `pooled`.
        criterion: what the threshold must achieve.
    """
    true_positive_counts = curve.precision * curve.detection_counts
    if criterion.kind == "best_f1" and true_positive_counts[-1] < _MIN_F1_TRUE_POSITIVES:
        return ClassThreshold(pooled_value, False)
    if (index := curve.find_index(criterion)) is not None:
        return ClassThreshold(float(curve.thresholds[index]), True)
    if not true_positive_counts[-1]:
        return ClassThreshold(pooled_value, False)

    is_precision = criterion.kind == "min_precision"
    counts = curve.detection_counts if is_precision else true_positive_counts / curve.recall
    rows = torch.searchsorted(-pooled.thresholds, -curve.thresholds.double()).clamp(max=len(pooled.thresholds) - 1)
    prior = (pooled.precision if is_precision else pooled.recall)[rows]
    estimates = (true_positive_counts + _PRIOR_COUNT * prior) / (counts + _PRIOR_COUNT)
    index = select_sufficient_index(estimates, criterion)
    value = float(curve.thresholds[int(estimates.argmax()) if index is None else index])
    return ClassThreshold(max(value, pooled_value) if is_precision else min(value, pooled_value), False)
