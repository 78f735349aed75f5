"""Fits on synthetic annotations that leave objects out."""

import pytest
import torch

import ctxcalib
from tests.synthetic import create_coco_dataset, write_json


def create_dataset():
    """Return annotations, and results that are all correct and confident, with weak false positives beside them."""
    content, _ = create_coco_dataset()
    rows = [row | {"score": 0.7 + row["id"] % 25 / 100} for row in content["annotations"]]
    rows += [row | {"bbox": [250, 200, 30, 30], "score": 0.1 + row["id"] % 20 / 100} for row in rows[::3]]
    return content, rows


def fit_and_apply(directory, content, rows, **options):
    annotations = write_json(directory / "annotations.json", content)
    raw = ctxcalib.read_detections(write_json(directory / "detections.json", rows), annotations)
    calibrator = ctxcalib.fit(annotations, raw, **options).configure(best_f1=True)
    return calibrator, raw, calibrator(raw)


@pytest.mark.parametrize("options", [{}, {"method": "cnn", "epochs": 1}])
def test_a_class_without_annotations_passes_through(tmp_path, options):
    content, rows = create_dataset()
    content["annotations"] = [row for row in content["annotations"] if row["category_id"] != 2]
    calibrator, raw, result = fit_and_apply(tmp_path, content, rows, **options)
    balls = (raw.labels == 1) & (raw.scores > 0.5)
    assert torch.equal(result.scores[balls], raw.scores[balls]) and result.probability[balls].min() > 0.9
    assert calibrator.kept(result)[balls].float().mean() > 0.8
    assert calibrator.categories == raw.categories and "'ball'" in calibrator.summary()


def test_unlabeled_images_are_left_out_and_background_images_stay(tmp_path):
    content, rows = create_dataset()
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] > 50]
    calibrator, raw, result = fit_and_apply(tmp_path, content, rows)
    assert result.probability[raw.scores > 0.5].min() > 0.9
    assert calibrator.header.verdict.image_count == 70 and "50 images" in calibrator.summary()
    rows = [row for row in rows if row["image_id"] > 50 or row["score"] < 0.5]
    assert fit_and_apply(tmp_path, content, rows)[0].header.verdict.image_count == 120


def test_lvis_class_lists_are_honoured(tmp_path):
    content, rows = create_dataset()
    for image in content["images"]:
        image |= {"neg_category_ids": [], "not_exhaustive_category_ids": [2, 9] * (image["id"] % 2)}
    content["annotations"] = [
        row for row in content["annotations"] if not (row["image_id"] % 2 and row["category_id"] in (2, 9))
    ]
    _, raw, result = fit_and_apply(tmp_path, content, rows)
    assert result.probability[raw.scores > 0.5].min() > 0.9 and result.accepted[raw.scores > 0.5].float().mean() > 0.95


def test_ignored_annotations_are_not_trained_on_and_ap_equals_coco_ap(tmp_path):
    content, rows = create_dataset()
    regions = [row | {"bbox": [240, 190, 60, 50], "ignore": 1} for row in content["annotations"]]
    rows += [row | {"bbox": [260, 195, 20, 20], "score": row["score"] - 0.01} for row in rows if row["score"] > 0.5]
    content["annotations"] += regions
    calibrator, raw, result = fit_and_apply(tmp_path, content, rows, method="context", guard=False)
    assert result.probability[raw.scores > 0.5].min() > 0.5
    expected = ctxcalib.evaluate(tmp_path / "annotations.json", raw)["AP"]
    assert calibrator.header.verdict.raw_ap == pytest.approx(expected)


@pytest.mark.parametrize("max_detections", [None, 2])
def test_the_fit_prints_the_ap_of_eval(tmp_path, max_detections):
    content, rows = create_dataset()
    calibrator, raw, result = fit_and_apply(tmp_path, content, rows, max_detections=max_detections)
    expected = ctxcalib.evaluate(tmp_path / "annotations.json", raw, max_detections=max_detections)["AP"]
    assert calibrator.header.verdict.raw_ap == pytest.approx(expected) and (expected < 99) == bool(max_detections)
    assert f"up to {max_detections or 100} detections" in calibrator.summary()
    assert result.probability[raw.scores > 0.5].min() > 0.9


def test_correct_detections_in_one_dense_image_get_high_probabilities(tmp_path):
    content, _ = create_coco_dataset(10)
    boxes = [[20 * (index % 15), 20 * (index // 15), 15, 15] for index in range(150)]
    dense = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    sparse = [{"image_id": 2 + index // 2, "category_id": 1, "bbox": boxes[7 * index]} for index in range(18)]
    content["annotations"] = dense + sparse
    rows = [row | {"score": 0.99 - index / 400} for index, row in enumerate(content["annotations"])]
    assert fit_and_apply(tmp_path, content, rows)[2].probability.min() > 0.9
