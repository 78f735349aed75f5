import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ctxcalib
from benchmarks.protocol import compute_reference_metrics
from ctxcalib import Categories, Detections, GroundTruth, Image
from ctxcalib.evaluation.calibration import compute_detection_ece
from ctxcalib.evaluation.resampled_ap import ResampledAP
from ctxcalib.io.coco_results import build_result_rows
from ctxcalib.structures import box_ops

COMMON_FIELDS = {"images": [Image(1, 20, 20), Image(2, 20, 20)], "categories": Categories.from_names("ab")}
# A coarse grid makes ties and exact thresholds common.
BOXES = st.tuples(*[st.integers(0, 2)] * 2, *[st.integers(3, 6)] * 2)


def build_columns(rows):
    image, label, box, last_column = zip(*rows, strict=True)
    corners = box_ops.xywh_to_xyxy(torch.tensor(box, dtype=torch.float64))
    return {"image_index": torch.tensor(image), "labels": torch.tensor(label), "boxes": corners}, torch.tensor(
        last_column
    )


def build_ground_truth(rows):
    fields, crowd = build_columns(rows)
    return GroundTruth(crowd=crowd, areas=box_ops.compute_area(fields["boxes"]), **fields, **COMMON_FIELDS)


def build_detections(rows):
    fields, scores = build_columns(rows)
    return Detections(scores=scores.double(), **fields, **COMMON_FIELDS)


def generate_rows(last_column):
    return st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1), BOXES, last_column), min_size=4, max_size=20)


@given(
    generate_rows(st.sampled_from([False, False, False, True])),
    generate_rows(st.sampled_from([0.2, 0.5, 0.7, 0.9])),
)
def test_matching_and_resampled_ap_equal_pycocotools(annotations, detection_rows):
    ground_truth = build_ground_truth([(0, 0, (0, 0, 4, 4), False), *annotations])
    detections = build_detections(sorted([(0, 0, (0, 0, 4, 5), 0.1), *detection_rows], key=lambda row: row[0]))
    resampled_ap = ResampledAP(ground_truth, detections)
    for images in ([0, 1], [0]):
        by_class, object_counts = resampled_ap(torch.isin(torch.arange(2), torch.tensor(images)))
        expected = compute_reference_metrics(ground_truth.select_images(images), detections.select_images(images))[0]
        assert float(by_class[object_counts > 0].mean()) == pytest.approx(expected, abs=1e-6)


@given(BOXES, BOXES)
def test_overlaps_equal_pixel_counts(a, b):
    cells = [{(x, y) for x in range(r[0], r[0] + r[2]) for y in range(r[1], r[1] + r[3])} for r in (a, b)]
    intersection = len(cells[0] & cells[1])
    expected = [intersection / len(region) for region in (cells[0] | cells[1], *cells)]
    overlaps = box_ops.compute_overlaps(*(box_ops.xywh_to_xyxy(torch.tensor(box).float()) for box in (a, b)))
    assert [float(value) for value in overlaps] == pytest.approx(expected)


def test_d_ece_equals_netcal():
    metrics = pytest.importorskip("netcal.metrics")
    generator = np.random.default_rng(0)
    confidence = generator.beta(2, 1, 3000)
    is_true_positive = generator.random(3000) < confidence**2
    expected = metrics.ECE(bins=20, detection=True).measure(confidence, is_true_positive.astype(int))
    assert compute_detection_ece(torch.from_numpy(confidence), torch.from_numpy(is_true_positive)) == pytest.approx(
        expected, abs=1e-9
    )


def test_calibration_metrics_equal_manual_computation():
    """Class a: two objects; true positives at IoU 0.8 and 1, each followed by a false positive. Class b: missed."""
    ground_truth = build_ground_truth(
        [(0, 0, (0, 0, 10, 10), False), (1, 0, (0, 0, 10, 10), False), (1, 1, (0, 0, 5, 5), False)]
    )
    detection_rows = [
        (0, (0, 0, 10, 8), 0.9),
        (0, (15, 15, 3, 3), 0.7),
        (1, (0, 0, 10, 10), 0.5),
        (1, (15, 15, 3, 3), 0.1),
    ]
    metrics = ctxcalib.evaluate(
        ground_truth, build_detections([(image, 0, box, score) for image, box, score in detection_rows])
    )
    assert metrics["LRP"] == pytest.approx(100 * ((0.2 / 0.5 + 1) / 3 + 1) / 2)
    assert metrics["D-ECE"] == pytest.approx(100 * (0.1 + 0.7 + 0.5) / 3)
    assert metrics["LaECE"] == pytest.approx(100 * (0.1 + 0.7 + 0.5) / 3)


def test_laece_keeps_an_annotated_class_without_a_true_positive():
    """Class a is perfectly calibrated. Class b has one false positive, and counts only where it is annotated."""
    annotations = [(0, 0, (0, 0, 10, 10), False), (1, 1, (0, 0, 5, 5), False)]
    detections = build_detections([(0, 0, (0, 0, 10, 10), 1.0), (0, 1, (15, 15, 3, 3), 0.5)])
    assert ctxcalib.evaluate(build_ground_truth(annotations), detections)["LaECE"] == pytest.approx(25)
    assert ctxcalib.evaluate(build_ground_truth(annotations[:1]), detections)["LaECE"] == pytest.approx(0)


@pytest.mark.parametrize("max_detections", [None, 5, 130])
def test_both_aps_equal_pycocotools_under_a_limit_with_ties(max_detections):
    """Two images with 144 objects each, rows in random order, three distinct scores, and ids in descending order."""
    generator = np.random.default_rng(0)
    cells = [(image, 0, (8 * x, 8 * y, 6, 6)) for image in (0, 1) for x in range(12) for y in range(12)]
    images = [Image(2, 99, 99), Image(1, 99, 99)]
    ground_truth = build_ground_truth([(*cell, False) for cell in cells if generator.random() < 0.7]).replace(
        images=images
    )
    rows = [(*cells[index], float(generator.choice([0.2, 0.5, 0.9]))) for index in generator.permutation(len(cells))]
    detections = build_detections(rows).replace(images=images)

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image.id} for image in images],
        "categories": [{"id": 0}],
        "annotations": [
            {"id": id_, "image_id": images[index].id, "category_id": 0, "bbox": bbox, "area": 36, "iscrowd": 0}
            for id_, (index, bbox) in enumerate(
                zip(ground_truth.image_index.tolist(), box_ops.xyxy_to_xywh(ground_truth.boxes).tolist(), strict=True),
                1,
            )
        ],
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(build_result_rows(detections)), "bbox")
    evaluation.params.maxDets = [max_detections or 100]
    evaluation.evaluate()
    evaluation.accumulate()
    expected = pytest.approx(100 * evaluation.eval["precision"][:, :, 0, 0, 0].mean())

    assert ctxcalib.evaluate(ground_truth, detections, max_detections=max_detections)["AP"] == expected
    by_class, _ = ResampledAP(ground_truth, detections, max_detections=max_detections)(torch.tensor([True, True]))
    assert float(by_class[0]) == expected


@pytest.mark.parametrize(
    ("max_detections", "expected"),
    [(1, ["AR1"]), (5, ["AR1", "AR5"]), (10, ["AR1", "AR10"]), (None, ["AR1", "AR10", "AR100"])],
)
def test_recall_is_reported_only_up_to_max_detections(max_detections, expected):
    ground_truth = build_ground_truth([(0, 0, (0, 0, 10, 10), False)])
    detections = build_detections([(0, 0, (0, 0, 10, 10), 0.9)])
    metrics = ctxcalib.evaluate(ground_truth, detections, max_detections=max_detections)
    assert [name for name in metrics if name.removeprefix("AR").isdecimal()] == expected
