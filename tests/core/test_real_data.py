import pytest
import torch

import ctxcalib
from benchmarks.protocol import compute_reference_metrics, cross_apply, fit_cnn, load_row
from benchmarks.scoreboard import compute_score_quality, fit_isotonic, fit_per_class, match_at_iou_50
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads

pytestmark = pytest.mark.usefixtures("data")


@pytest.mark.parametrize("row", ["yolox_nano", "mobilenet_yolo"])
def test_ap_equals_pycocotools(row):
    ground_truth, detections = (side.select_images(range(200)) for side in load_row(row))
    metrics = list(ctxcalib.evaluate(ground_truth, detections).values())
    assert metrics[:12] == pytest.approx(compute_reference_metrics(ground_truth, detections), abs=1e-9)


def test_reduced_precision_changes_the_cnns_ap_by_at_most_0_05():
    ground_truth, detections = load_row("mobilenet_yolo")
    train_indices = range(200)
    test_indices = range(200, 350)
    cnn = fit_cnn(ground_truth.select_images(train_indices), detections.select_images(train_indices))
    with disable_autocast_and_dynamic_threads(detections.device):
        dtypes = torch.float32, torch.bfloat16, torch.int8
        results = [cnn(detections.select_images(test_indices), dtype) for dtype in dtypes]
    expected, *others = (
        ctxcalib.evaluate(ground_truth.select_images(test_indices), result)["AP"] for result in results
    )
    assert all(0 < abs(actual - expected) <= 0.05 for actual in others)


@pytest.mark.parametrize(
    ("row", "min_gain"), [("faster_rcnn_r50", 1.1), ("retinanet_r50", -0.05), ("mobilenet_yolo", 2)]
)
def test_default_method_gains_ap_and_is_calibrated(row, min_gain):
    ground_truth, raw = load_row(row)
    raw = cross_apply(lambda *_: lambda detections: detections, ground_truth, raw)
    result = cross_apply(ctxcalib.fit, ground_truth, raw)
    assert ctxcalib.evaluate(ground_truth, result)["AP"] - ctxcalib.evaluate(ground_truth, raw)["AP"] > min_gain
    peer = cross_apply(lambda *half: fit_per_class(fit_isotonic, *half), ground_truth, raw)
    kept, error, brier, peer_brier = compute_score_quality(ground_truth, raw, result, peer)
    assert abs(kept) < 5 and error < 2 and brier < peer_brier


@pytest.mark.parametrize("images", [50, 200])
@pytest.mark.parametrize("row", ["retinanet_r50", "yolox_nano"])
def test_small_fits_lose_no_ap(row, images):
    ground_truth, raw = load_row(row)
    result = cross_apply(ctxcalib.fit, ground_truth, raw, images)
    assert ctxcalib.evaluate(ground_truth, result)["AP"] > ctxcalib.evaluate(ground_truth, raw)["AP"] - 0.1


def test_the_reported_gain_holds_on_new_images_with_or_without_the_background_probability():
    ground_truth, raw = load_row("detr_r50")
    train_indices = range(0, 1200, 2)
    test_indices = range(1, 2693, 2)
    calibrator = ctxcalib.fit(ground_truth.select_images(train_indices), raw.select_images(train_indices))
    ground_truth = ground_truth.select_images(test_indices)
    raw = raw.select_images(test_indices)
    summary = calibrator.header.verdict
    before = ctxcalib.evaluate(ground_truth, raw)["AP"]
    assert (
        summary.gain_ci_lower < ctxcalib.evaluate(ground_truth, calibrator(raw))["AP"] - before < summary.gain_ci_upper
    )
    assert ctxcalib.evaluate(ground_truth, calibrator(raw.replace(background=None)))["AP"] > before + 0.3


def test_min_precision_holds_on_new_images():
    ground_truth, raw = load_row("mobilenet_yolo")
    even = range(0, 4952, 2)
    odd = range(1, 4952, 2)
    calibrator = ctxcalib.fit(ground_truth.select_images(even), raw.select_images(even)).configure(min_precision=0.9)
    result = calibrator(raw.select_images(odd))
    is_true_positive, is_counted = match_at_iou_50(ground_truth.select_images(odd), result)
    for kept in (calibrator.kept(result), result.scores >= calibrator.threshold(0.9).value):
        assert torch.mean(is_true_positive[kept & is_counted].float()) == pytest.approx(0.915, abs=0.015)
