"""Reading the pixels of the images that boxes refer to. Pixels are (3, H, W) RGB tensors from 0 to 255."""

import copy
import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeGuard, cast

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.image_paths import ImagePathResolver
from ctxcalib.structures import BoxTable, Image

# A directory that the file names are relative to, or one (H, W, 3) RGB array or PIL image for each image.
# The empty string stands for a framework's own data set, whose file names are complete paths and are trusted.
ImageSource = PathLike | Sequence[Any]

_EXIF_ORIENTATION = 0x0112
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def is_directory_source(source: ImageSource | None) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike)


class ImageReader:
    """Reads images by their index. A file may have any scale, since boxes are taken relative to the image.

    Attributes:
        source_indices: for each image, its index in the list that the reader was first built with.
    """

    def __init__(self, images: Sequence[Image], source: ImageSource) -> None:
        self.source_indices: Sequence[int] = range(len(images))
        self._images = images
        self._arrays: list[Any] | None = None
        self._resolver: ImagePathResolver | None = None
        if not is_directory_source(source):
            self._arrays = list(cast(Sequence, source))
            if len(self._arrays) != len(images):
                raise InputError(f"got {len(self._arrays)} arrays for {len(images)} images; give one for each")
        elif source != "":
            self._resolver = ImagePathResolver(source, (image.file_name for image in images))

    def __len__(self) -> int:
        return len(self.source_indices)

    def select(self, indices: Iterable[int]) -> "ImageReader":
        """Return a reader of the images at `indices`, which may repeat."""
        reader = copy.copy(self)
        reader.source_indices = [self.source_indices[index] for index in indices]
        return reader

    def find_path(self, index: int) -> Path | None:
        """Return the image's file, or None if it is in memory or is not found."""
        with suppress(InputError):
            return self._resolve_path(index)
        return None

    def get_cache_key(self, index: int) -> tuple | None:
        """Return a value that changes when the image's file does, or None for an image in memory."""
        if (path := self._resolve_path(index)) is None:
            return None
        image = self._get_image(index)
        return path.resolve(), path.stat().st_size, path.stat().st_mtime_ns, float(image.width / image.height)

    def compute_file_hashes(self) -> set[str]:
        """Return a short hash of the base name and byte count of each image that is a file."""
        paths = filter(None, map(self.find_path, range(len(self))))
        keys = (f"{path.name}|{path.stat().st_size}" for path in paths if path.is_file())
        return {hashlib.blake2b(key.encode(errors="replace"), digest_size=5).hexdigest() for key in keys}

    def check(self, boxes: BoxTable) -> None:
        """Read the header of each file that has one of `boxes`, so that a bad one is reported before the long work."""
        for index in boxes.image_index.unique().tolist():
            if path := self._resolve_path(index):
                with _open_image(path) as file:
                    _uses_exif_orientation(file, self._get_image(index), path)

    def read(self, index: int) -> Tensor:
        """Return the image's (3, H, W) pixels."""
        image = self._get_image(index)
        if path := self._resolve_path(index):
            with _open_image(path) as file:
                upright: Any = PIL.ImageOps.exif_transpose(file) if _uses_exif_orientation(file, image, path) else file
                return torch.from_numpy(_convert_to_rgb(upright)).permute(2, 0, 1)
        array = cast(list, self._arrays)[self.source_indices[index]]
        pixels = array if torch.is_tensor(array) else torch.from_numpy(_convert_to_rgb(array))
        if pixels.ndim != 3 or pixels.shape[2] != 3:
            raise InputError(f"the array of image {image.id!r} has shape {tuple(pixels.shape)}; give (H, W, 3) RGB")
        return pixels.permute(2, 0, 1)

    def read_size(self, index: int) -> tuple[int, int] | None:
        """Return the image's (width, height), or None if its file is missing or unreadable."""
        if self._arrays is not None:
            _, height, width = self.read(index).shape
            return width, height
        with suppress(InputError):
            return read_image_size(cast(Path, self._resolve_path(index)))
        return None

    def _get_image(self, index: int) -> Image:
        return self._images[self.source_indices[index]]

    def _resolve_path(self, index: int) -> Path | None:
        if self._arrays is not None:
            return None
        file_name = self._get_image(index).file_name
        return self._resolver.resolve_path(file_name) if self._resolver else Path(file_name.replace("\\", "/"))


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) after EXIF rotation, from the file's header."""
    with _open_image(path) as file:
        return _get_oriented_size(file)


@contextmanager
def _open_image(path: Path) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(path) as file:
            yield file
    except (OSError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}; restore it, or correct --images") from error


def _get_oriented_size(file: PIL.Image.Image) -> tuple[int, int]:
    """Return the (width, height) after EXIF rotation."""
    # A PNG's `getexif` would decode all of its pixels.
    is_transposed = "exif" in file.info or file.format != "PNG"
    is_transposed = is_transposed and file.getexif().get(_EXIF_ORIENTATION) in _TRANSPOSING_ORIENTATIONS
    return (file.height, file.width) if is_transposed else file.size


def _uses_exif_orientation(file: PIL.Image.Image, image: Image, path: Path) -> bool:
    """Return whether boxes follow the EXIF orientation. Both frameworks apply it, but some labelling tools do not."""
    oriented_size = _get_oriented_size(file)
    if not _has_same_aspect_ratio(oriented_size, image) and not _has_same_aspect_ratio(file.size, image):
        raise InputError(
            f"the image {path} is {file.width}x{file.height}, and its boxes are for "
            f"{image.width:g}x{image.height:g}; give the image that they were made on"
        )
    return _has_same_aspect_ratio(oriented_size, image)


def _has_same_aspect_ratio(size: Sequence[int], image: Image) -> bool:
    return math.isclose(size[0] / size[1], image.width / image.height, rel_tol=0.01 + 1 / min(size))


def _convert_to_rgb(source: Any) -> np.ndarray:
    if not isinstance(source, PIL.Image.Image):
        return np.array(source)
    if source.mode.startswith("I"):
        # Pillow would clip 16-bit gray at 255 where OpenCV scales it.
        source = PIL.Image.fromarray((np.array(source) >> 8).astype(np.uint8))
    return np.array(source.convert("RGB"))
