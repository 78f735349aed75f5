import pytest
import torch

from ctxcalib import Categories, Detections
from ctxcalib.evaluation.error_types import ERROR_TYPES, compute_error_costs
from ctxcalib.structures import GroundTruth

NO_COSTS = dict.fromkeys(ERROR_TYPES, 0.0)


def create_detections(rows):
    """Each row is (label, x) of a 10 x 10 box. Scores descend."""
    return Detections.from_image(
        [[x, 0, x + 10, 10] for _, x in rows],
        [0.9 - 0.1 * index for index in range(len(rows))],
        [label for label, _ in rows],
        width=1000,
        height=10,
        categories=Categories.from_names(["cat", "dog"]),
    )


def compute_costs(annotation_rows, detection_rows, crowd_count=0, max_detections=None):
    """The last `crowd_count` annotations are crowds."""
    table = create_detections(annotation_rows)
    ground_truth = GroundTruth(
        boxes=table.boxes.double(),
        labels=table.labels,
        image_index=table.image_index,
        images=table.images,
        categories=table.categories,
        crowd=torch.arange(len(table)) >= len(table) - crowd_count,
        areas=torch.full((len(table),), 100.0),
    )
    return compute_error_costs(ground_truth, create_detections(detection_rows), max_detections)


def test_each_error_type_is_fixed_independently():
    annotations = [(0, 0), (0, 100), (0, 200), (0, 300), (0, 400), (1, 500)]
    # Cats: correct, duplicate, background, both, localization, correct. Dogs: classification, correct.
    detections = [(0, 0), (0, 1), (0, 900), (0, 505), (0, 205), (0, 100), (1, 300), (1, 500)]
    # Of the 101 recall points, the first of five cats covers 21, and each further one 20.
    baseline = (21 + 20 * 2 / 6) / 101 + 1 / 2
    without_one_false_positive = (21 + 20 * 2 / 5) / 101 + 1 / 2
    fixed = {
        "classification": (21 + 40 * 3 / 7) / 101 + 1,
        "localization": (21 + 40 * 3 / 6) / 101 + 1 / 2,
        "both": without_one_false_positive,
        "duplicate": without_one_false_positive,
        "background": without_one_false_positive,
        "missed": (26 + 25 * 2 / 6) / 101 + 1 / 2,
    }
    expected = {name: 50 * (value - baseline) for name, value in fixed.items()}
    assert compute_costs(annotations, detections) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("annotations", "detections", "options", "expected"),
    [
        pytest.param([(0, 0)], [], {}, {"missed": 100}, id="no detections"),
        pytest.param([], [(0, 0)], {}, {}, id="no annotations"),
        pytest.param([(0, 0), (0, 0)], [(0, 0), (0, 0)], {}, {}, id="identical annotations"),
        pytest.param([(0, 0)], [(0, 5), (0, 0)], {}, {"localization": 50}, id="fix would be a duplicate"),
        pytest.param([(0, 0)], [(1, 0), (0, 5)], {}, {"classification": 100}, id="highest score gets the fix"),
        pytest.param([(0, 0), (0, 50)], [(0, 50), (0, 0)], {"crowd_count": 1}, {}, id="crowd"),
        pytest.param([(0, 0)], [(0, 50), (0, 0)], {"max_detections": 1}, {"missed": 100}, id="detection limit"),
    ],
)
def test_edge_cases(annotations, detections, options, expected):
    assert compute_costs(annotations, detections, **options) == pytest.approx(NO_COSTS | expected)
