"""Mask and keypoint AP, and the guard's use of them. All data is synthetic."""

import contextlib
import io
import math
import random

import pytest
import torch
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ctxcalib
from ctxcalib.evaluation.masks_and_keypoints import compute_mask_and_keypoint_overlaps
from ctxcalib.evaluation.resampled_ap import ResampledAP
from tests.synthetic import create_coco_dataset, write_json


def build_mask_and_keypoints(box, as_result):
    x, y, width, height = box
    polygon = [[x, y, x + width, y, x + width / 2, y + height]]
    rle = mask.frPyObjects(polygon, 240, 320)[0]
    points = [value for step in range(17) for value in (x + width * step / 17, y + height * (step % 4) / 4, 2)]
    return {"segmentation": rle | {"counts": rle["counts"].decode()} if as_result else polygon, "keypoints": points}


@pytest.mark.parametrize(("task", "kind"), [("mask", "segm"), ("keypoint", "keypoints")])
def test_mask_and_keypoint_ap_equal_pycocotools(task, kind, tmp_path):
    (content, rows) = create_coco_dataset(40)
    rng = random.Random(0)
    for row in content["annotations"]:
        row |= build_mask_and_keypoints(row["bbox"], False) | {"iscrowd": int(rng.random() < 0.1)}
        visibility = [2 * (rng.random() < fraction) for fraction in [rng.choice([0, 0.7, 1])] * 17]
        row["keypoints"][2::3] = visibility
        row["num_keypoints"] = sum(map(bool, visibility))
    rows = [row | build_mask_and_keypoints([value + rng.gauss(0, 2) for value in row["bbox"]], True) for row in rows]
    ground_truth = ctxcalib.read_annotations(write_json(tmp_path / "a", content | {"info": {}}))
    detections = ctxcalib.read_detections(write_json(tmp_path / "d", rows), ground_truth)

    task_ground_truth, pairs = compute_mask_and_keypoint_overlaps(ground_truth, detections)[task]
    by_class, _ = ResampledAP(task_ground_truth, detections, pairs)(torch.ones(40, dtype=torch.bool))
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(str(tmp_path / "a"))
        reference = COCOeval(coco, coco.loadRes(rows), kind)
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    assert 10 < float(by_class.mean()) == pytest.approx(100 * reference.stats[0], abs=0.05)


def test_custom_skeleton_uses_the_mean_person_sigma(tmp_path):
    content, _ = create_coco_dataset(1)
    annotation = content["annotations"][0] | {"area": 400, "keypoints": [10, 10, 2, 30, 30, 0]}
    ground_truth = ctxcalib.read_annotations(write_json(tmp_path / "a", content | {"annotations": [annotation]}))
    rows = [annotation | {"score": 0.5, "keypoints": [13, 10, 1, 90, 90, 1]}]
    detections = ctxcalib.read_detections(write_json(tmp_path / "d", rows), ground_truth)
    _, pairs = compute_mask_and_keypoint_overlaps(ground_truth, detections)["keypoint"]
    sigma = COCOeval(iouType="keypoints").params.kpt_oks_sigmas.mean()
    assert pairs.iou.tolist() == pytest.approx([math.exp(-(3**2) / (8 * sigma**2 * 400))])


@pytest.mark.parametrize("field", ["segmentation", "keypoints"])
@pytest.mark.parametrize("is_anticorrelated", [True, False])
def test_guard_rejects_rescoring_that_lowers_mask_or_keypoint_ap(field, is_anticorrelated, tmp_path):
    """Inaccurate boxes have high scores. If they have the accurate masks or keypoints, the raw order must be kept."""
    (content, _) = create_coco_dataset()
    rng = random.Random(0)
    rows = []
    for row in content["annotations"]:
        row[field] = build_mask_and_keypoints(row["bbox"], False)[field]
        accurate_box = row["bbox"]
        inaccurate_box = [row["bbox"][0], 205, 30, 30]
        for box, other_box, score in ((accurate_box, inaccurate_box, 0.2), (inaccurate_box, accurate_box, 0.7)):
            value = build_mask_and_keypoints(other_box if is_anticorrelated else box, True)[field]
            rows.append(row | {"bbox": box, "score": score + rng.random() / 5, field: value})
    calibrator = ctxcalib.fit(write_json(tmp_path / "a", content), write_json(tmp_path / "d", rows), keep_boxes=True)
    unguarded = ctxcalib.fit(tmp_path / "a", tmp_path / "d", keep_boxes=True, guard=False)

    assert unguarded.header.verdict.gain > 20 and ("AP gains -" in unguarded.summary()) == is_anticorrelated
    assert "AP gains +" in calibrator.summary() and (calibrator.header.verdict.gain > 20) != is_anticorrelated
