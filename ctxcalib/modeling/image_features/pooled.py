"""The embedder of `context` models in formats 1 and 2: means of one feature map, which a `LinearProbe` reads."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ctxcalib.io.atomic_write import write_bytes
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features.backbone import resize_image
from ctxcalib.modeling.image_features.base import Embedder, allocate_table, embed_by_image, hash_key
from ctxcalib.modeling.image_features.pooling import pool_with_boundary_features
from ctxcalib.structures import Detections


class PooledEmbedder(Embedder):
    name = "pooled"

    def forward(self, detections: Detections, reader: ImageReader, folds: Tensor) -> Tensor:
        def embed_image(index: int, boxes: Tensor) -> Tensor:
            return pool_with_boundary_features(self._load_feature_map(reader, index, boxes.device).float(), boxes)

        return embed_by_image(embed_image, allocate_table(detections, self.info.width), detections, reader)

    def _load_feature_map(self, reader: ImageReader, index: int, device: torch.device) -> Tensor:
        side = self.settings.image_side
        path = None
        if self.cache_directory and (file_key := reader.get_cache_key(index)):
            path = Path(self.cache_directory, f"{hash_key(*file_key, self.backbone.fingerprint, side)}.safetensors")
            if path.exists():
                return safetensors.torch.load_file(path)["map"].to(device)
        pixels = reader.read(index).to(device)
        inputs = resize_image(pixels, self.backbone.compute_input_size(pixels, side))
        feature_map = self.backbone(inputs)[0].bfloat16().contiguous()
        if path:
            write_bytes(path, [safetensors.torch.save({"map": feature_map.cpu()})])
        return feature_map
