"""A rescorer that is defined outside the package, for the registry's tests."""

import torch

from ctxcalib.evaluation.guard import SCORE_MIN_Z_SCORE
from ctxcalib.modeling.rescorers import Rescored, Rescorer


class ClassPriorRescorer(Rescorer):
    """Multiplies a score by how often its class is annotated together with the image's other detected classes."""

    def __init__(self, spec):
        super().__init__(spec)
        # Table f excludes fold f. The last table includes all folds, so fold -1 selects it.
        self.register_buffer("conditionals", torch.zeros(spec.fold_count + 1, spec.class_count, spec.class_count))
        self.register_buffer("scale", torch.zeros(()))

    def fit(self, context):
        presence = self._compute_presence(context.train.ground_truth)
        for fold, table in enumerate(self.conditionals):
            included = presence[context.train.batch.folds != fold]
            table.copy_(included.T @ included / included.sum(0).clamp(min=1))
        batch = context.validation.batch
        scale = context.guard.select_scale(
            batch.detections, lambda scale: self._rescore(batch, scale), SCORE_MIN_Z_SCORE
        )
        self.scale.fill_(scale)
        return [f"The class prior has scale {scale}."]

    def forward(self, batch, options):
        return Rescored.from_result(batch.detections, self._rescore(batch, float(self.scale)))

    def _compute_presence(self, table):
        presence = torch.zeros(len(table.images), self.spec.class_count)
        presence[table.image_index, table.labels] = 1
        return presence

    def _rescore(self, batch, scale):
        detections = batch.detections
        other_classes = self._compute_presence(detections)[detections.image_index]
        other_classes[torch.arange(len(detections)), detections.labels] = 0
        conditionals = self.conditionals[batch.folds[detections.image_index], detections.labels]
        prior = (conditionals * other_classes).amax(1)
        return detections.replace(scores=detections.scores * (1 - 0.9 * scale * (1 - prior)))
