"""Pooling a feature map at boxes. Shapes: D boxes, normalized to the image; a feature map is (C, h, w)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ctxcalib.structures import box_ops
from ctxcalib.structures.segments import split_rows

BOUNDARY_FEATURE_COUNT = 27
_CHUNK_SIZE = 256
_BATCH_CHUNK_SIZE = 1024
_RING_WIDTH = 0.3
# Strips along each edge, from outside to inside, as fractions of the box's size.
STRIPS = ((-0.3, -0.12), (-0.12, 0.0), (0.0, 0.12), (0.12, 0.3))
STRIP_FEATURES = slice(3, 3 + 4 * len(STRIPS))


def pool_means(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """Return (D, 3C): the mean feature in each box, in a ring around it, and in the image."""
    cells = feature_map.flatten(1).T
    chunks = boxes.split(_CHUNK_SIZE)
    means = torch.cat([_compute_weights(_build_regions(chunk)[:, :2], feature_map) @ cells for chunk in chunks])
    return torch.cat([means.flatten(1), cells.mean(0).expand(boxes.shape[0], -1)], 1)


def pool_with_boundary_features(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """Return (D, 3C + BOUNDARY_FEATURE_COUNT): the three means of `pool_means`, and features of the box's fit.

    Those are cosine similarities to the box's core, since an object that extends past an edge looks alike there.
    """
    return torch.cat([_pool_chunk(feature_map[None], chunk[None])[0] for chunk in split_rows(boxes, _CHUNK_SIZE)])


def pool_batch_with_boundary_features(feature_maps: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    """Concatenate `pool_with_boundary_features` of each of (B, C, h, w) `feature_maps` and its `boxes`."""
    chunks = pad_sequence(list(boxes), batch_first=True).split(max(_BATCH_CHUNK_SIZE // len(boxes), 1), 1)
    tables = torch.cat([_pool_chunk(feature_maps, chunk) for chunk in chunks], 1)
    return torch.cat([table[: len(rows)] for table, rows in zip(tables, boxes, strict=True)])


def _pool_chunk(feature_maps: Tensor, boxes: Tensor) -> Tensor:
    """Map (B, C, h, w) and (B, D, 4) to (B, D, 3C + BOUNDARY_FEATURE_COUNT)."""
    cells = feature_maps.flatten(2).transpose(1, 2)
    weights = _compute_weights(_build_regions(boxes.flatten(0, 1)), feature_maps[0]).unflatten(0, (len(cells), -1))
    box_mean, ring_mean, core_mean = (weights[:, :, :3].flatten(1, 2) @ cells).unflatten(1, (-1, 3)).unbind(2)

    image_mean = cells.mean(1, keepdim=True)
    directions = F.normalize(cells - image_mean / 2, dim=2).transpose(1, 2)
    similarity = F.normalize(core_mean - image_mean / 2, dim=2) @ directions
    region_similarity = (weights @ similarity[..., None])[..., 0]
    soft_mask = (similarity - (region_similarity[..., :1] + region_similarity[..., 1:2]) / 2).mul(20).sigmoid()
    scalars = [
        soft_mask.mean(2),
        similarity.mean(2),
        similarity.amax(2),
        F.cosine_similarity(box_mean, ring_mean, 2),
        F.cosine_similarity(box_mean, image_mean, 2),
    ]
    boundary_features = [
        region_similarity[..., :3],
        region_similarity[..., 3:] - region_similarity[..., :1],
        (weights[:, :, :3] @ soft_mask[..., None])[..., 0],
        torch.stack(scalars, 2),
    ]
    return torch.cat([box_mean, ring_mean, image_mean.expand_as(box_mean), *boundary_features], 2)


def _build_region_matrix() -> Tensor:
    """Return (4, R * 4) the linear map from a box to its R regions: itself, its ring's outer edge, core and strips."""
    box = torch.eye(4)
    outward_sizes = box - box.roll(2, 1)
    regions = [box, box + _RING_WIDTH * outward_sizes, box - 0.25 * outward_sizes]
    for edge in range(4):
        for outer, inner in STRIPS:
            strip = box.clone()
            strip[:, edge] = box[:, edge] - outer * outward_sizes[:, edge]
            strip[:, (edge + 2) % 4] = box[:, edge] - inner * outward_sizes[:, edge]
            regions.append(strip)
    return torch.cat(regions, 1)


_REGION_MATRIX = _build_region_matrix()


def _build_regions(boxes: Tensor) -> Tensor:
    """Return (D, R, 4) the regions of `boxes`, which first get a minimum size."""
    half_sizes = box_ops.compute_box_size(boxes).clamp(min=1e-3) / 2
    centers = box_ops.compute_center(boxes)
    corners = torch.cat([centers - half_sizes, centers + half_sizes], 1)
    # Not a matrix product, which a GPU may round to TF32.
    return (corners[:, :, None] * _REGION_MATRIX.to(boxes)).sum(1).unflatten(1, (-1, 4))


def _compute_weights(regions: Tensor, feature_map: Tensor) -> Tensor:
    """Return (D, R, h * w) weights that sum to 1. The first of (D, R, 4) `regions` is subtracted from the second."""
    x1, y1, x2, y2 = regions.unbind(-1)
    row_coverage = _compute_coverage(y1, y2, feature_map.shape[1])
    column_coverage = _compute_coverage(x1, x2, feature_map.shape[2])
    weights = (row_coverage[..., None] * column_coverage[..., None, :]).flatten(-2)
    weights[:, 1] -= weights[:, 0]
    weights = weights.clamp(min=0)
    return box_ops.safe_divide(weights, weights.sum(2, keepdim=True))


def _compute_coverage(start: Tensor, end: Tensor, cell_count: int) -> Tensor:
    """Return (..., cell_count) the fraction of each cell that lies in the normalized interval."""
    cells = torch.arange(cell_count, device=start.device)
    before_end = (end[..., None] * cell_count - cells).clamp(0, 1)
    before_start = (start[..., None] * cell_count - cells).clamp(0, 1)
    return (before_end - before_start).clamp(min=0)
