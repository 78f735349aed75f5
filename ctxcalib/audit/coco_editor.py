"""Editing the annotations of a COCO file. Rows that are not edited keep their exact text."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from ctxcalib.audit.editor import Editor
from ctxcalib.io.atomic_write import PathLike, check_outputs, write_text
from ctxcalib.io.ids import normalize_id
from ctxcalib.io.json_file import quote_non_finite_numbers, read_utf8, restore_non_finite_numbers
from ctxcalib.structures.categories import Id

# An absent field, null, [], {} and "" are at most this long.
_MAX_EMPTY_JSON_LENGTH = 4


class _Row(msgspec.Struct, gc=False):
    id: Any = None
    category_id: Any = None
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()
    image_id: Any = None


class CocoEditor(Editor):
    """Row indices are those of the file's `annotations`."""

    def __init__(self, path: PathLike) -> None:
        self._content = msgspec.json.decode(quote_non_finite_numbers(read_utf8(path)), type=dict[str, msgspec.Raw])
        self._rows: list[Any] = msgspec.json.decode(self._content["annotations"], type=list[msgspec.Raw])
        self._annotations = self._decode_rows("annotations")
        # New rows write ids as the file does: 7 or "7".
        self._image_ids = {normalize_id(row.id): row.id for row in self._decode_rows("images")}
        self._categories = {normalize_id(row.id): row for row in self._decode_rows("categories")}
        ids = (normalize_id(row.id) for row in self._annotations if isinstance(row.id, int | float | str))
        self._new_classes: set[tuple[Id, Id]] = set()
        self._last_id = max((id_ for id_ in ids if isinstance(id_, int)), default=0)

    def _decode_rows(self, key: str) -> list[_Row]:
        return msgspec.json.decode(self._content[key], type=list[_Row])

    @cached_property
    def _has_masks(self) -> bool:
        return any(len(row.segmentation) > _MAX_EMPTY_JSON_LENGTH for row in self._annotations)

    @cached_property
    def _has_segmentation_field(self) -> bool:
        return any(len(row.segmentation) for row in self._annotations)

    @cached_property
    def _keypoint_lengths(self) -> dict[Id, int]:
        """The length of `keypoints` for each category; empty if no annotation has the field."""
        examples = sorted((row for row in self._annotations if len(row.keypoints)), key=lambda row: len(row.keypoints))
        longest = {normalize_id(row.category_id): row.keypoints for row in examples}
        lengths = {category_id: _count_items(keypoints) for category_id, keypoints in longest.items()}
        return {
            category_id: lengths.get(category_id) or 3 * _count_items(category.keypoints) or max(lengths.values())
            for category_id, category in self._categories.items()
            if lengths
        }

    def add_row(self, image_id: Id, category_id: Id, box: list[float]) -> None:
        self._last_id += 1
        self._new_classes.add((image_id, category_id))
        row = {
            "id": self._last_id,
            "image_id": self._image_ids[image_id],
            "category_id": self._categories[category_id].id,
            "bbox": box,
            "area": _compute_area(box),
            "iscrowd": 0,
        }
        if self._has_segmentation_field:
            # pycocotools cannot evaluate an empty polygon list, so the box itself is the mask.
            x1, y1, x2, y2 = (round(value, 2) for value in (*box[:2], box[0] + box[2], box[1] + box[3]))
            row["segmentation"] = [[x1, y1, x2, y1, x2, y2, x1, y2]] if self._has_masks else []
        if self._keypoint_lengths:
            row |= {"keypoints": [0] * self._keypoint_lengths[category_id], "num_keypoints": 0}
        self.placeholder_shape_count += bool(row.get("segmentation") or row.get("keypoints"))
        self._rows.append(row)

    def remove_row(self, index: int) -> None:
        self._rows[index] = None

    def set_category(self, index: int, category_id: Id) -> None:
        self._get_editable_row(index)["category_id"] = self._categories[category_id].id
        self._new_classes.add((normalize_id(self._annotations[index].image_id), category_id))

    def set_box(self, index: int, box: list[float]) -> None:
        row = self._get_editable_row(index)
        row["bbox"] = box
        # In COCO, `area` is the mask's wherever there is one.
        annotation = self._annotations[index]
        if len(annotation.segmentation) <= _MAX_EMPTY_JSON_LENGTH:
            row["area"] = _compute_area(box)
        # The new box is axis-aligned, and CVAT would rotate it.
        if b'"rotation"' in bytes(row.get("attributes", b"")):
            with suppress(msgspec.ValidationError):
                row["attributes"] = _decode_fields(row["attributes"]) | {"rotation": 0}
        self.stale_shape_count += max(len(annotation.segmentation), len(annotation.keypoints)) > _MAX_EMPTY_JSON_LENGTH

    def _get_editable_row(self, index: int) -> dict[str, Any]:
        if isinstance(self._rows[index], msgspec.Raw):
            self._rows[index] = _decode_fields(self._rows[index])
        return self._rows[index]

    def write(self, path: PathLike) -> None:
        check_outputs([path], [])
        changes: dict[str, Any] = {"annotations": [row for row in self._rows if row is not None]}
        if self._new_classes and b'"neg_category_ids"' in bytes(self._content["images"]):
            changes["images"] = self._update_negative_classes()
        write_text(path, [restore_non_finite_numbers(msgspec.json.encode(self._content | changes)), b"\n"])

    def _update_negative_classes(self) -> list[dict[str, Any]]:
        """LVIS lists the classes that an image is verified not to have, which a new annotation contradicts."""
        images = list(map(_decode_fields, msgspec.json.decode(self._content["images"], type=list[msgspec.Raw])))
        for image in images:
            image_id = normalize_id(msgspec.json.decode(image["id"]))
            if ids := msgspec.json.decode(image.get("neg_category_ids", b"null")):
                image["neg_category_ids"] = [
                    id_ for id_ in ids if (image_id, normalize_id(id_)) not in self._new_classes
                ]
        return images


def _decode_fields(json_object: msgspec.Raw) -> dict[str, Any]:
    """The values stay text, so that a number of any size is written back as it is."""
    return msgspec.json.decode(json_object, type=dict[str, msgspec.Raw])


def _count_items(json_list: msgspec.Raw) -> int:
    return len(msgspec.json.decode(json_list) or ()) if len(json_list) else 0


def _compute_area(box: list[float]) -> float:
    return round(box[2] * box[3], 2)
