"""Training a `ContextNetwork`. Shapes: D detections, T IoU thresholds."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.modeling.cooccurrence import ClassPresence
from ctxcalib.modeling.ensemble import compute_ensemble_loss, select_out_of_fold
from ctxcalib.modeling.optimizers import AdamW
from ctxcalib.modeling.rescorers.base import Batch, FitContext
from ctxcalib.modeling.rescorers.context.features import SCORE_FEATURE_COUNT, Features, compute_score_features
from ctxcalib.modeling.rescorers.context.linear_probe import LinearProbe
from ctxcalib.modeling.rescorers.context.network import ContextNetwork, Correction, split_into_chunks
from ctxcalib.modeling.train_loop import minimize
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Detections, box_ops
from ctxcalib.structures.matching import IOU_THRESHOLDS, assign_ground_truth_labels, find_overlaps, match_detections
from ctxcalib.structures.segments import scatter_argmax

BATCH_SIZE = 256
LEARNING_RATE = 0.01
EPOCHS = 30
MIN_STEPS = 200
MAX_STEPS = 800
# Weight decay is this over the number of true positives, like a fixed prior: little data gives a small correction.
DECAY_SCALE = 8000
_MIN_LOSS_RATIO = 0.97
_BACKGROUND_DROPOUT = 0.2


class FeatureDataset(NamedTuple):
    """A split's detections with their features, which are computed once."""

    batch: Batch
    features: Features

    @torch.no_grad()
    def predict(self, network: ContextNetwork) -> Correction:
        """Return the out-of-fold correction of every detection."""
        return network(self.batch.detections, self.features, self.batch.folds)


class ContextRescorerTrainer:
    """Call `prepare`, `train_box_head` and `train_score_head` in that order: score targets depend on the boxes."""

    def __init__(self, network: ContextNetwork, context: FitContext, settings: FitSettings) -> None:
        self._network = network
        self._context = context
        self._settings = settings
        self._has_strong_features = network.reads_refinements or network.source_count > 0
        self._ground_truth = context.train.ground_truth
        self._detections = context.train.batch.detections
        self._row_folds = context.train.batch.folds[self._detections.image_index]
        self._matches = match_detections(self._ground_truth, self._detections)
        self._score_features = compute_score_features(self._detections.scores.float(), None)[:, :2]

    def prepare(self) -> tuple[FeatureDataset, FeatureDataset]:
        """Fit everything but the two heads, and return the training and the validation dataset."""
        network = self._network
        train_batch = self._context.train.batch
        validation_batch = self._context.validation.batch
        self._fit_shared_modules()
        with torch.no_grad():
            self._logits = network.baseline(self._score_features)[0]
            # Very weak detections are most of the rows and hardly affect AP, so they are sampled less often.
            self._sample_weights = (self._logits[:, 0].sigmoid() + 0.003).sqrt()
            self._fit_probe(network.feature_map_probe, self._detections.roi_features)
            self._fit_probe(network.image_probe, train_batch.embeddings)
            self._features = network.extract_features(train_batch)
            validation_features = self._features
            if validation_batch is not train_batch:
                validation_features = network.extract_features(validation_batch)
        self._inputs = self._fit_standardization(self._features.values)
        return FeatureDataset(train_batch, self._features), FeatureDataset(validation_batch, validation_features)

    def train_box_head(self) -> None:
        """Minimise a smooth count of the IoU thresholds that each box misses."""
        detections = self._detections
        head = self._network.box_head
        boxes = self._features.boxes
        objects = self._ground_truth[~self._ground_truth.crowd]
        pairs = find_overlaps(detections, objects, same_class=True)
        best_pair = scatter_argmax(pairs.iou * (pairs.iou > 0.4), pairs.left, len(detections))
        if not (best_pair >= 0).any():
            return
        # Targets are in coordinates in which the detection is the unit square.
        box_sizes = box_ops.compute_box_size(boxes).clamp(min=1).repeat(1, 2)
        regression_targets = (objects.boxes[pairs.right[best_pair]].float() - boxes[:, :2].repeat(1, 2)) / box_sizes
        unit_box = boxes.new_tensor([0, 0, 1, 1])
        thresholds = IOU_THRESHOLDS.to(boxes)

        def compute_losses(rows: Tensor) -> Tensor:
            deltas = head(self._inputs[rows], self._features.delta_proposals[rows], detections.labels[rows])
            iou = box_ops.compute_iou(unit_box + deltas, regression_targets[rows])
            return ((thresholds - iou[..., None]) / 0.04).sigmoid().mean(2)

        weights = (best_pair >= 0) * (self._matches.is_true_positive[:, 0] + 0.05) * self._sample_weights.sqrt()
        self._train_head(head, compute_losses, weights, 0.6 if self._has_strong_features else 2.0, "box")

    def train_score_head(self, corrected: Detections) -> None:
        """Predict COCO's matching of the `corrected` boxes, in which a duplicate is a false positive."""
        head = self._network.score_head
        matches = match_detections(self._ground_truth, corrected)
        targets = matches.is_true_positive.float()
        is_counted = ~matches.is_ignored

        def compute_losses(rows: Tensor) -> Tensor:
            logits = self._logits[rows] + head(self._inputs[rows])
            losses = F.binary_cross_entropy_with_logits(logits, targets[rows].expand_as(logits), reduction="none")
            return (losses * is_counted[rows]).mean(2)

        self._train_head(head, compute_losses, self._sample_weights, 0.5 if self._has_strong_features else 1.0, "score")

    def _fit_shared_modules(self) -> None:
        """Fit the modules that do not depend on the detector's features, or copy them from the fit's first network."""
        network = self._network
        first_network = self._context.cache.setdefault(__name__, network)
        if first_network is not network:
            network.cooccurrence_model.load_state_dict(first_network.cooccurrence_model.state_dict())
            network.baseline.load_state_dict(first_network.baseline.state_dict())
            return
        network.cooccurrence_model.fit(ClassPresence.from_boxes(self._ground_truth)[0], self._context.train.batch.folds)
        rows = ~self._matches.is_ignored[:, 0]
        network.baseline.fit(self._score_features[rows], self._matches.is_true_positive[rows], self._row_folds[rows])

    def _fit_probe(self, probe: LinearProbe | None, embeddings: Tensor | None) -> None:
        if probe is not None and embeddings is not None:
            residuals = (self._matches.is_true_positive.float() - self._logits.sigmoid()).mean(1)
            labels = assign_ground_truth_labels(self._ground_truth, self._detections)
            weights = self._sample_weights * ~self._matches.is_ignored[:, 0]
            probe.fit(embeddings, labels, residuals, weights, self._row_folds)

    def _fit_standardization(self, values: Tensor) -> Tensor:
        """Set the features' mean and standard deviation, and return the heads' training inputs."""
        network = self._network
        weights = self._sample_weights / self._sample_weights.sum()
        network.feature_mean.copy_(weights @ values)
        network.feature_std.copy_((weights @ (values - network.feature_mean).square()).sqrt() + 0.02)
        if self._detections.background is not None and not network.reads_candidates:
            # The same detector's results files, and evaluators without the hook, lack the background probability.
            is_dropped = (torch.rand(len(values), 1) < _BACKGROUND_DROPOUT).to(values.device)
            without_background = [compute_score_features(values[:, 1], None), values[:, SCORE_FEATURE_COUNT:]]
            values = torch.where(is_dropped, torch.cat(without_background, 1), values)
        return network.standardize(values)

    def _train_head(
        self,
        head: nn.Module,
        compute_losses: Callable[[Tensor], Tensor],
        weights: Tensor,
        decay_factor: float,
        name: str,
    ) -> None:
        """Sample rows by (D,) `weights`. `decay_factor` is lower with image features and with several sources."""
        true_positive_count = max(int(self._matches.is_true_positive[:, 0].sum()), 1)
        step_count = min(max(2 * EPOCHS * true_positive_count // BATCH_SIZE, MIN_STEPS), MAX_STEPS)
        # With this much data the prior is already weak, and only image features have signal enough for a weaker one.
        has_one_trial = step_count == MAX_STEPS and not self._network.reads_refinements
        step_count = max(step_count * (self._settings.epochs or EPOCHS) // EPOCHS, 1)
        learning_rate = self._settings.learning_rate or LEARNING_RATE
        # Systematic sampling keeps each row's count as close to its expectation as possible.
        cumulative = weights.cpu().double().cumsum(0)
        sample_count = step_count * BATCH_SIZE
        positions = (torch.arange(sample_count) + 0.5) / sample_count
        sampled_rows = torch.searchsorted(cumulative, positions * cumulative[-1]).to(weights.device)
        max_decay = min(decay_factor * DECAY_SCALE / true_positive_count, 0.5 / learning_rate)

        # A strong signal needs a weaker prior, so the decay falls for as long as the out-of-fold loss clearly does.
        initial_state = copy.deepcopy(head.state_dict())
        best_state = initial_state
        best_loss = math.inf
        for weight_decay in (max_decay, max_decay / 5, max_decay / 25):
            head.load_state_dict(initial_state)
            minimize(
                lambda rows: compute_ensemble_loss(compute_losses(rows), self._row_folds[rows]),
                _build_optimizer(head, learning_rate, weight_decay),
                lambda: sampled_rows,
                epochs=1,
                batch_size=BATCH_SIZE,
                description=f"training the {name} head",
                is_static=True,
            )
            if has_one_trial:
                return
            with torch.no_grad():
                chunks = split_into_chunks(sampled_rows)
                losses = [select_out_of_fold(compute_losses(rows), self._row_folds[rows]) for rows in chunks]
            loss = float(torch.cat(losses).mean())
            if loss > best_loss * _MIN_LOSS_RATIO:
                break
            best_state = copy.deepcopy(head.state_dict())
            best_loss = loss
        head.load_state_dict(best_state)


def _build_optimizer(head: nn.Module, learning_rate: float, weight_decay: float) -> AdamW:
    # The few parameters that act on all boxes, or on all of a class, can be estimated from little data.
    decay_factors = {"bias": 0.1, "class_embedding": 0.3}
    decays = [weight_decay * decay_factors.get(name.split(".")[-1], 1) for name, _ in head.named_parameters()]
    return AdamW(head.parameters(), learning_rate, decays, betas=(0.9, 0.98))
