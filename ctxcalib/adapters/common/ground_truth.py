"""A framework's dataset as `GroundTruth`."""

from collections import UserList
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from ctxcalib.errors import InputError, format_examples
from ctxcalib.evaluation.masks_and_keypoints import encode_rle
from ctxcalib.io.coco_annotations import parse_annotations
from ctxcalib.io.datasets import read_annotations, read_image_info
from ctxcalib.io.ids import require_unique_ids
from ctxcalib.io.json_file import read_utf8
from ctxcalib.structures import Categories, GroundTruth, Image
from ctxcalib.structures.box_ops import compute_area
from ctxcalib.structures.categories import Id

_METADATA_KEYS = ("video_id", "sequence", "neg_category_ids", "not_exhaustive_category_ids")


class Annotation(NamedTuple):
    """`box` is (x1, y1, x2, y2). `masks_and_keypoints` holds COCO's `segmentation` and `keypoints`."""

    box: Sequence[float]
    label: int
    crowd: bool
    masks_and_keypoints: dict[str, Any]
    ignore: bool


class ImageRecord(NamedTuple):
    """One image of a dataset. `fields` is the framework's original record."""

    image: Image
    annotations: Sequence[Annotation]
    fields: Mapping[str, Any]


class LazyEncodedRecords(UserList):
    """Masks and keypoints that are JSON-encoded on access, since most detectors predict neither."""

    def __getitem__(self, row: Any) -> Any:
        return msgspec.json.encode({name: _to_json_types(shape) for name, shape in self.data[row].items()})


def _to_json_types(shape: Any) -> Any:
    """Convert to JSON types. A dataset may hold arrays, binary masks, and run lengths as bytes."""
    if isinstance(shape, np.ndarray) and shape.ndim == 2 and shape.shape[1] > 3:
        return encode_rle(shape)
    if isinstance(shape, dict) and isinstance(shape["counts"], bytes):
        return shape | {"counts": shape["counts"].decode()}
    return msgspec.to_builtins(shape, enc_hook=lambda array: array.tolist())


def _is_nonempty(shape: Any) -> bool:
    return shape is not None and len(shape) > 0


def build_ground_truth(
    records: Sequence[ImageRecord], categories: Categories, annotation_file: str | None = None
) -> GroundTruth:
    """Join a dataset's records with what the framework's loader drops from its annotation file.

    Args:
        records: one for each image; a repeated image counts once.
        categories: what the annotations' labels index.
        annotation_file: the dataset's COCO file. If it is a local file, its sequences, LVIS class lists and
            annotations with `ignore` are added.

    Returns:
        The annotations of the records' images.
    """
    records = list({record.image: record for record in records}.values())
    require_unique_ids([record.image for record in records])
    sources = [_parse_image_metadata(records, categories)]
    ignored: dict[Id, list[Annotation]] = {}
    if annotation_file and Path(annotation_file).is_file():
        sources.append(read_image_info(annotation_file))
        ignored = _read_ignored_annotations(annotation_file, categories)
    sequences = {
        image.id: image.sequence for source in sources for image in source.images if image.sequence is not None
    }
    per_image = [_merge_annotations(record.annotations, ignored.get(record.image.id, [])) for record in records]
    rows = list(chain.from_iterable(per_image))
    boxes = torch.tensor([list(row.box) for row in rows], dtype=torch.float64).reshape(-1, 4)
    ignore = torch.tensor([row.ignore for row in rows], dtype=torch.bool)
    has_masks_or_keypoints = any(any(map(_is_nonempty, row.masks_and_keypoints.values())) for row in rows)
    return GroundTruth(
        boxes=boxes,
        image_index=torch.repeat_interleave(torch.tensor(list(map(len, per_image)))),
        labels=torch.tensor([row.label for row in rows], dtype=torch.long),
        crowd=torch.tensor([row.crowd for row in rows], dtype=torch.bool),
        ignore=ignore if ignore.any() else None,
        # The file's lists come first: Detectron2's LVIS records hold the file's ids, which its metadata lacks.
        federated=sources[-1].federated or sources[0].federated,
        areas=compute_area(boxes),
        source_records=LazyEncodedRecords([row.masks_and_keypoints for row in rows]) if has_masks_or_keypoints else (),
        file_rows=torch.arange(len(rows)),
        images=[record.image._replace(sequence=sequences.get(record.image.id)) for record in records],
        categories=categories,
    )


def _parse_image_metadata(records: Sequence[ImageRecord], categories: Categories) -> GroundTruth:
    images = [
        {"id": image.id, "width": image.width, "height": image.height}
        | {key: fields[key] for key in _METADATA_KEYS if key in fields}
        for image, _, fields in records
    ]
    content = {"images": images, "annotations": [], "categories": []}
    content["categories"] = [
        {"id": id_, "name": name} for id_, name in zip(categories.ids, categories.names, strict=True)
    ]
    return parse_annotations(msgspec.to_builtins(content, enc_hook=lambda array: array.tolist()), "the dataset")


def _read_ignored_annotations(path: str, categories: Categories) -> dict[Id, list[Annotation]]:
    """Return the annotations with `ignore`, by image id."""
    ignored: dict[Id, list[Annotation]] = {}
    # A panoptic file has no such key, and no boxes to parse either.
    if b'"ignore"' not in read_utf8(path):
        return ignored
    table = read_annotations(path).filter_by_categories(categories)
    if table.ignore is None:
        return ignored
    table = table[table.ignore]
    assert table.file_rows is not None
    columns = (table.image_index, table.boxes, table.labels, table.crowd, table.file_rows)
    for image_index, box, label, crowd, file_row in zip(*(column.tolist() for column in columns), strict=True):
        fields = msgspec.json.decode(table.source_records[file_row]) if table.source_records else {}
        masks_and_keypoints = {name: fields.get(name) for name in ("segmentation", "keypoints")}
        ignored.setdefault(table.images[image_index].id, []).append(
            Annotation(box, label, crowd, masks_and_keypoints, True)
        )
    return ignored


def _merge_annotations(loaded: Sequence[Annotation], ignored: list[Annotation]) -> Sequence[Annotation]:
    """Add the `ignored` annotations, replacing any copy that a custom loader has kept."""
    if not ignored:
        return loaded
    keys = {(row.label, *map(round, row.box)) for row in ignored}
    return [row for row in loaded if (row.label, *map(round, row.box)) not in keys] + ignored


def check_images(images: Sequence[Image]) -> None:
    local_names = (image.file_name for image in images if "://" not in image.file_name)
    if missing := [name for name in local_names if not Path(name).is_file()]:
        raise InputError(
            f"the images {format_examples(missing, 2)} do not exist; correct the dataset's image directory or --images"
        )
