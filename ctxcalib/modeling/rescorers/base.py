"""The interface of a rescoring method. Shapes: D detections, I images, E embedding channels."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ctxcalib.errors import InputError
from ctxcalib.evaluation.guard import Guard
from ctxcalib.grouping.folds import FOLD_COUNT
from ctxcalib.modeling.cooccurrence import CooccurrenceModel
from ctxcalib.modeling.detection_statistics import ImageScales
from ctxcalib.modeling.image_features import Embedder, select_embeddings
from ctxcalib.modeling.metadata import BackboneInfo, DetectorFeatureInfo, ModelMetadata
from ctxcalib.settings import ApplySettings, FitSettings
from ctxcalib.structures import Detections, GroundTruth


class ModelSpec(NamedTuple):
    """Everything that determines a model's architecture. It is known before training."""

    settings: FitSettings
    class_count: int
    fold_count: int
    backbone: BackboneInfo | None = None
    detector_features: DetectorFeatureInfo | None = None
    image_scales: ImageScales | None = None

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> "ModelSpec":
        return cls(
            settings=metadata.settings,
            class_count=len(metadata.categories),
            fold_count=metadata.folds,
            backbone=metadata.backbone,
            detector_features=metadata.evidence,
            image_scales=metadata.image_scales,
        )


class Batch(NamedTuple):
    """A rescorer's input.

    Attributes:
        detections: D rows whose labels index the model's categories.
        folds: (I,) each image's fold, or -1 if the image was not in the fit. An image must be rescored by a model
            that was not trained on its fold.
        is_holdout: (I,) whether the image's fold belongs to the holdout, on which no rescorer is trained.
        embeddings: (D, E) image features, if the model uses images.
        cache: in a fit, where rescorers may keep what they compute from exactly these rows. None otherwise.
    """

    detections: Detections
    folds: Tensor
    is_holdout: Tensor
    embeddings: Tensor | None = None
    cache: dict[str, Any] | None = None

    def select_rows(self, rows: Tensor) -> "Batch":
        return Batch(self.detections[rows], self.folds, self.is_holdout, select_embeddings(self.embeddings, rows))


class Rescored(NamedTuple):
    """A rescorer's output.

    Attributes:
        raw, result: the D detections before and after, row for row.
        logit_delta: (D,) the change in the true-positive logit at IoU 0.5, which is an input of the probability
            model. Zeros if the method has no such estimate.
    """

    raw: Detections
    result: Detections
    logit_delta: Tensor

    @classmethod
    def from_result(cls, raw: Detections, result: Detections) -> "Rescored":
        return cls(raw, result, torch.zeros_like(raw.scores, dtype=torch.float32))


class FitData(NamedTuple):
    """One split of a fit: its annotations, its detections, and (I,) each image's group of related images."""

    ground_truth: GroundTruth
    batch: Batch
    groups: Tensor


class FitContext(NamedTuple):
    """Attributes:
    train: the split to train on.
    validation: the split to decide on, out of fold. It is `train` unless the fit has a holdout.
    guard: measures AP on `validation`.
    cache: shared by the rescorers of one fit, which differ only in `ModelSpec.detector_features`.
    """

    train: FitData
    validation: FitData
    guard: Guard
    cache: dict[str, Any]


class Rescorer(nn.Module, ABC):
    """The first stage of a model. All of its fitted state must be in its `state_dict`.

    Attributes:
        max_fold_count: the number of folds, unless there are fewer groups of images.
        max_fit_detections: a fit on more detections takes an evenly spaced subset of the images.
        max_explained_neighbors: how many detections a report removes, one at a time, to explain an image.
        embedder_type: computes `Batch.embeddings` if `use_images` is set. None if the method does not use images.
        reads_detector_features: whether it can use the features that a framework's hook captures.
        provides_support: whether its result has `support`, so that the booster needs no autoencoder of its own.
        is_compute_bound: whether its networks are large enough to gain from a GPU, and from reduced precision.
            Otherwise a fit with images runs on the CPU, apart from the embedder.
        supports_padding: whether `forward` accepts padded detections, and then has no shape or branch that depends on
            a tensor's values. It can then be recorded and replayed, and exported.
    """

    max_fold_count: ClassVar[int] = FOLD_COUNT
    max_fit_detections: ClassVar[int | None] = 1_000_000
    max_explained_neighbors: ClassVar[int] = 100
    embedder_type: ClassVar[type[Embedder] | None] = None
    reads_detector_features: ClassVar[bool] = False
    provides_support: ClassVar[bool] = False
    is_compute_bound: ClassVar[bool] = False
    supports_padding: ClassVar[bool] = False

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec

    @classmethod
    def check_settings(cls, settings: FitSettings, class_count: int = 0) -> None:
        """Raise `InputError` for settings that the method cannot honour. `class_count` is 0 while it is unknown."""
        if settings.evidence in ("candidates", "maps") and not cls.reads_detector_features:
            raise InputError(
                f"method={settings.method!r} cannot read the detector's features; use the default method, "
                "or evidence='none'"
            )
        if settings.use_images and cls.embedder_type is None:
            raise InputError(f"method={settings.method!r} does not use images; set use_images to false")

    @abstractmethod
    def fit(self, context: FitContext) -> list[str]:
        """Train the rescorer, and return notes for the fit's summary."""

    @abstractmethod
    def forward(self, batch: Batch, options: ApplySettings) -> Rescored:
        """Rescore `batch.detections`, row for row, on their device."""

    def get_cooccurrence_model(self) -> CooccurrenceModel | None:
        """Return the model from which explanations take the classes that a scene suggests, if there is one."""
        return None
