"""Accepting or rejecting detections by the other classes in their image. Shapes: D detections, I images."""

import torch
from torch import Tensor, nn

from ctxcalib.evaluation.classification import find_best_f1_threshold
from ctxcalib.modeling.cooccurrence.anomalies import CooccurrenceModel
from ctxcalib.modeling.cooccurrence.class_presence import ClassPresence
from ctxcalib.modeling.cooccurrence.paper import HIDDEN_WIDTH, PaperAutoencoder
from ctxcalib.modeling.ensemble import EnsembleLogisticRegression, select_out_of_fold
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import compute_image_class_keys, is_exhaustively_annotated

# The two thresholds of Eq. 4.
ACCEPT_THRESHOLD = 0.5
SUPPORT_THRESHOLD = 0.1
_MIN_BOOSTED_SCORE = 0.500001


class Booster(nn.Module):
    """`forward(detections, folds, boost_scores)` sets `accepted` and `support`, and with `boost_scores` the scores."""

    supports_padding = False
    cooccurrence_model: CooccurrenceModel | None

    def fit_cooccurrence(self, ground_truth: GroundTruth, folds: Tensor) -> None:
        """Train the booster's own autoencoder, if it has one. `folds` is (I,)."""
        if self.cooccurrence_model is not None:
            self.cooccurrence_model.fit(ClassPresence.from_boxes(ground_truth)[0], folds)

    def fit_decisions(self, ground_truth: GroundTruth, detections: Detections, folds: Tensor) -> None:
        """Fit the decision rule on the rescorer's out-of-fold output. The paper's rule has nothing to fit."""


class PaperBooster(Booster):
    """Eqs. 2 to 4: a detection between T and 0.5 is accepted if the autoencoder's output for its class exceeds 0.1."""

    cooccurrence_model: CooccurrenceModel

    def __init__(self, class_count: int, fold_count: int, width: int, min_score: float) -> None:
        """`min_score` is the paper's T."""
        super().__init__()
        self.cooccurrence_model = CooccurrenceModel("paper", class_count, fold_count, width)
        self.min_score = min_score

    def forward(self, detections: Detections, folds: Tensor, boost_scores: bool) -> Detections:
        scores = detections.scores
        is_candidate = scores > self.min_score
        presence, _ = ClassPresence.from_boxes(detections[is_candidate], scores[is_candidate])
        logits = self.cooccurrence_model.compute_logits(presence, folds)
        support = logits[detections.image_index, detections.labels].sigmoid()
        network = self.cooccurrence_model.network
        assert isinstance(network, PaperAutoencoder)
        # The network does not model an excluded class, so T alone decides on it.
        is_excluded = network.excluded_classes[detections.labels]
        accepted = (scores > ACCEPT_THRESHOLD) | (is_candidate & (is_excluded | (support > SUPPORT_THRESHOLD)))
        if boost_scores:
            scores = torch.where(accepted, scores.clamp(min=_MIN_BOOSTED_SCORE), scores)
        return detections.replace(scores=scores, accepted=accepted, support=support.masked_fill(is_excluded, 1))


class MaskedBooster(Booster):
    """A logistic model of whether a class is present, from its highest score and its support.

    A detection is accepted if it alone would make its class present, at the threshold with the best out-of-fold F1.
    """

    supports_padding = True
    threshold: Tensor
    prior: Tensor

    def __init__(self, class_count: int, fold_count: int, width: int | None) -> None:
        """Without `width` it has no autoencoder of its own, and uses the `support` that the rescorer provides."""
        super().__init__()
        self.cooccurrence_model = CooccurrenceModel("masked", class_count, fold_count, width) if width else None
        self.register_buffer("prior", torch.zeros(class_count))
        self.logistic = EnsembleLogisticRegression(fold_count, 4, monotonic_input_count=2, class_count=class_count)
        self.register_buffer("threshold", torch.tensor(0.0))

    def fit_decisions(self, ground_truth: GroundTruth, detections: Detections, folds: Tensor) -> None:
        self.prior.copy_(ClassPresence.from_boxes(ground_truth)[0].compute_prior_logits())
        keys = compute_image_class_keys(detections)
        annotated_keys = compute_image_class_keys(ground_truth).unique()
        is_present = torch.isin(keys, annotated_keys)
        # The highest-scoring detection of each (image, class) whose presence is known.
        order = detections.argsort_by_score()
        sorted_keys, by_key = keys[order].sort(stable=True)
        rows = order[by_key[sorted_keys.diff(prepend=sorted_keys[:1] - 1) > 0]]
        rows = rows[(is_present | is_exhaustively_annotated(ground_truth, detections))[rows]]

        features = self._compute_features(detections, folds)[0][rows]
        labels = detections.labels[rows]
        row_folds = folds[detections.image_index[rows]]
        self.logistic.fit(features, is_present[rows, None], row_folds, labels)
        with torch.no_grad():
            logits = self._compute_logits(features, labels, row_folds)
            self.threshold.copy_(find_best_f1_threshold(logits, is_present[rows], len(annotated_keys)) - 1e-3)

    def forward(self, detections: Detections, folds: Tensor, boost_scores: bool) -> Detections:
        features, support_logits = self._compute_features(detections, folds)
        margins = (
            self._compute_logits(features, detections.labels, detections.broadcast_to_rows(folds)) - self.threshold
        )
        boosted = margins.sigmoid().to(detections.scores.dtype)
        scores = boosted if boost_scores else detections.scores
        return detections.replace(scores=scores, accepted=boosted > ACCEPT_THRESHOLD, support=support_logits.sigmoid())

    def _compute_features(self, detections: Detections, folds: Tensor) -> tuple[Tensor, Tensor]:
        """Return (D, 4) features and (D,) support logits."""
        if self.cooccurrence_model is not None:
            support_logits = self.cooccurrence_model.compute_support_logits(detections, folds)
        else:
            assert detections.support is not None
            support_logits = detections.support.logit(1e-6)
        prior = self.prior.index_select(0, detections.labels)
        scores = detections.scores.float()
        return torch.stack([scores.logit(1e-5), scores, support_logits - prior, prior], 1), support_logits

    def _compute_logits(self, features: Tensor, labels: Tensor, row_folds: Tensor) -> Tensor:
        return select_out_of_fold(self.logistic(features, labels)[..., 0], row_folds)


def build_booster(settings: FitSettings, class_count: int, fold_count: int) -> Booster | None:
    if settings.booster == "none":
        return None
    if settings.booster == "paper":
        return PaperBooster(class_count, fold_count, settings.booster_hidden or HIDDEN_WIDTH, settings.booster_floor)
    return MaskedBooster(class_count, fold_count, settings.booster_hidden)
