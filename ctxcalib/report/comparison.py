"""The headline of a report: how the last results differ from the first. Shapes: D detections of the first results."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.evaluation.classification import compute_precision_recall_f1
from ctxcalib.evaluation.guard import Guard
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import IOU_THRESHOLDS, Matches, match_detections

_MAX_KEPT_FRACTION = 0.98
_MIN_PAIRED_FRACTION = 0.95
# These cover the rounding in a results file.
_SCORE_TOLERANCE = 1e-4
_BOX_TOLERANCE = 0.011


class MatchedResults(NamedTuple):
    """Detections and their matches to the ground truth at IoU 0.5."""

    detections: Detections
    matches: Matches


class ApComparison(NamedTuple):
    """The baseline's AP in points, and the gain over it with its 95% interval."""

    baseline_ap: float
    gain: float
    interval: tuple[float, float]


def match_results(ground_truth: GroundTruth, detections: Detections) -> MatchedResults:
    """Match `detections` to `ground_truth` at IoU 0.5."""
    return MatchedResults(detections, match_detections(ground_truth, detections, IOU_THRESHOLDS[:1]))


def compare_ap(
    ground_truth: GroundTruth, baseline: Detections, after: Detections, groups: Tensor, max_detections: int | None
) -> ApComparison:
    """Compare `after` with `baseline`. `groups` (I,) is each image's group of related images."""
    guard = Guard(ground_truth.replace(source_records=()), baseline, groups, max_detections)
    gain = guard.compute_gains(guard.raw_ap, guard.compute_jackknife_ap(after)).coco
    return ApComparison(float(guard.raw_ap[0, 0]), gain.value, gain.compute_interval())


def is_unchanged(before: Detections, after: Detections, after_rows: Tensor) -> bool:
    """Return whether both sides have the same boxes, labels and scores. `after_rows` (D,) is from `pair_rows`."""
    if len(before) != len(after) or (after_rows < 0).any():
        return False
    after = after[after_rows]
    return (
        torch.equal(before.labels, after.labels)
        and bool(((before.scores - after.scores).abs() <= _SCORE_TOLERANCE).all())
        and bool(((before.boxes - after.boxes).abs() <= _BOX_TOLERANCE).all())
    )


def is_thresholded(before: Detections, after: Detections, after_rows: Tensor) -> bool:
    """Return whether `after` is a higher-scoring subset of `before`. `after_rows` (D,) is from `pair_rows`."""
    is_kept = after_rows >= 0
    return (
        0 < len(after) <= _MAX_KEPT_FRACTION * len(before)
        and int(is_kept.sum()) >= _MIN_PAIRED_FRACTION * len(after)
        and bool(before.scores[is_kept].mean() > before.scores[~is_kept].mean())
    )


def select_top_rows(detections: Detections, row_count: int) -> Detections:
    """Return the `row_count` highest-scoring `detections`, in their original order."""
    return detections[detections.scores.argsort(descending=True, stable=True)[:row_count].sort().values]


def compute_precision_and_recall(ground_truth: GroundTruth, detections: Detections) -> dict[str, float]:
    """Return "precision", "recall" and "f1" of all `detections`, at IoU 0.5 and pooled over the classes."""
    matches = match_results(ground_truth, detections).matches
    counts = (mask.sum() for mask in (matches.is_true_positive, ~matches.is_ignored, ~ground_truth.crowd))
    return {name: float(value) for name, value in compute_precision_recall_f1(*counts).items()}
