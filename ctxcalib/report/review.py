"""The page on which a reviewer accepts or rejects the audit's findings."""

from collections import defaultdict
from typing import Any

import msgspec
import PIL.Image
import torch

from ctxcalib.audit import Audit, Finding
from ctxcalib.audit.decisions import compute_annotations_hash, compute_finding_key, compute_proposal_key
from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.datasets import GroundTruthSource, load_unchecked_ground_truth
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.io.image_sizes import estimate_image_sizes
from ctxcalib.report.page import encode_thumbnail, read_page_image, write_page
from ctxcalib.runtime.progress import track_progress
from ctxcalib.structures import Image
from ctxcalib.structures.box_ops import xywh_to_xyxy, xyxy_to_xywh

# Enough for one review session, and few enough thumbnails for the page to load quickly.
_PAGE_SIZE = 500
# A fraction of the boxes' longer side, which counts as at least this many pixels.
_ZOOM_MARGIN = 0.7
_MIN_ZOOM_SIZE = 20
_CROP_QUALITY = 85


def write_review(
    path: PathLike, annotations: GroundTruthSource, audit: Audit, images: ImageSource | None = None, first: int = 1
) -> None:
    """Write one page of the audit's findings as HTML.

    Args:
        path: the output file.
        annotations: the ground truth that was audited.
        audit: the result of `audit_annotations`.
        images: the image directory, or one image for each in `annotations`.
        first: the 1-based number of the page's first finding.
    """
    if not 1 <= first <= max(len(audit.findings), 1):
        raise InputError(f"first={first} (--report-from) is out of range for {len(audit.findings)} findings")
    ground_truth = load_unchecked_ground_truth(annotations, images)
    findings = audit.findings[first - 1 : first - 1 + _PAGE_SIZE]
    reader = None if images is None else ImageReader(ground_truth.images, images)
    class_names = dict(zip(ground_truth.categories.ids, ground_truth.categories.names, strict=True))
    dataset_indices = {image.id: index for index, image in enumerate(ground_truth.images)}
    image_ids = dict.fromkeys(finding.image_id for finding in findings)
    page_indices = {image_id: index for index, image_id in enumerate(image_ids)}
    selected = estimate_image_sizes(ground_truth[ground_truth.boxes.isfinite().all(1)])
    selected = selected.select_images([dataset_indices[image_id] for image_id in image_ids])
    regions = list(map(_compute_zoom_region, findings))
    indices_by_image = defaultdict(list)
    for index, finding in enumerate(findings):
        indices_by_image[finding.image_id].append(index)
    page_images: list[dict[str, Any]] = []
    crops = {}
    for image in track_progress(selected.images, "encoding thumbnails"):
        pixels = read_page_image(reader, dataset_indices[image.id])
        thumbnail = None if pixels is None else encode_thumbnail(pixels)
        name = image.file_name or str(image.id)
        page_images.append({"name": name, "size": (image.width, image.height), "thumbnail": thumbnail, "boxes": []})
        for index in indices_by_image[image.id]:
            crops[index] = _encode_crop(pixels, image, regions[index])
    boxes = xyxy_to_xywh(selected.boxes.double()).round(decimals=1).tolist()
    for index, label, box in zip(selected.image_index.tolist(), selected.labels.tolist(), boxes, strict=True):
        page_images[index]["boxes"].append([ground_truth.categories.names[label], box])
    rows = [
        {
            # Serialized, since JavaScript would round a large id.
            "json": msgspec.json.encode(finding).decode(),
            "key": compute_finding_key(finding),
            "proposalKey": compute_proposal_key(finding),
            "zoomRegion": regions[index],
            "crop": crops[index],
            "imageIndex": page_indices[finding.image_id],
            "name": class_names[finding.category_id],
            "suggestedName": class_names.get(finding.suggestion.category_id),  # type: ignore[arg-type]
        }
        for index, finding in enumerate(findings)
    ]
    data = {
        "findings": rows,
        "images": page_images,
        "first": first,
        "annotationsHash": compute_annotations_hash(ground_truth),
    }
    write_page(path, "review.html", data=data, audit=audit, first=first, last=first + len(rows) - 1)


def _compute_zoom_region(finding: Finding) -> list[float] | None:
    """Return [x, y, width, height] around the finding's box and its suggested one, or None if it has neither."""
    if not (boxes := [box for box in (finding.bbox, finding.suggestion.bbox) if box]):
        return None
    corners = xywh_to_xyxy(torch.tensor(boxes, dtype=torch.float64)).reshape(-1, 2)
    top_left, bottom_right = corners.aminmax(dim=0)
    margin = _ZOOM_MARGIN * max(float((bottom_right - top_left).max()), _MIN_ZOOM_SIZE)
    return xyxy_to_xywh(torch.cat([top_left - margin, bottom_right + margin])).tolist()


def _encode_crop(pixels: PIL.Image.Image | None, image: Image, region: list[float] | None) -> dict[str, Any] | None:
    """Return the part of `region` that is in the image, or None if the image's thumbnail shows it about as well."""
    if pixels is None or region is None:
        return None
    scales = torch.tensor([pixels.width / image.width, pixels.height / image.height] * 2)
    box = (xywh_to_xyxy(torch.tensor(region)) * scales).round().clamp(min=0).minimum(torch.tensor(pixels.size * 2))
    left, top, right, bottom = box.long().tolist()
    if not min(right - left, bottom - top) > 0 or max(right - left, bottom - top) > max(pixels.size) / 2:
        return None
    crop = encode_thumbnail(pixels.crop((left, top, right, bottom)), _CROP_QUALITY)
    return {"url": crop, "bbox": xyxy_to_xywh(box / scales).tolist()}
