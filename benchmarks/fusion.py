"""Learned fusion beside weighted boxes fusion (WBF), under the protocol: python -m benchmarks.fusion [CASE ...]."""

import argparse
import time
import warnings
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from ensemble_boxes import weighted_boxes_fusion

import ctxcalib
from benchmarks.protocol import compute_reference_metrics, load_row, split_images
from ctxcalib import Detections, GroundTruth
from ctxcalib.structures.box_ops import normalize_boxes
from ctxcalib.structures.segments import split_rows_by_key

CASES = {
    "voc": ("mobilenet_yolo", "yolov2"),
    "coco-val": ("retinanet_r50", "faster_rcnn_r50"),
    "coco-person": ("detr_r50", "yolox_nano"),
    "strawberry": ("strawberry/yolov8x_seg", "strawberry/yolov8s_seg", "strawberry/yolov8n"),
    "widerface": ("widerface-val/yolov7_face", "widerface-val/yolov5_face"),
}
WBF_IOU_THRESHOLDS = (0.55, 0.7)
WBF_TUNING_IMAGE_COUNT = 500


def fuse_with_wbf(sources: Sequence[Detections], weights: Sequence[float], iou_threshold: float) -> Detections:
    images = sources[0].images
    tables = []
    for source in sources:
        boxes = normalize_boxes(source.boxes, source.image_sizes[source.image_index])
        columns = [column.numpy() for column in (boxes, source.scores, source.labels)]
        groups = split_rows_by_key(source.image_index, len(images))
        tables.append([[column[rows.numpy()] for column in columns] for rows in groups])
    outputs = [
        weighted_boxes_fusion(*zip(*inputs, strict=True), weights, iou_threshold)
        for inputs in zip(*tables, strict=True)
    ]
    boxes, scores, labels = (torch.from_numpy(np.concatenate(column)) for column in zip(*outputs, strict=True))
    image_index = torch.repeat_interleave(torch.tensor([len(output[1]) for output in outputs]))
    return Detections(
        boxes=boxes * sources[0].image_sizes[image_index].repeat(1, 2),
        scores=scores.clamp(max=1),
        labels=labels.long(),
        image_index=image_index,
        images=images,
        categories=sources[0].categories,
    )


def tune_wbf(ground_truth: GroundTruth, sources: Sequence[Detections]) -> tuple:
    """Return the best of equal weights, or one source's tripled, at each IoU threshold."""
    indices = range(len(ground_truth.images))[:WBF_TUNING_IMAGE_COUNT]
    ground_truth, *sources = (table.select_images(indices) for table in (ground_truth, *sources))
    count = len(sources)
    weights = [[1 + 2 * (index == favored) for index in range(count)] for favored in range(count + 1)]
    return max(
        product(weights, WBF_IOU_THRESHOLDS),
        key=lambda setting: ctxcalib.evaluate(ground_truth, fuse_with_wbf(sources, *setting))["AP"],
    )


def measure_case(case: str, with_wbf: bool) -> None:
    ground_truth = load_row(CASES[case][0])[0]
    sources = [load_row(row)[1].with_images(ground_truth.images) for row in CASES[case]]
    outputs = {"ctxcalib": [], "WBF": []}
    seconds = dict.fromkeys(outputs, 0.0)
    halves = split_images(ground_truth)
    for fit_indices, test_indices in (halves, halves[::-1]):
        annotations, *fit_sources = (table.select_images(fit_indices) for table in (ground_truth, *sources))
        methods = {"ctxcalib": ctxcalib.fit(annotations, fit_sources)}
        if with_wbf:
            setting = tune_wbf(annotations, fit_sources)
            methods["WBF"] = lambda inputs, setting=setting: fuse_with_wbf(inputs, *setting)
        test_sources = [source.select_images(test_indices) for source in sources]
        for name, method in methods.items():
            start = time.process_time()
            outputs[name].append(method(test_sources))
            seconds[name] += time.process_time() - start
    best = max(ctxcalib.evaluate(ground_truth, source)["AP"] for source in sources)
    print(f"{case}: best single source {best:.2f}")
    for name in methods:
        result = Detections.concat(outputs[name]).with_images(ground_truth.images)
        print(
            f"  {name}: AP {compute_reference_metrics(ground_truth, result)[0]:.2f}, {seconds[name]:.2f} s", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--no-wbf", action="store_true")
    arguments = parser.parse_args()
    # WBF warns of each box without area.
    warnings.simplefilter("ignore")
    for name in arguments.cases:
        measure_case(name, not arguments.no_wbf)
