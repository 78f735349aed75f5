"""Matching detections to annotations. Both sides must have the same images and categories.

Shapes: D detections, P pairs, T IoU thresholds, K classes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctxcalib.structures import BoxTable
from ctxcalib.structures.box_ops import compute_overlaps
from ctxcalib.structures.box_table import Detections, GroundTruth
from ctxcalib.structures.categories import Id
from ctxcalib.structures.segments import invert_permutation, iterate_equal_key_pairs, scatter_argmax, scatter_max

IOU_THRESHOLDS = torch.from_numpy(np.linspace(0.5, 0.95, 10))


class Overlaps(NamedTuple):
    """P pairs of rows whose boxes intersect, with the intersection over the union and over each box's area."""

    left: Tensor
    right: Tensor
    iou: Tensor
    of_left: Tensor
    of_right: Tensor

    def filter_pairs(self, mask: Tensor) -> "Overlaps":
        """Return the pairs where the (P,) `mask` is true."""
        rows = mask.nonzero()[:, 0]
        return Overlaps(*(column.index_select(0, rows) for column in self))


def find_overlaps(left: BoxTable, right: BoxTable, same_class: bool = False) -> Overlaps:
    """Find the intersecting boxes within each image.

    Args:
        left, right: tables with the same images.
        same_class: whether to pair only boxes with equal labels.

    Returns:
        All P pairs.
    """
    return concat_overlaps(iterate_overlaps(left, right, same_class))


def iterate_overlaps(left: BoxTable, right: BoxTable, same_class: bool = False) -> Iterator[Overlaps]:
    """Like `find_overlaps`, in bounded memory.

    Args:
        left, right: tables with the same images.
        same_class: whether to pair only boxes with equal labels.

    Returns:
        The pairs in chunks, of which there is at least one.
    """
    left_keys, right_keys = (
        compute_image_class_keys(side) if same_class else side.image_index for side in (left, right)
    )
    yield Overlaps(left.labels[:0], right.labels[:0], *compute_overlaps(left.boxes[:0], right.boxes[:0]))
    for a, b in iterate_equal_key_pairs(left_keys, right_keys):
        first = left.boxes.index_select(0, a)
        second = right.boxes.index_select(0, b)
        intersects = (first[:, 0] < second[:, 2]) & (second[:, 0] < first[:, 2])
        intersects = (intersects & (first[:, 1] < second[:, 3]) & (second[:, 1] < first[:, 3])).nonzero()[:, 0]
        yield Overlaps(
            a[intersects],
            b[intersects],
            *compute_overlaps(first.index_select(0, intersects), second.index_select(0, intersects)),
        )


def concat_overlaps(chunks: Iterable[Overlaps]) -> Overlaps:
    """Concatenate one or more `chunks` of pairs."""
    return Overlaps(*map(torch.cat, zip(*chunks, strict=True)))


def compute_best_iou(ground_truth: GroundTruth, detections: Detections) -> Tensor:
    """Return (D,) each detection's highest IoU with a non-crowd annotation of its class."""
    pairs = find_overlaps(detections, ground_truth[~ground_truth.crowd], same_class=True)
    return scatter_max(pairs.iou, pairs.left, len(detections))


def compute_image_class_keys(boxes: BoxTable) -> Tensor:
    """Return (D,) `image_index * K + label`, which identifies each box's (image, class)."""
    return boxes.image_index * len(boxes.categories) + boxes.labels


def get_federated_keys(ground_truth: GroundTruth, labels_by_image: Mapping[Id, Sequence[int]]) -> Tensor:
    """Convert LVIS class lists to the keys of `compute_image_class_keys`.

    Args:
        ground_truth: the annotations, whose current images and categories define the keys.
        labels_by_image: one of the mappings in `ground_truth.federated`.

    Returns:
        (N,) one key for each listed (image, class).
    """
    assert ground_truth.federated is not None
    label_map = ground_truth.federated.categories.map_labels_to(ground_truth.categories)
    class_count = len(ground_truth.categories)
    keys = [
        image_index * class_count + label_map[label]
        for image_index, image in enumerate(ground_truth.images)
        for label in labels_by_image.get(image.id, ())
        if label_map[label] >= 0
    ]
    return torch.tensor(keys, dtype=torch.long, device=ground_truth.device)


def is_exhaustively_annotated(ground_truth: GroundTruth, boxes: BoxTable) -> Tensor:
    """Tell whether a box that matches no annotation is a known false positive, by LVIS's rules.

    Args:
        ground_truth: the annotations.
        boxes: D rows with the images and categories of `ground_truth`.

    Returns:
        (D,) false where the box's class is unverified or not exhaustive in its image. All true for a COCO file.
    """
    federated = ground_truth.federated
    if federated is None:
        return torch.ones_like(boxes.labels, dtype=torch.bool)
    keys = compute_image_class_keys(boxes)
    verified_keys = torch.cat(
        [compute_image_class_keys(ground_truth), get_federated_keys(ground_truth, federated.negative)]
    )
    has_negative_list = keys.new_tensor([image.id in federated.negative for image in ground_truth.images]).bool()
    is_verified = torch.isin(keys, verified_keys) | ~has_negative_list[boxes.image_index]
    return is_verified & ~torch.isin(keys, get_federated_keys(ground_truth, federated.not_exhaustive))


class Matches(NamedTuple):
    """The result of `match_detections`. Each field is (D, T).

    Attributes:
        iou: the IoU with the matched annotation, or 0.
        is_ignored: whether the detection is unmatched and lies in a crowd, or fails `is_exhaustively_annotated`.
    """

    iou: Tensor
    is_ignored: Tensor

    @property
    def is_true_positive(self) -> Tensor:
        return self.iou > 0


def match_detections(
    ground_truth: GroundTruth,
    detections: Detections,
    thresholds: Tensor = IOU_THRESHOLDS,
    pairs: Overlaps | None = None,
) -> Matches:
    """Match as COCO does: by descending score, each detection gets the unmatched annotation with the highest IoU.

    Args:
        ground_truth: the annotations.
        detections: D rows. Each is matched within its class.
        thresholds: (T,) minimum IoUs.
        pairs: replaces the box overlaps, to match masks or keypoints.

    Returns:
        The (D, T) matches.
    """
    pairs = pairs or find_overlaps(detections.replace(boxes=detections.boxes.double()), ground_truth, same_class=True)
    thresholds = thresholds.to(detections.device)
    is_crowd = ground_truth.crowd[pairs.right]
    edges = pairs.filter_pairs((pairs.iou >= thresholds.min()) & ~is_crowd)
    matched_iou = _match_greedily(edges, detections.scores, thresholds, len(ground_truth))
    crowd_overlap = scatter_max(pairs.of_left * is_crowd, pairs.left, len(detections))[:, None]
    is_outside_crowd = (crowd_overlap < thresholds) | (crowd_overlap == 0)
    return Matches(
        matched_iou,
        ~((matched_iou > 0) | (is_outside_crowd & is_exhaustively_annotated(ground_truth, detections)[:, None])),
    )


def _match_greedily(pairs: Overlaps, scores: Tensor, thresholds: Tensor, annotation_count: int) -> Tensor:
    """Return (D, T) the IoU of each detection's match among `pairs`, or 0."""
    rows, pair_rows = pairs.left.unique(return_inverse=True)
    ranks = invert_permutation(scores[rows].argsort(descending=True, stable=True))[pair_rows]
    by_rank = ranks.argsort(stable=True)
    # One bipartite graph covers all thresholds, with separate nodes for each. Its edges are sorted by `left`.
    threshold_index, edge = (pairs.iou[by_rank] >= thresholds[:, None]).nonzero().unbind(1)
    edge = by_rank[edge]
    left = threshold_index * len(rows) + ranks[edge]
    right = threshold_index * annotation_count + pairs.right[edge]
    overlap = pairs.iou[edge]
    slots = pairs.left[edge] * len(thresholds) + threshold_index
    matched_iou = overlap.new_zeros(len(scores) * len(thresholds))
    is_assigned = torch.zeros(annotation_count * len(thresholds), dtype=torch.bool, device=overlap.device)
    while len(left):
        # An edge is final once no higher-scoring detection can still be matched to its annotation.
        first_left = -scatter_max(-left, right, len(is_assigned), -len(matched_iou))
        nodes, node_index = left.unique_consecutive(return_inverse=True)
        best_edges = scatter_argmax(overlap, node_index, len(nodes))
        final_edges = best_edges[nodes == first_left[right[best_edges]]]
        matched_iou[slots[final_edges]] = overlap[final_edges]
        is_assigned[right[final_edges]] = True
        open_edges = ((matched_iou[slots] == 0) & ~is_assigned[right]).nonzero()[:, 0]
        left, right, overlap, slots = (column.index_select(0, open_edges) for column in (left, right, overlap, slots))
    return matched_iou.reshape(len(scores), len(thresholds))


def assign_ground_truth_labels(ground_truth: GroundTruth, detections: Detections) -> Tensor:
    """Label each detection by the annotation of any class that it overlaps most.

    Args:
        ground_truth: the annotations.
        detections: D rows.

    Returns:
        (D,) that annotation's label if the IoU exceeds 0.5, and otherwise K for background.
    """
    objects = ground_truth[~ground_truth.crowd]
    pairs = concat_overlaps(chunk.filter_pairs(chunk.iou > 0.5) for chunk in iterate_overlaps(detections, objects))
    best = scatter_argmax(pairs.iou, pairs.left, len(detections))
    labels = torch.full_like(detections.labels, len(ground_truth.categories))
    labels[best >= 0] = objects.labels[pairs.right[best[best >= 0]]]
    return labels
