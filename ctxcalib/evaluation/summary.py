"""The metrics that `ctxcalib eval` and the evaluator wrappers report."""

import logging
from collections.abc import Mapping

from tabulate import tabulate

from ctxcalib.evaluation.calibration import compute_calibration_metrics
from ctxcalib.evaluation.coco_ap import compute_coco_ap
from ctxcalib.evaluation.presence import compute_presence_metrics
from ctxcalib.io.datasets import GroundTruthSource, load_ground_truth
from ctxcalib.io.results import DetectionSource, load_detections
from ctxcalib.io.validation import describe_disagreement

logger = logging.getLogger("ctxcalib")


def evaluate(
    annotations: GroundTruthSource,
    detections: DetectionSource,
    raw: DetectionSource | None = None,
    *,
    max_detections: int | None = None,
) -> dict[str, float]:
    """Evaluate detections against annotations.

    Args:
        annotations, detections: each a path in a supported format, or already in memory.
        raw: the detections whose thresholded scores a booster's decisions are compared with. By default
            `detections`.
        max_detections: the limit for AP and AR per image and class, by default 100. For an LVIS file it is per
            image, by default 300.

    Returns:
        The metrics by name, in points.
    """
    ground_truth = load_ground_truth(annotations).to("cpu")
    loaded = load_detections(detections, ground_truth)
    if message := describe_disagreement(ground_truth, loaded):
        logger.warning(message)
    metrics = compute_coco_ap(ground_truth, loaded, max_detections) | compute_calibration_metrics(ground_truth, loaded)
    if loaded.accepted is not None:
        metrics |= compute_presence_metrics(
            ground_truth, loaded[loaded.accepted], loaded if raw is None else load_detections(raw, ground_truth)
        )
    return metrics


def format_table(columns: Mapping[str, Mapping[str, float]]) -> str:
    """Format metrics as a text table.

    Args:
        columns: the metrics of each set of results, by column title.

    Returns:
        One row per metric. Two columns are followed by their difference.
    """
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = {name: [metrics.get(name, float("nan")) for metrics in columns.values()] for name in names}
    has_difference = len(columns) == 2
    body = [
        [
            name,
            *(
                value if value == value else None
                for value in values + ([values[1] - values[0]] if has_difference else [])
            ),
        ]
        for name, values in rows.items()
        if any(value == value for value in values)
    ]
    formats = ["", *[".2f"] * len(columns), "+.2f"]
    return tabulate(body, ["", *columns, *(["change"] if has_difference else [])], floatfmt=formats)
