"""The box layout of each image, and a test of whether two layouts show the same scene.

The test adds up log-likelihood ratios in nats: a matched box counts by how rare it is in the data set, so the static
objects of a fixed camera, or the centred object of every image, contribute nothing.
Shapes: I images, S box slots per image, P image pairs. Boxes are (x1, y1, x2, y2), normalized by the image size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.structures.box_table import Detections, GroundTruth
from ctxcalib.structures.segments import expand_segments, sort_rows, split_by_cost

_MAX_ANNOTATIONS = 24
_MAX_FALSE_POSITIVES = 4
_TOP_DETECTION_COUNT = 8
# The largest edge offset of two matched boxes, and of two copies of a box, relative to the box size.
_MATCH_TOLERANCE = 0.25
_COPY_TOLERANCE = 0.03
_RESOLUTION_PIXELS = 0.4
# The fraction of images, or of boxes, above which a position, or an aspect ratio, is typical of the data set.
_COMMON_POSITION_FREQUENCY = 0.25
_COMMON_SHAPE_FREQUENCY = 0.06
# Boxes in one image are correlated, so their log-likelihood ratios do not add up in full.
_POSITION_WEIGHT = 0.65
_PRECISION_WEIGHT = 0.9
_MAX_ALIGNED_RARITY = 2.5
_UNMATCHED_PENALTY = 1.0
_CHUNK_SIZE = 1 << 18


class Layouts(NamedTuple):
    """Each image's largest annotations, followed by its highest-scoring false positives.

    Attributes:
        boxes: (I, S, 4).
        labels: (I, S), -1 in an empty slot. False positives have separate labels.
        is_annotation: (I, S).
        rarity: (I, S) the negative log of the fraction of images with such a box at that position.
        is_common: (I, S) whether the position or the aspect ratio is typical of the data set.
        annotation_counts: (I,) including the annotations that have no slot.
        image_sizes: (I, 2) in pixels.
    """

    boxes: Tensor
    labels: Tensor
    is_annotation: Tensor
    rarity: Tensor
    is_common: Tensor
    annotation_counts: Tensor
    image_sizes: Tensor

    def select(self, image_index: Tensor, slot_count: int) -> "Layouts":
        slots = (column[:, :slot_count][image_index] for column in self[:5])
        return Layouts._make([*slots, self.annotation_counts[image_index], self.image_sizes[image_index]])

    def transpose(self, is_transposed: Tensor) -> "Layouts":
        """Swap x and y in the images where the (I,) mask is true."""
        return self._replace(
            boxes=torch.where(is_transposed[:, None, None], self.boxes[..., [1, 0, 3, 2]], self.boxes),
            image_sizes=torch.where(is_transposed[:, None], self.image_sizes.flip(1), self.image_sizes),
        )


class Alignments(NamedTuple):
    """Hypotheses that a point p of the image `second` lies at `p * scale + offset` in the image `first`.

    Attributes:
        first, second: (P,) image indices.
        scale, offset: (P, 2). A negative scale is a flip.
        parameter_count: (P,) how many parameters of the transform were estimated from the boxes.
    """

    first: Tensor
    second: Tensor
    scale: Tensor
    offset: Tensor
    parameter_count: Tensor


def compute_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_sizes(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-6)


def hash_cells(cells: Tensor, labels: Tensor) -> Tensor:
    """Return (B,) a 64-bit hash of each row's label and (B, C) grid coordinates."""
    keys = labels
    for column in cells.floor().long().unbind(1):
        keys = keys * 1_000_003 + column
    return keys


def build_layouts(ground_truth: GroundTruth, detections: Detections | None) -> Layouts:
    """Build the layouts, on the CPU.

    Args:
        ground_truth: the annotations of I images.
        detections: the detections of the same images, or None.

    Returns:
        Layouts that do not depend on the order of the rows.
    """
    ground_truth = ground_truth.to("cpu")
    ground_truth = ground_truth[ground_truth.argsort_by_content()]
    ground_truth = ground_truth[ground_truth.boxes.isfinite().all(1)]
    areas = compute_sizes(ground_truth.boxes).prod(1)
    boxes, labels = _pad_top_rows(ground_truth, areas, _MAX_ANNOTATIONS)
    class_count = len(ground_truth.categories)
    if detections is not None:
        detections = detections.to("cpu")
        top_boxes, top_labels = _pad_top_rows(detections, detections.scores, _TOP_DETECTION_COUNT)
        chunks = zip(top_boxes.split(1024), boxes.split(1024), strict=True)
        is_kept = torch.cat([_compute_offsets(*chunk).amin(2) > 1.5 * _MATCH_TOLERANCE for chunk in chunks])
        is_kept &= (top_labels >= 0) & (is_kept.cumsum(1) <= _MAX_FALSE_POSITIVES)
        boxes = torch.cat([boxes, top_boxes], 1)
        labels = torch.cat([labels, torch.where(is_kept, top_labels + class_count, -1)], 1)
        order = (labels < 0).byte().argsort(dim=1, stable=True)
        boxes = boxes.take_along_dim(order[..., None], 1)
        labels = labels.gather(1, order)
    is_filled = labels >= 0
    image_sizes = ground_truth.image_sizes.clamp(min=1)
    rows = boxes[is_filled]
    rarity = torch.zeros(labels.shape)
    rarity[is_filled] = -_estimate_frequency(rows, labels[is_filled], len(labels)).log()
    is_annotation = is_filled & (labels < class_count)
    rows = boxes[is_annotation]
    image_index = is_annotation.nonzero()[:, 0]
    frequency = _estimate_frequency(rows, torch.zeros_like(image_index), len(labels))
    log_sizes = (compute_sizes(rows) * image_sizes[image_index]).log()
    shape_counts = _count_equal_keys(((log_sizes[:, 0] - log_sizes[:, 1]) * 50).round())
    is_common = torch.zeros_like(is_filled)
    is_common[is_annotation] = (frequency > _COMMON_POSITION_FREQUENCY) | (
        shape_counts > _COMMON_SHAPE_FREQUENCY * len(rows)
    )
    return Layouts(boxes, labels, is_annotation, rarity, is_common, ground_truth.count_per_image(), image_sizes)


def score_alignments(layouts: Layouts, alignments: Alignments) -> Tensor:
    """Score how much better each pair of layouts matches than unrelated images of this data set do.

    Args:
        layouts: of all I images.
        alignments: P hypotheses.

    Returns:
        (P,) approximate log-likelihood ratios in nats.
    """
    box_counts = (layouts.labels >= 0).sum(1)
    slot_counts, order = torch.maximum(box_counts[alignments.first], box_counts[alignments.second]).clamp(min=1).sort()
    scores = torch.zeros(len(order))
    for chunk in split_by_cost((slot_counts + 2).square(), _CHUNK_SIZE):
        rows = order[chunk]
        slot_count = int(slot_counts[chunk.stop - 1])
        selected = Alignments._make(column[rows] for column in alignments)
        scores[rows] = _score_pairs(
            layouts.select(selected.first, slot_count), layouts.select(selected.second, slot_count), selected
        )
    return scores


def _score_pairs(first: Layouts, second: Layouts, alignments: Alignments) -> Tensor:
    # Both images are cropped to the region that they share, as a shift or a zoom crops the boxes.
    region = _transform_boxes(torch.tensor([[[0.0, 0.0, 1.0, 1.0]]]), alignments).clamp(0, 1)
    first_boxes, first_visible = _crop_boxes(first.boxes, region)
    second_boxes, second_visible = _crop_boxes(_transform_boxes(second.boxes, alignments), region)
    first_labels = first.labels.masked_fill(first_visible < 0.1, -1)
    is_comparable = (first_labels[:, :, None] == second.labels[:, None]) & (first_labels >= 0)[:, :, None]
    offsets = _compute_offsets(first_boxes, second_boxes).masked_fill(~is_comparable, torch.inf)
    offset, partner = offsets.min(2)
    is_mutual = offsets.min(1).indices.gather(1, partner) == torch.arange(partner.shape[1])
    is_matched = is_mutual & (offset < _MATCH_TOLERANCE)
    is_second_matched = torch.zeros_like(partner).scatter_add_(1, partner, is_matched.long()) > 0
    is_matched_annotation = is_matched & first.is_annotation
    match_count = is_matched_annotation.sum(1)
    miss_count = (first.is_annotation & ~is_matched & (first_visible > 0.5)).sum(1)
    miss_count += (second.is_annotation & ~is_second_matched & (second_visible > 0.5)).sum(1)

    is_aligned = alignments.parameter_count > 0
    rarity = torch.minimum(first.rarity, second.rarity.gather(1, partner)) * is_matched
    rarity = torch.where(is_aligned[:, None], rarity.clamp(max=_MAX_ALIGNED_RARITY), rarity)
    # The box that an alignment was estimated from matches by construction.
    position_score = rarity.sum(1) - rarity.amax(1) * alignments.parameter_count / 4

    # If all annotations match, each edge also counts by how closely it does, unless it lies on the image border.
    resolution = _RESOLUTION_PIXELS / (compute_sizes(first_boxes) * first.image_sizes[:, None]).prod(2).sqrt()
    precision = (_MATCH_TOLERANCE / (offset + resolution)).clamp(min=1).log() * is_matched_annotation
    is_copy = (
        (match_count >= 3)
        & (first.annotation_counts == second.annotation_counts)
        & ((is_matched & (offset < _COPY_TOLERANCE)) | ~first.is_annotation).all(1)
    )
    precision *= is_copy[:, None] | ~(first.is_common | second.is_common.gather(1, partner))
    edge_counts = ((first_boxes - region).abs() > 0.01).sum(2)
    precision_score = (precision * edge_counts).sum(1) - precision.amax(1) * alignments.parameter_count
    precision_score = precision_score.clamp(min=0) * (miss_count == 0)

    scores = _POSITION_WEIGHT * position_score + _PRECISION_WEIGHT * precision_score
    region_size = compute_sizes(region)[:, 0]
    has_overlap = (torch.minimum(region_size, region_size / alignments.scale.abs()) > 0.45).all(1)
    return (scores - _UNMATCHED_PENALTY * miss_count) * (has_overlap & (miss_count <= 2 * match_count))


def _transform_boxes(boxes: Tensor, alignments: Alignments) -> Tensor:
    scale = alignments.scale[:, None]
    offset = alignments.offset[:, None]
    corners = (boxes[..., :2] * scale + offset, boxes[..., 2:] * scale + offset)
    return torch.cat([torch.minimum(*corners), torch.maximum(*corners)], 2)


def _crop_boxes(boxes: Tensor, region: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (P, S, 4) boxes clipped to the (P, 1, 4) region, and the fraction of each one's area that remains."""
    cropped = boxes.clamp(region[..., :2].repeat(1, 1, 2), region[..., 2:].repeat(1, 1, 2))
    return cropped, (compute_sizes(cropped) / compute_sizes(boxes)).prod(2)


def _compute_offsets(first: Tensor, second: Tensor) -> Tensor:
    """Return (P, S, S') the largest edge offset between each two boxes, relative to the size of the first."""
    return torch.cdist(first, second, p=torch.inf) / compute_sizes(first).prod(2).sqrt()[..., None]


def _pad_top_rows(table: GroundTruth | Detections, priority: Tensor, slot_count: int) -> tuple[Tensor, Tensor]:
    """Return the boxes (I, slot_count, 4) and labels (I, slot_count) of each image's highest-`priority` rows."""
    order = priority.argsort(descending=True, stable=True)
    order = sort_rows(order, table.image_index)
    image_index, slot = expand_segments(table.count_per_image())
    is_kept = slot < slot_count
    rows = order[is_kept]
    index = (image_index[is_kept], slot[is_kept])
    boxes = torch.zeros(len(table.images), slot_count, 4)
    boxes[index] = (table.boxes[rows].float() / table.image_sizes.clamp(min=1)[index[0]].repeat(1, 2)).clamp(0, 1)
    return boxes, torch.full(boxes.shape[:2], -1).index_put_(index, table.labels[rows])


def _estimate_frequency(boxes: Tensor, labels: Tensor, image_count: int) -> Tensor:
    """Return (B,) the boxes per image, at most 1, that have the same label and about the same position and size."""
    counts = torch.ones_like(labels)
    log_sizes = compute_sizes(boxes).log2()
    # Staggered grids, since a cell boundary may divide a cluster.
    for phase in (0.1, 0.43, 0.77):
        size_cells = (log_sizes + phase).floor()
        cell_width = 0.5 * (size_cells.mean(1, keepdim=True) + 0.5 - phase).exp2()
        cells = torch.cat([size_cells, (compute_centers(boxes) - 0.5) / cell_width + phase], 1)
        counts = torch.maximum(counts, _count_equal_keys(hash_cells(cells, labels)))
    return (counts / image_count).clamp(max=1)


def _count_equal_keys(keys: Tensor) -> Tensor:
    _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
    return counts[inverse]
