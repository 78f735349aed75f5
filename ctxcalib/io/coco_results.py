"""Reading and writing COCO results."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from operator import attrgetter
from typing import Any

import msgspec
import torch
from faster_coco_eval import mask
from msgspec import UNSET
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike, check_outputs, write_text
from ctxcalib.io.class_numbering import list_json_numberings, select_numbering
from ctxcalib.io.coco_annotations import (
    CategoryRow,
    RawAnnotations,
    has_masks_or_keypoints,
    parse_bboxes,
    parse_categories,
    parse_numbers,
)
from ctxcalib.io.ids import IdColumn, RawId, normalize_id
from ctxcalib.io.image_ids import assign_images
from ctxcalib.io.json_file import decode_json, prefix_errors_with_path, read_utf8
from ctxcalib.io.validation import check_results
from ctxcalib.runtime.gc_control import disable_gc
from ctxcalib.structures.box_ops import compute_area, xyxy_to_xywh
from ctxcalib.structures.box_table import DECISION_FIELDS, Detections, GroundTruth
from ctxcalib.structures.categories import Categories, Id

Row = dict[str, Any]

_EXPECTED_FORMAT = "COCO results: a list of objects with image_id, category_id, bbox and score"
_CHUNK_SIZE = 20_000
# The JSON key of each optional field of `Detections`.
_OPTIONAL_KEYS = {"background": "background_score"} | {name: name for name in DECISION_FIELDS}
# Output keys that a user's file may already have with another meaning.
_SHARED_KEYS = ("accepted", "support")
_KEY_PREFIX = "ctxcalib_"
_NUMERIC_KEYS = {"scores": "score"} | {name: key for name, key in _OPTIONAL_KEYS.items() if key not in _SHARED_KEYS}


class _ResultKeys(msgspec.Struct, gc=False):
    image_id: RawId
    category_id: RawId
    score: float
    bbox: tuple[float, float, float, float] | None = None


class _Result(_ResultKeys, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    background_score: float | None = None
    probability: float | None = None
    accepted: Any = UNSET
    ctxcalib_accepted: bool | None = None
    support: Any = UNSET
    file_name: Any = None
    category_name: Any = None


class _RleMask(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str | list[int]


class _NamedImage(msgspec.Struct, gc=False):
    id: RawId
    file_name: str | None = None


class _WrappedResults(RawAnnotations):
    """Results inside a data set, as FiftyOne exports them. Its ids need not be those of the annotations."""

    images: tuple[_NamedImage, ...] = ()
    categories: tuple[CategoryRow, ...] = ()


class CocoResults:
    """A results file's rows as text, which are parsed in chunks."""

    def __init__(self, path: PathLike) -> None:
        text = read_utf8(path)
        content = decode_json(text, list[msgspec.Raw] | _WrappedResults, path, _EXPECTED_FORMAT)
        self.paths = [path]
        self._path = path
        self._has_masks_or_keypoints = has_masks_or_keypoints(text)
        self._content = _WrappedResults(content) if isinstance(content, list) else content
        self._user_keys: set[str] = set()
        self._own_category_ids: Sequence[Id] | None = None

    def read(self, info: GroundTruth, any_scale: bool = False, uses_pixels: bool = False) -> Detections:
        """Parse and validate the rows.

        Args:
            info: the images and categories, and the annotations if there are any.
            any_scale: see `read_detections`.
            uses_pixels: see `assign_images`.

        Returns:
            One detection per row, in file order, on the CPU.
        """
        image_keys = IdColumn()
        category_ids = IdColumn()
        category_names = IdColumn()
        chunks = []
        listed_names = {normalize_id(image.id): image.file_name or "" for image in self._content.images}
        for start, text in self._iterate_chunks():
            rows = decode_json(text, list[_Result], self._path, _EXPECTED_FORMAT, start)
            # Searching the text first avoids, for most files, a pass over the rows for each optional key.
            if listed_names or b'"file_name"' in text:
                image_keys.add([(row.image_id, _get_file_name(row, listed_names)) for row in rows])
            else:
                image_keys.add([row.image_id for row in rows])
            category_ids.add([row.category_id for row in rows])
            category_names.add([row.category_name if isinstance(row.category_name, str) else "" for row in rows])
            keys = [key for key in _SHARED_KEYS if f'{key}"'.encode() in text]
            self._user_keys.update(key for key in keys if any(getattr(row, key) is not UNSET for row in rows))
            accepted = list(map(_get_accepted, rows)) if "accepted" in keys else [None] * len(rows)
            numbers = {name: parse_numbers(list(map(attrgetter(key), rows))) for name, key in _NUMERIC_KEYS.items()}
            with prefix_errors_with_path(self._path):
                boxes = parse_bboxes([row.bbox or _derive_bbox(row, index) for index, row in enumerate(rows, start)])
            chunks.append(numbers | {"boxes": boxes, "accepted": parse_numbers(accepted)})
        with prefix_errors_with_path(self._path):
            columns: dict[str, Any] = _concat_columns(chunks)
            if self._has_masks_or_keypoints:
                columns |= {
                    "file_rows": torch.arange(len(columns["boxes"])),
                    "source_records": self._content.annotations,
                }
            file_categories = parse_categories(self._content.categories)
            if not info.origin.has_ids and not file_categories:
                file_categories = _collect_named_categories(category_ids, category_names)
            has_numbers = not info.origin.has_ids and not file_categories
            labels = (
                torch.zeros(len(columns["boxes"]), dtype=torch.long)
                if has_numbers
                else category_ids.resolve_labels(info.categories, file_categories, info.find_unused_labels())
            )
            detections = Detections(
                image_index=torch.zeros_like(labels),
                labels=labels,
                images=info.images,
                categories=info.categories,
                **columns,
            )
            detections = assign_images(detections, image_keys, info, uses_pixels)
            if has_numbers:
                # The releases of Ultralytics that write `file_name` count from 1.
                has_file_names = any(isinstance(key, tuple) for key in image_keys.get_keys()[:1])
                labels, self._own_category_ids = select_numbering(
                    detections, category_ids, info, list_json_numberings(info.categories), has_file_names
                )
            elif not info.origin.has_ids:
                self._own_category_ids = _match_category_ids(info.categories, file_categories)
            _check_category_names(category_names, labels, info.categories)
            return check_results(detections.replace(labels=labels), info, any_scale)

    def check_output(self, path: PathLike, inputs: Sequence[PathLike | None]) -> None:
        """Raise an `InputError` if `rewrite` could not write `path`, or would replace one of `inputs`."""
        check_outputs([path], [*self.paths, *inputs])

    def rewrite(self, path: PathLike, original: Detections, result: Detections, kept: Tensor | None = None) -> None:
        """Write the file's rows with updated values, preserving all other fields.

        If the file has a user-defined `accepted` or `support`, the new values get the prefix `ctxcalib_`.

        Args:
            path: the output file.
            original: the D rows that `read` returned.
            result: the same rows with new values.
            kept: (D,) which rows to write, or None for all.
        """
        write_rows(path, self.iterate_rows(original, result, kept))

    def iterate_rows(self, original: Detections, result: Detections, kept: Tensor | None) -> Iterator[list[Row]]:
        """Yield the rows that `rewrite` writes, in chunks."""
        for start, text in self._iterate_chunks():
            # Other fields stay text, so that a number of any size is written back as it is.
            rows: list[Row] = msgspec.json.decode(text, type=list[dict[str, msgspec.Raw]])
            chunk = slice(start, start + len(rows))
            _update_derived_fields(rows, original[chunk], result[chunk])
            columns = _build_result_columns(result[chunk])
            # Unchanged ids and boxes keep their original representation.
            changes = self._find_changes(text, columns, original[chunk], result[chunk])
            for name, values in columns.items():
                key = _KEY_PREFIX + name if name in self._user_keys else name
                for row, value in compress(zip(rows, values, strict=True), changes.get(name, rows)):
                    row[key] = value
            yield rows if kept is None else list(compress(rows, kept[chunk].tolist()))

    def _find_changes(
        self, text: bytes, columns: dict[str, list], original: Detections, result: Detections
    ) -> dict[str, list[bool]]:
        """Return which rows get a new box or id. Without ids in the data set, `columns` gets the file's own."""
        rows = msgspec.json.decode(text, type=list[_ResultKeys], strict=False)
        is_moved = (original.boxes != result.boxes).any(1).tolist()
        changes = {"bbox": [moved or not row.bbox for moved, row in zip(is_moved, rows, strict=True)]}
        if self._own_category_ids is not None:
            columns["image_id"] = [row.image_id for row in rows]
            columns["category_id"] = [self._own_category_ids[label] for label in result.labels.tolist()]
        for key in ("image_id", "category_id"):
            pairs = zip(map(attrgetter(key), rows), columns[key], strict=True)
            changes[key] = [old != new and normalize_id(old) != new for old, new in pairs]
        return changes

    def _iterate_chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield at least one JSON list of at most `_CHUNK_SIZE` rows, each with the index of its first row."""
        rows = self._content.annotations
        for start in range(0, max(len(rows), 1), _CHUNK_SIZE):
            yield start, b"[" + b",".join(rows[start : start + _CHUNK_SIZE]) + b"]"


def _get_file_name(row: _Result, listed_names: Mapping[Id, str]) -> str:
    if row.file_name and isinstance(row.file_name, str):
        return row.file_name
    return listed_names.get(normalize_id(row.image_id), "") if listed_names else ""


def _get_accepted(row: _Result) -> bool | None:
    if row.ctxcalib_accepted is not None:
        return row.ctxcalib_accepted
    return row.accepted if isinstance(row.accepted, bool) else None


def _derive_bbox(row: _Result, row_index: int) -> list[float]:
    """Return the bounds of the row's run-length encoded mask, as pycocotools does for results without `bbox`."""
    try:
        encoded = msgspec.structs.asdict(msgspec.json.decode(row.segmentation, type=_RleMask))
        if isinstance(encoded["counts"], list):
            encoded = mask.frPyObjects(encoded, *encoded["size"])
        return mask.toBbox([encoded])[0].tolist()
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"row {row_index} has neither a `bbox` nor a run-length encoded `segmentation`; expected {_EXPECTED_FORMAT}"
        ) from error


def _collect_named_categories(ids: IdColumn, names: IdColumn) -> Categories:
    """Return the file's categories if each row has a `category_name`, and otherwise none."""
    if not all(names.get_keys()):
        return Categories((), ())
    codes = torch.stack([column.expand(list(range(len(column.get_keys())))) for column in (ids, names)], 1)
    id_keys, name_keys = ids.get_keys(), names.get_keys()
    return parse_categories([CategoryRow(id_keys[id_], name_keys[name]) for id_, name in codes.unique(dim=0).tolist()])


def _match_category_ids(categories: Categories, file_categories: Categories) -> list[Id]:
    """Return the file's id for each label. A class that the file does not name gets its name."""
    pairs = zip(file_categories.map_labels_to(categories), file_categories.ids, strict=True)
    id_by_label = dict(pairs)
    return [id_by_label.get(label, name) for label, name in enumerate(categories.names)]


def _check_category_names(column: IdColumn, labels: Tensor, categories: Categories) -> None:
    """Raise an `InputError` if a row's `category_name` is the name of another class than its label's."""
    names = column.get_keys()
    if not any(names):
        return
    named_labels = column.expand(list(Categories.from_names(names).map_labels_to(categories)))
    name_codes = IdColumn().add([name.strip() for name in categories.names]).expand(list(range(len(categories))))
    if len(rows := ((named_labels >= 0) & (name_codes[named_labels] != name_codes[labels])).nonzero()):
        label = int(labels[rows[0]])
        raise InputError(
            f"`category_name` and `category_id` disagree in {len(rows)} rows: row {int(rows[0])} is named "
            f"{categories.names[int(named_labels[rows[0]])]!r}, but its id means {categories.names[label]!r} "
            f"(id {categories.ids[label]!r} in the data set); write the data set's category ids"
        )


def _update_derived_fields(rows: list[Row], original: Detections, result: Detections) -> None:
    """Update `category_name` where the label changed, and `area` where it was that of a box that moved."""
    old_areas = compute_area(original.boxes.double()).tolist()
    new_areas = compute_area(result.boxes.double()).tolist()
    for row, old_area, new_area in zip(rows, old_areas, new_areas, strict=True):
        if old_area != new_area and "area" in row:
            with suppress(msgspec.DecodeError):
                # The tolerance covers an area that was rounded, or computed before the box was rounded.
                if math.isclose(
                    msgspec.json.decode(row["area"], type=float, strict=False), old_area, rel_tol=0.005, abs_tol=1
                ):
                    row["area"] = new_area
    for index in (result.labels != original.map_labels_to(result.categories)).nonzero()[:, 0].tolist():
        if "category_name" in rows[index]:
            rows[index]["category_name"] = result.categories.names[int(result.labels[index])]


def _concat_columns(chunks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    columns = {name: torch.cat([chunk.pop(name) for chunk in chunks]) for name in list(chunks[0])}
    for name, key in _NUMERIC_KEYS.items():
        is_missing = columns[name].isnan()
        if name != "scores" and is_missing.all():
            del columns[name]
        elif is_missing.any():
            raise InputError(f"the {key} of row {int(is_missing.nonzero()[0])} is NaN or absent; give it in all rows")
    # Unless every row has a boolean, `accepted` is a user-defined field.
    accepted = columns.pop("accepted")
    return columns | ({"accepted": accepted.bool()} if len(accepted) and not accepted.isnan().any() else {})


@disable_gc()
def write_rows(path: PathLike, chunks: Iterable[list[Row]]) -> None:
    """Write `chunks` of rows atomically, as one JSON list."""
    write_text(path, _encode_json_list(chunks))


def write_detections(path: PathLike, detections: Detections) -> None:
    """Write a COCO results list atomically.

    Args:
        path: the output file, which is gzipped if it ends in .gz.
        detections: D rows, which are written in order.
    """
    write_rows(path, iterate_result_rows(detections))


def iterate_result_rows(detections: Detections) -> Iterator[list[Row]]:
    """Yield `build_result_rows` in chunks."""
    for start in range(0, len(detections), _CHUNK_SIZE):
        yield build_result_rows(detections[start : start + _CHUNK_SIZE])


def build_result_rows(detections: Detections) -> list[Row]:
    """Convert D `detections` to a list of D dicts in COCO's results format."""
    values = _build_result_columns(detections)
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _build_result_columns(detections: Detections) -> dict[str, list]:
    images = detections.images
    ids = detections.categories.ids
    columns = detections.get_columns()
    return {
        "image_id": [images[index].id for index in detections.image_index.tolist()],
        "category_id": [ids[label] for label in detections.labels.tolist()],
        "bbox": xyxy_to_xywh(detections.boxes.double()).tolist(),
        "score": detections.scores.tolist(),
    } | {key: columns[name].tolist() for name, key in _OPTIONAL_KEYS.items() if name in columns}


def _encode_json_list(chunks: Iterable[list[Row]]) -> Iterator[bytes]:
    yield b"["
    for chunk_index, rows in enumerate(filter(None, chunks)):
        yield (b"," if chunk_index else b"") + msgspec.json.encode(rows)[1:-1]
    yield b"]\n"
