"""The embedder of the `context` method. Shapes: D detections, I images."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import platformdirs
import torch
from torch import Tensor, nn

from ctxcalib.errors import InputError
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features.backbone import Backbone
from ctxcalib.modeling.image_features.base import AnnotatedImages, Embedder, group_rows_by_image, hash_key
from ctxcalib.modeling.image_features.mapped_table import map_table
from ctxcalib.modeling.image_features.pooling import BOUNDARY_FEATURE_COUNT, pool_batch_with_boundary_features
from ctxcalib.modeling.image_features.roi_head.feature_maps import FeatureMapLoader
from ctxcalib.modeling.image_features.roi_head.inference import REFINEMENT_WIDTH, enforce_min_size, refine_boxes
from ctxcalib.modeling.image_features.roi_head.network import RoiHead
from ctxcalib.modeling.image_features.roi_head.projection import FeatureProjection
from ctxcalib.modeling.image_features.roi_head.training import train_roi_head
from ctxcalib.modeling.metadata import BackboneInfo, RoiHeadConfig
from ctxcalib.runtime.fingerprint import compute_tensor_digest
from ctxcalib.runtime.progress import track_progress
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Detections, box_ops

# By the largest `image_side` that each serves: a larger input can use a larger head.
CONFIGS = {
    224: RoiHeadConfig(feature_channels=128, hidden_channels=32, grid_size=10, batch_size=64, max_steps=2000),
    448: RoiHeadConfig(feature_channels=192, hidden_channels=48, grid_size=12, batch_size=64, max_steps=2500),
    2048: RoiHeadConfig(feature_channels=512, hidden_channels=64, grid_size=14, batch_size=128, max_steps=3000),
}
# A small set is trained on for fewer steps.
_SAMPLES_PER_OBJECT = 80
_PROJECTION_IMAGE_COUNT = 48
_BATCH_PIXELS = {"cpu": 250_000, "cuda": 6_000_000}
_BOX_CHUNK_SIZES = {"cpu": 32, "cuda": 2048}


class RoiHeadEmbedder(Embedder):
    """An embedding is the result of `pool_with_boundary_features`, and then a flattened `Refinement`.

    The first pools the backbone's last stage, since the projection discards much of the class information. Linear
    discriminants read it, which need far fewer examples of a class than the head. A model in format 3 lacks it.

    Attributes:
        pooled_channels: the number of channels of that stage, or 0.
    """

    name = "roi_head"
    needs_head = True

    def __init__(self, info: BackboneInfo, settings: FitSettings, class_count: int) -> None:
        super().__init__(info, settings, class_count)
        assert info.roi_head is not None
        self.config = info.roi_head
        self.projection = FeatureProjection(info.channels, self.config.feature_channels)
        self.heads = nn.ModuleList(RoiHead(self.config, class_count).eval() for _ in range(info.head_count))
        self.pooled_channels = max(info.width - REFINEMENT_WIDTH - BOUNDARY_FEATURE_COUNT, 0) // 3
        self._temporary_loaders: list[FeatureMapLoader] | None = None

    @classmethod
    def describe(cls, backbone: Backbone, settings: FitSettings, class_count: int, head_count: int) -> BackboneInfo:
        images = torch.zeros(1, 3, *backbone.compute_square_size(settings.image_side))
        channels = backbone.extract_stages(images).shape[3]
        config = next(config for side, config in CONFIGS.items() if settings.image_side <= side)
        width = 3 * backbone.count_last_stage_channels(images) + BOUNDARY_FEATURE_COUNT + REFINEMENT_WIDTH
        return BackboneInfo(backbone.name, backbone.fingerprint, width, cls.name, channels, head_count, config)

    @contextmanager
    def keep_features(self) -> Iterator[None]:
        """Without `cache_directory`, the feature maps are in the user's cache directory until the block succeeds."""
        loaders: list[FeatureMapLoader] = []
        self._temporary_loaders = None if self.cache_directory else loaders
        with super().keep_features():
            yield
        self._temporary_loaders = None
        for loader in loaders:
            for path in loader.paths.values():
                path.unlink(missing_ok=True)

    def fit(self, data: AnnotatedImages) -> None:
        ground_truth, reader, folds = data
        device = ground_truth.device
        indices = ground_truth.image_index[~ground_truth.crowd].unique().tolist()
        sample = indices[:: max(len(indices) // _PROJECTION_IMAGE_COUNT, 1)]
        stage_loader = FeatureMapLoader(reader, self._get_input_size(), self.backbone.extract_stages, device, None)
        batches = self._split_into_batches(sample, device)
        self.projection.fit(track_progress(stage_loader.iterate(batches), "fitting the projection", len(batches)))

        # Cross-fitted heads share their cached maps with `forward`.
        loader = self._build_loader(reader, device, 0 if folds is None else self.pooled_channels)
        if directory := self._get_cache_directory():
            self._extract_into_cache(loader, self._split_into_batches(indices, device), directory)
        for fold, head in enumerate(self.heads):
            train_set = ground_truth
            if folds is not None and len(self.heads) > 1:
                train_set = ground_truth[folds[ground_truth.image_index] != fold]
            sample_count = _SAMPLES_PER_OBJECT * int((~train_set.crowd).sum())
            if step_count := min(math.ceil(sample_count / self.config.batch_size), self.config.max_steps):
                train_roi_head(cast(RoiHead, head), self.config, train_set, loader, step_count)

    @torch.no_grad()
    def forward(self, detections: Detections, reader: ImageReader, folds: Tensor) -> Tensor:
        device = detections.device
        shape = len(detections), self.info.width
        if self._open_files is None:
            embeddings = torch.zeros(shape, dtype=torch.half, device=device)
        else:
            embeddings = self._open_files.enter_context(map_table(None, shape))
        boxes = box_ops.normalize_boxes(detections.boxes, detections.image_sizes[detections.image_index])
        row_folds = folds[detections.image_index]
        rows_by_image = dict(group_rows_by_image(detections, reader))
        batches = self._split_into_batches(list(rows_by_image), device)
        all_maps = self._build_loader(reader, device, self.pooled_channels).iterate(batches)
        for batch, maps in track_progress(zip(batches, all_maps, strict=True), "running the RoI head", len(batches)):
            rows = torch.cat([rows_by_image[index] for index in batch])
            row_counts = [len(rows_by_image[index]) for index in batch]
            map_index = torch.repeat_interleave(rows.new_tensor(row_counts))
            # An explanation repeats each box many times.
            table = torch.column_stack([boxes[rows], map_index, detections.labels[rows], row_folds[rows]])
            table, inverse = table.unique(dim=0, return_inverse=True)
            head_maps, pooled_maps = maps.float().split([self.config.feature_channels, self.pooled_channels], 3)
            refinements = self._run_heads(head_maps.contiguous(), table[:, :4], *table[:, 4:].long().unbind(1))
            columns = [refinements[inverse]]
            if self.pooled_channels:
                image_boxes = boxes[rows].split(row_counts)
                columns.insert(0, pool_batch_with_boundary_features(pooled_maps.permute(0, 3, 1, 2), image_boxes))
            embeddings[rows.to(embeddings.device)] = torch.cat(columns, 1).to(embeddings)
        return embeddings

    def run_head(self, head: RoiHead, maps: Tensor, boxes: Tensor, map_index: Tensor, labels: Tensor) -> Tensor:
        """Return the embeddings' last columns. The arguments are as in `refine_boxes`."""
        return refine_boxes(head, maps, boxes, map_index, labels)

    def _run_heads(self, maps: Tensor, boxes: Tensor, map_index: Tensor, labels: Tensor, folds: Tensor) -> Tensor:
        """A fitted image gets the head that was not trained on its fold, and a new one the mean of all heads."""
        head_count = len(self.heads)
        boxes = enforce_min_size(boxes)
        uses_all_heads = (folds < 0) | (folds >= head_count) | (head_count == 1)
        pooled_width = 3 * self.pooled_channels + BOUNDARY_FEATURE_COUNT if self.pooled_channels else 0
        outputs = boxes.new_zeros(len(boxes), self.info.width - pooled_width)
        chunk_size = _BOX_CHUNK_SIZES.get(boxes.device.type, _BOX_CHUNK_SIZES["cpu"])
        for fold, head in enumerate(self.heads):
            rows = (uses_all_heads | (folds == fold)).nonzero()[:, 0]
            for chunk in rows.split(chunk_size) if len(rows) else ():
                inputs = maps, boxes[chunk], map_index[chunk], labels[chunk]
                outputs[chunk] += self.run_head(cast(RoiHead, head), *inputs)
        return torch.where(uses_all_heads[:, None], outputs / head_count, outputs)

    def _get_input_size(self) -> tuple[int, ...]:
        return self.backbone.compute_square_size(self.settings.image_side)

    def _get_cache_directory(self) -> Path | None:
        if self._temporary_loaders is not None:
            return platformdirs.user_cache_path("ctxcalib") / "features"
        return Path(self.cache_directory) if self.cache_directory else None

    def _build_loader(self, reader: ImageReader, device: torch.device, pooled_channels: int) -> FeatureMapLoader:
        size = self._get_input_size()
        directory = self._get_cache_directory()
        cache = None
        if directory:
            digests = map(compute_tensor_digest, self.projection.buffers())
            cache = directory, hash_key(self.backbone.fingerprint, size, pooled_channels, *digests)
        loader = FeatureMapLoader(
            reader,
            size,
            lambda images: self.projection(self.backbone.extract_stages(images), pooled_channels),
            device,
            cache,
        )
        if self._temporary_loaders is not None:
            self._temporary_loaders.append(loader)
        return loader

    def _split_into_batches(self, indices: Sequence[int], device: torch.device) -> list[Sequence[int]]:
        batch_size = max(_BATCH_PIXELS.get(device.type, _BATCH_PIXELS["cpu"]) // self.settings.image_side**2, 1)
        return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]

    @staticmethod
    def _extract_into_cache(loader: FeatureMapLoader, batches: list[Sequence[int]], directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for number, maps in enumerate(
            track_progress(loader.iterate(batches), "extracting image features", len(batches))
        ):
            if number == 0:
                missing_count = sum(not loader.get_path(index).exists() for batch in batches for index in batch)
                size = missing_count * maps[0].numel() * maps.element_size()
                if shutil.disk_usage(directory).free < size:
                    raise InputError(
                        f"the feature maps need {size:,} more bytes in {directory}; free some space, set "
                        "feature_cache to another directory, or lower image_side"
                    )
