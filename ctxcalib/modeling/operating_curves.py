"""The curves from which a model selects its thresholds. Shapes: K classes, P thresholds, C columns of `Curve`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctxcalib.evaluation.class_thresholds import (
    CLASS_CURVE_POINTS,
    ClassThreshold,
    measure_class_curves,
    select_class_threshold,
)
from ctxcalib.evaluation.thresholds import CURVE_POINTS, Criterion, Curve, Sample, Threshold, measure_curve
from ctxcalib.settings import ApplySettings
from ctxcalib.structures import GroundTruth


class OperatingCurves(nn.Module):
    """Attributes:
    score, probability: (P, C) the curves of all classes together.
    class_probability: (K, P, C) each class's curve of the probability.
    """

    score: Tensor
    probability: Tensor
    class_probability: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__()
        for name in ("score", "probability"):
            self.register_buffer(name, torch.zeros(CURVE_POINTS, len(Curve._fields), dtype=torch.float64))
        self.register_buffer("class_probability", torch.zeros(class_count, CLASS_CURVE_POINTS, len(Curve._fields)))

    def fit(
        self, samples: Sequence[Sample], labels: Sequence[Tensor], scores: Tensor, objects: GroundTruth, groups: Tensor
    ) -> None:
        """Measure the curves, on the CPU.

        Args:
            samples: the probabilities of all detections, and then those of truncated copies.
            labels: the labels of each sample.
            scores: the scores of the first sample.
            objects: the annotations that are not crowd regions.
            groups: each image's group.
        """
        samples = [Sample(*(column.cpu() for column in sample)) for sample in samples]
        object_groups = groups.cpu()[objects.image_index.cpu()]
        self.probability.copy_(torch.stack(list(measure_curve(samples, object_groups)), 1))
        self.score.copy_(torch.stack(list(measure_curve([samples[0]._replace(values=scores.cpu())], object_groups)), 1))
        labels = [column.cpu() for column in labels]
        class_count = len(self.class_probability)
        self.class_probability.copy_(
            measure_class_curves(samples, labels, object_groups, objects.labels.cpu(), class_count)
        )

    def find_threshold(self, criterion: Criterion, on_probability: bool) -> Threshold:
        """Return the threshold of all classes, or raise an `InputError` if none meets `criterion`."""
        return _to_curve(self.probability if on_probability else self.score).find_threshold(criterion)

    def find_class_thresholds(self, criterion: Criterion) -> list[ClassThreshold]:
        """Return each class's threshold on the probability."""
        pooled = _to_curve(self.probability)
        pooled_value = pooled.find_threshold(criterion).value
        tables = self.class_probability.cpu()
        return [select_class_threshold(_to_curve(table), pooled, pooled_value, criterion) for table in tables]


def get_criterion(options: ApplySettings) -> Criterion | None:
    """Return what `options` request of a threshold, or None if they keep all detections."""
    if options.min_precision:
        return Criterion("min_precision", options.min_precision, options.confidence)
    if options.min_recall:
        return Criterion("min_recall", options.min_recall, options.confidence)
    return Criterion() if options.best_f1 else None


def _to_curve(table: Tensor) -> Curve:
    return Curve(*table.cpu().T.contiguous())
