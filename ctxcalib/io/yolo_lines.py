"""The lines of YOLO's label and prediction files: a class index, then a box or a polygon in fractions of the image.

Shapes: N lines.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctxcalib.io.ids import IdColumn, normalize_id
from ctxcalib.io.text_rows import TextRows
from ctxcalib.structures.segments import compute_offsets, expand_segments

LINE_FORMAT = "`class x_center y_center width height`, or `class x1 y1 x2 y2 x3 y3 ...` for a polygon"
# Unclipped boxes pass the edge by far less.
_MAX_COORDINATE = 2.5


def parse_class_indices(rows: TextRows) -> Tensor:
    """Return (N,) the integer that starts each line."""
    column = IdColumn().add(rows.keys)
    ids = map(normalize_id, column.get_keys())
    indices = column.expand([id_ if isinstance(id_, int) and id_ < 2**31 else _parse_index(id_) for id_ in ids])
    rows.require(indices >= 0, f"it does not start with a class index; expected {LINE_FORMAT}")
    return indices


def _parse_index(field: object) -> int:
    """numpy's `savetxt` writes 1 as 1.000000e+00."""
    try:
        value = float(str(field))
    except ValueError:
        return -1
    return int(value) if value.is_integer() and 0 <= value < 2**31 else -1


def parse_boxes(rows: TextRows, lengths: Tensor, keypoint_length: int) -> tuple[Tensor, Tensor]:
    """Read each line's box, or the bounds of its polygon.

    Args:
        rows: N lines.
        lengths: (N,) the number of coordinates on each.
        keypoint_length: how many of them are keypoints, which follow a box.

    Returns:
        (N, 4) normalized corners, and (N,) whether each line is a polygon.
    """
    is_polygon = (lengths != 4) & (lengths != 4 + keypoint_length)
    rows.require(
        ~is_polygon | ((lengths >= 6) & (lengths % 2 == 0)),
        f"it has the wrong number of values; expected {LINE_FORMAT}. Keypoints need `kpt_shape` in data.yaml",
    )
    center, size = torch.stack([rows.get_column(index) for index in range(4)], 1).split(2, 1)
    row_index, value_index = expand_segments(lengths * is_polygon)
    values = rows.values[compute_offsets(rows.lengths)[row_index] + value_index]
    corners = [
        corner.flatten().scatter_reduce(0, 2 * row_index + value_index % 2, values, reduction, include_self=False)
        for corner, reduction in ((center - size / 2, "amin"), (center + size / 2, "amax"))
    ]
    boxes = torch.cat([corner.reshape(-1, 2) for corner in corners], 1)
    is_in_pixels = (boxes.abs() > _MAX_COORDINATE).any(1) & boxes.isfinite().all(1)
    rows.require(~is_in_pixels, "its coordinates are not fractions of the image's size; divide them by it")
    return boxes, is_polygon


def format_box(corners: Sequence[float]) -> list[str]:
    """Return the four fields of a box with normalized `corners`."""
    x1, y1, x2, y2 = corners
    return [f"{value:.6f}" for value in ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)]
