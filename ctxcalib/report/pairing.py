"""Which row of the last results each row of the first became. Shapes: D detections of the first results."""

import torch
from torch import Tensor

from ctxcalib.structures import Detections
from ctxcalib.structures.box_ops import compute_iou
from ctxcalib.structures.matching import Overlaps, compute_image_class_keys, concat_overlaps, iterate_overlaps
from ctxcalib.structures.segments import invert_permutation, scatter_argmax

_MIN_SAME_CLASS_IOU = 0.3
_MIN_OTHER_CLASS_IOU = 0.5
_MIN_OVERLAPPING_FRACTION = 0.99
# A weak box can be moved onto the former position of a strong duplicate, and then only the scores distinguish them.
_SCORE_WEIGHT = 0.25
_UNMOVED_IOU = 0.999
_PADDING = (-0.5, -0.5, 0.5, 0.5)


def pair_rows(before: Detections, after: Detections) -> Tensor:
    """Return (D,) each detection's row in `after`, or -1. Both sides must have the same images and categories."""
    if _is_order_preserved(before, after):
        return torch.arange(len(before))
    after_rows = torch.full_like(before.labels, -1)
    for same_class, min_iou in ((True, _MIN_SAME_CLASS_IOU), (False, _MIN_OTHER_CLASS_IOU)):
        left_rows = (after_rows < 0).nonzero()[:, 0]
        right_rows = torch.ones(len(after), dtype=torch.bool).index_fill(0, after_rows[after_rows >= 0], False)
        right_rows = right_rows.nonzero()[:, 0]
        pairs = find_similar_boxes(before[left_rows], after[right_rows], min_iou, same_class)
        left = left_rows[pairs.left]
        right = right_rows[pairs.right]
        score_distance = (before.scores[left] - after.scores[right]).abs()
        similarity = pairs.iou + (pairs.iou > _UNMOVED_IOU) - _SCORE_WEIGHT * score_distance
        selected = _select_greedily(left, right, similarity)
        after_rows[left[selected]] = right[selected]
    return after_rows


def find_similar_boxes(left: Detections, right: Detections, min_iou: float, same_class: bool) -> Overlaps:
    """Return the pairs above `min_iou`. The boxes are padded, so that one without area overlaps its copy."""
    chunks = iterate_overlaps(left.replace(boxes=_pad_boxes(left)), right.replace(boxes=_pad_boxes(right)), same_class)
    return concat_overlaps(chunk.filter_pairs(chunk.iou > min_iou) for chunk in chunks)


def _pad_boxes(detections: Detections) -> Tensor:
    return detections.boxes.double() + torch.tensor(_PADDING)


def _is_order_preserved(before: Detections, after: Detections) -> bool:
    if not torch.equal(before.image_index, after.image_index):
        return False
    if torch.equal(before.boxes, after.boxes) and torch.equal(before.labels, after.labels):
        return True
    # Sorting by the new scores can swap duplicates, which the overlap test below would not detect.
    keys, order = compute_image_class_keys(after).sort(stable=True)
    score_steps = after.scores[order].diff()[keys.diff() == 0]
    if (score_steps <= 0).all() or (score_steps >= 0).all():
        return False
    overlaps = compute_iou(_pad_boxes(before), _pad_boxes(after)) > _MIN_SAME_CLASS_IOU
    return bool(overlaps.double().mean() >= _MIN_OVERLAPPING_FRACTION)


def _select_greedily(left: Tensor, right: Tensor, similarity: Tensor) -> Tensor:
    """Return the (P,) mask of a one-to-one matching of the P pairs (`left`, `right`), by descending `similarity`."""
    ranks = invert_permutation(similarity.argsort(stable=True)) + 1
    is_selected = torch.zeros_like(left, dtype=torch.bool)
    candidates = torch.arange(len(left))
    while len(candidates):
        sides = left[candidates], right[candidates]
        left_best, right_best = (scatter_argmax(ranks[candidates], side, int(side.max()) + 1)[side] for side in sides)
        is_mutual_best = (left_best == torch.arange(len(candidates))) & (left_best == right_best)
        is_selected[candidates[is_mutual_best]] = True
        candidates = candidates[~is_mutual_best[left_best] & ~is_mutual_best[right_best]]
    return is_selected
