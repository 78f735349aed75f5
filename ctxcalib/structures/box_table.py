"""Boxes of many images in flat tensors.

Shapes: D is the number of rows (detections or annotations), I of images.
Boxes are (x1, y1, x2, y2) in the original image's pixels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.structures.categories import Categories, Id
from ctxcalib.structures.dataset_origin import DatasetOrigin
from ctxcalib.structures.segments import sort_rows
from ctxcalib.structures.value_checks import check_values

Self = TypeVar("Self", bound="BoxTable")


# The fields of `Detections` that a model may change, those that it adds, and those that a framework's hook captures.
RESCORED_FIELDS = ("boxes", "scores", "labels")
DECISION_FIELDS = ("probability", "accepted", "support")
OUTPUT_FIELDS = RESCORED_FIELDS + DECISION_FIELDS
MATRIX_FIELDS = ("candidate_features", "roi_features", "source_features")
CAPTURED_FIELDS = ("background", *MATRIX_FIELDS)


class Image(NamedTuple):
    """An image's metadata. An unknown size is NaN. `sequence` identifies the video that it is a frame of, if any."""

    id: Id
    width: float
    height: float
    file_name: str = ""
    sequence: Id | None = None


# The image of the rows that only pad a table to a fixed length. Their boxes and scores are zero.
PADDING_IMAGE = Image("padding", 1, 1)


@dataclass(frozen=True, eq=False, repr=False)
class FederatedLabels:
    """LVIS's per-image class lists. They are keyed by image id, so they stay valid in any subset or relabelling.

    Attributes:
        categories: the classes that the labels below index.
        negative: the labels verified to be absent. In an image with an entry, any other class without an annotation
            is unverified.
        not_exhaustive: the labels of which only some instances are annotated.
    """

    categories: Categories
    negative: Mapping[Id, Sequence[int]]
    not_exhaustive: Mapping[Id, Sequence[int]]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BoxTable:
    """Tensor fields with one row per box, which are indexed together.

    Attributes:
        boxes: (D, 4).
        labels: (D,) indices into `categories`.
        image_index: (D,) indices into `images`.
        images: all images, including those without a box.
        source_records: the JSON of objects that may have COCO's `segmentation` or `keypoints`, for the guard.
        file_rows: (D,) indices into `source_records`, and into the file that the boxes came from.
    """

    boxes: Tensor
    labels: Tensor
    image_index: Tensor
    images: Sequence[Image]
    categories: Categories
    source_records: Sequence[Any] = ()
    file_rows: Tensor | None = None

    def __post_init__(self) -> None:
        self._check_shapes(self.get_columns())

    def _check_shapes(self, fields: Mapping[str, Any]) -> None:
        rows = self.boxes.shape[:1]
        for name, column in fields.items():
            if not isinstance(column, Tensor):
                continue
            expected = (
                (*rows, 4) if name == "boxes" else (*rows, column.shape[-1]) if name in MATRIX_FIELDS else tuple(rows)
            )
            if column.shape != expected:
                raise InputError(f"`{name}` must have shape {expected}, got {tuple(column.shape)}")

    def __len__(self) -> int:
        return self.boxes.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} boxes, {len(self.images)} images, {len(self.categories)} classes)"

    def __getitem__(self: Self, rows: Tensor | slice) -> Self:
        return self.replace(**{name: column[rows] for name, column in self.get_columns().items()})

    def get_columns(self) -> dict[str, Tensor]:
        """Return the tensor fields that are set, by name. Each has D rows."""
        return {
            name: value for name, value in vars(self).items() if isinstance(value, Tensor) and name != "image_sizes"
        }

    def get_non_matrix_columns(self) -> dict[str, Tensor]:
        """As `get_columns`, without `MATRIX_FIELDS`, which are large and which no input check reads."""
        return {name: column for name, column in self.get_columns().items() if name not in MATRIX_FIELDS}

    def replace(self: Self, **changes: Any) -> Self:
        """Like `dataclasses.replace`, which is too slow for a hook and would discard the cached `image_sizes`."""
        if unknown := changes.keys() - self.__dataclass_fields__.keys():
            raise TypeError(f"{type(self).__name__} has no field {format_examples(unknown)}")
        result = object.__new__(type(self))
        vars(result).update(vars(self), **changes)
        result._check_shapes(changes if result.boxes.shape == self.boxes.shape else result.get_columns())
        if "images" in changes or result.device != self.device:
            vars(result).pop("image_sizes", None)
        return result

    def to(self: Self, device: torch.device | str) -> Self:
        """Return a copy with all tensors on `device`."""
        return self.replace(**{name: column.to(device) for name, column in self.get_columns().items()})

    @property
    def device(self) -> torch.device:
        return self.boxes.device

    @property
    def is_padded(self) -> bool:
        """Whether `images` is one image and `PADDING_IMAGE`. No shape may then depend on the rows' values."""
        return len(self.images) == 2 and self.images[1] is PADDING_IMAGE

    @cached_property
    def image_sizes(self) -> Tensor:
        """(I, 2) widths and heights."""
        sizes = [(image.width, image.height) for image in self.images]
        return torch.tensor(sizes, dtype=torch.float32, device=self.device).reshape(-1, 2)

    def get_clip_bounds(self) -> Tensor:
        """Return (D, 4) the width, height, width and height of each box's image."""
        return self.broadcast_to_rows(torch.cat([self.image_sizes] * 2, 1))

    def broadcast_to_rows(self, values: Tensor) -> Tensor:
        """Return (D, ...) for each box its image's entry of (I, ...) `values`."""
        return values.index_select(0, self.image_index)

    def count_per_image(self) -> Tensor:
        """Return (I,) the number of boxes in each image."""
        return torch.bincount(self.image_index, minlength=len(self.images))

    def select_images(self: Self, image_indices: Sequence[int] | Tensor) -> Self:
        """Select a subset of the images.

        Args:
            image_indices: distinct indices into `images`, in the output's order.

        Returns:
            A table of these images, whose rows keep their relative order.
        """
        image_indices = torch.as_tensor(image_indices, dtype=torch.long, device=self.device)
        new_index = image_indices.new_full((len(self.images),), -1)
        new_index[image_indices] = torch.arange(len(image_indices), device=self.device)
        index = new_index[self.image_index]
        selected = self.replace(
            image_index=index, images=[self.images[old_index] for old_index in image_indices.tolist()]
        )
        return selected[index >= 0]

    def with_categories(
        self: Self, categories: Categories, source_name: str, unused_labels: frozenset[int] | None = None
    ) -> Self:
        """Map the labels to other categories. A missing class raises an `InputError`.

        Args:
            categories: the target categories.
            source_name: their origin, such as "the model", for the error message.
            unused_labels: see `Categories.map_labels_to`.

        Returns:
            The same D rows, with labels that index `categories`.
        """
        if categories == self.categories:
            return self
        labels = self.map_labels_to(categories, unused_labels)
        if unknown_names := [self.categories.names[label] for label in self.labels[labels < 0].unique().tolist()]:
            raise InputError(
                f"the classes {format_examples(unknown_names)} are not among those of {source_name} "
                f"({format_examples(categories.names)}); "
                "use a detector, annotations and model that have the same class names"
            )
        return self.replace(labels=labels, categories=categories)

    def filter_by_categories(self: Self, categories: Categories) -> Self:
        """Return only the boxes of `categories`, with labels that index it."""
        labels = self.map_labels_to(categories)
        return self.replace(labels=labels, categories=categories)[labels >= 0]

    def map_labels_to(self, categories: Categories, unused_labels: frozenset[int] | None = None) -> Tensor:
        """Return (D,) indices into `categories`, or -1. See `Categories.map_labels_to`."""
        return self.labels.new_tensor(self.categories.map_labels_to(categories, unused_labels))[self.labels]

    def find_unused_labels(self) -> frozenset[int] | None:
        """Return the labels that no row has, or None if there are no rows."""
        return frozenset(range(len(self.categories))) - set(self.labels.unique().tolist()) if len(self) else None

    def with_images(self: Self, images: Sequence[Image]) -> Self:
        """Return the same rows with an `image_index` into `images`, which are matched by id."""
        if images is self.images:
            return self
        index_by_id = {image.id: index for index, image in enumerate(images)}
        index = self.image_index.new_tensor([index_by_id.get(image.id, -1) for image in self.images])[self.image_index]
        if unknown_ids := [self.images[row].id for row in self.image_index[index < 0].unique().tolist()]:
            raise InputError(
                f"the annotations lack the images {format_examples(unknown_ids)}; use those that the detector ran on"
            )
        return self.replace(image_index=index, images=images)

    def _argsort_by_content_hash(self) -> Tensor:
        x1, y1, x2, y2 = self.boxes.float().double().unbind(1)
        hashes = x1.add(y1, alpha=1.37).add(x2, alpha=1.91).add(y2, alpha=2.53).add(self.labels, alpha=0.713)
        return hashes.sort(stable=True).indices

    def argsort_by_content(self) -> Tensor:
        """Return (D,) the rows sorted by image and then by content, independently of the input order."""
        return sort_rows(self._argsort_by_content_hash(), self.image_index)

    def check(self) -> None:
        """Raise an `InputError` for invalid values, and for sizes above `ctxcalib.runtime.limits`."""
        check_values(self.get_non_matrix_columns(), len(self.images), len(self.categories))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GroundTruth(BoxTable):
    """Annotations.

    Attributes:
        crowd: (D,) whether the box is a region in which unmatched detections are ignored.
        areas: (D,) the areas that select COCO's size range.
        file_ids: the ids of all annotations in the file that these came from, by `file_rows`.
        ignore: (D,) the annotations' `ignore` flags, if any is set. COCO AP disregards them, as pycocotools does.
        federated: the class lists of an LVIS-style file.
    """

    crowd: Tensor
    areas: Tensor
    file_ids: Sequence[Any] = ()
    ignore: Tensor | None = None
    federated: FederatedLabels | None = None
    origin: DatasetOrigin = field(default_factory=DatasetOrigin)

    @classmethod
    def from_table(cls, table: BoxTable) -> "GroundTruth":
        """Return `table` if it is a `GroundTruth`, and otherwise its images and categories without rows."""
        if isinstance(table, GroundTruth):
            return table
        rows = table.labels[:0]
        return cls(
            boxes=table.boxes[:0],
            labels=rows,
            image_index=rows,
            crowd=rows.bool(),
            areas=rows.double(),
            images=table.images,
            categories=table.categories,
        )

    def with_ignored_as_crowd(self) -> "GroundTruth":
        """Return the same rows with `crowd` also set where `ignore` is, for training targets and the audit."""
        return self if self.ignore is None else self.replace(crowd=self.crowd | self.ignore)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Detections(BoxTable):
    """A detector's output.

    Attributes:
        scores: (D,) in [0, 1].
        background: (D,) the detector's probability that the box is background, if it has one.
        candidate_features: (D, C) features of the candidates before NMS, captured by a framework's hook.
        roi_features: (D, F) pooled from the detector's feature map by a framework's hook.
        source_features: (D, 6 S) each of S sources' box and score for the row; see `ctxcalib.structures.sources`.
        probability: (D,) the calibrated probability of being a true positive at IoU 0.5.
        accepted: (D,) the booster's decision.
        support: (D,) in [0, 1], how strongly the image's other detections predict the box's class.
    """

    scores: Tensor
    background: Tensor | None = None
    candidate_features: Tensor | None = None
    roi_features: Tensor | None = None
    source_features: Tensor | None = None
    probability: Tensor | None = None
    accepted: Tensor | None = None
    support: Tensor | None = None

    @classmethod
    def from_image(
        cls,
        boxes: Any,
        scores: Any,
        labels: Any,
        *,
        width: float,
        height: float,
        categories: Categories,
        background: Any = None,
        image_id: Id = 0,
        file_name: str = "",
    ) -> "Detections":
        """Create one image's detections from tensors, arrays or lists.

        Args:
            boxes: (D, 4) as (x1, y1, x2, y2) in pixels.
            scores: (D,) in [0, 1].
            labels: (D,) indices into `categories`.
            width, height: the image size in pixels.
            categories: the detector's classes.
            background: (D,) the detector's background probability, if it has one.
            image_id, file_name: the image's identity.

        Returns:
            D detections on the device of `boxes`.
        """
        if not (width > 0 and height > 0):
            raise InputError(f"the image's width and height must be positive, got {width} and {height}")
        boxes = _to_float_tensor(boxes)
        labels = torch.as_tensor(labels, device=boxes.device).long()
        return cls(
            boxes=boxes if boxes.numel() else boxes.reshape(0, 4),
            scores=_to_float_tensor(scores).to(boxes.device),
            labels=labels,
            background=None if background is None else _to_float_tensor(background).to(boxes.device),
            image_index=torch.zeros_like(labels),
            images=[Image(image_id, width, height, file_name)],
            categories=categories,
        )

    @classmethod
    def concat(cls, parts: Sequence["Detections"]) -> "Detections":
        """Concatenate the images of several sets of detections.

        Args:
            parts: one or more sets with the same categories.

        Returns:
            All images and rows in order. A field that a non-empty part lacks is omitted.
        """
        if not parts or any(part.categories != parts[0].categories for part in parts):
            raise InputError("`parts` must be one or more sets of detections with the same categories")
        if len(parts) == 1:
            return parts[0]
        images: list[Image] = []
        source_records: list[Any] = []
        tables = []
        for part in parts:
            if len(part):
                tables.append(part.get_columns() | {"image_index": part.image_index + len(images)})
                if part.file_rows is not None:
                    tables[-1]["file_rows"] = torch.arange(len(part), device=part.device) + len(source_records)
                    source_records += [part.source_records[row] for row in part.file_rows.tolist()]
            images.extend(part.images)
        tables = tables or [parts[0].get_columns()]
        common_fields = set.intersection(*(set(table) for table in tables))
        columns: dict[str, Any] = {name: torch.cat([table[name] for table in tables]) for name in common_fields}
        return cls(
            images=images,
            categories=parts[0].categories,
            source_records=source_records * ("file_rows" in common_fields),
            **columns,
        )

    def argsort_by_score(self) -> Tensor:
        """Return (D,) the rows by image and descending score. Ties are broken by content, not by input order."""
        order = self._argsort_by_content_hash()
        return sort_rows(sort_rows(order, self.scores, descending=True), self.image_index)


def _to_float_tensor(values: Any) -> Tensor:
    tensor = torch.as_tensor(values).detach()
    return tensor if tensor.dtype == torch.float64 else tensor.float()
