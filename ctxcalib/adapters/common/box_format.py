"""Rejecting the box formats that a context model cannot read."""

from typing import Any

from ctxcalib.errors import InputError

ROTATED_BOXES_ERROR = (
    "the detector predicts rotated boxes, and ctxcalib supports only axis-aligned ones; "
    "use a detector with (x1, y1, x2, y2) boxes, or run this one without ctxcalib"
)
# A rotated box is (cx, cy, width, height, angle), or its four corners.
_ROTATED_BOX_LENGTHS = (5, 8)


def reject_rotated_boxes(boxes: Any) -> None:
    """Raise an `InputError` if the rows of `boxes` are rotated boxes."""
    if boxes.shape[-1] in _ROTATED_BOX_LENGTHS:
        raise InputError(ROTATED_BOXES_ERROR)
