"""The paper's sections 4.1 and 4.2: target labels, training, and Table 2. Shapes: D detections, K classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.evaluation.classification import compute_macro_scores
from ctxcalib.modeling.ensemble import compute_epoch_count
from ctxcalib.modeling.image_features import select_embeddings
from ctxcalib.modeling.optimizers import TorchOptimizer
from ctxcalib.modeling.rescorers.base import FitData
from ctxcalib.modeling.rescorers.cnn.algorithm import BACKGROUND_DOWNSAMPLING, CalibrationCnn
from ctxcalib.modeling.rescorers.cnn.features import SupportPairs, has_support
from ctxcalib.modeling.train_loop import minimize
from ctxcalib.runtime.numerics import select_dtype
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import (
    IOU_THRESHOLDS,
    assign_ground_truth_labels,
    is_exhaustively_annotated,
    match_detections,
)

BATCH_SIZE = 128
EPOCHS = 4
# Without images there is little to learn, and larger steps add noise that costs AP.
LEARNING_RATE = 0.003
IMAGE_LEARNING_RATE = 0.01
# A small set gets more epochs, since the zeroed output layer learns nothing in a few steps.
_MIN_STEPS = 120
_MAX_EPOCHS = 40


def downsample(labels: Tensor, background_label: int) -> Tensor:
    """Return the indices of all objects in (D,) `labels`, and of a random tenth of the background."""
    is_background = (labels == background_label).cpu()
    rows = is_background.nonzero()[:, 0]
    sampled_rows = rows[torch.randperm(len(rows))[: math.ceil(len(rows) / BACKGROUND_DOWNSAMPLING)]]
    return torch.cat([(~is_background).nonzero()[:, 0], sampled_rows]).to(labels.device)


def train_cnn(model: CalibrationCnn, data: FitData, held_out_fold: int, settings: FitSettings) -> None:
    """Train `model` on every fold of `data` but `held_out_fold`."""
    network = model.network
    ground_truth, batch, _ = data
    is_train = has_support(batch.detections) & (batch.folds[batch.detections.image_index] != held_out_fold)
    train_rows = is_train.nonzero()[:, 0]
    detections = batch.detections[train_rows]
    if not len(detections):
        raise InputError("method='cnn' needs images with two detections, and has too few; lower the score threshold")
    pairs = SupportPairs(detections)
    labels = assign_ground_truth_labels(ground_truth, detections)
    is_known_background = is_exhaustively_annotated(ground_truth, detections)
    is_known_background &= ~_is_in_ignored_region(ground_truth, detections)
    labeled_rows = ((labels < model.class_count) | is_known_background).nonzero()[:, 0]
    dtype = select_dtype("auto", detections.device)

    def compute_loss(rows: Tensor) -> Tensor:
        counts, by_count = pairs.counts[rows].sort(stable=True)
        rows = rows[by_count]
        encoded = network.encode(pairs.compute_features(rows), counts, network.cast_weights(dtype))
        prior_logits = model.compute_prior_logits(detections.scores[rows], detections.labels[rows])
        logits = model.compute_logits(encoded, prior_logits, select_embeddings(batch.embeddings, train_rows[rows]))
        return F.cross_entropy(logits, labels[rows])

    def sample_epoch() -> Tensor:
        return labeled_rows[downsample(labels[labeled_rows], model.class_count)]

    small_set_epochs = compute_epoch_count(_MIN_STEPS, max(len(sample_epoch()), 1), BATCH_SIZE, _MAX_EPOCHS)
    learning_rate = settings.learning_rate or (LEARNING_RATE if batch.embeddings is None else IMAGE_LEARNING_RATE)
    minimize(
        compute_loss,
        TorchOptimizer(torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)),
        sample_epoch,
        epochs=settings.epochs or max(EPOCHS, small_set_epochs),
        batch_size=BATCH_SIZE,
        description="training the calibration CNN",
        max_gradient_norm=5.0,
    )


def compute_classification_table(
    ground_truth: GroundTruth, detections: Detections, probabilities: Tensor
) -> dict[str, dict[str, float]]:
    """Compute Table 2. The detector predicts background where that is more probable than the box's class.

    Args:
        ground_truth: the annotations.
        detections: D raw detections.
        probabilities: (D, K + 1) from one pass of the network.

    Returns:
        For "detector" and "network", the precision, recall and F1 averaged over the K + 1 classes.
    """
    class_count = len(ground_truth.categories)
    background = 1 - detections.scores if detections.background is None else detections.background
    predictions = {
        "detector": torch.where(background > detections.scores, class_count, detections.labels),
        "network": probabilities.argmax(1),
    }
    actual = assign_ground_truth_labels(ground_truth, detections)
    return {name: compute_macro_scores(predicted, actual, class_count + 1) for name, predicted in predictions.items()}


def _is_in_ignored_region(ground_truth: GroundTruth, detections: Detections) -> Tensor:
    if ground_truth.ignore is None:
        return torch.zeros_like(detections.labels, dtype=torch.bool)
    return match_detections(ground_truth[ground_truth.ignore], detections, IOU_THRESHOLDS[:1]).is_ignored[:, 0]
