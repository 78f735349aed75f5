"""The interface of an embedder. Shapes: D detections, I images, E embedding channels."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features.backbone import Backbone
from ctxcalib.modeling.metadata import BackboneInfo
from ctxcalib.runtime.progress import track_progress
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Detections, GroundTruth, box_ops

# A head's training draws about this many distinct images.
MAX_TRAIN_IMAGES = 10_000
# Each cross-fitted head costs as much as a single one.
CROSS_FIT_FOLD_COUNT = 3
_HALF_MAX = 6e4


class AnnotatedImages(NamedTuple):
    """The training data of an embedder's heads. It needs no detections.

    Attributes:
        folds: (I,) if the heads are cross-fitted, so that head f is not trained on fold f. None trains a single head.
    """

    ground_truth: GroundTruth
    reader: ImageReader
    folds: Tensor | None = None

    def to(self, device: torch.device) -> "AnnotatedImages":
        return AnnotatedImages(
            self.ground_truth.to(device), self.reader, self.folds if self.folds is None else self.folds.to(device)
        )


class Embedder(nn.Module, ABC):
    """Computes `Batch.embeddings`. Its trained heads are in the model file; its backbone is not.

    Attributes:
        name: the value of `BackboneInfo.embedder`.
        needs_head: whether its heads are cross-fitted on the fitting images if there are no training annotations.
        backbone, cache_directory: set by `attach`, before any other method is called.
    """

    name: ClassVar[str]
    default_backbone: ClassVar[str] = "vit_small_patch14_dinov2.lvd142m"
    needs_head: ClassVar[bool] = False
    backbone: Backbone
    cache_directory: str | None

    def __init__(self, info: BackboneInfo, settings: FitSettings, class_count: int) -> None:
        super().__init__()
        self.info = info
        self.settings = settings
        self.class_count = class_count
        self._open_files: ExitStack | None = None

    @classmethod
    def describe(cls, backbone: Backbone, settings: FitSettings, class_count: int, head_count: int) -> BackboneInfo:
        """Return the architecture for a new fit, with `head_count` trained heads."""
        raise NotImplementedError(f"the {cls.name} embedder only applies existing models")

    def attach(self, backbone: Backbone, cache_directory: str | None) -> "Embedder":
        """Set the backbone, and the directory that keeps feature maps between runs."""
        self.backbone = backbone
        self.cache_directory = cache_directory
        return self

    @contextmanager
    def keep_features(self) -> Iterator[None]:
        """Wrap a fit. What it extracts stays on disk if the block is interrupted, so that the same fit resumes.

        Within the block, embeddings are memory-mapped CPU tensors.
        """
        with ExitStack() as self._open_files:
            yield
        self._open_files = None

    def fit(self, data: AnnotatedImages) -> None:
        """Train the heads, on the device of `data.ground_truth`."""

    @abstractmethod
    def forward(self, detections: Detections, reader: ImageReader, folds: Tensor) -> Tensor:
        """Return (D, E) in half precision. `folds` is (I,), with -1 for images that no head was trained on."""


def embed_by_image(
    embed_image: Callable[[int, Tensor], Tensor], table: Tensor, detections: Detections, reader: ImageReader
) -> Tensor:
    """Fill a table one image at a time.

    Args:
        embed_image: maps an image's index and (N, 4) normalized boxes to (N, E).
        table: (D, E + 1). The last column marks the rows that are complete, which are skipped.
        detections: D rows.
        reader: reads their images.

    Returns:
        The (D, E) view of `table`.
    """
    boxes = box_ops.normalize_boxes(detections.boxes, detections.image_sizes[detections.image_index])
    for index, rows in track_progress(group_rows_by_image(detections, reader), "extracting image features"):
        table_rows = rows.to(table.device)
        if not table[table_rows, -1].all():
            unique_boxes, inverse = boxes[rows].unique(dim=0, return_inverse=True)
            table[table_rows, :-1] = embed_image(index, unique_boxes).clamp(-_HALF_MAX, _HALF_MAX)[inverse].to(table)
            table[table_rows, -1] = 1
    return table[:, :-1]


def group_rows_by_image(detections: Detections, reader: ImageReader) -> list[tuple[int, Tensor]]:
    """Return each distinct image's index and rows. An explanation lists one image many times, and it is read once."""
    sources = detections.image_index.new_tensor(reader.source_indices)[detections.image_index]
    sources, order = sources.sort(stable=True)
    counts = sources.unique_consecutive(return_counts=True)[1]
    indices = detections.image_index[order[counts.cumsum(0) - 1]].tolist()
    return list(zip(indices, order.split(counts.tolist()), strict=False))


def select_embeddings(embeddings: Tensor | None, rows: Tensor) -> Tensor | None:
    """Index optional (D, E) `embeddings`, which may be on another device than `rows`."""
    return None if embeddings is None else embeddings[rows.to(embeddings.device)]


def allocate_table(detections: Detections, width: int) -> Tensor:
    """Return an empty in-memory table for `embed_by_image`."""
    return detections.boxes.new_zeros(len(detections), width + 1, dtype=torch.half)


def hash_key(*parts: object) -> str:
    """Return a file name that identifies `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
