import torch

from ctxcalib import Categories, Detections
from ctxcalib.report.pairing import pair_rows
from ctxcalib.structures.segments import invert_permutation
from tests.synthetic import create_random_detections


def create_detections(offsets, scores, labels):
    boxes = [[x, 0, x + 100, 100] for x in offsets]
    return Detections.from_image(boxes, scores, labels, width=999, height=100, categories=Categories.from_names("ab"))


def test_sorted_rows_are_paired_by_content():
    before = create_random_detections([30, 0, 20])
    before = before[before.argsort_by_score()]
    after = before.replace(scores=1 - before.scores, boxes=before.boxes + 0.1)
    order = after.argsort_by_score()
    assert torch.equal(pair_rows(before, after[order]), invert_permutation(order))


def test_duplicates_that_swap_rank_are_paired_by_content():
    before = create_detections([0, 10], [0.9, 0.8], [0, 0])
    assert pair_rows(before, create_detections([9, 1], [0.9, 0.2], [0, 0])).tolist() == [1, 0]


def test_scores_distinguish_moved_boxes_but_not_unmoved_ones():
    before = create_detections([0, 10], [0.9, 0.1], [0, 0])
    assert pair_rows(before, create_detections([6, 14], [0.9, 0.1], [0, 0])).tolist() == [0, 1]
    assert pair_rows(before, create_detections([10, 0], [0.9, 0.1], [0, 0])).tolist() == [1, 0]


def test_preserved_order_is_used_where_boxes_cross():
    before = create_detections([0, 10, 500], [0.9, 0.8, 0.7], [0, 0, 0])
    assert pair_rows(before, create_detections([6, 4, 500], [0.9, 0.2, 0.7], [0, 0, 0])).tolist() == [0, 1, 2]


def test_same_class_is_preferred_and_dropped_rows_are_unpaired():
    before = create_detections([0, 5, 20, 500], [0.9, 0.8, 0.7, 0.6], [0, 1, 1, 0])
    assert pair_rows(before, create_detections([500, 0], [0.9, 0.8], [1, 1])).tolist() == [-1, 1, -1, 0]
    assert pair_rows(before, before[:0]).tolist() == [-1] * 4
