"""A model that is applied to input other than that of its fit."""

import pytest
import torch

import ctxcalib
from benchmarks.protocol import load_row
from benchmarks.scoreboard import match_at_iou_50
from ctxcalib import Calibrator, InputError
from ctxcalib.evaluation.calibration import compute_detection_ece
from ctxcalib.modeling.detection_statistics import check_same_detector, measure_top_scores
from ctxcalib.structures.segments import compute_offsets, invert_permutation
from tests.synthetic import run_cli, run_cli_expecting_error, write_json


@pytest.fixture(scope="module")
def raw(files):
    return ctxcalib.read_detections(files.new_detections, files.new_annotations)


@pytest.fixture(scope="module")
def unguarded(files):
    return ctxcalib.fit(files.annotations, files.detections, guard=False)


def resize(detections, factor):
    images = [image._replace(width=image.width * factor, height=image.height * factor) for image in detections.images]
    return detections.replace(boxes=detections.boxes * factor, images=images)


@pytest.mark.parametrize("factor", [1 / 8, 6])
def test_resized_input_gives_the_resized_result(unguarded, raw, factor):
    expected = unguarded(raw)
    actual = unguarded(resize(raw, factor))
    assert not torch.allclose(expected.boxes, raw.boxes, atol=0.01)
    torch.testing.assert_close(actual.boxes / factor, expected.boxes, atol=1e-2, rtol=0)
    torch.testing.assert_close(actual.probability, expected.probability, atol=1e-3, rtol=0)


def test_a_box_far_outside_its_image_is_not_clipped(unguarded, raw):
    boxes = raw.boxes.clone()
    boxes[:2] = torch.tensor([[300.0, 10, 400, 60], [270, 10, 322, 60]])
    result = unguarded(raw.replace(boxes=boxes))
    assert result.boxes[0].tolist() == [300, 10, 400, 60] and result.boxes[1, 2] <= 320


def test_contradicted_image_sizes_are_refused_in_python(unguarded, raw):
    with pytest.raises(InputError, match="size"):
        unguarded(raw.replace(images=resize(raw, 0.5).images))


def test_a_model_is_not_applied_twice(unguarded, raw):
    with pytest.raises(InputError, match="rescored before"):
        unguarded(unguarded(raw))


def test_another_detectors_file_is_refused_unless_allowed(files, tmp_path):
    rows = [row | {"score": 1 - (1 - row["score"]) / 100} for row in files.rows]
    arguments = "apply", files.model, write_json(tmp_path / "other.json", rows), "--image-info", files.annotations
    assert "another detector" in run_cli_expecting_error(*arguments, "-o", tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()
    run_cli(*arguments, "-o", tmp_path / "out.json", "--allow-other-detector")
    assert len(ctxcalib.read_detections(tmp_path / "out.json", files.annotations)) == len(rows)


def test_low_scores_on_background_images_are_accepted(files, raw):
    assert len(Calibrator.load(files.model)(raw.replace(scores=raw.scores / 10))) == len(raw)


def list_ordinary_subsets(detections):
    rank = (
        invert_permutation(detections.argsort_by_score())
        - compute_offsets(detections.count_per_image())[detections.image_index]
    )
    return [detections[detections.scores >= 0.3], detections[rank < 20]]


@pytest.mark.usefixtures("data")
def test_other_real_detectors_are_rejected_and_subsets_are_accepted():
    detectors = [load_row(row)[1] for row in ("yolox_nano", "detr_r50")]
    for detections, other in (detectors, detectors[::-1]):
        fitted = measure_top_scores(detections.select_images(range(200)))
        with pytest.raises(InputError, match="another detector"):
            check_same_detector(fitted, other)
        confident = detections[detections.scores > 0.5]
        by_class = [detections.select_images(confident.image_index[confident.labels == k].unique()) for k in range(80)]
        for subset in list_ordinary_subsets(detections) + by_class:
            check_same_detector(fitted, subset)


@pytest.mark.usefixtures("data")
def test_a_higher_score_cut_stays_calibrated():
    row_data = load_row("yolov2")
    calibrator = ctxcalib.fit(*(side.select_images(range(0, 4952, 2)) for side in row_data))
    ground_truth, detections = (side.select_images(range(1, 4952, 2)) for side in row_data)
    for subset in list_ordinary_subsets(detections):
        result = calibrator.configure(min_precision=0.9)(subset)
        is_true_positive, is_counted = match_at_iou_50(ground_truth, result)
        assert 0.9 <= is_true_positive[calibrator.kept(result) & is_counted].float().mean() < 0.93
        rows = is_counted & (subset.scores >= 0.3)
        assert compute_detection_ece(result.probability[rows], is_true_positive[rows]) < 0.035
