"""COCO's box AP and AR, and LVIS's for a file with its class lists."""

import math
from collections.abc import Sequence

import torch
from faster_coco_eval import COCO, COCOeval_faster
from torch import Tensor

from ctxcalib.evaluation.detection_limit import COCO_MAX_DETECTIONS, get_max_detections, is_within_limit
from ctxcalib.runtime.gc_control import disable_gc
from ctxcalib.structures import BoxTable, Detections, GroundTruth, Image
from ctxcalib.structures.box_ops import compute_area, xyxy_to_xywh
from ctxcalib.structures.matching import compute_image_class_keys, is_exhaustively_annotated
from ctxcalib.structures.segments import invert_permutation

COCO_METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


@disable_gc()
def compute_coco_ap(
    ground_truth: GroundTruth, detections: Detections, max_detections: int | None = None
) -> dict[str, float]:
    """Compute COCO's AP and AR metrics.

    Args:
        ground_truth: the annotations.
        detections: with the images and categories of `ground_truth`.
        max_detections: see `get_max_detections`. The key `AR100` is named after the effective value, and
            `AR10` is omitted if that is below 10.

    Returns:
        The metrics in points; NaN where there is no annotation of that size.
    """
    limit = get_max_detections(ground_truth, max_detections)
    detections = detections[is_within_limit(ground_truth, detections, limit)]
    coco_ground_truth = _build_coco(
        ground_truth, area=ground_truth.areas.tolist(), iscrowd=ground_truth.crowd.int().tolist()
    )
    coco_detections = _build_coco(
        detections, area=compute_area(detections.boxes.double()).tolist(), score=detections.scores.tolist()
    )
    is_federated = ground_truth.federated is not None
    if is_federated:
        _add_federated_labels(coco_ground_truth, ground_truth, detections)
    evaluation = COCOeval_faster(
        coco_ground_truth, coco_detections, "bbox", print_function=lambda *_: None, lvis_style=is_federated
    )
    evaluation.params.maxDets = [1, 10, max(limit, COCO_MAX_DETECTIONS)]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {
        f"AR{limit}" if name == "AR100" else name: 100 * float(value) if value >= 0 else math.nan
        for name, value in zip(COCO_METRIC_NAMES, evaluation.stats[: len(COCO_METRIC_NAMES)], strict=True)
        if name != "AR10" or limit >= 10
    }


def rank_image_ids(images: Sequence[Image]) -> Tensor:
    """Return (I,) each image's rank by id, which is how COCO breaks ties between equal scores."""
    order = sorted(range(len(images)), key=lambda index: (isinstance(images[index].id, str), images[index].id))
    return invert_permutation(torch.tensor(order, dtype=torch.long))


def _add_federated_labels(coco: COCO, ground_truth: GroundTruth, detections: Detections) -> None:
    """List each detected (image, class) so that the evaluator follows `is_exhaustively_annotated`."""
    is_exhaustive = is_exhaustively_annotated(ground_truth, detections)
    image_ranks = rank_image_ids(ground_truth.images).tolist()
    for name, rows in (("neg_category_ids", is_exhaustive), ("not_exhaustive_category_ids", ~is_exhaustive)):
        for key in compute_image_class_keys(detections)[rows].unique().tolist():
            image_index, label = divmod(key, len(ground_truth.categories))
            coco.imgs[image_ranks[image_index]].setdefault(name, []).append(label)
    # The evaluator requires a frequency group. Its AP by group is not reported.
    for category in coco.cats.values():
        category["frequency"] = "f"


def _build_coco(boxes: BoxTable, **extra_columns: list) -> COCO:
    values = {
        "id": range(1, len(boxes) + 1),
        "image_id": rank_image_ids(boxes.images)[boxes.image_index.cpu()].tolist(),
        "category_id": boxes.labels.tolist(),
        "bbox": xyxy_to_xywh(boxes.boxes.double()).tolist(),
        **extra_columns,
    }
    coco = COCO(print_function=lambda *_: None)
    coco.dataset = {
        "images": [{"id": rank} for rank in range(len(boxes.images))],
        "categories": [{"id": label} for label in range(len(boxes.categories))],
        "annotations": [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)],
    }
    coco.createIndex()
    return coco
