"""`method="context"`: a `ContextNetwork`'s correction, scaled by the guard and mapped to the detector's score range."""

from collections.abc import Callable

import torch
from torch import Tensor

from ctxcalib.evaluation.guard import BOX_MIN_Z_SCORE, SCORE_MIN_Z_SCORE, Guard
from ctxcalib.modeling.cooccurrence import CooccurrenceModel
from ctxcalib.modeling.image_features import RoiHeadEmbedder
from ctxcalib.modeling.rescorers.base import Batch, FitContext, ModelSpec, Rescored, Rescorer
from ctxcalib.modeling.rescorers.context.fusion import SourceFusion
from ctxcalib.modeling.rescorers.context.network import ContextNetwork
from ctxcalib.modeling.rescorers.context.quantile_mapping import QuantileMapping
from ctxcalib.modeling.rescorers.context.refinement_rule import RefinementRule
from ctxcalib.modeling.rescorers.context.training import ContextRescorerTrainer
from ctxcalib.settings import ApplySettings

_SUFFICIENT_GROUP_COUNT = 1000
_HIGH_SCORE_CUT = 0.1
# On fewer images the image probe, with a thousand inputs, can show a weak gain by chance and lose AP on new images.
_MIN_IMAGES_FOR_WEAK_PROBE_GAIN = 100
# The ranges are those of docs/benchmarks.md.
_IMAGES_HINT = (
    "Images would probably add 0.6 to 1.5 AP for a fine-tuned detector, and over 10 for one with loose boxes. Fit "
    "again with `--images DIR --train-annotations FILE`, or with `--use-images` in a framework."
)


class ContextRescorer(Rescorer):
    """Attributes:
    fusion: with several sources, it gives the boxes and scores that the later stages start from.
    rule: with an RoI head, it gives the boxes and scores that `network` corrects.
    correction_scales: (2,) the fractions of the box and of the score correction that are applied.
    """

    embedder_type = RoiHeadEmbedder
    reads_detector_features = True
    provides_support = True
    supports_padding = True

    correction_scales: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.network = ContextNetwork(spec)
        source_count = self.network.source_count
        self.fusion = SourceFusion(source_count, spec.fold_count, spec.settings.keep_boxes) if source_count else None
        self.rule = RefinementRule() if self.network.reads_refinements else None
        self.quantile_mapping = QuantileMapping()
        self.register_buffer("correction_scales", torch.ones(2))

    def get_cooccurrence_model(self) -> CooccurrenceModel:
        return self.network.cooccurrence_model

    def fit(self, context: FitContext) -> list[str]:
        settings = self.spec.settings
        guard = context.guard
        context = self._fit_rule(self._fit_fusion(context))
        raw = context.validation.batch.detections
        trainer = ContextRescorerTrainer(self.network, context, settings)
        train_dataset, validation_dataset = trainer.prepare()

        box_scale = 0.0 if settings.keep_boxes else 1.0
        if not settings.keep_boxes:
            trainer.train_box_head()
        train_correction = train_dataset.predict(self.network)
        if not settings.keep_boxes and settings.guard:
            has_holdout = context.validation is not context.train
            proposed = validation_dataset.predict(self.network) if has_holdout else train_correction
            box_scale = guard.select_scale(raw, lambda scale: proposed.apply_box_deltas(raw, scale), BOX_MIN_Z_SCORE)

        trainer.train_score_head(train_correction.apply_box_deltas(context.train.batch.detections, box_scale))
        correction = validation_dataset.predict(self.network)
        # The guard already has the AP of `raw`.
        moved = correction.apply_box_deltas(raw, box_scale) if box_scale else raw
        score_scale = 1.0
        if settings.guard:
            is_underdetermined = self.rule is not None and len(raw.images) < _MIN_IMAGES_FOR_WEAK_PROBE_GAIN
            score_scale = guard.select_scale(
                moved,
                lambda scale: moved.replace(scores=correction.compute_quality(scale)),
                BOX_MIN_Z_SCORE if is_underdetermined else SCORE_MIN_Z_SCORE,
            )
        self.correction_scales.copy_(torch.tensor([box_scale, score_scale]))
        self.quantile_mapping.fit(correction.compute_quality(score_scale), raw.scores)
        return self._describe_scales(guard, box_scale, score_scale) + [_IMAGES_HINT] * (not settings.use_images)

    def forward(self, batch: Batch, options: ApplySettings) -> Rescored:
        raw = batch.detections
        batch = self._fuse(batch)
        batch = self.rule(batch) if self.rule else batch
        detections = batch.detections
        features = self.network.extract_features(batch)
        correction = self.network(detections, features, batch.folds)
        box_scale, score_scale = self.correction_scales.unbind(0)
        result = correction.apply_box_deltas(detections, box_scale)
        scores = self.quantile_mapping(correction.compute_quality(score_scale)).to(detections.scores.dtype)
        scores = torch.where(score_scale > 0, scores, detections.scores)
        prior_logits = self.network.cooccurrence_model.get_prior_logits(detections.labels)
        support = (features.values[:, -1] + prior_logits).sigmoid()
        return Rescored(raw, result.replace(scores=scores, support=support), correction.logit_deltas[:, 0])

    def _fit_fusion(self, context: FitContext) -> FitContext:
        """Fit the fusion, and return `context` with it applied. Its scores differ, so it shares no cached module."""
        if self.fusion is None:
            return context
        self.fusion.fit(context.train)
        return _map_batches(context._replace(cache={}), self._fuse)

    def _fuse(self, batch: Batch) -> Batch:
        return self.fusion(batch, self.network.reads_refinements) if self.fusion else batch

    def _fit_rule(self, context: FitContext) -> FitContext:
        """Fit the rule, or copy that of the fit's first rescorer. Return `context` with the rule applied."""
        if self.rule is None:
            return context
        first_rule = context.cache.setdefault(__name__, self.rule)
        if first_rule is self.rule:
            self.rule.fit(context.validation, context.guard, self.spec.settings)
        self.rule.load_state_dict(first_rule.state_dict())
        return _map_batches(context, self.rule)

    def _describe_scales(self, guard: Guard, box_scale: float, score_scale: float) -> list[str]:
        settings = self.spec.settings
        if not settings.guard:
            return ["The guard is off, so the whole correction is applied."]
        scales = ({} if settings.keep_boxes else {"boxes": box_scale}) | {"scores": score_scale}
        notes = guard.describe_scales(scales)
        if self.rule and self.rule.weights.any():
            fractions = " and ".join(f"{scale:.0%} of its correction of {name}" for name, scale in scales.items())
            notes = [f"{self.rule.describe()} On top of that, the guard allows the context network {fractions}."]
        if score_scale == 1 or not guard.has_enough_data:
            return notes
        remedies = []
        if guard.group_count < _SUFFICIENT_GROUP_COUNT:
            has_large_groups = 2 * guard.group_count <= len(guard.raw.images)
            remedies.append("labelled images of more scenes" if has_large_groups else "more labelled images")
        if (lowest_score := float(guard.raw.scores.min())) > _HIGH_SCORE_CUT:
            remedies.append(f"a lower score threshold (these detections stop at {lowest_score:.2f})")
        return notes + [f"What would help: {', or '.join(remedies)}."] * bool(remedies)


def _map_batches(context: FitContext, function: Callable[[Batch], Batch]) -> FitContext:
    train = context.train._replace(batch=function(context.train.batch))
    if context.validation is context.train:
        return context._replace(train=train, validation=train)
    validation = context.validation._replace(batch=function(context.validation.batch))
    return context._replace(train=train, validation=validation)
