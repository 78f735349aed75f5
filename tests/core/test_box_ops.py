import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask

from ctxcalib.structures import box_ops

BOX = st.tuples(st.integers(-50, 50), st.integers(-50, 50), st.integers(0, 60), st.integers(0, 60))
BOXES = st.lists(BOX, min_size=1, max_size=6).map(lambda rows: torch.tensor(rows, dtype=torch.float64))


@given(BOXES, BOXES)
def test_overlaps_equal_pycocotools(left, right):
    iou, of_left, of_right = box_ops.compute_overlaps(box_ops.xywh_to_xyxy(left)[:, None], box_ops.xywh_to_xyxy(right))
    np.testing.assert_allclose(iou, mask.iou(left.numpy(), right.numpy(), [0] * len(right)))
    np.testing.assert_allclose(of_left, mask.iou(left.numpy(), right.numpy(), [1] * len(right)))
    np.testing.assert_allclose(of_right.T, mask.iou(right.numpy(), left.numpy(), [1] * len(left)))


@given(BOXES, st.floats(0.1, 10), st.floats(-99, 99))
def test_iou_is_invariant_to_scale_and_translation(boxes, scale, shift):
    corners = box_ops.xywh_to_xyxy(boxes)
    transformed = corners * scale + shift
    torch.testing.assert_close(
        box_ops.compute_iou(transformed[:, None], transformed), box_ops.compute_iou(corners[:, None], corners)
    )


@given(BOXES)
def test_format_conversions_round_trip_and_normalized_boxes_are_clipped(boxes):
    corners = box_ops.xywh_to_xyxy(boxes)
    normalized = box_ops.normalize_boxes(corners, torch.tensor([40.0, 30]))
    assert torch.equal(box_ops.xyxy_to_xywh(corners), boxes) and 0 <= normalized.min() <= normalized.max() <= 1
    assert (box_ops.compute_area(normalized) * 1200 <= box_ops.compute_area(corners) + 1e-3).all()
