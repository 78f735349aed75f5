"""`method="cnn"`: the paper's network, and one more for each fold, with which the gain is measured out of fold."""

from typing import cast

import torch
from torch import Tensor, nn

from ctxcalib.evaluation.guard import SCORE_MIN_Z_SCORE
from ctxcalib.grouping.folds import UNSEEN
from ctxcalib.modeling.image_features import CropEmbedder, select_embeddings
from ctxcalib.modeling.rescorers.base import Batch, FitContext, ModelSpec, Rescored, Rescorer
from ctxcalib.modeling.rescorers.cnn.algorithm import CalibrationCnn
from ctxcalib.modeling.rescorers.cnn.training import train_cnn
from ctxcalib.runtime.limits import require_at_most
from ctxcalib.runtime.numerics import select_dtype
from ctxcalib.settings import ApplySettings, FitSettings
from ctxcalib.structures import Detections

# The input has four columns per class, and the MLP a weight for each of them in each of 99 rows.
MAX_CLASSES = {"pointwise": 2500, "mlp": 250}


class CnnRescorer(Rescorer):
    """Attributes:
    fold_models: model f is not trained on fold f. The last one is trained on all folds, and rescores new images.
    correction_scale: the weight of Algorithm 1's score in a geometric mean with the raw one. At 0 nothing changes.
    """

    # Each fold's network is as expensive as the final one.
    max_fold_count = 2
    max_fit_detections = None
    max_explained_neighbors = 8
    embedder_type = CropEmbedder
    is_compute_bound = True

    correction_scale: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.fold_models = nn.ModuleList(
            CalibrationCnn(spec.class_count, spec.settings.network, spec.backbone) for _ in range(spec.fold_count + 1)
        )
        self.register_buffer("correction_scale", torch.tensor(1.0))

    @classmethod
    def check_settings(cls, settings: FitSettings, class_count: int = 0) -> None:
        super().check_settings(settings, class_count)
        subject = f"classes for method='cnn' with network={settings.network!r}"
        require_at_most(class_count, MAX_CLASSES[settings.network], subject, "fit on a subset of the classes")

    def fit(self, context: FitContext) -> list[str]:
        for fold, model in enumerate(self.fold_models):
            train_cnn(cast(CalibrationCnn, model), context.train, fold, self.spec.settings)
        if not self.spec.settings.guard:
            return ["The guard is off, so the whole of Algorithm 1 is applied."]
        raw = context.validation.batch.detections
        result = self._run_algorithm(context.validation.batch, ApplySettings())
        scale = context.guard.select_scale(raw, lambda scale: _blend(raw, result, scale), SCORE_MIN_Z_SCORE)
        self.correction_scale.fill_(scale)
        return context.guard.describe_scales({"scores and labels": scale})

    def forward(self, batch: Batch, options: ApplySettings) -> Rescored:
        raw = batch.detections
        scale = float(self.correction_scale)
        return Rescored.from_result(raw, _blend(raw, self._run_algorithm(batch, options), scale) if scale else raw)

    def _run_algorithm(self, batch: Batch, options: ApplySettings) -> Detections:
        detections = batch.detections
        dtype = select_dtype(options.precision, detections.device, allow_int8=True)
        scores = detections.scores.clone()
        labels = detections.labels.clone()
        row_folds = batch.folds.masked_fill(batch.is_holdout, UNSEEN)[detections.image_index]
        for fold in row_folds.unique().tolist():
            rows = row_folds == fold
            result = self.fold_models[fold](detections[rows], dtype, select_embeddings(batch.embeddings, rows))
            scores[rows] = result.scores
            labels[rows] = result.labels
        return detections.replace(scores=scores, labels=labels)


def _blend(raw: Detections, result: Detections, scale: float) -> Detections:
    return result.replace(scores=result.scores**scale * raw.scores ** (1 - scale))
