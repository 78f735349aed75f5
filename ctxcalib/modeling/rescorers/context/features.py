"""The inputs of the box and score heads. Shapes: D detections, B images, N boxes in each."""

from bisect import bisect_right
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.modeling.detection_statistics import ImageScales
from ctxcalib.modeling.rescorers.context import tiles
from ctxcalib.modeling.rescorers.context.overlap_features import (
    GROUP_COUNT,
    MEASURE_COUNT,
    VOTE_COUNT,
    BoxBatch,
    compute_overlap_features,
)
from ctxcalib.modeling.rescorers.context.rank_features import compute_rank_features
from ctxcalib.structures import Detections, box_ops
from ctxcalib.structures.segments import compute_offsets, invert_permutation, split_by_cost, split_rows

SCORE_FEATURE_COUNT = 4
_GEOMETRY_FEATURE_COUNT = 11
_NEIGHBOR_FEATURE_COUNT = GROUP_COUNT * (MEASURE_COUNT + 3) + 3 * VOTE_COUNT
FEATURE_COUNT = SCORE_FEATURE_COUNT + _GEOMETRY_FEATURE_COUNT + _NEIGHBOR_FEATURE_COUNT
PROPOSAL_COUNT = VOTE_COUNT + 5
_SCORE_EPSILON = 1e-6
_PAIR_CHUNK_SIZES = {"cpu": 80000, "cuda": 1_000_000}


class Features(NamedTuple):
    """Attributes:
    values: (D, FEATURE_COUNT), beginning with the score's logit and the score.
    delta_proposals: (D, PROPOSAL_COUNT, 4) edge deltas, as fractions of the box's size, for the box head to combine.
    boxes: (D, 4) clipped to the image, in pixels.
    """

    values: Tensor
    delta_proposals: Tensor
    boxes: Tensor


def extract_features(detections: Detections, image_scales: ImageScales | None = None) -> Features:
    """Describe each detection by its score, its geometry and the other boxes of its image.

    Args:
        detections: D rows.
        image_scales: those of the fit. Lengths in pixels are measured at that scale, so that a resized input gets
            the same features.

    Returns:
        The features, row for row.
    """
    bounds = detections.get_clip_bounds()
    image_sizes = bounds if image_scales is None else bounds * image_scales.compute_factors(bounds)[:, None]
    boxes = (detections.boxes.float() / bounds).clamp(0, 1)
    scores = detections.scores.float()
    neighbor_features, votes = _compute_neighbor_features(detections, boxes, scores)
    margins = torch.cat([boxes[:, :2], 1 - boxes[:, 2:]], 1)
    normalized_sizes = box_ops.compute_box_size(boxes)
    pixel_sizes = normalized_sizes * image_sizes[:, :2]
    log_sizes = (pixel_sizes + 1).log()
    values = [
        compute_score_features(scores, detections.background),
        log_sizes,
        log_sizes.amin(1),
        (normalized_sizes + 1e-3).log(),
        (margins + 3e-3).log(),
        (box_ops.compute_center(boxes) - 0.5).abs(),
        neighbor_features,
    ]
    proposals = torch.cat([votes, _compute_geometry_proposals(margins * image_sizes, pixel_sizes)], 1)
    return Features(torch.column_stack(values), proposals, boxes * bounds)


def compute_score_features(scores: Tensor, background: Tensor | None) -> Tensor:
    """Return (D, SCORE_FEATURE_COUNT): the score's logit, the score, and the background's and other classes' mass."""
    background = 1 - scores if background is None else background.float()
    other_classes = ((1 - scores - background).clamp(min=0) + 1e-4).log()
    return torch.stack([scores.logit(_SCORE_EPSILON), scores, background.logit(_SCORE_EPSILON), other_classes], 1)


def _compute_geometry_proposals(margins: Tensor, sizes: Tensor) -> Tensor:
    """Return (D, 5, 4) from (D, 4) distances to the image's border and (D, 2) box sizes, both in pixels.

    The first two shift and grow the box by pixels, which corrects coordinate conventions. The others extend it
    towards the border.
    """
    pixel = torch.cat([sizes, sizes], 1).clamp(min=4).reciprocal()
    gaps = margins * pixel
    growth = [2 * pixel, 3 * gaps * (gaps / -0.03).exp(), gaps * (gaps / -0.15).exp(), 0.05 * (margins / -2).exp()]
    top_left, bottom_right = torch.stack(growth, 1).split(2, 2)
    return torch.cat([growth[0][:, None], torch.cat([-top_left, bottom_right], 2)], 1)


def _compute_neighbor_features(detections: Detections, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return (D, _NEIGHBOR_FEATURE_COUNT) features and (D, VOTE_COUNT, 4) box votes. `boxes` are normalized."""
    if scores.shape[0] == 0:
        return scores.new_zeros(0, _NEIGHBOR_FEATURE_COUNT), scores.new_zeros(0, VOTE_COUNT, 4)
    order = detections.argsort_by_score()
    columns = boxes, scores, detections.labels, detections.image_index
    boxes, scores, labels, image_index = (column.index_select(0, order) for column in columns)
    table = torch.column_stack([boxes, scores, labels.float()])
    if not detections.is_padded:
        overlap_features = _compare_by_image(table, detections.count_per_image())
    elif table.shape[0] > tiles.MAX_NEIGHBORS:
        overlap_features = _compare_in_tiles(table, image_index > 0)
    else:
        overlap_features = [output[0] for output in _compare_all_pairs(table[None])]
    max_overlaps, votes, agreement = overlap_features
    top_scores, totals = compute_rank_features(scores, labels, image_index, len(detections.categories))
    features = torch.cat([torch.cat([max_overlaps, top_scores[..., None]], 2).flatten(1), totals, agreement], 1)
    inverse_order = invert_permutation(order)
    return features.index_select(0, inverse_order), votes.index_select(0, inverse_order)


def _build_box_batch(table: Tensor, ranks: Tensor) -> BoxBatch:
    """`table` is (B, N, 6): box, score and label."""
    return BoxBatch(table[..., :4], table[..., 4].contiguous(), table[..., 5].contiguous(), ranks.float())


def _compare_all_pairs(table: Tensor) -> tuple[Tensor, ...]:
    batch = _build_box_batch(table, torch.arange(table.shape[1], device=table.device)[None])
    return compute_overlap_features(batch, batch)


def _compare_in_tiles(table: Tensor, is_padding: Tensor) -> list[Tensor]:
    """`table` is one image's (N, 6), and `is_padding` is (N,)."""
    tiling = tiles.Tiling(table[:, :4], table[:, 4], is_padding)
    tiles_per_chunk = max(_get_pair_chunk_size(table) // (tiles.TILE_SIZE * tiles.MAX_NEIGHBORS), 1)
    chunks = []
    for targets in split_rows(tiling.targets, tiles_per_chunk):
        neighbors = tiling.find_neighbors(targets)
        chunks.append(compute_overlap_features(*(_build_box_batch(table[rows], rows) for rows in (targets, neighbors))))
    return [torch.cat(outputs).flatten(0, 1).index_select(0, tiling.slots) for outputs in zip(*chunks, strict=True)]


def _compare_by_image(table: Tensor, counts: Tensor) -> list[Tensor]:
    """`table` is (D, 6), sorted by image. Images with similar `counts` are batched, and crowded ones tiled."""
    sorted_counts, image_order = counts.sort()
    offsets = compute_offsets(counts)[image_order]
    count_list = sorted_counts.tolist()
    first_nonempty = bisect_right(count_list, 0)
    first_crowded = bisect_right(count_list, tiles.MAX_NEIGHBORS)
    lengths = sorted_counts[first_nonempty:first_crowded]
    starts = offsets[first_nonempty:first_crowded]
    padded = F.pad(table, (0, 0, 0, 1))
    chunk_rows = []
    chunks = []
    for images in split_by_cost(lengths * (lengths + 10), _get_pair_chunk_size(table)):
        index = torch.arange(count_list[first_nonempty + images.stop - 1], device=table.device)
        rows = torch.where(index < lengths[images, None], starts[images, None] + index, len(table))
        chunk_rows.append(rows.flatten())
        chunks.append([output.flatten(0, 1) for output in _compare_all_pairs(padded[rows])])
    for start, length in zip(offsets[first_crowded:].tolist(), count_list[first_crowded:], strict=True):
        chunk_rows.append(torch.arange(start, start + length, device=table.device))
        chunks.append(_compare_in_tiles(table[start : start + length], table.new_zeros(length, dtype=torch.bool)))
    rows = torch.cat(chunk_rows)
    slots = rows.new_empty(len(padded)).scatter_(0, rows, torch.arange(len(rows), device=rows.device))[:-1]
    return [torch.cat(outputs).index_select(0, slots) for outputs in zip(*chunks, strict=True)]


def _get_pair_chunk_size(table: Tensor) -> int:
    return _PAIR_CHUNK_SIZES.get(table.device.type, _PAIR_CHUNK_SIZES["cpu"])
