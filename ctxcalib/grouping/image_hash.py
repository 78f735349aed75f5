"""Perceptual hashes, by which copies of an image are recognised. `ctxcalib.grouping.hash_matching` compares them."""

from contextlib import suppress
from itertools import product

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.runtime.devices import to_numpy
from ctxcalib.runtime.prefetch import prefetch
from ctxcalib.runtime.progress import track_progress

_THUMBNAIL_SIZE = 80
# Square crops of the thumbnail as (left, top, size). The two query views come first.
_VIEWS = [
    (0, 0, 80),
    (8, 8, 64),
    *((left, top, size) for size in (72, 64) for left, top in product(range(0, 81 - size, 4), repeat=2)),
]
# In gray levels of 0 to 255.
_MIN_CONTRAST = 1e-3
_MAX_PADDING_RANGE = 8
_BATCH_SIZE = 8


def compute_image_hashes(reader: ImageReader) -> Tensor:
    """Compute a DCT hash of each image and of several crops, so that shifted and zoomed copies match too.

    Args:
        reader: reads I images.

    Returns:
        (I, V) 64-bit hashes, on the CPU. They are 0, which matches nothing, for an image that cannot be read: only
        images with detections have to exist, and `ImageReader.check` reports those.
    """
    views = list(dict.fromkeys(_VIEWS))
    column_bases = np.stack([_build_dct_basis(left, size).T for left, _, size in views])
    row_bases = np.stack([_build_dct_basis(top, size) for _, top, size in views])
    hashes = np.zeros((len(reader), len(views)), dtype=np.int64)

    def hash_image(index: int) -> None:
        # NumPy, since torch would start all of its threads for each of these small operations.
        with suppress(InputError):
            thumbnail = _build_thumbnail(to_numpy(reader.read(index)))
            coefficients = (row_bases @ thumbnail @ column_bases).reshape(len(views), -1)
            has_contrast = np.median(np.abs(coefficients[:, 1:]), 1) > _MIN_CONTRAST
            bits = (coefficients > 0) & has_contrast[:, None]
            hashes[index] = np.packbits(bits, axis=1, bitorder="little").view("<i8")[:, 0]

    batches = [range(len(reader))[start : start + _BATCH_SIZE] for start in range(0, len(reader), _BATCH_SIZE)]
    for _ in track_progress(prefetch(hash_image, batches), "hashing images", len(batches)):
        pass
    return torch.from_numpy(hashes)


def _build_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """A square gray thumbnail of (3, H, W) `pixels` without their padding, which would dominate the hash."""
    stride = max(min(pixels.shape[1:]) // (4 * _THUMBNAIL_SIZE), 1)
    gray = np.ascontiguousarray(pixels[:, ::stride, ::stride]).mean(0, dtype=np.float32)
    for _ in range(2):
        (content_rows,) = (np.ptp(gray, 1) > _MAX_PADDING_RANGE).nonzero()
        gray = (gray[content_rows[0] : content_rows[-1] + 1] if len(content_rows) else gray).T
    return np.asarray(PIL.Image.fromarray(gray).resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), PIL.Image.Resampling.BOX))


def _build_dct_basis(start: int, size: int) -> np.ndarray:
    """(8, _THUMBNAIL_SIZE) the lowest DCT frequencies of the `size` pixels from `start`, and zero elsewhere."""
    angles = np.outer(np.arange(8), np.arange(size) + 0.5) * np.pi / size
    return np.pad(np.cos(angles) / size, [(0, 0), (start, _THUMBNAIL_SIZE - start - size)]).astype(np.float32)
