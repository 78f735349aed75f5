"""Mask IoU and object keypoint similarity (OKS), as COCO defines them.

A record is the JSON of an object with `segmentation` or `keypoints`. Shapes: D detections, A annotations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from faster_coco_eval import COCOeval_faster, mask
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.structures import BoxTable, Detections, GroundTruth, Image
from ctxcalib.structures.box_ops import xyxy_to_xywh
from ctxcalib.structures.matching import Overlaps, compute_image_class_keys


class _Record(msgspec.Struct, gc=False):
    segmentation: Any = None
    keypoints: Any = None


class TaskOverlaps(NamedTuple):
    """The annotations, with `crowd` set where COCO ignores them for the task, and pairs with similarity as `iou`."""

    ground_truth: GroundTruth
    pairs: Overlaps


def encode_rle(binary_mask: np.ndarray) -> dict[str, Any]:
    """Encode an (H, W) `binary_mask` in COCO's compressed run-length format."""
    (rle,) = mask.encode(np.asfortranarray(binary_mask[:, :, None], np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def encode_masks_and_keypoints(masks: Any = None, keypoints: Any = None) -> list[bytes]:
    """Encode one image's instances as records.

    Args:
        masks: (D, H, W) binary masks, or None.
        keypoints: (D, P, 3), or None.

    Returns:
        D JSON objects, for `Detections.source_records`.
    """
    columns = {}
    if masks is not None:
        columns["segmentation"] = [encode_rle(torch.as_tensor(binary_mask).cpu().numpy()) for binary_mask in masks]
    if keypoints is not None:
        columns["keypoints"] = keypoints.flatten(1).tolist()
    return [msgspec.json.encode(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def compute_mask_and_keypoint_overlaps(ground_truth: GroundTruth, detections: Detections) -> dict[str, TaskOverlaps]:
    """Compute the similarity of detections and annotations within each image and class.

    Args:
        ground_truth: the annotations.
        detections: D rows with the same images and categories.

    Returns:
        The overlaps of the tasks "mask" and "keypoint", each only if both sides have that field.
    """
    if not detections.source_records or not ground_truth.source_records:
        return {}
    ground_truth = ground_truth.to("cpu")
    detections = detections.to("cpu")
    try:
        annotated = _decode_records(ground_truth, torch.arange(len(ground_truth)))
        tasks = {
            "mask": _compute_task_overlaps(ground_truth, annotated, detections, "segmentation", _compute_mask_ious),
            "keypoint": _compute_task_overlaps(
                ground_truth, annotated, detections, "keypoints", _compute_keypoint_similarities
            ),
        }
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise InputError(f"a segmentation or keypoints field is not in COCO's format: {error}; correct it") from error
    return {name: task for name, task in tasks.items() if task is not None}


def _decode_records(boxes: BoxTable, rows: Tensor) -> list[_Record]:
    assert boxes.file_rows is not None
    return [msgspec.json.decode(boxes.source_records[row], type=_Record) for row in boxes.file_rows[rows].tolist()]


def _compute_task_overlaps(
    ground_truth: GroundTruth, records: list[_Record], detections: Detections, field: str, compute_similarity: Callable
) -> TaskOverlaps | None:
    has_field = torch.tensor([bool(getattr(record, field)) for record in records], dtype=torch.bool)
    is_ignored = ground_truth.crowd | ~has_field
    if field == "keypoints":
        is_ignored |= torch.tensor([not any((record.keypoints or [])[2::3]) for record in records], dtype=torch.bool)
    rows = has_field.nonzero()[:, 0]
    chunks = []
    detection_groups = (
        _group_rows(compute_image_class_keys(detections), torch.arange(len(detections))) if len(rows) else {}
    )
    for key, right in _group_rows(compute_image_class_keys(ground_truth)[rows], rows).items():
        left = detection_groups.get(key, rows[:0])
        detected_values = [getattr(record, field) for record in _decode_records(detections, left)]
        if detection_rows := [row for row, value in zip(left.tolist(), detected_values, strict=True) if value]:
            annotated_values = [getattr(records[row], field) for row in right.tolist()]
            image = ground_truth.images[int(ground_truth.image_index[right[0]])]
            similarity = torch.from_numpy(
                compute_similarity(list(filter(None, detected_values)), annotated_values, ground_truth[right], image)
            ).double()
            a, b = (similarity > 0).nonzero().unbind(1)
            chunks.append((torch.tensor(detection_rows)[a], right[b], similarity[a, b]))
    if not chunks:
        return None
    left, right, similarity = map(torch.cat, zip(*chunks, strict=True))
    return TaskOverlaps(
        ground_truth.replace(crowd=is_ignored), Overlaps(left, right, similarity, similarity, similarity)
    )


def _group_rows(keys: Tensor, rows: Tensor) -> dict[int, Tensor]:
    sorted_keys, order = keys.sort(stable=True)
    unique_keys, counts = sorted_keys.unique_consecutive(return_counts=True)
    return dict(zip(unique_keys.tolist(), rows[order].split(counts.tolist()), strict=False))


def _compute_mask_ious(detected: list, annotated: list, ground_truth: GroundTruth, image: Image) -> np.ndarray:
    """Return (D, A) the IoU, or for a crowd the fraction of the detection that lies in it."""
    rles = [[_convert_to_rle(segmentation, image) for segmentation in side] for side in (detected, annotated)]
    return np.asarray(mask.iou(*rles, ground_truth.crowd.int().tolist())).reshape(len(detected), len(annotated))


def _convert_to_rle(segmentation: Any, image: Image) -> dict[str, Any]:
    size = round(image.height), round(image.width)
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        return mask.frPyObjects(segmentation, *segmentation["size"]) if isinstance(counts, list) else segmentation
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    # Fewer than three points have no area, and four numbers would be parsed as a box.
    polygons = [list(map(float, polygon)) for polygon in polygons if len(polygon) >= 6] or [[0.0] * 6]
    return mask.merge(mask.frPyObjects(polygons, *size))


def _compute_keypoint_similarities(
    detected: list, annotated: list, ground_truth: GroundTruth, image: Image
) -> np.ndarray:
    """Return (D, A) the OKS. Skeletons other than COCO's person use the mean of its sigmas for every keypoint."""
    detected_points, annotated_points = (np.array(side, float).reshape(len(side), -1) for side in (detected, annotated))
    evaluator = COCOeval_faster(iouType="keypoints")
    sigmas = evaluator.params.kpt_oks_sigmas
    if (keypoint_count := annotated_points.shape[1] // 3) != len(sigmas):
        evaluator.params.kpt_oks_sigmas = np.full(keypoint_count, sigmas.mean())
    evaluator.params.maxDets = [len(detected)]
    bboxes = xyxy_to_xywh(ground_truth.boxes).tolist()
    for keypoints, bbox, area in zip(annotated_points.tolist(), bboxes, ground_truth.areas.tolist(), strict=True):
        evaluator.gt_dataset.append(0, 0, {"keypoints": keypoints, "bbox": bbox, "area": area})
    # The evaluator's sort is stable, so equal scores preserve the row order.
    for keypoints in detected_points.tolist():
        evaluator.dt_dataset.append(0, 0, {"keypoints": keypoints, "score": 1.0})
    return np.asarray(evaluator.computeOks(0, 0))
