"""The RoI head. Shapes: N boxes, K classes, G grid cells per side, W hidden channels; maps are (B, h, w, P)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.modeling.metadata import RoiHeadConfig
from ctxcalib.runtime.numerics import select_dtype
from ctxcalib.settings import Precision

# The grid covers this multiple of the box.
_CONTEXT = 1.5
_MLP_WIDTH = 256
_MIN_SCALE = 0.002


class HeadOutput(NamedTuple):
    """Attributes:
    deltas: (N, 4) each edge's offset to the nearest object of the box's label, as a fraction of the box's size.
    log_scales: (N, 4) the log of the Laplace scale of each delta's error.
    quality_logits: (N, 2) the IoU with that object, and the fraction of COCO's IoU thresholds that it reaches.
    class_logits: (N, K + 1), background last. They do not depend on the box's label.
    """

    deltas: Tensor
    log_scales: Tensor
    quality_logits: Tensor
    class_logits: Tensor


def mirror_boxes(boxes: Tensor) -> Tensor:
    """Swap x1 and x2 of (..., 4). The head reads a box with x1 > x2 as its mirror image."""
    return torch.stack([boxes[..., 2], boxes[..., 1], boxes[..., 0], boxes[..., 3]], -1)


def compute_signed_sizes(boxes: Tensor) -> Tensor:
    """Return (N, 4) width, height, width and height. A mirrored box has a negative width."""
    return (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)


class _ResidualBlock(nn.Module):
    """A 3 x 3 convolution on (N, G, G, W) that also gets the means of each cell's row and column, and the center."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width)
        self.convolution = nn.Conv2d(width, width, 3, padding=1)
        self.row_projection = nn.Linear(width, width, bias=False)
        self.column_projection = nn.Linear(width, width, bias=False)
        self.center_projection = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, grid: Tensor) -> Tensor:
        channels_first = self.norm(grid.permute(0, 3, 1, 2))
        normalized = channels_first.permute(0, 2, 3, 1)
        rows = self.row_projection(normalized.mean(2)) + self.center_projection(_average_center(normalized))[:, None]
        context = rows[:, :, None] + self.column_projection(normalized.mean(1))[:, None]
        return grid + self.output(F.gelu(self.convolution(channels_first).permute(0, 2, 3, 1) + context))


class RoiHead(nn.Module):
    """Attributes:
    is_trained: (K,) whether the training set had an object of each class.
    """

    is_trained: Tensor
    precision: Precision = "auto"

    def __init__(self, config: RoiHeadConfig, class_count: int) -> None:
        super().__init__()
        width = config.hidden_channels
        self.grid_size = config.grid_size
        self.register_buffer("is_trained", torch.zeros(class_count, dtype=torch.bool))
        self.feature_stem = nn.Linear(config.feature_channels, width)
        self.geometry_stem = nn.Linear(8, width, bias=False)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(config.grid_size, config.grid_size, width))
        self.class_embedding = nn.Parameter(torch.zeros(class_count, width))
        self.blocks = nn.ModuleList(_ResidualBlock(width) for _ in range(config.block_count))
        self.classifier = nn.Sequential(
            nn.Linear(config.feature_channels + 2 * width, _MLP_WIDTH),
            nn.GELU(),
            nn.Linear(_MLP_WIDTH, class_count + 1),
        )
        self.output_norm = nn.BatchNorm2d(width)
        self.cell_output = nn.Linear(width, 8)
        self.box_output = nn.Sequential(nn.Linear(5 * width + 4, _MLP_WIDTH), nn.GELU(), nn.Linear(_MLP_WIDTH, 6))

    def forward(
        self, maps: Tensor, boxes: Tensor, map_index: Tensor, labels: Tensor, channel_masks: Tensor | None = None
    ) -> HeadOutput:
        """Run the head once on each box.

        Args:
            maps: (B, h, w, P) float32.
            boxes: (N, 4) normalized to the image, with nonzero sizes.
            map_index: (N,) indices into `maps`.
            labels: (N,) the class whose box is requested.
            channel_masks: (N, P) dropout factors, in training.

        Returns:
            Float32 outputs. The layers run in bf16 on hardware that accelerates it.
        """
        coordinates = _compute_grid_coordinates(boxes, self.grid_size)
        features = _sample_bilinear(maps, map_index, coordinates)
        if channel_masks is not None:
            features = features * channel_masks[:, None, None]
        center = _average_center(features)
        geometry = _compute_geometry_features(features, center, boxes, coordinates)
        use_bfloat16 = select_dtype(self.precision, boxes.device) == torch.bfloat16
        # Cached casts would last until an enclosing autocast block ends, and so outlive updates of the weights.
        with torch.autocast("cuda" if boxes.is_cuda else "cpu", torch.bfloat16, use_bfloat16, cache_enabled=False):
            grid = self.feature_stem(features) + self.geometry_stem(geometry)
            grid = grid + self.position_embedding.to(grid.dtype)
            for index, block in enumerate(self.blocks):
                if index == len(self.blocks) // 2:
                    pooled = [center.to(grid.dtype), _average_center(grid), grid.mean((1, 2))]
                    class_logits = self.classifier(torch.cat(pooled, 1))
                    grid = grid + F.embedding(labels, self.class_embedding).to(grid.dtype)[:, None, None]
                grid = block(grid)
            grid = self.output_norm(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        grid = grid.float()
        deltas, attention = self._vote_on_edges(self.cell_output(grid))
        edge_features = attention.transpose(1, 2) @ grid.flatten(1, 2)
        outputs = self.box_output(
            torch.cat([edge_features.flatten(1), _average_center(grid), 10 * deltas.detach().abs()], 1)
        )
        log_scales = (_MIN_SCALE + 0.1 * F.softplus(outputs[:, :4])).log()
        return HeadOutput(deltas, log_scales, outputs[:, 4:], class_logits.float())

    def _vote_on_edges(self, cell_outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell proposes a position for each edge. Return their (N, 4) mean and its (N, G * G, 4) weights."""
        unit_box = (torch.arange(4, device=cell_outputs.device) // 2).float()
        steps = _compute_grid_coordinates(unit_box[None], self.grid_size)[0, 0]
        cell_deltas = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2).repeat(1, 1, 2) - unit_box
        attention = (cell_outputs[..., :4] - 10 * cell_deltas.square()).flatten(1, 2).softmax(1)
        proposals = (cell_deltas + 0.1 * cell_outputs[..., 4:]).flatten(1, 2)
        return (attention * proposals).sum(1), attention


def _average_center(grid: Tensor) -> Tensor:
    """Average (N, G, G, C) over the central third of its rows and columns."""
    margin = grid.shape[1] // 3
    return grid[:, margin:-margin, margin:-margin].mean((1, 2))


def _compute_grid_coordinates(boxes: Tensor, grid_size: int) -> Tensor:
    """Return (N, 2, G) the normalized x and y of the cells' centers."""
    steps = _CONTEXT * ((torch.arange(grid_size, device=boxes.device) + 0.5) / grid_size - 0.5) + 0.5
    return boxes[:, :2, None] + steps * (boxes[:, 2:] - boxes[:, :2])[:, :, None]


def _sample_bilinear(maps: Tensor, map_index: Tensor, coordinates: Tensor) -> Tensor:
    """Return (N, G, G, P). Unlike `grid_sample`, this takes any number of boxes from each map."""
    _, height, width, channels = maps.shape
    indices = []
    weights = []
    for axis, length in enumerate((width, height)):
        position = (coordinates[:, axis] * length - 0.5).clamp(0, length - 1)
        lower = position.floor()
        indices.append(torch.stack([lower, (lower + 1).clamp(max=length - 1)], 2).long())
        weights.append(torch.stack([1 - position + lower, position - lower], 2))
    rows = (map_index[:, None, None] * height + indices[1]) * width
    cells = rows[:, :, None, :, None] + indices[0][:, None, :, None, :]
    cell_weights = weights[1][:, :, None, :, None] * weights[0][:, None, :, None, :]
    table = maps.reshape(-1, channels)
    samples = F.embedding_bag(cells.reshape(-1, 4), table, per_sample_weights=cell_weights.reshape(-1, 4), mode="sum")
    return samples.reshape(*cells.shape[:3], channels)


def _compute_geometry_features(features: Tensor, center: Tensor, boxes: Tensor, coordinates: Tensor) -> Tensor:
    """Return (N, G, G, 8): cosine similarity to the center, distances to the image's border, and the box's log size."""
    sizes = (boxes[:, 2:] - boxes[:, :2]).abs()
    similarity = (features @ F.normalize(center, dim=1)[:, None, :, None])[..., 0] / (features.norm(dim=3) + 1e-3)
    border_distances = (8 * torch.minimum(coordinates, 1 - coordinates) / sizes[:, :, None]).clamp(-1, 1)
    x_distance = border_distances[:, 0, None, :]
    y_distance = border_distances[:, 1, :, None]
    log_sizes = (sizes.log() / 2 + 1)[:, :, None, None].unbind(1)
    is_inside = torch.minimum(x_distance, y_distance).sign()
    planes = [3 * similarity, x_distance, y_distance, x_distance.abs(), y_distance.abs(), *log_sizes, is_inside]
    return torch.stack(torch.broadcast_tensors(*planes), 3)
