"""Checking the values of a table of boxes. Shapes: D rows."""

from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.runtime import limits
from ctxcalib.runtime.devices import to_numpy

_PROBABILITY_NAMES = {"scores": "score", "background": "background probability"}


def check_values(columns: Mapping[str, Tensor], image_count: int, class_count: int) -> None:
    """Raise an `InputError` for an invalid row of `columns`, and for sizes above `ctxcalib.runtime.limits`."""
    limits.require_at_most(class_count, limits.MAX_CLASSES, "classes", "process a subset of the classes")
    for message, is_valid in _list_conditions(columns, image_count, class_count):
        if np.count_nonzero(is_valid) < is_valid.size:
            (rows,) = (~is_valid).reshape(len(is_valid), -1).any(1).nonzero()
            values = ", ".join(f"{name}={column[int(rows[0])].tolist()}" for name, column in columns.items())
            raise InputError(f"{message} ({len(rows)} rows; the first is row {rows[0]}: {values})")
    if len(columns["boxes"]) > limits.MAX_BOXES_PER_IMAGE:
        box_count = int(columns["image_index"].bincount().max())
        remedy = "keep the highest scores, or tile the image"
        limits.require_at_most(box_count, limits.MAX_BOXES_PER_IMAGE, "boxes in one image", remedy)


def _list_conditions(
    columns: Mapping[str, Tensor], image_count: int, class_count: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each error message with the (D, ...) mask of the values that it does not apply to."""
    boxes, labels, image_index = (to_numpy(columns[name]) for name in ("boxes", "labels", "image_index"))
    yield "a box is NaN or infinite; remove it", np.isfinite(boxes)
    message = f"a label is outside the {class_count} classes; use the detector's class list"
    yield message, (labels >= 0) & (labels < class_count)
    message = f"an image index is outside the {image_count} images; list every image"
    yield message, (image_index >= 0) & (image_index < image_count)
    for name, description in _PROBABILITY_NAMES.items():
        if name in columns:
            values = to_numpy(columns[name])
            message = f"a {description} is not between 0 and 1; give probabilities, not logits or percentages"
            yield message, (values >= 0) & (values <= 1)
