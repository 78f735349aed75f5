"""A small model that fuses the sources of each row. The networks correct its result.

Shapes: D detections, S sources, T IoU thresholds.
"""

import torch
from torch import Tensor, nn

from ctxcalib.modeling.ensemble import EnsembleLogisticRegression, select_out_of_fold
from ctxcalib.modeling.image_features.roi_head.inference import rebase_refinements
from ctxcalib.modeling.optimizers import AdamW
from ctxcalib.modeling.rescorers.base import Batch, FitData
from ctxcalib.modeling.rescorers.context.quantile_mapping import QuantileMapping
from ctxcalib.modeling.train_loop import minimize
from ctxcalib.structures import Detections, GroundTruth, box_ops
from ctxcalib.structures.matching import IOU_THRESHOLDS, find_overlaps, match_detections
from ctxcalib.structures.segments import scatter_argmax
from ctxcalib.structures.sources import split_source_features

FEATURES_PER_SOURCE = 5
_BOX_STEP_COUNT = 100
_BOX_BATCH_SIZE = 1024
_BOX_PENALTY = 0.1
_MIN_TARGET_IOU = 0.5


class SourceFusion(nn.Module):
    """The box is a weighted mean of the sources', and the score a logistic model of theirs and of their agreement.

    Attributes:
        box_parameters: (2, S) each source's log weight, and the factor of its score's logit in that.
    """

    def __init__(self, source_count: int, fold_count: int, keep_boxes: bool) -> None:
        super().__init__()
        self._keep_boxes = keep_boxes
        self.box_parameters = nn.Parameter(torch.tensor([[0.0], [0.5]]).repeat(1, source_count))
        self.logistic = EnsembleLogisticRegression(
            fold_count, FEATURES_PER_SOURCE * source_count, 2 * source_count, len(IOU_THRESHOLDS)
        )
        self.quantile_mapping = QuantileMapping()

    def fit(self, data: FitData) -> None:
        ground_truth, batch, _ = data
        if not self._keep_boxes:
            self._fit_box_weights(ground_truth, batch.detections)
        with torch.no_grad():
            fused = self._fuse_boxes(batch.detections)
        matches = match_detections(ground_truth, fused)
        rows = ~matches.is_ignored[:, 0]
        folds = batch.folds[fused.image_index]
        self.logistic.fit(describe_sources(fused)[0][rows], matches.is_true_positive[rows], folds[rows])
        # The n-th best row gets the first source's n-th best score, so that a threshold keeps as many detections.
        presence, scores, _ = _split_features(fused)
        first_scores = scores[presence[:, 0] > 0, 0]
        with torch.no_grad():
            qualities = self._compute_qualities(fused, batch.folds)
        self.quantile_mapping.fit(qualities.topk(len(first_scores)).values, first_scores)

    @torch.no_grad()
    def forward(self, batch: Batch, has_refinements: bool = False) -> Batch:
        """Return `batch` with the fused boxes and scores. With `has_refinements`, its embeddings end with those."""
        fused = self._fuse_boxes(batch.detections)
        scores = self.quantile_mapping(self._compute_qualities(fused, batch.folds)).to(fused.scores.dtype)
        embeddings = batch.embeddings
        if has_refinements and embeddings is not None:
            embeddings = rebase_refinements(embeddings, batch.detections.boxes, fused.boxes)
        cache = None if batch.cache is None else batch.cache.setdefault(__name__, {})
        return batch._replace(detections=fused.replace(scores=scores), embeddings=embeddings, cache=cache)

    def _compute_qualities(self, fused: Detections, folds: Tensor) -> Tensor:
        logits = select_out_of_fold(self.logistic(describe_sources(fused)[0]), folds[fused.image_index])
        return logits.sigmoid().mean(1)

    def _fuse_boxes(self, detections: Detections) -> Detections:
        if self._keep_boxes:
            return detections
        presence, scores, boxes = _split_features(detections)
        fused = self._average_boxes(presence, scores, boxes) * detections.get_clip_bounds()
        return detections.replace(
            boxes=torch.where(presence.sum(1, keepdim=True) > 1, fused.to(detections.boxes.dtype), detections.boxes)
        )

    def _average_boxes(self, presence: Tensor, scores: Tensor, boxes: Tensor) -> Tensor:
        log_weights = self.box_parameters[0] + self.box_parameters[1] * scores.logit(1e-3) - 1e4 * (1 - presence)
        return (log_weights.softmax(1)[..., None] * boxes).sum(1)

    def _fit_box_weights(self, ground_truth: GroundTruth, detections: Detections) -> None:
        objects = ground_truth[~ground_truth.crowd]
        presence, scores, boxes = _split_features(detections)
        pairs = find_overlaps(detections, objects, same_class=True)
        # For each object, the best row that several sources have.
        priorities = detections.scores[pairs.left] * (pairs.iou > _MIN_TARGET_IOU) * (presence.sum(1) > 1)[pairs.left]
        best = scatter_argmax(priorities, pairs.right, len(objects))
        rows, object_rows = (side[best[best >= 0]] for side in (pairs.left, pairs.right))
        targets = (objects.boxes / objects.get_clip_bounds())[object_rows].float()
        initial = self.box_parameters.detach().clone()

        def compute_loss(samples: Tensor) -> Tensor:
            fused = self._average_boxes(*(column[rows[samples]] for column in (presence, scores, boxes)))
            penalty = _BOX_PENALTY * (self.box_parameters - initial).square().sum() / len(rows)
            return penalty - box_ops.compute_iou(fused, targets[samples]).mean()

        if len(rows):
            minimize(
                compute_loss,
                AdamW([self.box_parameters], 0.05),
                lambda: torch.randperm(len(rows))[:_BOX_BATCH_SIZE].to(rows.device),
                epochs=_BOX_STEP_COUNT,
                batch_size=_BOX_BATCH_SIZE,
                description="weighting the sources",
                is_static=True,
            )


def describe_sources(detections: Detections) -> tuple[Tensor, Tensor]:
    """Return (D, FEATURES_PER_SOURCE * S) features, of which the first 2 S are scores, and (D, S, 4) deltas."""
    presence, scores, boxes = _split_features(detections)
    row_boxes = (detections.boxes.float() / detections.get_clip_bounds())[:, None]
    sizes = box_ops.compute_box_size(row_boxes).clamp(min=1e-3)
    deltas = ((boxes - row_boxes) / torch.cat([sizes, sizes], 2)).clamp(-1, 1) * presence[..., None]
    # A box that one source alone has agrees with nothing.
    agreement = box_ops.compute_iou(boxes, row_boxes) * (presence.sum(1, keepdim=True) > 1)
    features = [scores.logit(1e-4) + 5, scores, presence, agreement.square(), agreement.pow(8)]
    return (torch.stack(features, 1) * presence[:, None]).flatten(1), deltas


def _split_features(detections: Detections) -> tuple[Tensor, Tensor, Tensor]:
    assert detections.source_features is not None
    presence, scores, boxes = split_source_features(detections.source_features)
    return presence, scores, boxes.clamp(0, 1)
