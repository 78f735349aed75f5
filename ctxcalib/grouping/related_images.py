"""Finding related images, such as video frames and augmented copies, from their boxes in near-linear time.

Locality-sensitive hashing of box descriptors proposes a few alignments for each image, and `score_alignments` tests
them. Shapes: I images, B anchor boxes, P image pairs.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ctxcalib.grouping.layouts import (
    Alignments,
    Layouts,
    build_layouts,
    compute_centers,
    compute_sizes,
    hash_cells,
    score_alignments,
)
from ctxcalib.structures.box_table import Detections, GroundTruth
from ctxcalib.structures.segments import expand_segments, sort_rows

# The intended probability that an image is linked to some unrelated image.
_FALSE_LINK_RATE = 0.01
# Images this close in file-name order are always compared, and need a lower score.
_NAME_DISTANCES = (1, 2, 3)
_MIN_NEIGHBOR_SCORE = 7.0
_QUARTER_TURN_PENALTY = 2.0
# Once this fraction of the images is linked, a relation is likely a priori, and the minimum score drops by the prior.
_MOSTLY_RELATED_FRACTION = 0.4
_MOSTLY_RELATED_PRIOR = 2.5
_CELL_WIDTHS = (0.02, 0.06, 0.15, 0.3, 0.5)
_CANDIDATE_BUDGET = 60_000
_HISTOGRAM_BINS = 16


def find_related_pairs(ground_truth: GroundTruth, detections: Detections | None = None) -> Tensor:
    """Find pairs of images whose boxes match under a shift, flip, quarter turn, rescaling or slow motion.

    Args:
        ground_truth: the annotations of I images, in file-name order.
        detections: the detections of the same images, whose false positives also identify a scene.

    Returns:
        (P, 2) image indices, on the CPU: enough pairs to connect each group, not all of its pairs.
    """
    layouts = build_layouts(ground_truth, detections)
    image_count = len(ground_truth.images)
    min_score = math.log(max(image_count, 100) / _FALSE_LINK_RATE)
    pair_chunks = []
    score_chunks = []
    for alignments in _propose_alignments(layouts):
        pair_chunks.append(torch.stack([alignments.first, alignments.second], 1))
        score_chunks.append(score_alignments(layouts, alignments))
    # A quarter turn is a transposition and a flip. Such copies agree once each largest box is in landscape format.
    widths, heights = (compute_sizes(layouts.boxes[:, 0]) * layouts.image_sizes).unbind(1)
    is_transposed = heights > widths
    layouts = layouts.transpose(is_transposed)
    for proposed in _propose_alignments(layouts):
        is_turned = is_transposed[proposed.first] != is_transposed[proposed.second]
        alignments = Alignments._make(column[is_turned] for column in proposed)
        pair_chunks.append(torch.stack([alignments.first, alignments.second], 1))
        score_chunks.append(score_alignments(layouts, alignments) - _QUARTER_TURN_PENALTY)
    pairs = torch.cat(pair_chunks)
    scores = torch.cat(score_chunks)
    if len(pairs[scores > min_score].unique()) > _MOSTLY_RELATED_FRACTION * image_count:
        min_score -= _MOSTLY_RELATED_PRIOR
    is_neighbor = (pairs[:, 0] - pairs[:, 1]).abs() <= max(_NAME_DISTANCES)
    return pairs[(scores > min_score) | (is_neighbor & (scores > _MIN_NEIGHBOR_SCORE))]


def label_components(pairs: Tensor, node_count: int) -> Tensor:
    """Label the connected components of a graph.

    Args:
        pairs: (P, 2) edges.
        node_count: the number of nodes.

    Returns:
        (node_count,) the lowest node index in each node's component.
    """
    roots = torch.arange(node_count)
    while len(pairs := pairs[roots[pairs[:, 0]] != roots[pairs[:, 1]]]):
        roots.scatter_reduce_(0, roots[pairs].amax(1), roots[pairs].amin(1), "amin")
        while not torch.equal(roots, grandparents := roots[roots]):
            roots = grandparents
    return roots


def _propose_alignments(layouts: Layouts) -> Iterator[Alignments]:
    histograms = torch.zeros(len(layouts.labels), _HISTOGRAM_BINS)
    histograms.scatter_add_(1, layouts.labels % _HISTOGRAM_BINS, layouts.is_annotation.float())
    for distance in _NAME_DISTANCES:
        first = torch.arange(len(histograms))[:-distance]
        first = first[_compare_histograms(histograms[first], histograms[first + distance]) < 0.5]
        yield Alignments(first, first + distance, torch.ones(len(first), 2), torch.zeros(len(first), 2), first * 0)

    is_anchor = layouts.is_annotation | ((layouts.labels >= 0) & (layouts.annotation_counts == 0)[:, None])
    # A box on the image border may be cropped differently in each copy, so the others are preferred.
    is_cropped = ((layouts.boxes - 0.5).abs() > 0.495).any(2)
    slots = (is_cropped.byte() + 2 * (~is_anchor).byte()).argsort(dim=1, stable=True)
    slots = slots[:, : _get_candidate_count(len(histograms))]
    image_index, rank = is_anchor.gather(1, slots).nonzero().unbind(1)
    slot = slots[image_index, rank]
    boxes = layouts.boxes[image_index, slot]
    labels = layouts.labels[image_index, slot]
    image_sizes = layouts.image_sizes[image_index]
    centers = compute_centers(boxes)
    sizes = compute_sizes(boxes)

    def align_anchors(first: Tensor, second: Tensor, scale: Tensor, parameter_count: int) -> Alignments:
        offset = centers[first] - centers[second] * scale if parameter_count else (scale < 0).float()
        return Alignments(
            image_index[first], image_index[second], scale, offset, torch.full_like(first, parameter_count)
        )

    def match_anchors(descriptors: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
        return rows[_find_nearest_rows(descriptors[rows], keys[rows], image_index[rows], histograms)]

    # The same position: slow motion, a resized image, or a flip.
    all_rows = torch.arange(len(boxes))
    first, second = match_anchors(torch.cat([4 * (centers - 0.5).abs(), sizes.log()], 1), labels, all_rows)
    flips = _find_flips(centers[first] - 0.5, centers[second] - 0.5)
    yield align_anchors(first, second, flips, 0)
    first, second = (rows[(flips < 0).any(1)] for rows in (first, second))
    yield align_anchors(first, second, torch.ones(len(first), 2), 0)

    # The same size in pixels: a shift or a crop. The same aspect ratio: a zoom. Larger layouts have anchor pairs.
    log_sizes = (sizes * image_sizes).log()
    sparse_rows = all_rows[(is_anchor & ~is_cropped).sum(1)[image_index] <= 4]
    for descriptors, parameter_count in ((log_sizes, 2), (log_sizes.diff(dim=1), 3)):
        first, second = match_anchors(descriptors, labels, sparse_rows)
        zoom = (log_sizes[first] - log_sizes[second]).mean(1, keepdim=True).exp() if parameter_count == 3 else 1
        scale = zoom * image_sizes[second] / image_sizes[first]
        for flip in ((1, 1), (-1, 1)):
            yield align_anchors(first, second, scale * torch.tensor(flip), parameter_count)

    # The same geometry of an anchor relative to the next one: any shift, flip and scale of each axis.
    displacements = (centers.roll(-1, 0) - centers) / sizes
    descriptors = torch.cat([displacements.abs().asinh(), (sizes.roll(-1, 0) / sizes).log()], 1)
    paired_rows = all_rows[:-1][image_index[:-1] == image_index[1:]]
    first, second = match_anchors(descriptors, hash_cells(labels.roll(-1)[:, None], labels), paired_rows)
    flips = _find_flips(displacements[first], displacements[second])
    yield align_anchors(first, second, flips * sizes[first] / sizes[second], 4)
    # Under motion the box sizes vary, so a panning camera is better described by a shift alone.
    yield align_anchors(first, second, torch.ones_like(flips), 2)


def _get_candidate_count(image_count: int) -> int:
    """Return the number of images that each image is compared with per kind of alignment, and of its anchors."""
    return min(max(_CANDIDATE_BUDGET // max(image_count, 1), 2), 16)


def _find_flips(first: Tensor, second: Tensor) -> Tensor:
    """Return (P, 2) -1 for each axis along which the two vectors point in opposite directions, and otherwise 1."""
    return torch.where(first * second < 0, -1.0, 1.0)


def _compare_histograms(first: Tensor, second: Tensor) -> Tensor:
    """Return (P,) the fraction of two images' annotations that have no counterpart of their class."""
    return (first - second).abs().sum(1) / (first + second).sum(1).clamp(min=1)


def _find_nearest_rows(descriptors: Tensor, keys: Tensor, image_index: Tensor, histograms: Tensor) -> Tensor:
    """Return (2, P) rows with equal `keys` and close (B, C) `descriptors`, from a few other images per image."""
    image_count = len(histograms)
    candidate_count = _get_candidate_count(image_count)
    generator = torch.Generator().manual_seed(0)
    pairs = []
    for table, width in enumerate(_CELL_WIDTHS):
        cells = hash_cells(descriptors / width + torch.rand(descriptors.shape[1], generator=generator), keys)
        order = descriptors[:, table % descriptors.shape[1]].argsort(stable=True)
        order = sort_rows(order, cells)
        for distance in range(1, 1 + candidate_count // 2):
            neighbors = torch.stack([order[:-distance], order[distance:]])
            pairs.append(neighbors[:, cells[neighbors[0]] == cells[neighbors[1]]])
    rows = torch.cat(pairs, 1)
    first, second = image_index[rows]
    mismatch = _compare_histograms(histograms[first], histograms[second])
    is_plausible = (first != second) & (mismatch < 0.6)
    rows = rows[:, is_plausible]
    costs = ((descriptors[rows[0]] - descriptors[rows[1]]).norm(dim=1) + 0.002) * (1 + 5 * mismatch[is_plausible])
    rows = rows[:, costs.argsort(stable=True)]
    first, second = image_index[rows]
    rows = rows[:, _rank_within_keys(torch.minimum(first, second) * image_count + torch.maximum(first, second)) == 0]
    ranks = _rank_within_keys(image_index[rows].T.flatten()).view(-1, 2)
    return rows[:, ranks.amin(1) < candidate_count]


def _rank_within_keys(keys: Tensor) -> Tensor:
    """Return (B,) how many earlier rows have the same key."""
    sorted_keys, order = keys.sort(stable=True)
    return torch.empty_like(order).scatter_(
        0, order, expand_segments(sorted_keys.unique_consecutive(return_counts=True)[1])[1]
    )
