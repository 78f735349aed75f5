"""Box operations. Boxes are (..., 4) as (x1, y1, x2, y2) and broadcast. An empty box overlaps nothing."""

import torch
from torch import Tensor

_EPSILON = 1e-12


def xywh_to_xyxy(boxes: Tensor) -> Tensor:
    """Convert (..., 4) `boxes` from (x, y, width, height) to corners."""
    return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], -1)


def xyxy_to_xywh(boxes: Tensor) -> Tensor:
    """Convert (..., 4) `boxes` from corners to (x, y, width, height)."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], -1)


def compute_box_size(boxes: Tensor) -> Tensor:
    """Return the (..., 2) width and height of `boxes`, clamped at 0."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def compute_center(boxes: Tensor) -> Tensor:
    """Return the (..., 2) centers of `boxes`."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_area(boxes: Tensor) -> Tensor:
    """Return the (...) areas of `boxes`."""
    sizes = compute_box_size(boxes)
    return sizes[..., 0] * sizes[..., 1]


def enclose_rotated(boxes: Tensor, degrees: Tensor) -> Tensor:
    """Return the axis-aligned bounds of (D, 4) `boxes` after rotating each about its centre by (D,) `degrees`."""
    radians = degrees.deg2rad()[:, None]
    half_size = (
        compute_box_size(boxes) * radians.cos().abs() + compute_box_size(boxes).flip(1) * radians.sin().abs()
    ) / 2
    return torch.cat([compute_center(boxes) - half_size, compute_center(boxes) + half_size], 1)


def safe_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return `numerator / denominator` for a non-negative denominator, with 0 / 0 = 0."""
    return numerator / denominator.clamp(min=_EPSILON)


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return the (...) intersection areas of the boxes `a` and `b`."""
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def compute_overlaps(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (...) intersection over the union, over the area of `a`, and over the area of `b`."""
    intersection = compute_intersection(a, b)
    area_a = compute_area(a)
    area_b = compute_area(b)
    return (
        safe_divide(intersection, area_a + area_b - intersection),
        safe_divide(intersection, area_a),
        safe_divide(intersection, area_b),
    )


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the (...) intersection over union of the boxes `a` and `b`."""
    intersection = compute_intersection(a, b)
    return safe_divide(intersection, compute_area(a) + compute_area(b) - intersection)


def normalize_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Return float32 `boxes` as fractions of their images' (..., 2) `sizes`, clipped to [0, 1]."""
    return (boxes.float() / torch.cat([sizes, sizes], -1)).clamp(0, 1)
