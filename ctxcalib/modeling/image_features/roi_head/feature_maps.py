"""Loading batches of images or of their cached feature maps, ahead of their use. Shapes: B images, (h, w, P) a map."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.io.atomic_write import write_bytes
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features.base import hash_key
from ctxcalib.runtime.devices import pin_for_device, start_device_copy, start_host_copy
from ctxcalib.runtime.fingerprint import compute_tensor_digest
from ctxcalib.runtime.prefetch import prefetch, run_in_background


def read_resized_image(reader: ImageReader, index: int, size: Sequence[int]) -> Tensor:
    """Return the image as (3, *size) uint8 on the CPU, whatever its aspect ratio."""
    pixels = reader.read(index).to("cpu", torch.uint8)[None].contiguous(memory_format=torch.channels_last)
    return F.interpolate(pixels, tuple(size), mode="bilinear", antialias=True)[0]


def _write_map(path: Path, wait_for_copy: Callable[[], dict[str, Tensor]]) -> None:
    write_bytes(path, [safetensors.torch.save(wait_for_copy())])


class FeatureMapLoader:
    """Gives a reader's images as feature maps, from a cache directory where it has them.

    Attributes:
        paths: the cache file of each index that was requested.
    """

    def __init__(
        self,
        reader: ImageReader,
        size: Sequence[int],
        extract: Callable[[Tensor], Tensor],
        device: torch.device,
        cache: tuple[Path, str] | None,
    ) -> None:
        """Args:
        reader: reads the images.
        size: the backbone's input (height, width).
        extract: maps (B, 3, *size) uint8 images to (B, h, w, P) feature maps.
        device: where `extract` runs.
        cache: a directory, and a key that identifies `extract` and `size`.
        """
        self.paths: dict[int, Path] = {}
        self._reader = reader
        self._size = size
        self._extract = extract
        self._device = device
        self._cache = cache

    def iterate(self, batches: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """Yield the (B, h, w, P) float16 maps of each batch of image indices, on the device."""
        loaded_batches = prefetch(lambda index: pin_for_device(self._load(index), self._device), batches)
        with run_in_background() as submit:
            for batch, loaded in zip(batches, loaded_batches, strict=True):
                items = [start_device_copy(item, self._device) for item in loaded]
                missing = [position for position, item in enumerate(items) if item.dtype == torch.uint8]
                maps = self._extract(torch.stack([items[position] for position in missing])) if missing else ()
                for position, feature_map in zip(missing, maps, strict=True):
                    items[position] = feature_map
                    if self._cache:
                        wait_for_copy = start_host_copy({"map": feature_map}, self._device)
                        submit(partial(_write_map, self.paths[batch[position]], wait_for_copy))
                yield torch.stack(items)

    def get_path(self, index: int) -> Path:
        """Return the image's cache file, which need not exist."""
        assert self._cache is not None
        if index not in self.paths:
            directory, key = self._cache
            image_key = self._reader.get_cache_key(index) or compute_tensor_digest(self._reader.read(index))
            self.paths[index] = directory / f"{hash_key(key, image_key)}.safetensors"
        return self.paths[index]

    def _load(self, index: int) -> Tensor:
        """Return the cached float16 map, or else the uint8 image."""
        if self._cache:
            with suppress(FileNotFoundError, safetensors.SafetensorError):
                return safetensors.torch.load_file(self.get_path(index))["map"]
        return read_resized_image(self._reader, index, self._size)
