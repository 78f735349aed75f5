"""A fixed rule for the RoI head's output. The networks correct its result, so with little data they shrink towards it.

Shapes: D detections.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.evaluation.guard import Guard
from ctxcalib.modeling.ensemble import EnsembleLogisticRegression
from ctxcalib.modeling.image_features.roi_head import Refinement
from ctxcalib.modeling.rescorers.base import Batch, FitData
from ctxcalib.modeling.rescorers.context.features import compute_score_features
from ctxcalib.modeling.rescorers.context.network import shift_boxes
from ctxcalib.modeling.rescorers.context.quantile_mapping import QuantileMapping
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Detections, GroundTruth, box_ops
from ctxcalib.structures.matching import IOU_THRESHOLDS, compute_best_iou, match_detections

# The detector and the head count equally, unless the guard selects another of these weights.
DEFAULT_WEIGHT = 0.5
_BOX_WEIGHTS = (0.25, 0.5, 0.75, 1.0, 2.0)
# The log-likelihood often prefers 1, which gains less AP for a fine-tuned detector.
_SCORE_WEIGHTS = (0.25, 0.5)


class RefinementRule(nn.Module):
    """Moves each box towards the head's, and adds the head's quality and class terms to the score's logit.

    Attributes:
        weights: (2,) how many of the head's iterations a box follows, and the factor of the logit terms. At 0 the
            boxes, or the scores, do not change.
    """

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.quantile_mapping = QuantileMapping()
        self.register_buffer("weights", torch.zeros(2))

    def fit(self, data: FitData, guard: Guard, settings: FitSettings) -> None:
        """Set the weights from the validation split `data`, by paired per-box statistics if the guard is on."""
        ground_truth, batch, _ = data
        raw = batch.detections
        assert batch.embeddings is not None
        refinement = Refinement.from_embeddings(batch.embeddings)

        def select_weight(
            weights: tuple[float, ...],
            baseline: Detections,
            correct: Callable[[float], Detections],
            measure: Callable[[Detections], Tensor],
        ) -> float:
            return guard.select_by_box_gains(weights, baseline, correct, measure) if settings.guard else DEFAULT_WEIGHT

        box_weight = 0.0
        if not settings.keep_boxes:
            is_true_positive = match_detections(ground_truth, raw, IOU_THRESHOLDS[:1]).is_true_positive[:, 0]
            box_weight = select_weight(
                _BOX_WEIGHTS,
                raw,
                lambda weight: _move_boxes(raw, refinement, weight),
                lambda result: is_true_positive * compute_best_iou(ground_truth, result),
            )
        moved = _move_boxes(raw, refinement, box_weight)
        score_weight = select_weight(
            _SCORE_WEIGHTS,
            moved,
            lambda weight: moved.replace(scores=_combine_scores(raw, refinement, weight)),
            lambda result: _compute_log_likelihoods(ground_truth, result),
        )
        self.weights.copy_(torch.tensor([box_weight, score_weight]))
        self.quantile_mapping.fit(_combine_scores(raw, refinement, score_weight), raw.scores)

    def forward(self, batch: Batch) -> Batch:
        """Return `batch` with the rule's boxes, and with its ranking on the detector's score scale."""
        assert batch.embeddings is not None
        refinement = Refinement.from_embeddings(batch.embeddings)
        box_weight, score_weight = self.weights.unbind(0)
        result = _move_boxes(batch.detections, refinement, box_weight)
        scores = self.quantile_mapping(_combine_scores(result, refinement, score_weight)).to(result.scores.dtype)
        return batch._replace(detections=result.replace(scores=torch.where(score_weight > 0, scores, result.scores)))

    def describe(self) -> str:
        box_weight, score_weight = self.weights.tolist()
        return f"The image head's weight is {box_weight:g} for boxes and {score_weight:g} for scores."


def _move_boxes(detections: Detections, refinement: Refinement, weight: float | Tensor) -> Detections:
    boxes = detections.boxes.float().clamp(min=0).minimum(detections.get_clip_bounds())
    sizes = box_ops.compute_box_size(boxes).repeat(1, 2)
    first, cumulative = refinement.deltas.unbind(1)
    weight = torch.as_tensor(weight)
    # Beyond 1, the box continues from the first iteration's position towards the second's.
    deltas = first + (weight - 1).clamp(min=0) * (cumulative - first)
    return shift_boxes(detections, boxes, deltas * sizes, weight.clamp(max=1))


def _combine_scores(detections: Detections, refinement: Refinement, weight: float | Tensor) -> Tensor:
    evidence = (refinement.quality_logits[..., 1] + refinement.log_probabilities[..., 0]).mean(1)
    return (detections.scores.double().logit(1e-7) + weight * evidence).sigmoid()


def _compute_log_likelihoods(ground_truth: GroundTruth, detections: Detections) -> Tensor:
    """Return (D,) how well the calibrated score predicts each box's matches.

    The calibration has an offset for each class, since AP depends only on the order within a class.
    """
    matches = match_detections(ground_truth, detections)
    inputs = compute_score_features(detections.scores.float(), None)[:, :2]
    model = EnsembleLogisticRegression(1, 2, 2, len(IOU_THRESHOLDS), len(detections.categories)).to(inputs.device)
    rows = ~matches.is_ignored[:, 0]
    labels = detections.labels
    # Each candidate gets the same minibatches, so that their noise cancels in the comparison.
    with torch.random.fork_rng(devices=[]):
        model.fit(inputs[rows], matches.is_true_positive[rows], torch.zeros_like(labels[rows]), labels[rows])
    logits = model(inputs, labels)[0].detach()
    return (F.logsigmoid(torch.where(matches.is_true_positive, logits, -logits)) * ~matches.is_ignored).mean(1)
