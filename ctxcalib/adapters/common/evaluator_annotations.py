"""The annotation file that a framework's COCO or LVIS evaluator has loaded."""

from typing import Any

from ctxcalib.io.coco_annotations import parse_annotations
from ctxcalib.structures import GroundTruth

# Both frameworks' evaluators keep their pycocotools or lvis object under one of these names.
ANNOTATION_API_ATTRIBUTES = ("_coco_api", "_lvis_api")


def find_annotation_api(evaluator: Any) -> Any:
    """Return the pycocotools or lvis object of `evaluator`, or None."""
    return next(filter(None, (getattr(evaluator, name, None) for name in ANNOTATION_API_ATTRIBUTES)), None)


def fill_optional_fields(evaluator: Any) -> None:
    """Add `iscrowd` and `area` to the annotations of `evaluator` that lack them, since COCOeval requires both."""
    if api := find_annotation_api(evaluator):
        for row in api.dataset.get("annotations", []):
            row.setdefault("iscrowd", 0)
            if "area" not in row and "bbox" in row:
                row["area"] = row["bbox"][2] * row["bbox"][3]


def parse_api_annotations(api: Any) -> GroundTruth:
    """Parse the file of `api`. Call this before the first evaluation, since COCOeval overwrites the `ignore` flags."""
    return parse_annotations({"annotations": []} | api.dataset)
