"""Reading COCO data sets."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.ids import IdColumn, RawId, normalize_id, require_known_images, require_unique_ids
from ctxcalib.io.json_file import decode_json, prefix_errors_with_path, quote_non_finite_numbers, read_utf8
from ctxcalib.io.validation import check_annotations
from ctxcalib.structures.box_ops import compute_area, enclose_rotated, xywh_to_xyxy
from ctxcalib.structures.box_table import FederatedLabels, GroundTruth, Image
from ctxcalib.structures.categories import Categories, Id
from ctxcalib.structures.dataset_origin import DatasetOrigin

logger = logging.getLogger("ctxcalib")

_EXPECTED_FORMAT = "a COCO data set: an object with images, categories and annotations"
_ImageDimension = Annotated[float, msgspec.Meta(ge=0, lt=1e9)] | None
_INVALID_BOX = (math.nan,) * 4


class _Image(msgspec.Struct, gc=False):
    id: RawId
    width: _ImageDimension = None
    height: _ImageDimension = None
    file_name: str | None = None
    coco_url: Any = None
    video_id: Any = None
    sequence: Any = None
    neg_category_ids: list[RawId] | None = None
    not_exhaustive_category_ids: list[RawId] | None = None


class CategoryRow(msgspec.Struct, gc=False):
    id: RawId
    name: str | int | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: RawId
    category_id: RawId
    bbox: Annotated[tuple[float | None, ...], msgspec.Meta(max_length=4)] | None
    id: Any = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    area: float | None = None
    attributes: Any = None


class _ImageInfo(msgspec.Struct):
    images: list[_Image]
    categories: list[CategoryRow]


class _DataSet(_ImageInfo):
    annotations: list[_Annotation]


class RawAnnotations(msgspec.Struct):
    annotations: list[msgspec.Raw]


class _LazyAnnotationRecords(Sequence):
    """Each annotation's JSON, split on first access: only the guard's mask and keypoint AP needs it."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    @cached_property
    def _rows(self) -> list[msgspec.Raw]:
        return msgspec.json.decode(self._text, type=RawAnnotations).annotations

    def __getitem__(self, row: Any) -> Any:
        return self._rows[row]

    def __len__(self) -> int:
        return len(self._rows)


class CocoDataset:
    """A COCO or LVIS file, optionally gzipped.

    Attributes:
        ground_truth: not yet validated. An empty or incomplete `bbox` is NaN.
    """

    def __init__(self, path: PathLike, needs_annotations: bool = True) -> None:
        self.path = path
        text = quote_non_finite_numbers(read_utf8(path))
        content = decode_json(text, _DataSet if needs_annotations else _ImageInfo, path, _EXPECTED_FORMAT)
        ground_truth = _build_ground_truth(content, content.annotations if needs_annotations else [], path)
        records = _LazyAnnotationRecords(text) if needs_annotations and has_masks_or_keypoints(text) else ()
        self.ground_truth = ground_truth.replace(source_records=records, origin=DatasetOrigin(paths=[path]))


def parse_annotations(content: dict[str, Any], path: PathLike = "the annotations") -> GroundTruth:
    """Parse and validate a COCO data set in memory.

    Args:
        content: the decoded JSON.
        path: the name that error messages use.

    Returns:
        The annotations on the CPU.
    """
    try:
        parsed = msgspec.convert(content, _DataSet, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}; expected {_EXPECTED_FORMAT}") from error
    ground_truth = _build_ground_truth(parsed, parsed.annotations, path)
    with prefix_errors_with_path(path):
        check_annotations(ground_truth)
    return ground_truth


def has_masks_or_keypoints(text: bytes) -> bool:
    return b'"segmentation"' in text or b'"keypoints"' in text


def parse_categories(rows: Sequence[CategoryRow]) -> Categories:
    id_name_pairs = dict.fromkeys(
        (normalize_id(row.id), str(normalize_id(row.id) if row.name is None else row.name)) for row in rows
    )
    return Categories(tuple(id_ for id_, _ in id_name_pairs), tuple(name for _, name in id_name_pairs))


def parse_bboxes(bboxes: Sequence[Any]) -> Tensor:
    """Convert D lists of [x, y, width, height] to (D, 4) float64 corners."""
    numbers = np.fromiter(chain.from_iterable(bboxes), np.float64, 4 * len(bboxes))
    return xywh_to_xyxy(torch.from_numpy(numbers).reshape(-1, 4))


def parse_numbers(values: list[Any]) -> Tensor:
    """Convert D `values` to a (D,) float64 tensor, with NaN for None."""
    if values.count(None) == len(values):
        return torch.tensor(math.nan, dtype=torch.float64).expand(len(values))
    return torch.from_numpy(np.array(values, dtype=np.float64))


def _parse_image(row: _Image) -> Image:
    # LVIS has no `file_name`. Its loaders use the last directory and the name in `coco_url`.
    file_name = row.file_name or "/".join(str(row.coco_url or "").split("/")[-2:])
    sequences = (normalize_id(id_) for id_ in (row.video_id, row.sequence) if isinstance(id_, RawId) and id_ != "")
    size = (row.width, row.height) if row.width and row.height else (math.nan, math.nan)
    return Image(normalize_id(row.id), *size, file_name, next(sequences, None))


def _parse_federated_labels(rows: Sequence[_Image], categories: Categories) -> FederatedLabels | None:
    """Ids that `categories` lacks are skipped: a subset of LVIS's classes keeps the images' full lists."""
    label_by_id = {id_: label for label, id_ in enumerate(categories.ids)}

    def parse_lists(key: str) -> dict[Id, list[int]]:
        return {
            normalize_id(row.id): [label_by_id[id_] for id_ in map(normalize_id, ids) if id_ in label_by_id]
            for row in rows
            if (ids := getattr(row, key)) is not None
        }

    negative = parse_lists("neg_category_ids")
    not_exhaustive = parse_lists("not_exhaustive_category_ids")
    return FederatedLabels(categories, negative, not_exhaustive) if negative or not_exhaustive else None


def _parse_boxes(rows: Sequence[_Annotation]) -> Tensor:
    """CVAT writes a rotated rectangle as the unrotated box and `attributes.rotation`. It becomes its enclosing box."""
    boxes = parse_bboxes(
        [box if (box := row.bbox) and len(box) == 4 and None not in box else _INVALID_BOX for row in rows]
    )
    rotations = [row.attributes.get("rotation") if isinstance(row.attributes, dict) else None for row in rows]
    if not any(rotations):
        return boxes
    degrees = parse_numbers([value if type(value) in (int, float) else 0 for value in rotations])
    return torch.where(degrees[:, None] != 0, enclose_rotated(boxes, degrees), boxes)


def _index_images(rows: Sequence[_Annotation], images: Sequence[Image], path: PathLike) -> Tensor:
    """Return (D,) each row's image index, or -1 if its image is not listed. pycocotools skips those rows too."""
    column = IdColumn().add([row.image_id for row in rows])
    ids = list(map(normalize_id, column.get_keys()))
    index_by_id = {image.id: index for index, image in enumerate(images)}
    indices = [index_by_id.get(id_, -1) for id_ in ids]
    if max(indices, default=0) < 0:
        require_known_images(ids, indices, images)
    image_index = column.expand(indices)
    if skipped_count := int((image_index < 0).sum()):
        unknown = format_examples(id_ for id_ in ids if id_ not in index_by_id)
        logger.warning("%s: skipped %d annotations whose image ids are not listed: %s", path, skipped_count, unknown)
    return image_index


def _build_ground_truth(info: _ImageInfo, rows: list[_Annotation], path: PathLike) -> GroundTruth:
    images = list(dict.fromkeys(map(_parse_image, info.images)))
    with prefix_errors_with_path(path):
        require_unique_ids(images)
        if not images or not info.categories:
            raise InputError(f"it lists no {'categories' if images else 'images'}; expected {_EXPECTED_FORMAT}")
        image_index = _index_images(rows, images, path)
        file_ids = [row.id for row in rows]
        file_rows = (image_index >= 0).nonzero()[:, 0]
        rows = [rows[index] for index in file_rows.tolist()]
        categories = parse_categories(info.categories)
        boxes = _parse_boxes(rows)
        areas = parse_numbers([row.area for row in rows])
        ignore = torch.tensor([bool(row.ignore) for row in rows], dtype=torch.bool)
        return GroundTruth(
            boxes=boxes,
            image_index=image_index[file_rows],
            labels=IdColumn().add([row.category_id for row in rows]).resolve_labels(categories),
            areas=torch.where(areas.isnan(), compute_area(boxes), areas),
            crowd=torch.tensor([bool(row.iscrowd) for row in rows], dtype=torch.bool),
            ignore=ignore if ignore.any() else None,
            federated=_parse_federated_labels(info.images, categories),
            file_rows=file_rows,
            file_ids=file_ids,
            images=images,
            categories=categories,
        )
