"""Operating points: the threshold with the best F1, or with a guaranteed minimum precision or recall.

Shapes: D detections, N annotated objects, P thresholds, G groups of related images.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.evaluation.classification import count_by_threshold, find_best_f1_index
from ctxcalib.structures.segments import scatter_sum

CURVE_POINTS = 400
# Groups are merged down to this many, which bounds memory and keeps them independent.
_MAX_GROUPS = 2000
# A design effect is estimated only where this many groups have an error.
_MIN_GROUPS_WITH_ERRORS = 10
_LISTED_MINIMUMS = (0.8, 0.9, 0.95)
_INTERVAL_CONFIDENCE = 0.975


class Criterion(NamedTuple):
    """What a threshold must achieve. `minimum` holds on new images with the probability `confidence`."""

    kind: Literal["best_f1", "min_precision", "min_recall"] = "best_f1"
    minimum: float = 0
    confidence: float = 0.5

    def __str__(self) -> str:
        return self.kind if self.kind == "best_f1" else f"{self.kind}={self.minimum}"


class Threshold(NamedTuple):
    """Keeping the detections at or above `value` gave this precision and recall, out of fold."""

    value: float
    precision: float
    recall: float


class OperatingPoint(NamedTuple):
    """A `Threshold` with the number of detections that it keeps, and the 95% intervals of its precision and recall."""

    value: float
    precision: float
    recall: float
    detection_count: int
    precision_interval: tuple[float, float]
    recall_interval: tuple[float, float]


class Sample(NamedTuple):
    """Out-of-fold detections. Each field is (D,); `groups` numbers the independent groups of images."""

    values: Tensor
    is_true_positive: Tensor
    groups: Tensor

    def select_rows(self, rows: Tensor) -> "Sample":
        return Sample(*(column[rows] for column in self))


class Curve(NamedTuple):
    """Precision and recall by descending threshold. Each field is (P,).

    Attributes:
        worst_precision: the lowest precision among the samples that the curve was measured on.
        precision_sample_size, recall_sample_size: the effective numbers of independent detections and objects.
    """

    thresholds: Tensor
    precision: Tensor
    recall: Tensor
    worst_precision: Tensor
    precision_sample_size: Tensor
    recall_sample_size: Tensor
    detection_counts: Tensor

    def compute_lower_bounds(self, criterion: Criterion) -> Tensor:
        """Return (P,) the one-sided bound on the criterion's precision or recall."""
        if criterion.kind == "min_precision":
            return _compute_wilson_bound(self.worst_precision, self.precision_sample_size, criterion.confidence)
        return _compute_wilson_bound(self.recall, self.recall_sample_size, criterion.confidence)

    def find_index(self, criterion: Criterion) -> int | None:
        """Return the best point that meets `criterion`, or None."""
        if criterion.kind == "best_f1":
            # These are the three counts, each multiplied by precision / object_count.
            return int(find_best_f1_index(self.precision * self.recall, self.recall, self.precision))
        return select_sufficient_index(self.compute_lower_bounds(criterion), criterion)

    def find_threshold(self, criterion: Criterion) -> Threshold:
        """Like `find_index`, but raise an `InputError` that gives the highest supported minimum."""
        index = self.find_index(criterion)
        if index is None:
            supported = int(1000 * self.compute_lower_bounds(criterion).max()) / 1000
            remedy = "lower the detector's score threshold, " * (criterion.kind == "min_recall")
            raise InputError(
                f"{criterion} cannot be guaranteed: at confidence={criterion.confidence} the fit's images support at "
                f"most {supported}; lower either option, {remedy}or fit on more independent images"
            )
        return Threshold(*(float(column[index]) for column in self[:3]))

    def describe_point(self, index: int) -> OperatingPoint:
        value, precision, recall = (column[index] for column in self[:3])
        return OperatingPoint(
            float(value),
            float(precision),
            float(recall),
            int(self.detection_counts[index]),
            _compute_interval(precision, self.precision_sample_size[index]),
            _compute_interval(recall, self.recall_sample_size[index]),
        )


def select_sufficient_index(values: Tensor, criterion: Criterion) -> int | None:
    """Return the lowest threshold whose precision in (P,) `values` suffices, or the highest whose recall does."""
    indices = (values >= criterion.minimum).nonzero()
    if not len(indices):
        return None
    return int(indices.max() if criterion.kind == "min_precision" else indices.min())


def measure_curve(samples: Sequence[Sample], object_groups: Tensor, point_count: int = CURVE_POINTS) -> Curve:
    """Measure a curve at evenly spaced recalls.

    Args:
        samples: the first gives the precision and the recall. A minimum precision must hold on all of them.
        object_groups: (N,) the group of each annotated object.
        point_count: P.
    """
    sample = samples[0]
    thresholds, true_positives, predictions = count_by_threshold(sample.values.double(), sample.is_true_positive)
    levels = torch.linspace(1, int(true_positives[-1]), point_count, device=thresholds.device).round().long()
    rows = torch.searchsorted(true_positives, levels).clamp(max=len(thresholds) - 1)
    thresholds, true_positives, predictions = (
        column[rows].double() for column in (thresholds, true_positives, predictions)
    )

    groups = torch.cat([object_groups, *(other.groups for other in samples)]).unique()
    counts = [_count_by_group(other, thresholds, groups) for other in samples]
    estimates = torch.stack([_estimate_rate(kept, kept - correct) for kept, correct in counts])
    worst = estimates[estimates[..., 0].nan_to_num(2).argmin(0), torch.arange(point_count)].nan_to_num(0)
    recalled = counts[0][1]
    object_counts = _index_groups(object_groups, groups).bincount(minlength=recalled.shape[1]).double()
    object_counts = object_counts.expand_as(recalled)
    recall_sample_size = _estimate_rate(object_counts.flip(0), (object_counts - recalled).flip(0))[:, 1].flip(0)
    return Curve(
        thresholds,
        true_positives / predictions.clamp(min=1),
        true_positives / max(len(object_groups), 1),
        worst[:, 0],
        worst[:, 1],
        recall_sample_size.nan_to_num(0),
        predictions,
    )


def list_operating_points(sample: Sample, object_groups: Tensor, confidence: float) -> dict[str, OperatingPoint | None]:
    """Choose the usual thresholds as a model does, by criterion. One that `sample` cannot guarantee is None."""
    criteria = [Criterion()]
    criteria += [Criterion("min_precision", minimum, confidence) for minimum in _LISTED_MINIMUMS]
    criteria += [Criterion("min_recall", minimum, confidence) for minimum in _LISTED_MINIMUMS]
    if not sample.is_true_positive.any():
        return dict.fromkeys(map(str, criteria))
    curve = measure_curve([sample], object_groups)
    indices = {str(criterion): curve.find_index(criterion) for criterion in criteria}
    return {name: None if index is None else curve.describe_point(index) for name, index in indices.items()}


def _index_groups(values: Tensor, groups: Tensor) -> Tensor:
    return torch.searchsorted(groups, values.contiguous()) % _MAX_GROUPS


def _count_by_group(sample: Sample, thresholds: Tensor, groups: Tensor) -> tuple[Tensor, ...]:
    """Return (P, G) the detections at or above each of the descending `thresholds`, and (P, G) the correct ones."""
    group_count = max(min(len(groups), _MAX_GROUPS), 1)
    first_point = torch.searchsorted(-thresholds, -sample.values.double())
    outcomes = torch.stack([torch.ones_like(sample.is_true_positive), sample.is_true_positive], 1).double()
    cells = first_point * group_count + _index_groups(sample.groups, groups)
    table = scatter_sum(outcomes, cells, (len(thresholds) + 1) * group_count)
    return table.unflatten(0, (-1, group_count))[:-1].cumsum(0).unbind(2)


def _estimate_rate(trial_counts: Tensor, error_counts: Tensor) -> Tensor:
    """Return (P, 2) the success rate and its effective sample size, from (P, G) counts whose errors rise with P.

    Errors cluster within groups, so the number of trials is divided by the design effect: the cluster-robust
    variance over the binomial one. The rate is NaN where there is no trial.
    """
    count = trial_counts.sum(1)
    error_rate = error_counts.sum(1) / count
    variance = (error_counts - error_rate[:, None] * trial_counts).square().sum(1)
    design_effect = (variance / (count * error_rate * (1 - error_rate))).nan_to_num(1, 1).clamp(min=1)
    # With few errors the variance is itself unknown, and that of the nearest point with enough of them is used.
    reference = int(((error_counts > 0).sum(1) < _MIN_GROUPS_WITH_ERRORS).sum().clamp(max=len(count) - 1))
    design_effect[:reference] = design_effect[:reference].maximum(design_effect[reference])
    # Few groups widen the bound, as Student's t does.
    degrees_of_freedom = ((trial_counts > 0).sum(1) - 1).clamp(min=0)
    return torch.stack([1 - error_rate, count / design_effect * degrees_of_freedom / (degrees_of_freedom + 2)], 1)


def _compute_wilson_bound(rate: Tensor, count: Tensor, confidence: float) -> Tensor:
    z = NormalDist().inv_cdf(confidence)
    count = count.double().clamp(min=1e-6)
    # The continuity correction keeps the coverage where errors are few.
    rate = (rate - min(z, 1) / (2 * count)).clamp(min=0)
    margin = z * (rate * (1 - rate) / count + (z / (2 * count)) ** 2).sqrt()
    return (rate + z**2 / (2 * count) - margin) / (1 + z**2 / count)


def _compute_interval(rate: Tensor, count: Tensor) -> tuple[float, float]:
    lower, complement = (float(_compute_wilson_bound(side, count, _INTERVAL_CONFIDENCE)) for side in (rate, 1 - rate))
    return max(lower, 0), min(1 - complement, 1)
