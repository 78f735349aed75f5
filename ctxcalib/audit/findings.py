"""The audit's output types."""

from typing import Any, Literal

import msgspec
from torch import Tensor

from ctxcalib.structures import GroundTruth
from ctxcalib.structures.box_ops import xyxy_to_xywh
from ctxcalib.structures.categories import Id

Kind = Literal[
    "missing", "wrong_class", "bad_box", "spurious", "unlikely_class", "missing_class", "implausible_box", "invalid_box"
]

# Two boxes of one class above this IoU mark the same object.
DUPLICATE_IOU = 0.75
# A suggested box marks the object of another box from this IoU on.
SAME_OBJECT_IOU = 0.5


class Suggestion(msgspec.Struct, omit_defaults=True):
    """`check` requires manual correction. The other actions can be applied automatically."""

    action: Literal["add", "relabel", "move", "remove", "check"]
    category_id: Id | None = None
    bbox: list[float] | None = None


class Finding(msgspec.Struct, kw_only=True):
    """`bbox` is [x, y, width, height]; a missing class has none, and nor has a box without finite coordinates.

    Only an existing annotation has an `annotation_id`, and an `annotation_index` in the file's `annotations`.
    """

    image_id: Id
    file_name: str
    kind: Kind
    score: float
    reason: str
    category_id: Id
    bbox: list[float] | None = None
    annotation_id: Any = None
    annotation_index: int | None = None
    suggestion: Suggestion

    @property
    def is_duplicate(self) -> bool:
        return self.kind == "spurious" and self.suggestion.action == "check"


class ImageScore(msgspec.Struct):
    image_id: Id
    score: float


class Omission(msgspec.Struct):
    """A class whose objects under `max_height` pixels often have no annotation."""

    category_id: Id
    max_height: int
    description: str


class Audit(msgspec.Struct):
    """The images and findings by descending score, notes on data that was not used, and systematic omissions."""

    images: list[ImageScore]
    findings: list[Finding]
    notes: list[str]
    omissions: list[Omission] = []


def format_bbox(box: Tensor) -> list[float]:
    return [round(value, 2) for value in xyxy_to_xywh(box.double()).tolist()]


def identify_annotation(ground_truth: GroundTruth, row: int) -> dict[str, Any]:
    """Return the fields of a `Finding` that name an existing annotation."""
    image = ground_truth.images[int(ground_truth.image_index[row])]
    file_row = None if ground_truth.file_rows is None else int(ground_truth.file_rows[row])
    return {
        "image_id": image.id,
        "file_name": image.file_name,
        "category_id": ground_truth.categories.ids[int(ground_truth.labels[row])],
        "bbox": format_bbox(ground_truth.boxes[row]) if ground_truth.boxes[row].isfinite().all() else None,
        "annotation_id": ground_truth.file_ids[file_row] if file_row is not None and ground_truth.file_ids else None,
        "annotation_index": file_row,
    }
