"""Annotations that are incomplete: LVIS's class lists, `ignore`, and unannotated classes and images."""

import copy

import pytest
import torch

import ctxcalib
from ctxcalib import Categories, Detections
from ctxcalib.evaluation.completeness import find_unannotated_classes, find_unlabeled_images
from ctxcalib.evaluation.resampled_ap import ResampledAP
from ctxcalib.io.coco_annotations import parse_annotations
from ctxcalib.structures.matching import is_exhaustively_annotated, match_detections

BOX = [10, 10, 20, 20]
OTHER_BOX = [60, 60, 20, 20]


def build_data_set(image_count, annotations, image_fields=None):
    """Synthetic. `annotations` are (image id, category id), all at BOX."""
    fields = image_fields or {}
    return {
        "images": [{"id": id_, "width": 100, "height": 100} | fields.get(id_, {}) for id_ in range(image_count)],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate("abc")],
        "annotations": [{"image_id": image, "category_id": label, "bbox": BOX} for image, label in annotations],
    }


def build_detections(ground_truth, rows):
    """`rows` are (image index, label, box, score)."""
    image_index, labels, boxes, scores = map(torch.tensor, zip(*rows, strict=True))
    return Detections(
        boxes=torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1).double(),
        labels=labels,
        scores=scores,
        image_index=image_index,
        images=ground_truth.images,
        categories=ground_truth.categories,
    )


@pytest.fixture
def lvis():
    """The unmatched detections of class 0 are non-exhaustive, unverified and verified false, in images 0, 1 and 2."""
    fields = {
        0: {"neg_category_ids": [], "not_exhaustive_category_ids": [0]},
        1: {"neg_category_ids": [2, 99]},
        2: {"neg_category_ids": [0]},
    }
    ground_truth = parse_annotations(build_data_set(3, [(0, 0)], fields))
    rows = [(0, 0, OTHER_BOX, 0.9), (1, 0, BOX, 0.8), (2, 0, BOX, 0.7), (0, 0, BOX, 0.6)]
    return ground_truth, build_detections(ground_truth, rows)


def test_every_metric_follows_lvis_rules(lvis):
    ground_truth, detections = lvis
    assert match_detections(ground_truth, detections).is_ignored[:, 0].tolist() == [True, True, False, False]
    metrics = ctxcalib.evaluate(ground_truth, detections.replace(accepted=detections.scores > 0))
    assert metrics["AP"] == pytest.approx(50)
    assert metrics["D-ECE"] == pytest.approx(100 * (0.7 + 0.4) / 2)
    assert metrics["presence_precision"] == pytest.approx(50)
    assert float(ResampledAP(ground_truth, detections)(torch.ones(3, dtype=torch.bool))[0][0]) == pytest.approx(50)


def test_lvis_limit_is_per_image(lvis):
    ground_truth, detections = lvis
    other_class = detections.replace(labels=torch.tensor([1, 0, 0, 0]))
    assert ctxcalib.evaluate(ground_truth, other_class)["AR300"] == 100
    assert ctxcalib.evaluate(ground_truth, other_class, max_detections=1)["AP"] == 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda boxes: boxes.select_images([2, 1, 0]),
        lambda boxes: boxes.with_categories(Categories.from_names("cba"), "the test"),
        lambda boxes: boxes.filter_by_categories(Categories.from_names("ba")),
    ],
)
def test_lvis_lists_survive_reindexing(lvis, transform):
    assert is_exhaustively_annotated(*map(transform, lvis)).tolist() == [False, False, True, False]


def test_ignore_flag_becomes_crowd_on_request_and_does_not_affect_ap():
    content = build_data_set(2, [(0, 0), (1, 0)])
    flagged = copy.deepcopy(content)
    flagged["annotations"][1]["ignore"] = 1
    ground_truth = parse_annotations(flagged)
    assert ground_truth.with_ignored_as_crowd().crowd.tolist() == [False, True]
    detections = build_detections(ground_truth, [(0, 0, BOX, 0.9)])
    expected = ctxcalib.evaluate(parse_annotations(content), detections)["AP"]
    assert ctxcalib.evaluate(ground_truth, detections)["AP"] == expected == pytest.approx(100 * 51 / 101)


def build_precise_rows(image_ids):
    """Class 0 is correct at high scores and wrong at low scores."""
    return [
        (id_, 0, box, score + id_ % 100 / 1e4) for id_ in image_ids for box, score in ((BOX, 0.8), (OTHER_BOX, 0.1))
    ]


def test_only_a_confidently_detected_class_is_unannotated():
    annotations = [(id_, 0) for id_ in range(100)]
    ground_truth = parse_annotations(build_data_set(100, annotations))
    rows = build_precise_rows(range(100)) + [(id_, 1, OTHER_BOX, 0.9) for id_ in range(6)]
    rows += [(0, 2, OTHER_BOX, 0.9)] + [(id_, 2, OTHER_BOX, 0.1) for id_ in range(100)]
    detections = build_detections(ground_truth, rows)
    assert find_unannotated_classes(ground_truth, detections).tolist() == [False, True, False]
    verified = parse_annotations(build_data_set(100, annotations, {0: {"neg_category_ids": [1]}}))
    assert not find_unannotated_classes(verified, detections).any()


def test_partial_labeling_is_detected_in_images_with_low_scores():
    ground_truth = parse_annotations(build_data_set(200, [(id_, 0) for id_ in range(100)]))
    rows = [row for row in build_precise_rows(range(200)) if row[0] % 5 or row[2] == OTHER_BOX]
    is_unlabeled = find_unlabeled_images(ground_truth, build_detections(ground_truth, rows))
    assert is_unlabeled[100:].all() and not is_unlabeled[:100].any()


def test_hard_negatives_are_not_reported_as_unlabeled():
    ground_truth = parse_annotations(build_data_set(200, [(id_, 0) for id_ in range(100)]))
    rows = build_precise_rows(range(100)) + [(id_, 0, BOX, 0.1 if id_ % 5 else 0.9) for id_ in range(100, 200)]
    rows += [(199, 0, [x, 0, 10, 10], 0.9) for x in (0, 20, 40)]
    assert find_unlabeled_images(ground_truth, build_detections(ground_truth, rows)).nonzero().tolist() == [[199]]


@pytest.mark.parametrize(
    ("name", "detector", "empty_count", "max_reported"),
    [("kitti-rechecked", "cascade_rcnn", 589, 0), ("ppe", "yolov8m", 47, 1), ("mot17-valhalf", "yolox_x", 0, 0)],
)
def test_real_background_images_are_kept_and_removed_labels_are_detected(
    data, name, detector, empty_count, max_reported
):
    """One of ppe's empty images has six confident detections. mot17's boxes cross the edges, and must be read."""
    ground_truth = ctxcalib.read_annotations(data / name / "annotations.json.gz")
    detections = ctxcalib.read_detections(data / name / "detections" / f"{detector}.json.gz", ground_truth)
    is_empty = ground_truth.count_per_image() == 0
    assert int(is_empty.sum()) == empty_count
    assert int(find_unlabeled_images(ground_truth, detections).sum()) <= max_reported

    ground_truth, detections = (side.select_images((~is_empty).nonzero()[:, 0]) for side in (ground_truth, detections))
    is_unlabeled = find_unlabeled_images(ground_truth[ground_truth.image_index % 2 == 0], detections)
    assert is_unlabeled[1::2].float().mean() > 0.85
