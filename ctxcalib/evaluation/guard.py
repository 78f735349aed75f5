"""The guard: it measures a correction's out-of-fold gain, and allows only as much of it as is significant.

Shapes: I images, B jackknife blocks.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.evaluation.masks_and_keypoints import compute_mask_and_keypoint_overlaps
from ctxcalib.evaluation.resampled_ap import ResampledAP
from ctxcalib.evaluation.student_t import compute_t_confidence, compute_t_critical_value
from ctxcalib.grouping.folds import assign_folds
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import Overlaps
from ctxcalib.structures.segments import scatter_sum

BLOCK_COUNT = 25
# With fewer images, or fewer independent groups of equal size, the standard error is itself unreliable.
MIN_IMAGES = 20
MIN_GROUPS = 5
CORRECTION_SCALES = (0.5, 0.75, 1.0)
# Moved boxes lower some detectors' AP even where they fit better, since duplicates no longer cover different
# positions. A new ranking at half scale hardly ever does.
BOX_MIN_Z_SCORE = 2.5
SCORE_MIN_Z_SCORE = 0.5
_STRICT_MIN_Z_SCORE = 1.5
_PAIRED_MIN_Z_SCORE = 1.5
_VETO_Z_SCORE = 1.0
_MIN_STANDARD_ERROR = 0.02
_MIN_FRACTION_OF_BEST_GAIN = 0.93
# A correction that was trained on fewer scenes than this can harm new ones even at half scale.
_MIN_BLOCKS_FOR_WEAK_GAIN = 15
_INTERVAL_CONFIDENCE = 0.95


class Gain(NamedTuple):
    """A change in AP, in points, with its standard error and that error's degrees of freedom."""

    value: float
    standard_error: float
    degrees_of_freedom: float

    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval."""
        margin = min(compute_t_critical_value(_INTERVAL_CONFIDENCE, self.degrees_of_freedom) * self.standard_error, 100)
        return self.value - margin, self.value + margin


class Gains(NamedTuple):
    """The gain in COCO's AP, and in a less noisy mean that weights each class by the square root of its size."""

    coco: Gain
    weighted: Gain


class Guard:
    """Standard errors come from a jackknife over blocks of whole groups, since related images are not independent.

    Attributes:
        raw_ap: `compute_jackknife_ap` of the raw detections.
        has_enough_data: whether any correction can be allowed.
    """

    def __init__(
        self, ground_truth: GroundTruth, raw: Detections, groups: Tensor, max_detections: int | None = None
    ) -> None:
        """`groups` (I,) is each image's group. `max_detections` is as in `evaluate`."""
        self.raw = raw
        self.group_count = len(groups.unique())
        self._ground_truth = ground_truth
        self._max_detections = max_detections
        blocks = assign_folds(groups, BLOCK_COUNT)
        self._blocks = blocks.cpu()
        # Kish's effective sample size: the number of equal blocks that would give the same variance.
        self.effective_block_count = len(blocks) ** 2 / int(blocks.bincount().square().sum())
        self.has_enough_data = len(groups) >= MIN_IMAGES and round(self.effective_block_count) >= MIN_GROUPS
        self._subsets = [torch.ones_like(blocks, dtype=torch.bool), *(blocks != block for block in blocks.unique())]
        self.raw_ap = self.compute_jackknife_ap(raw)
        self._tasks = compute_mask_and_keypoint_overlaps(ground_truth, raw)
        self._raw_task_ap = {name: self.compute_jackknife_ap(raw, *task) for name, task in self._tasks.items()}

    def compute_jackknife_ap(
        self, detections: Detections, ground_truth: GroundTruth | None = None, pairs: Overlaps | None = None
    ) -> Tensor:
        """Return (1 + B, 2) COCO's and the weighted AP, on all images and then without each block.

        `ground_truth` and `pairs` replace the boxes' annotations and overlaps, to evaluate masks or keypoints.
        """
        evaluator = ResampledAP(ground_truth or self._ground_truth, detections, pairs, self._max_detections)
        rows = []
        for subset in self._subsets:
            class_ap, object_counts = evaluator(subset)
            weights = torch.stack([(object_counts > 0).double(), object_counts.double().sqrt()])
            rows.append(weights @ class_ap / weights.sum(1).clamp(min=1))
        return torch.stack(rows)

    def compute_gains(self, baseline_ap: Tensor, candidate_ap: Tensor) -> Gains:
        """Compare two results of `compute_jackknife_ap`."""
        differences = candidate_ap - baseline_ap
        block_count = len(differences) - 1
        errors = ((block_count - 1) * differences[1:].var(0, correction=0)).sqrt()
        degrees_of_freedom = max(self.effective_block_count - 1, 1)
        return Gains(
            *(
                Gain(value, error if block_count > 1 or not value else math.inf, degrees_of_freedom)
                for value, error in zip(differences[0].tolist(), errors.tolist(), strict=True)
            )
        )

    def compute_mask_and_keypoint_gains(self, result: Detections) -> dict[str, Gains]:
        """Return the gains for "mask" and "keypoint", where both sides have them. Only their ranking changes."""
        tasks = self._tasks
        if not torch.equal(result.labels, self.raw.labels):
            tasks = compute_mask_and_keypoint_overlaps(self._ground_truth, result)
        return {
            name: self.compute_gains(self._raw_task_ap[name], self.compute_jackknife_ap(result, *tasks[name]))
            for name in sorted(tasks.keys() & self._tasks.keys())
        }

    def is_significantly_better(
        self, candidate_ap: Tensor, baseline_ap: Tensor, min_z_score: float = _STRICT_MIN_Z_SCORE
    ) -> bool:
        """Compare two results of `compute_jackknife_ap`."""
        return self.has_enough_data and self._is_significant(self.compute_gains(baseline_ap, candidate_ap), min_z_score)

    def select_scale(self, baseline: Detections, correct: Callable[[float], Detections], min_z_score: float) -> float:
        """Return the largest scale in `CORRECTION_SCALES` whose gain is significant, or 0.0 if there is none.

        A scale must raise COCO AP, raise the weighted AP by `min_z_score` standard errors, and not lower mask or
        keypoint AP. A scale above 0.5 also needs 1.5 standard errors and 93% of the best gain.

        Args:
            baseline: the detections without the correction.
            correct: maps a scale to the corrected detections.
            min_z_score: the required significance.
        """
        if not self.has_enough_data:
            return 0.0
        baseline_ap = self.raw_ap if baseline is self.raw else self.compute_jackknife_ap(baseline)
        gains = {
            scale: self.compute_gains(baseline_ap, self.compute_jackknife_ap(correct(scale)))
            for scale in CORRECTION_SCALES
        }
        best_gain = max(gain.weighted.value for gain in gains.values())
        for scale, gain in reversed(gains.items()):
            if scale == CORRECTION_SCALES[0]:
                is_allowed = self._is_significant(gain, min_z_score)
            else:
                # New images get the fold models' mean, which tolerates a larger scale than the single models here.
                is_near_best = gain.weighted.value > _MIN_FRACTION_OF_BEST_GAIN * best_gain
                is_allowed = is_near_best and self._is_significant(gain, max(min_z_score, _STRICT_MIN_Z_SCORE))
            if is_allowed:
                if not self._lowers_mask_or_keypoint_ap(correct(scale)):
                    return scale
                best_gain = max((gains[other].weighted.value for other in gains if other < scale), default=0)
        return 0.0

    def select_by_box_gains(
        self,
        weights: Sequence[float],
        baseline: Detections,
        correct: Callable[[float], Detections],
        measure: Callable[[Detections], Tensor],
    ) -> float:
        """Return the weight of a fixed rule whose paired per-box gain has the highest lower bound, or 0.0.

        A per-box measure is far less noisy than AP. AP can still veto a weight, since it also depends on duplicates.

        Args:
            weights: the candidates.
            baseline: D detections without the rule.
            correct: maps a weight to the same D rows with the rule applied.
            measure: maps those rows to (D,) values, of which higher is better.
        """
        if not self.has_enough_data:
            return 0.0
        baseline_values = measure(baseline)
        bounds = {
            weight: self._compute_lower_bound(measure(correct(weight)) - baseline_values, baseline)
            for weight in weights
        }
        baseline_ap = self.raw_ap if baseline is self.raw else self.compute_jackknife_ap(baseline)
        for weight in sorted((weight for weight in weights if bounds[weight] > 0), key=lambda weight: -bounds[weight]):
            result = correct(weight)
            gain = self.compute_gains(baseline_ap, self.compute_jackknife_ap(result)).weighted
            if gain.value >= -_VETO_Z_SCORE * gain.standard_error and not self._lowers_mask_or_keypoint_ap(result):
                return weight
        return 0.0

    def describe_scales(self, scales: dict[str, float]) -> list[str]:
        """Return notes on the selected `scales`, which are keyed by what they correct, such as "boxes"."""
        image_count = len(self.raw.images)
        if image_count < MIN_IMAGES:
            return [f"{image_count} images are too few to measure a gain, so nothing is corrected. Give {MIN_IMAGES}."]
        if not self.has_enough_data:
            return [
                f"Related images (video frames or copies) leave {self.group_count} independent "
                f"group{'s' * (self.group_count > 1)}, and the guard needs {MIN_GROUPS} or more of similar size, so "
                "boxes and scores are not corrected. What would help: labelled images of more scenes, or group_by if "
                "these images are independent."
            ]
        notes = [
            f"The guard allows {scale:.0%} of the correction of {subject}: more was not significantly better."
            if scale
            else f"The guard leaves {subject} as they are: correcting them showed no significant gain."
            for subject, scale in scales.items()
            if scale < 1
        ]
        return notes or ["The guard allows the whole correction."]

    def _compute_lower_bound(self, box_gains: Tensor, detections: Detections) -> float:
        """Return a lower confidence bound of the sum of (D,) `box_gains`, with the class weights of the weighted AP."""
        objects = self._ground_truth[~self._ground_truth.crowd]
        object_counts = objects.labels.bincount(minlength=len(objects.categories))
        class_weights = (object_counts > 0) / object_counts.clamp(min=1).sqrt()
        values = (box_gains * class_weights[detections.labels]).cpu().double()
        shares = self._blocks.bincount() / len(self._blocks)
        totals = scatter_sum(values, self._blocks[detections.image_index.cpu()], len(shares))
        degrees_of_freedom = max(self.effective_block_count - 1, 1)
        variance = (totals - shares * totals.sum()).square().sum() * (1 + 1 / degrees_of_freedom)
        critical_value = _convert_z_score(_PAIRED_MIN_Z_SCORE, degrees_of_freedom)
        return float(totals.sum() - critical_value * variance.sqrt())

    def _is_significant(self, gains: Gains, min_z_score: float) -> bool:
        if self.effective_block_count < _MIN_BLOCKS_FOR_WEAK_GAIN:
            min_z_score = max(min_z_score, _STRICT_MIN_Z_SCORE)
        critical_value = _convert_z_score(min_z_score, gains.weighted.degrees_of_freedom)
        min_gain = critical_value * max(gains.weighted.standard_error, _MIN_STANDARD_ERROR)
        return gains.coco.value > 0 and gains.weighted.value > min_gain

    def _lowers_mask_or_keypoint_ap(self, result: Detections) -> bool:
        if torch.equal(result.scores, self.raw.scores):
            return False
        return any(gain.value < 0 for gains in self.compute_mask_and_keypoint_gains(result).values() for gain in gains)


def _convert_z_score(z_score: float, degrees_of_freedom: float) -> float:
    """Convert a critical value for `BLOCK_COUNT` equal blocks to one of the same confidence for the actual blocks."""
    return compute_t_critical_value(compute_t_confidence(z_score, BLOCK_COUNT - 1), degrees_of_freedom)
