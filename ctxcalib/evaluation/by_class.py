"""Metrics and thresholds for each class."""

from typing import Any

import torch

from ctxcalib.evaluation.calibration import DECE_MIN_SCORE, compute_detection_ece
from ctxcalib.evaluation.resampled_ap import ResampledAP
from ctxcalib.evaluation.thresholds import Sample, list_operating_points
from ctxcalib.grouping.folds import find_groups
from ctxcalib.io.datasets import GroundTruthSource, load_ground_truth
from ctxcalib.io.image_sizes import estimate_image_sizes
from ctxcalib.io.results import DetectionSource, load_detections
from ctxcalib.settings import ApplySettings
from ctxcalib.structures.matching import IOU_THRESHOLDS, match_detections
from ctxcalib.structures.segments import split_rows_by_key


def evaluate_by_class(
    annotations: GroundTruthSource, detections: DetectionSource, *, max_detections: int | None = None
) -> dict[str, dict[str, Any]]:
    """Evaluate each annotated class. The arguments are those of `evaluate`.

    Returns:
        By class name: `category_id`, `objects`, `AP` and `D-ECE` in points, and the `thresholds` on the score by
        criterion. With probabilities, also `probability_D-ECE` and `probability_thresholds`.
    """
    ground_truth = load_ground_truth(annotations).to("cpu")
    loaded = load_detections(detections, ground_truth)
    ground_truth = estimate_image_sizes(ground_truth)
    loaded = loaded.replace(images=ground_truth.images)
    all_images = torch.ones(len(ground_truth.images), dtype=torch.bool)
    aps, object_counts = ResampledAP(ground_truth, loaded, max_detections=max_detections)(all_images)
    groups = find_groups(ground_truth, loaded)
    matches = match_detections(ground_truth, loaded, IOU_THRESHOLDS[:1])
    is_true_positive = matches.is_true_positive[~matches.is_ignored]
    loaded = loaded[~matches.is_ignored[:, 0]]
    objects = ground_truth[~ground_truth.crowd]
    categories = ground_truth.categories
    object_rows, detection_rows = (split_rows_by_key(table.labels, len(categories)) for table in (objects, loaded))

    classes: dict[str, dict[str, Any]] = {}
    for label in object_counts.nonzero()[:, 0].tolist():
        rows = detection_rows[label]
        is_confident = loaded.scores[rows] >= DECE_MIN_SCORE
        entry: dict[str, Any] = {"category_id": categories.ids[label], "objects": int(object_counts[label])}
        entry["AP"] = float(aps[label])
        for prefix, values in (("", loaded.scores), ("probability_", loaded.probability)):
            if values is not None:
                sample = Sample(values[rows], is_true_positive[rows], groups[loaded.image_index[rows]])
                entry[f"{prefix}D-ECE"] = 100 * compute_detection_ece(*sample.select_rows(is_confident)[:2])
                object_groups = groups[objects.image_index[object_rows[label]]]
                points = list_operating_points(sample, object_groups, ApplySettings().confidence)
                entry[f"{prefix}thresholds"] = {name: point and point._asdict() for name, point in points.items()}
        name = categories.names[label]
        classes[f"{name} ({categories.ids[label]})" if name in classes else name] = entry
    return classes
