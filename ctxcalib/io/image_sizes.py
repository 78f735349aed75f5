"""The sizes of images that their data set does not list. Such an `Image` has NaN as its width and height."""

import math
from typing import TypeVar

import torch

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.structures import BoxTable
from ctxcalib.structures.segments import scatter_max

Table = TypeVar("Table", bound=BoxTable)


def _find_unknown_sizes(table: BoxTable) -> list[int]:
    return [index for index, image in enumerate(table.images) if math.isnan(image.width)]


def complete_image_sizes(table: Table, source: ImageSource | None) -> Table:
    """Return `table` with the unknown sizes read from `source`, as far as it has those images."""
    if source is None or not (indices := _find_unknown_sizes(table)):
        return table
    reader = ImageReader(table.images, source)
    images = list(table.images)
    for index in indices:
        if size := reader.read_size(index):
            images[index] = images[index]._replace(width=size[0], height=size[1])
    return table.replace(images=images)


def require_image_sizes(table: BoxTable) -> None:
    """Raise an `InputError` that names the images without a size."""
    if images := [table.images[index] for index in _find_unknown_sizes(table)]:
        names = format_examples(image.file_name or image.id for image in images)
        raise InputError(
            f"{len(images)} images have no width and height ({names}); add them, or give the directory that holds "
            "those images with --images"
        )


def estimate_image_sizes(table: Table) -> Table:
    """Return `table` with each unknown size replaced by its boxes' extent, or by the largest extent if it has none."""
    if not (indices := _find_unknown_sizes(table)):
        return table
    ends = table.boxes[:, 2:].nan_to_num(0, 0, 0)
    extents = torch.stack([scatter_max(end, table.image_index, len(table.images)) for end in ends.unbind(1)], 1)
    sizes = torch.where(extents > 0, extents, extents.amax(0)).clamp(min=1).tolist()
    images = list(table.images)
    for index in indices:
        images[index] = images[index]._replace(width=sizes[index][0], height=sizes[index][1])
    return table.replace(images=images)
