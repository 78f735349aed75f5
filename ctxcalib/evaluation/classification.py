"""Precision, recall and F1 of labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.structures.box_ops import safe_divide


def compute_precision_recall_f1(
    true_positive_count: Tensor, prediction_count: Tensor, object_count: Tensor
) -> dict[str, Tensor]:
    """Compute precision, recall and F1 from counts.

    Args:
        true_positive_count, prediction_count, object_count: tensors that broadcast to one shape.

    Returns:
        "precision", "recall" and "f1" in that shape, 0 where the denominator is 0.
    """
    true_positive_count = true_positive_count.double()
    prediction_count = prediction_count.double()
    object_count = object_count.double()
    return {
        "precision": safe_divide(true_positive_count, prediction_count),
        "recall": safe_divide(true_positive_count, object_count),
        "f1": safe_divide(2 * true_positive_count, prediction_count + object_count),
    }


def compute_macro_scores(predicted: Tensor, actual: Tensor, class_count: int) -> dict[str, float]:
    """Compute macro-averaged classification metrics.

    Args:
        predicted, actual: (N,) labels.
        class_count: the number of labels.

    Returns:
        "precision", "recall" and "f1", each averaged over the classes that occur on either side.
    """
    true_positive_counts, prediction_counts, object_counts = (
        torch.bincount(labels, minlength=class_count) for labels in (actual[predicted == actual], predicted, actual)
    )
    occurs = prediction_counts + object_counts > 0
    return {
        name: float(value[occurs].mean())
        for name, value in compute_precision_recall_f1(true_positive_counts, prediction_counts, object_counts).items()
    }


def count_by_threshold(scores: Tensor, is_correct: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Count the predictions at or above each distinct score.

    Args:
        scores: (N,).
        is_correct: (N,).

    Returns:
        (P,) descending thresholds that start at infinity, and the (P,) true positives and (P,) predictions at each.
    """
    sorted_scores, order = scores.sort(descending=True)
    thresholds, tie_counts = sorted_scores.unique_consecutive(return_counts=True)
    prediction_counts = tie_counts.cumsum(0)
    true_positive_counts = is_correct[order].cumsum(0)[prediction_counts - 1]
    return (
        F.pad(thresholds, (1, 0), value=torch.inf),
        F.pad(true_positive_counts, (1, 0)),
        F.pad(prediction_counts, (1, 0)),
    )


def find_best_f1_index(true_positives: Tensor, predictions: Tensor, objects: Tensor | int) -> Tensor:
    """Find the operating point with the highest F1.

    Args:
        true_positives, predictions, objects: (P,) counts. Each point's three counts may have a common factor.

    Returns:
        The scalar index of the first maximum.
    """
    return (true_positives / (predictions + objects + 1e-12)).argmax()


def find_best_f1_threshold(scores: Tensor, right: Tensor, actual: int) -> Tensor:
    """Find the score threshold with the highest F1.

    Args:
        scores: (N,).
        right: (N,) whether each prediction is correct.
        actual: the number of positives, including those without a prediction.

    Returns:
        The scalar threshold, which is infinite if no prediction is correct.
    """
    thresholds, true_positive_counts, prediction_counts = count_by_threshold(scores, right)
    return thresholds[find_best_f1_index(true_positive_counts, prediction_counts, max(actual, 1))]
