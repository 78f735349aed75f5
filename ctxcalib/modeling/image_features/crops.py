"""The CNN paper's image branch: the whole image and each box's crop, both at 224 x 224.

Shapes: D detections, K classes, C backbone channels.
"""

import platform
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.ensemble import compute_epoch_count
from ctxcalib.modeling.image_features.backbone import Backbone, resize_image
from ctxcalib.modeling.image_features.base import (
    AnnotatedImages,
    Embedder,
    allocate_table,
    embed_by_image,
    group_rows_by_image,
    hash_key,
)
from ctxcalib.modeling.image_features.jitter import sample_training_boxes
from ctxcalib.modeling.image_features.mapped_table import map_table
from ctxcalib.modeling.metadata import BackboneInfo
from ctxcalib.modeling.optimizers import AdamW
from ctxcalib.modeling.train_loop import minimize
from ctxcalib.runtime.fingerprint import compute_tensor_digest
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Detections

CROP_SIDE = 224
_CROP_BATCH_SIZES = {"cpu": 8, "cuda": 128}
_BOXES_PER_IMAGE = 8
_MAX_TRAIN_IMAGES = 3000
_CLASSIFIER_WIDTH = 256
_CLASSIFIER_STEP_COUNT = 1000
_CLASSIFIER_BATCH_SIZE = 256


class CropEmbedder(Embedder):
    """An embedding is the image's vector and the crop's, (2C,).

    With training annotations it also has (K + 1,) class log-probabilities, from a classifier of jittered annotations.
    """

    name = "crops"
    default_backbone = "resnet50.tv_in1k"

    def __init__(self, info: BackboneInfo, settings: FitSettings, class_count: int) -> None:
        super().__init__(info, settings, class_count)
        self.classifier = None
        if info.head_count:
            self.classifier = nn.Sequential(
                nn.LayerNorm(info.channels),
                nn.Dropout(0.3),
                nn.Linear(info.channels, _CLASSIFIER_WIDTH),
                nn.GELU(),
                nn.Linear(_CLASSIFIER_WIDTH, class_count + 1),
            ).eval()

    @classmethod
    def describe(cls, backbone: Backbone, settings: FitSettings, class_count: int, head_count: int) -> BackboneInfo:
        channels = backbone(torch.zeros(1, 3, CROP_SIDE, CROP_SIDE)).shape[1]
        width = 2 * channels + head_count * (class_count + 1)
        return BackboneInfo(backbone.name, backbone.fingerprint, width, cls.name, channels, head_count)

    def fit(self, data: AnnotatedImages) -> None:
        if self.classifier is None:
            return
        classifier = self.classifier
        ground_truth = data.ground_truth
        indices = ground_truth.image_index[~ground_truth.crowd].unique().cpu()
        indices = indices[torch.randperm(len(indices))[:_MAX_TRAIN_IMAGES]]
        samples = sample_training_boxes(ground_truth, indices, _BOXES_PER_IMAGE)
        channels = self.info.channels
        vectors = self._embed(samples.proposals, data.reader, 2 * channels, None)[:, channels:]
        labeled_rows = (samples.class_targets >= 0).nonzero()[:, 0]

        def compute_loss(rows: Tensor) -> Tensor:
            inputs = vectors[rows.cpu()].to(rows.device, torch.float32)
            return F.cross_entropy(classifier(inputs), samples.class_targets[rows], label_smoothing=0.02)

        classifier.train()
        minimize(
            compute_loss,
            AdamW(classifier.parameters(), 0.002, weight_decay=0.1),
            lambda: labeled_rows,
            epochs=compute_epoch_count(_CLASSIFIER_STEP_COUNT, len(labeled_rows), _CLASSIFIER_BATCH_SIZE, 15),
            batch_size=_CLASSIFIER_BATCH_SIZE,
            description="training the crop classifier",
        )
        classifier.eval()

    def forward(self, detections: Detections, reader: ImageReader, folds: Tensor) -> Tensor:
        return self._embed(detections, reader, self.info.width, self.classifier)

    @torch.no_grad()
    def _embed(self, detections: Detections, reader: ImageReader, width: int, classifier: nn.Module | None) -> Tensor:
        if self._open_files is None:
            table = allocate_table(detections, width)
        else:
            file_keys = [reader.get_cache_key(index) for index, _ in group_rows_by_image(detections, reader)]
            tensors = [detections.boxes, detections.image_index, *(classifier.parameters() if classifier else ())]
            # Machines that share a home directory must not map the same file.
            key = hash_key(platform.node(), self.backbone.fingerprint, file_keys, *map(compute_tensor_digest, tensors))
            shape = len(detections), width + 1
            table = self._open_files.enter_context(map_table(key if all(file_keys) else None, shape))
        return embed_by_image(partial(self._embed_image, reader, classifier), table, detections, reader)

    def _embed_image(self, reader: ImageReader, classifier: nn.Module | None, index: int, boxes: Tensor) -> Tensor:
        pixels = reader.read(index).to(boxes.device)
        image_size = boxes.new_tensor(pixels.shape[:0:-1])
        top_left = (boxes[:, :2] * image_size).floor().minimum(image_size - 1)
        regions = torch.cat([top_left, (boxes[:, 2:] * image_size).ceil().maximum(top_left + 1)], 1).long().tolist()
        crops = [pixels, *(pixels[:, y1:y2, x1:x2] for x1, y1, x2, y2 in regions)]
        batch_size = _CROP_BATCH_SIZES.get(boxes.device.type, _CROP_BATCH_SIZES["cpu"])
        batches = []
        for start in range(0, len(crops), batch_size):
            inputs = [resize_image(crop, (CROP_SIDE, CROP_SIDE)) for crop in crops[start : start + batch_size]]
            batches.append(self.backbone(torch.cat(inputs)).mean((2, 3)))
        vectors = torch.cat(batches)
        columns = [vectors[:1].expand(len(boxes), -1), vectors[1:]]
        if classifier is not None:
            columns.append(classifier(vectors[1:]).log_softmax(1))
        return torch.cat(columns, 1)
