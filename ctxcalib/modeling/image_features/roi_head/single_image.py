"""An `RoiHeadEmbedder` for one new image, as a function of plain tensors that can be exported. Shapes: D boxes."""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from ctxcalib.modeling.image_features.backbone import Backbone, resize_image
from ctxcalib.modeling.image_features.pooling import pool_with_boundary_features
from ctxcalib.modeling.image_features.roi_head.embedder import RoiHeadEmbedder
from ctxcalib.modeling.image_features.roi_head.inference import enforce_min_size, refine_boxes
from ctxcalib.modeling.image_features.roi_head.network import RoiHead
from ctxcalib.structures import box_ops


class SingleImageEmbedder(nn.Module):
    """It computes in float32 on the CPU, with copies of the embedder's weights."""

    def __init__(self, embedder: RoiHeadEmbedder, backbone: Backbone) -> None:
        super().__init__()
        self.backbone_model = backbone.get_model(torch.device("cpu"))
        self.projection = copy.deepcopy(embedder.projection).cpu()
        self.heads = copy.deepcopy(embedder.heads).cpu()
        for head in self.heads:
            cast(RoiHead, head).precision = "fp32"
        self._backbone = backbone
        self._pooled_channels = embedder.pooled_channels
        self._input_size = backbone.compute_square_size(embedder.settings.image_side)

    def forward(self, image: Tensor, size: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return (D, E) from an (H, W, 3) RGB `image`, and (D, 4) `boxes` in an image of (2,) `size`."""
        pixels = resize_image(image.permute(2, 0, 1), self._input_size).round()
        all_maps = self.projection(self._backbone.extract_stages(pixels), self._pooled_channels).float()
        maps, pooled_maps = all_maps.split([self.projection.weight.shape[1], self._pooled_channels], 3)
        boxes = box_ops.normalize_boxes(boxes, size)
        # Once for all heads: onnxscript's optimizer breaks a graph that clips one tensor twice.
        inputs = maps, enforce_min_size(boxes), torch.zeros_like(labels), labels
        refinements = torch.stack([refine_boxes(cast(RoiHead, head), *inputs) for head in self.heads]).mean(0)
        if not self._pooled_channels:
            return refinements
        return torch.cat([pool_with_boundary_features(pooled_maps[0].permute(2, 0, 1), boxes), refinements], 1)
