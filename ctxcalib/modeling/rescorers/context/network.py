"""From detections to a proposed correction. Shapes: D detections, I images, T IoU thresholds."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctxcalib.modeling.cooccurrence import CooccurrenceModel
from ctxcalib.modeling.ensemble import EnsembleLogisticRegression, select_out_of_fold
from ctxcalib.modeling.image_features.pooling import BOUNDARY_FEATURE_COUNT
from ctxcalib.modeling.image_features.roi_head.inference import REFINEMENT_WIDTH
from ctxcalib.modeling.rescorers.base import Batch, ModelSpec
from ctxcalib.modeling.rescorers.context.candidates import CANDIDATE_SCALAR_COUNT, split_candidate_features
from ctxcalib.modeling.rescorers.context.features import FEATURE_COUNT, PROPOSAL_COUNT, Features, extract_features
from ctxcalib.modeling.rescorers.context.fusion import FEATURES_PER_SOURCE, describe_sources
from ctxcalib.modeling.rescorers.context.heads import BoxRegressionHead, ScoreHead
from ctxcalib.modeling.rescorers.context.linear_probe import EDGE_PROPOSAL_COUNT, LinearProbe, compute_edge_proposals
from ctxcalib.modeling.rescorers.context.overlap_features import VOTE_COUNT
from ctxcalib.modeling.rescorers.context.refinement_features import (
    REFINEMENT_FEATURE_COUNT,
    REFINEMENT_PROPOSAL_COUNT,
    compute_refinement_features,
)
from ctxcalib.structures import Detections, box_ops
from ctxcalib.structures.matching import IOU_THRESHOLDS
from ctxcalib.structures.segments import split_rows

COOCCURRENCE_WIDTH = 32
_MAX_DELTA = 0.4
_MIN_INSIDE_FRACTION = 0.6
# In rows. A CPU is fastest while a chunk's activations fit in its cache.
_CHUNK_SIZES = {"cpu": 2048, "cuda": 65_536}


def split_into_chunks(rows: Tensor) -> tuple[Tensor, ...]:
    return split_rows(rows, _CHUNK_SIZES.get(rows.device.type, _CHUNK_SIZES["cpu"]))


def shift_boxes(detections: Detections, clipped_boxes: Tensor, shifts: Tensor, scale: float | Tensor) -> Detections:
    """Return `detections` with (D, 4) `shifts`, in pixels, added to their (D, 4) `clipped_boxes`.

    `shifts` is multiplied by `scale`. At 0 the boxes stay as they are, unclipped.
    """
    boxes = (clipped_boxes + scale * shifts).clamp(min=0).minimum(detections.get_clip_bounds())
    boxes = boxes.to(detections.boxes.dtype)
    # A box far outside its image is amodal, or the image's size is wrong. Clipping would destroy it.
    raw_areas = box_ops.compute_area(detections.boxes.float())
    is_inside = box_ops.compute_area(clipped_boxes) >= _MIN_INSIDE_FRACTION * raw_areas
    is_movable = is_inside & (box_ops.compute_area(boxes) > 0) & (scale > 0)
    return detections.replace(boxes=torch.where(is_movable[:, None], boxes, detections.boxes))


class Correction(NamedTuple):
    """What the heads propose, before the guard scales it.

    Attributes:
        boxes, box_deltas: (D, 4) the boxes clipped to the image, and what to add to them, in pixels.
        logits, logit_deltas: (D, T) the true-positive logits from the score alone, and what to add to them.
    """

    boxes: Tensor
    box_deltas: Tensor
    logits: Tensor
    logit_deltas: Tensor

    def apply_box_deltas(self, detections: Detections, scale: float | Tensor) -> Detections:
        return shift_boxes(detections, self.boxes, self.box_deltas, scale)

    def compute_quality(self, scale: float | Tensor) -> Tensor:
        """Return (D,) the expected fraction of IoU thresholds with a true positive. This order maximises AP."""
        return (self.logits + scale * self.logit_deltas).sigmoid().mean(1)


class ContextNetwork(nn.Module):
    """Attributes:
    baseline: the true-positive logits from the detector's score alone.
    feature_map_probe: reduces `Detections.roi_features` to a few features.
    image_probe: does the same for the pooled features in `Batch.embeddings`.
    """

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.image_scales = spec.image_scales
        self.reads_candidates = bool(spec.detector_features and spec.detector_features.candidates)
        self.image_probe = None
        self.feature_map_probe = None
        # The last feature is the co-occurrence lift.
        feature_count = FEATURE_COUNT + 1
        proposal_count = PROPOSAL_COUNT
        self.reads_refinements = bool(spec.backbone and spec.backbone.roi_head)
        if self.reads_refinements:
            feature_count += REFINEMENT_FEATURE_COUNT
            proposal_count += REFINEMENT_PROPOSAL_COUNT
        self._pooled_width = spec.backbone.width - self.reads_refinements * REFINEMENT_WIDTH if spec.backbone else 0
        if self._pooled_width:
            self.image_probe = LinearProbe(
                spec.fold_count, self._pooled_width, spec.class_count, BOUNDARY_FEATURE_COUNT
            )
            feature_count += self.image_probe.feature_count
            proposal_count += EDGE_PROPOSAL_COUNT
        if spec.detector_features and spec.detector_features.map_width:
            self.feature_map_probe = LinearProbe(spec.fold_count, spec.detector_features.map_width, spec.class_count, 0)
            feature_count += self.feature_map_probe.feature_count
        if self.reads_candidates:
            feature_count += CANDIDATE_SCALAR_COUNT
            proposal_count += VOTE_COUNT
        self.source_count = spec.detector_features.source_count if spec.detector_features else 0
        feature_count += FEATURES_PER_SOURCE * self.source_count
        proposal_count += self.source_count
        self.cooccurrence_model = CooccurrenceModel("masked", spec.class_count, spec.fold_count, COOCCURRENCE_WIDTH)
        self.baseline = EnsembleLogisticRegression(1, 2, monotonic_input_count=2, output_count=len(IOU_THRESHOLDS))
        self.box_head = BoxRegressionHead(spec.fold_count, feature_count, proposal_count, spec.class_count)
        self.score_head = ScoreHead(spec.fold_count, feature_count)
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("feature_std", torch.ones(feature_count))

    def extract_features(self, batch: Batch) -> Features:
        """Return the heads' inputs. Those from images and detector features precede the last base feature."""
        base = self._get_base_features(batch)
        detections = batch.detections
        values = []
        proposals = [base.delta_proposals]
        if self.reads_refinements and batch.embeddings is not None:
            scalars, deltas = compute_refinement_features(batch.embeddings)
            values.append(scalars)
            proposals.append(deltas)
        if self.image_probe is not None and batch.embeddings is not None:
            pooled = batch.embeddings[:, : self._pooled_width]
            values.append(self.image_probe(pooled, detections.labels, batch.folds[detections.image_index]))
            proposals.append(compute_edge_proposals(pooled).to(detections.device))
        if self.feature_map_probe is not None:
            row_folds = batch.folds[detections.image_index]
            values.append(self.feature_map_probe(detections.roi_features, detections.labels, row_folds))
        if self.reads_candidates and detections.candidate_features is not None:
            scalars, votes = split_candidate_features(detections.candidate_features)
            values.append(scalars)
            proposals.append(votes)
        if self.source_count:
            scalars, deltas = describe_sources(detections)
            values.append(scalars)
            proposals.append(deltas)
        if not values:
            return base
        values = [base.values[:, :-1], *values, base.values[:, -1:]]
        return base._replace(values=torch.cat(values, 1), delta_proposals=torch.cat(proposals, 1))

    def standardize(self, values: Tensor) -> Tensor:
        return ((values - self.feature_mean) / self.feature_std).clamp(-5, 5)

    def forward(self, detections: Detections, features: Features, folds: Tensor) -> Correction:
        """Predict the correction of D `detections` with their `features`. `folds` is (I,)."""
        columns = features.values, features.delta_proposals, detections.labels, detections.broadcast_to_rows(folds)
        chunks = [self._run_heads(*chunk) for chunk in zip(*map(split_into_chunks, columns), strict=True)]
        deltas, logit_deltas = (chunks[0] if len(chunks) == 1 else torch.cat(chunks)).split([4, len(IOU_THRESHOLDS)], 1)
        sizes = box_ops.compute_box_size(features.boxes)
        box_deltas = deltas.clamp(-_MAX_DELTA, _MAX_DELTA) * torch.cat([sizes, sizes], 1)
        return Correction(features.boxes, box_deltas, self.baseline(features.values[:, :2])[0], logit_deltas)

    def _run_heads(self, values: Tensor, delta_proposals: Tensor, labels: Tensor, row_folds: Tensor) -> Tensor:
        inputs = self.standardize(values)
        outputs = torch.cat([self.box_head(inputs, delta_proposals, labels), self.score_head(inputs)], 2)
        return select_out_of_fold(outputs, row_folds)

    def _get_base_features(self, batch: Batch) -> Features:
        """Return the features of the detections alone. The last is the log-odds lift of the class in its scene."""
        if batch.cache is None:
            return self._compute_base_features(batch)
        # All networks of a fit have the same co-occurrence model, so they share these features.
        if __name__ not in batch.cache:
            batch.cache[__name__] = self._compute_base_features(batch)
        return batch.cache[__name__]

    def _compute_base_features(self, batch: Batch) -> Features:
        detections = batch.detections
        features = extract_features(detections, self.image_scales)
        support = self.cooccurrence_model.compute_support_logits(detections, batch.folds)
        lift = support - self.cooccurrence_model.get_prior_logits(detections.labels)
        return features._replace(values=torch.column_stack([features.values, lift]))
