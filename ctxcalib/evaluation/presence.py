"""Image-level class presence metrics, which ignore box positions, as in the autoencoder paper."""

import torch

from ctxcalib.evaluation.classification import compute_precision_recall_f1, count_by_threshold
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import compute_image_class_keys, is_exhaustively_annotated
from ctxcalib.structures.segments import scatter_max


def compute_presence_metrics(ground_truth: GroundTruth, accepted: Detections, plain: Detections) -> dict[str, float]:
    """Compute precision, recall and F1 over (image, class) pairs.

    Args:
        ground_truth: the annotations.
        accepted: the detections that the booster accepted.
        plain: the baseline's detections, which are thresholded at the same recall.

    Returns:
        The metrics in points, with the prefix `presence_` for `accepted` and `plain_` for `plain`.
    """
    annotated_keys = compute_image_class_keys(ground_truth).unique()
    # In an LVIS file, a class that is neither annotated nor verified absent may or may not be present.
    accepted, plain = (
        side[is_exhaustively_annotated(ground_truth, side) | torch.isin(compute_image_class_keys(side), annotated_keys)]
        for side in (accepted, plain)
    )
    predicted_keys = compute_image_class_keys(accepted).unique()
    true_positive_count = torch.isin(predicted_keys, annotated_keys).sum()
    object_count = torch.tensor(len(annotated_keys))
    keys, key_index = compute_image_class_keys(plain).unique(return_inverse=True)
    _, plain_true_positives, plain_predictions = count_by_threshold(
        scatter_max(plain.scores, key_index, len(keys)), torch.isin(keys, annotated_keys)
    )
    threshold_index = torch.searchsorted(plain_true_positives, true_positive_count).clamp(
        max=len(plain_true_positives) - 1
    )
    counts_by_prefix = {
        "presence": (true_positive_count, torch.tensor(len(predicted_keys))),
        "plain": (plain_true_positives[threshold_index], plain_predictions[threshold_index]),
    }
    return {
        f"{prefix}_{name}": 100 * float(value)
        for prefix, counts in counts_by_prefix.items()
        for name, value in compute_precision_recall_f1(*counts, object_count).items()
    }
