import pytest
import torch

import ctxcalib
from benchmarks.protocol import load_row
from ctxcalib import Calibrator, InputError
from ctxcalib.modeling.image_features.backbone import Backbone
from tests.synthetic import create_image_dataset, save_backbone


def compute_leave_one_out_changes(calibrator, image, row):
    """Return the change in the score of `row` for each other detection, from one call without that detection."""
    full_score = calibrator(image).scores[row]
    rows = torch.arange(len(image))
    return {
        other: float(full_score - calibrator(image[rows != other]).scores[row - (other < row)])
        for other in rows.tolist()
        if other != row
    }


def test_first_influence_matches_largest_leave_one_out_change(data):
    ground_truth, raw = load_row("mobilenet_yolo")
    calibrator = ctxcalib.fit(ground_truth.select_images(range(500)), raw.select_images(range(500)))
    raw = raw.select_images(range(490, 510))
    for image_index in (raw.count_per_image() > 2).nonzero()[:, 0].tolist():
        rows = (raw.image_index == image_index).nonzero()[:, 0].tolist()
        explanation = ctxcalib.explain(calibrator, raw, rows[1])
        changes = compute_leave_one_out_changes(calibrator, raw.select_images([image_index]), 1)
        expected_row = max(changes, key=lambda other: abs(changes[other]))
        assert explanation.influences[0].row == rows[expected_row]
        assert explanation.influences[0].change == pytest.approx(changes[expected_row], abs=1e-5)
        assert explanation.score == pytest.approx(float(calibrator(raw).scores[rows[1]]), abs=1e-5)


def test_influence_sign_follows_synthetic_cooccurrence(files):
    calibrator = Calibrator.load(files.model)
    boxes = [[10, 20, 50, 70], [90, 30, 135, 75], [91, 31, 134, 77]]
    raw = ctxcalib.Detections.from_image(
        boxes, [0.8, 0.5, 0.6], [0, 1, 3], categories=calibrator.categories, width=320, height=240
    )
    ball, orange = (ctxcalib.explain(calibrator, raw, row) for row in (1, 2))
    goal_changes = [
        next(influence.change for influence in explanation.influences if influence.name == "goal")
        for explanation in (ball, orange)
    ]
    assert goal_changes[0] > 0 > goal_changes[1]
    assert ball.supported["ball"] > ball.supported["orange"]
    assert "from goal in row 0" in str(ball)
    with pytest.raises(InputError, match="row=3 is out of range"):
        ctxcalib.explain(calibrator, raw, 3)


def test_isolated_output_and_box_influences_match_direct_calls(files):
    calibrator = ctxcalib.fit(files.annotations, files.detections, epochs=2, guard=False)
    raw = ctxcalib.read_detections(files.new_detections, files.new_annotations).select_images([0])
    explanation = ctxcalib.explain(calibrator, raw, 1)
    isolated = calibrator(raw[1:2])
    assert explanation.isolated_score == pytest.approx(float(isolated.scores[0]), abs=1e-5)
    assert explanation.isolated_box == pytest.approx(isolated.boxes[0].tolist(), abs=1e-3)
    other, _, shift = explanation.box_influences[0]
    ablated_box = calibrator(raw[torch.arange(len(raw)) != other]).boxes[1 - (other < 1)]
    assert shift == pytest.approx(float((calibrator(raw).boxes[1] - ablated_box).abs().max()), abs=1e-3)


@pytest.mark.usefixtures("short_head_training")
def test_explain_runs_backbone_once(tmp_path, monkeypatch):
    annotations, detections = create_image_dataset(tmp_path, "fit", 30)
    options = {"backbone": save_backbone(tmp_path / "backbone"), "image_side": 64, "guard": False}
    calibrator = ctxcalib.fit(annotations, detections, images=tmp_path, **options)
    raw = ctxcalib.read_detections(detections, annotations)
    expected = calibrator(raw, tmp_path).scores[5]
    calls = []
    run_backbone = Backbone.extract_stages
    monkeypatch.setattr(Backbone, "extract_stages", lambda *arguments: calls.append(1) or run_backbone(*arguments))
    assert ctxcalib.explain(calibrator, raw, 5, tmp_path).score == pytest.approx(float(expected), abs=1e-4)
    assert len(calls) == 1
