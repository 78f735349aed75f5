"""Rewriting a user's annotations for a framework: standard COCO, with the detector's classes in label order."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.atomic_write import PathLike, write_bytes
from ctxcalib.io.coco_annotations import parse_annotations
from ctxcalib.io.datasets import read_image_info
from ctxcalib.io.image_paths import resolve_file_names
from ctxcalib.io.image_sizes import complete_image_sizes, require_image_sizes
from ctxcalib.io.json_file import decode_json, quote_non_finite_numbers, read_utf8
from ctxcalib.structures import Categories, GroundTruth
from ctxcalib.structures.box_ops import xyxy_to_xywh

logger = logging.getLogger("ctxcalib")


def write_normalized_annotations(
    source: Path, target: Path, classes: Sequence[str] | None, image_directory: PathLike
) -> Categories:
    """Write a normalized copy of an annotation file.

    Args:
        source: the user's data set.
        target: the path of the copy.
        classes: the detector's class names in label order. None takes the categories of `source`.
        image_directory: the directory that file names are relative to.

    Returns:
        The categories of `source` that the detector also has.
    """
    ground_truth = read_image_info(source, image_directory)
    records: list[dict[str, Any]] | None = None
    if ground_truth.origin.has_ids:
        content = decode_json(quote_non_finite_numbers(read_utf8(source)), dict[str, Any], source, "a COCO data set")
        ground_truth = complete_image_sizes(parse_annotations({"annotations": []} | content, source), image_directory)
        records = content.get("annotations")
    require_image_sizes(ground_truth)
    file_categories = detector_categories = ground_truth.categories
    if classes and not (file_categories.names == tuple(classes) and _has_ascending_ids(file_categories)):
        detector_categories = Categories(tuple(range(1, len(classes) + 1)), tuple(classes))
    labels = file_categories.map_labels_to(detector_categories)
    shared = [
        (id_, name)
        for id_, name, label in zip(file_categories.ids, file_categories.names, labels, strict=True)
        if label >= 0
    ]
    if not shared:
        raise InputError(
            f"no class of {source} ({format_examples(file_categories.names)}) is one of the detector's "
            f"({format_examples(detector_categories.names)}); rename them, or list its classes in the config"
        )
    if unknown_names := [
        file_categories.names[label] for label in ground_truth.labels.unique().tolist() if labels[label] < 0
    ]:
        logger.warning(
            "the detector has no class named %s, so those annotations are skipped", format_examples(unknown_names)
        )
    if len(shared) < len(detector_categories):
        logger.info("the annotations cover %d of the detector's %d classes", len(shared), len(detector_categories))

    ground_truth = ground_truth.filter_by_categories(detector_categories)
    assert ground_truth.file_rows is not None
    columns = (
        ground_truth.file_rows,
        ground_truth.image_index,
        ground_truth.labels,
        xyxy_to_xywh(ground_truth.boxes),
        ground_truth.areas,
        ground_truth.crowd.int(),
    )
    shapes = ground_truth.source_records
    annotations = [
        (records[row] if records else msgspec.json.decode(shapes[row]) if shapes else {})
        | {"id": row + 1, "image_id": ground_truth.images[image].id, "category_id": detector_categories.ids[label]}
        | {"bbox": box, "area": area, "iscrowd": crowd}
        for row, image, label, box, area, crowd in zip(*(column.tolist() for column in columns), strict=True)
    ]
    normalized = {
        "info": {},
        "images": _build_image_rows(ground_truth, image_directory),
        "categories": [
            {"id": id_, "name": name}
            for id_, name in zip(detector_categories.ids, detector_categories.names, strict=True)
        ],
    }
    write_bytes(target, [msgspec.json.encode(normalized | ({"annotations": annotations} if annotations else {}))])
    return Categories(*zip(*shared, strict=True))


def _build_image_rows(ground_truth: GroundTruth, image_directory: PathLike) -> list[dict[str, Any]]:
    """Return COCO's `images`, with file names confined to `image_directory` and class lists in the new category ids."""
    file_names = resolve_file_names(image_directory, [image.file_name for image in ground_truth.images])
    rows: dict[Any, dict[str, Any]] = {
        image.id: {"id": image.id, "width": round(image.width), "height": round(image.height), "file_name": file_name}
        | ({} if image.sequence is None else {"video_id": image.sequence})
        for image, file_name in zip(ground_truth.images, file_names, strict=True)
    }
    if federated := ground_truth.federated:
        new_labels = federated.categories.map_labels_to(ground_truth.categories)
        new_ids = {old: ground_truth.categories.ids[new] for old, new in enumerate(new_labels) if new >= 0}
        class_lists = {"neg_category_ids": federated.negative, "not_exhaustive_category_ids": federated.not_exhaustive}
        for key, labels_by_image in class_lists.items():
            for image_id, labels in labels_by_image.items():
                rows[image_id][key] = [new_ids[label] for label in labels if label in new_ids]
    return list(rows.values())


def _has_ascending_ids(categories: Categories) -> bool:
    """Return whether Detectron2, which sorts the ids, and MMDetection, which does not, assign the same labels."""
    return all(isinstance(id_, int) for id_ in categories.ids) and sorted(categories.ids) == list(categories.ids)
