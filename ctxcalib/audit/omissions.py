"""Objects that annotators leave out systematically. Shapes: D detections.

A classifier of injected errors learns that whatever is often unlabelled is normal. Real omissions are systematic in
just that way: annotators overlook small objects. This model therefore estimates whether a detection is an object
without regard to its size, and uses the size only for the odds that such an object was overlooked.
"""

import torch
from torch import Tensor

from ctxcalib.audit.dataset_statistics import DatasetStatistics
from ctxcalib.audit.detector_reliability import DetectorReliability
from ctxcalib.audit.findings import Omission
from ctxcalib.modeling.ensemble import EnsembleLogisticRegression
from ctxcalib.structures import box_ops
from ctxcalib.structures.matching import compute_image_class_keys
from ctxcalib.structures.segments import reduce_by_key, scatter_sum, split_rows_by_key

MIN_PRECISION = 0.01
_CONFIDENT_PRECISION = 0.5
_MAX_SIZE_Z_SCORE = 3
# The log-odds of an omission fall by this much for each standard deviation of the class's log size, and by a multiple
# of the measured slope. False positives flatten that slope.
_PRIOR_SIZE_SLOPE = 0.5
_MEASURED_SLOPE_FACTOR = 1.5
# In pixels.
_REPORTED_HEIGHTS = (8, 10, 12, 16, 20, 25, 32, 40, 50, 64, 80, 100, 128, 160, 200)
_MIN_REPORTED_RATIO = 2
_MIN_REPORTED_Z_SCORE = 3


class OmissionModel:
    """Attributes:
    odds: (D,) proportional to the odds that a detection without an annotation is an omitted object.
    size_slope: how fast confident detections become unlabelled as they get smaller, in log-odds for each standard
        deviation of size. It is 0 if they do not.
    """

    def __init__(self, reliability: DetectorReliability, statistics: DatasetStatistics) -> None:
        detections = reliability.detections
        self._reliability = reliability
        deviations, std = statistics.compute_deviations(detections, statistics.folds[detections.image_index])
        sizes = (deviations / std)[:, 0].clamp(-_MAX_SIZE_Z_SCORE, _MAX_SIZE_Z_SCORE)
        is_matched = reliability.is_matched
        is_confident = reliability.is_verifiable & (detections.scores > _CONFIDENT_PRECISION)
        inputs = torch.stack([sizes, detections.scores.logit(1e-3)], 1)
        self.size_slope = max(float(_fit_logistic(inputs, is_matched, is_confident)[0][0]), 0)

        objects = statistics.objects
        keys = compute_image_class_keys(objects), compute_image_class_keys(detections)
        other_counts = reduce_by_key(torch.ones(len(objects)), *keys, scatter_sum) - is_matched.float()
        inputs = torch.stack([reliability.log_ranks, other_counts.clamp(min=0).log1p()], 1)
        is_candidate = reliability.is_verifiable & (detections.scores > MIN_PRECISION)
        weights, bias = _fit_logistic(inputs, is_matched & ~reliability.is_duplicate, is_candidate)
        slope = _PRIOR_SIZE_SLOPE + _MEASURED_SLOPE_FACTOR * self.size_slope
        self.odds = (inputs @ weights + bias - slope * sizes).double().exp()

    def list_omissions(self) -> list[Omission]:
        """Return the classes whose small, confident detections lack a label far more often than their scores imply."""
        reliability = self._reliability
        is_counted = reliability.is_verifiable & ~reliability.is_duplicate
        is_counted &= reliability.detections.scores > _CONFIDENT_PRECISION
        detections = reliability.detections[is_counted]
        heights = box_ops.compute_box_size(detections.boxes)[:, 1]
        # Each detection's count, whether it is unlabelled, and the probability of that from its score alone.
        table = torch.column_stack(
            [torch.ones_like(heights), ~reliability.is_matched[is_counted], 1 - detections.scores.clamp(max=0.99)]
        )
        categories = detections.categories
        omissions = []
        for label, rows in enumerate(split_rows_by_key(detections.labels, len(categories))):
            is_small = heights[rows] < torch.tensor(_REPORTED_HEIGHTS)[:, None]
            small, large = ((mask.float() @ table[rows]).T for mask in (is_small, ~is_small))
            # A binomial test of how the unlabelled detections divide between the small and the large.
            small_fractions = box_ops.safe_divide(small[2], small[2] + large[2])
            totals = small[1] + large[1]
            z_scores = (small[1] - small_fractions * totals) / (
                totals * small_fractions * (1 - small_fractions) + 1
            ).sqrt()
            z_scores *= small[1] * large[0] > _MIN_REPORTED_RATIO * large[1] * small[0]
            best = int(z_scores.argmax())
            if z_scores[best] > _MIN_REPORTED_Z_SCORE:
                height = _REPORTED_HEIGHTS[best]
                frequency = "rarely labelled" if small[1, best] > 0.6 * small[0, best] else "often unlabelled"
                description = (
                    f"{categories.names[label]} objects under {height} pixels high are {frequency}: "
                    f"{small[1, best]:.0f} of {small[0, best]:.0f} confident detections have no annotation, against "
                    f"{large[1, best]:.0f} of {large[0, best]:.0f} larger ones"
                )
                omissions.append(Omission(categories.ids[label], height, description))
        return omissions


def _fit_logistic(inputs: Tensor, targets: Tensor, is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (C,) weights and the bias for (D, C) `inputs` and (D,) `targets`, from the selected rows."""
    model = EnsembleLogisticRegression(1, inputs.shape[1], monotonic_input_count=0)
    if is_selected.any():
        model.fit(
            inputs[is_selected], targets[is_selected, None], torch.zeros(int(is_selected.sum()), dtype=torch.long)
        )
    return model.linear.weight.detach().flatten(), model.linear.bias.detach().flatten()
