"""A second opinion on each box, from RoI heads that are cross-fitted on the annotations. Shapes: N boxes, I images."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features import AnnotatedImages, Backbone, RoiHeadEmbedder
from ctxcalib.modeling.image_features.base import MAX_TRAIN_IMAGES
from ctxcalib.modeling.image_features.roi_head.inference import REFINEMENT_WIDTH, Refinement
from ctxcalib.modeling.image_features.roi_head.network import RoiHead
from ctxcalib.modeling.rescorers.context.refinement_features import compute_refinement_features
from ctxcalib.runtime.numerics import use_deterministic_algorithms
from ctxcalib.settings import AuditSettings, FitSettings
from ctxcalib.structures import BoxTable, Detections, GroundTruth, box_ops

logger = logging.getLogger("ctxcalib")

# Embeddings are in half precision, which holds integers up to this exactly, so a label takes two digits of this base.
_LABEL_BASE = 2048


class HeadPredictions(NamedTuple):
    """What a head that never saw the box's image predicts.

    Attributes:
        is_known: (N,) false if the image cannot be read or the head saw no object of the class. The rest is then void.
        features: (N, REFINEMENT_FEATURE_COUNT).
        boxes: (N, 4) the refined boxes, in pixels.
        probabilities: (N, 3) of the box's class, of background, and of the most probable other class.
        other_labels: (N,) that other class.
    """

    is_known: Tensor
    features: Tensor
    boxes: Tensor
    probabilities: Tensor
    other_labels: Tensor

    def select_rows(self, rows: Tensor) -> "HeadPredictions":
        return HeadPredictions(*(column[rows] for column in self))

    def get_columns(self) -> dict[str, Tensor]:
        """Return the features by name, as columns of (N,)."""
        columns = {f"head_{index}": column for index, column in enumerate(self.features.unbind(1))}
        return columns | {"head_is_known": self.is_known.float()}


class _RelabelingEmbedder(RoiHeadEmbedder):
    """An embedding is the two digits of the most probable other class, and then a flattened `Refinement`."""

    def run_head(self, head: RoiHead, maps: Tensor, boxes: Tensor, map_index: Tensor, labels: Tensor) -> Tensor:
        logits = head(maps, boxes, map_index, labels).class_logits[:, :-1]
        other_labels = logits.scatter(1, labels[:, None], -torch.inf).argmax(1)
        refinements = super().run_head(head, maps, boxes, map_index, labels)
        return torch.column_stack([other_labels // _LABEL_BASE, other_labels % _LABEL_BASE, refinements])


class HeadPredictor:
    """Trains the heads, and runs them on any boxes of the same I images."""

    def __init__(
        self,
        ground_truth: GroundTruth,
        reader: ImageReader,
        folds: Tensor,
        is_readable: Tensor,
        settings: AuditSettings,
        device: torch.device,
    ) -> None:
        """`folds` and `is_readable` are (I,). A backbone that cannot be loaded raises `InputError`."""
        backbone = Backbone(settings.backbone or RoiHeadEmbedder.default_backbone)
        fit_settings = FitSettings(image_side=settings.image_side)
        class_count = len(ground_truth.categories)
        info = RoiHeadEmbedder.describe(backbone, fit_settings, class_count, int(folds.max()) + 1)
        info = msgspec.structs.replace(info, width=2 + REFINEMENT_WIDTH)
        self._embedder = _RelabelingEmbedder(info, fit_settings, class_count).to(device)
        self._embedder.attach(backbone, settings.feature_cache)
        self._ground_truth = ground_truth
        self._reader = reader
        self._folds = folds
        self._is_readable = is_readable
        self._device = device

    def predict(self, tables: Sequence[BoxTable]) -> list[HeadPredictions]:
        """Return the predictions for each of `tables`. One call reads each image once, so give all boxes together."""
        ground_truth = self._ground_truth
        names = "boxes", "labels", "image_index"
        boxes, labels, image_index = (torch.cat([getattr(table, name) for table in tables]) for name in names)
        all_boxes = Detections(
            boxes=boxes,
            scores=torch.ones(len(labels)),
            labels=labels,
            image_index=image_index,
            images=ground_truth.images,
            categories=ground_truth.categories,
        )
        is_training_image = self._is_readable & (self._is_readable.cumsum(0) % self._get_training_stride() == 0)
        train_set = ground_truth[is_training_image[ground_truth.image_index]]
        embeddings = torch.zeros(len(labels), self._embedder.info.width)
        with use_deterministic_algorithms(self._device):
            with self._embedder.keep_features():
                self._embedder.fit(AnnotatedImages(train_set, self._reader, self._folds).to(self._device))
                self._embed_images(all_boxes, is_training_image, embeddings)
            # The other images' feature maps are used once, and need no disk space.
            self._embed_images(all_boxes, self._is_readable & ~is_training_image, embeddings)
        columns = (column.split([len(table) for table in tables]) for column in _decode(all_boxes, embeddings))
        return list(map(HeadPredictions._make, zip(*columns, strict=True)))

    def _get_training_stride(self) -> int:
        return (int(self._is_readable.sum()) - 1) // MAX_TRAIN_IMAGES + 1

    def _embed_images(self, boxes: Detections, is_selected: Tensor, embeddings: Tensor) -> None:
        """Fill the rows of (N, E) `embeddings` that are in the images with (I,) `is_selected`."""
        rows = is_selected[boxes.image_index] & (box_ops.compute_area(boxes.boxes) > 0)
        if rows.any():
            inputs = boxes[rows].to(self._device), self._reader, self._folds.to(self._device)
            embeddings[rows] = self._embedder(*inputs).to(embeddings)


def _decode(boxes: BoxTable, embeddings: Tensor) -> HeadPredictions:
    refinement = Refinement.from_embeddings(embeddings)
    shifts = refinement.deltas[:, -1] * box_ops.compute_box_size(boxes.boxes).repeat(1, 2)
    return HeadPredictions(
        is_known=refinement.log_scales.flatten(1).any(1),
        features=compute_refinement_features(embeddings)[0],
        boxes=(boxes.boxes + shifts).clamp(min=0).minimum(boxes.get_clip_bounds()),
        probabilities=refinement.log_probabilities[:, 0].exp(),
        other_labels=(embeddings[:, 0] * _LABEL_BASE + embeddings[:, 1]).long(),
    )
