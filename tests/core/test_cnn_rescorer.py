import copy
import math

import pytest
import torch

import ctxcalib
from benchmarks.plain_cnn import compute_plain_probabilities, run_plain_algorithm
from benchmarks.protocol import fit_cnn
from ctxcalib import Categories, Detections, support_tensor
from ctxcalib.io.coco_annotations import parse_annotations
from ctxcalib.modeling.rescorers.cnn import CalibrationCnn
from ctxcalib.modeling.rescorers.cnn.training import compute_classification_table, downsample
from ctxcalib.runtime.numerics import _load_openmp, disable_autocast_and_dynamic_threads
from ctxcalib.structures.matching import assign_ground_truth_labels
from tests.synthetic import create_random_detections


def build_detections(boxes, scores, labels, **extra):
    categories = Categories.from_names("ab")
    return Detections.from_image(boxes, scores, labels, width=200, height=100, categories=categories, **extra)


@pytest.fixture(scope="module")
def cnn(files):
    ground_truth = ctxcalib.read_annotations(files.annotations)
    return fit_cnn(ground_truth, ctxcalib.read_detections(files.detections, ground_truth))


def test_int8_is_close_to_fp32_for_any_batch_and_follows_the_weights(cnn):
    detections = create_random_detections([30, 2, 12], classes=cnn.class_count)
    actual = cnn.predict_probabilities(detections, torch.int8)
    assert 0 < (actual - cnn.predict_probabilities(detections)).abs().max() < 0.02
    alone = cnn.predict_probabilities(detections.select_images([2]), torch.int8)
    torch.testing.assert_close(alone, actual[detections.image_index == 2], atol=1e-3, rtol=0)
    changed = copy.deepcopy(cnn)
    changed.predict_probabilities(detections, torch.int8)
    changed.network.layers[2].weight.data.neg_()
    expected = changed.predict_probabilities(detections)
    assert (expected - actual).abs().max() > 0.04
    torch.testing.assert_close(changed.predict_probabilities(detections, torch.int8), expected, atol=0.02, rtol=0)


def test_table_1_matches_known_values():
    tensor = support_tensor(
        build_detections([[0, 10, 40, 50], [20, 30, 100, 100], [150, 0, 200, 20]], [0.5, 0.9, 0.2], [0, 1, 1])
    )
    target = [0, 0.1, 0.2, 0.5, 0.1, 0.3, 0.08, 0.5, 0.5, 1, 0, 0, 0]
    support = [0.1, 0.3, 0.5, 1, 0.3, 0.65, 0.28, 0.9, 80 / 150, 0, 0, 0, 1]
    distance = math.hypot(40, 35) / math.hypot(200, 100)
    angle = math.atan2(35, 40) / (2 * math.pi)
    relations = [1600 / 7200, distance, angle, 400 / 6800, 400 / 1600, 400 / 5600, 2 / 3]
    by_class = [0, 2 / 99, 0, 0, 1 / 99, 0, 1, 0, 0, 0, 1, 0]
    assert tensor[0, 0].tolist() == pytest.approx(target + support + relations + by_class, abs=1e-6)
    assert tensor[0, 1, 20] == pytest.approx(0.2)
    assert not tensor[:, 2:].any()


@pytest.mark.parametrize(
    ("box", "expected_flags"),
    [
        pytest.param([0, 40, 50, 60], [1, 0, 0, 0], id="left"),
        pytest.param([150, 40, 200, 60], [0, 1, 0, 0], id="right"),
        pytest.param([80, 0, 120, 30], [0, 0, 1, 0], id="top"),
        pytest.param([80, 70, 120, 100], [0, 0, 0, 1], id="bottom"),
    ],
)
def test_table_1_edge_flags_are_left_right_top_bottom(box, expected_flags):
    tensor = support_tensor(build_detections([box, [90, 45, 110, 55]], [0.9, 0.5], [0, 1]))
    target_flags = tensor[:, 0, 9:13]
    support_flags = tensor[:, 0, 22:26]
    assert target_flags.tolist() == [expected_flags, [0, 0, 0, 0]]
    assert support_flags.tolist() == [[0, 0, 0, 0], expected_flags]


def test_coco_has_357_variables_between_0_and_1():
    tensor = support_tensor(create_random_detections([0, 1, 30], classes=80))
    assert tensor.shape == (31, 99, 357)
    assert tensor.min() == 0 and tensor.max() == 1


def test_supports_are_the_99_best_others():
    detections = create_random_detections([130])
    tensor = support_tensor(detections)
    for row in (int(detections.scores.argmax()), int(detections.scores.argmin()), 7):
        others = torch.cat([detections.scores[:row], detections.scores[row + 1 :]])
        assert torch.equal(tensor[row, :, 20], others.topk(99).values)


def build_untrained_rescorer(kind="pointwise"):
    """Biases make the zero rows count."""
    torch.manual_seed(0)
    rescorer = CalibrationCnn(5, kind)
    with torch.no_grad():
        for layer in rescorer.network.layers:
            layer.bias.normal_(0, 0.05)
        rescorer.network.classifier[-1].reset_parameters()
    return rescorer


@pytest.mark.parametrize("kind", ["pointwise", "mlp"])
def test_optimized_pass_equals_the_padded_computation(kind):
    rescorer = build_untrained_rescorer(kind)
    detections = create_random_detections([1, 0, 2, 7, 7, 101])
    expected = compute_plain_probabilities(rescorer, detections, detections)
    assert (rescorer.predict_probabilities(detections) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("with_background", [False, True])
def test_algorithm_1_equals_three_plain_passes(files, cnn, with_background):
    rescorer = cnn
    detections = ctxcalib.read_detections(files.new_detections, files.new_annotations).select_images(range(8))
    detections = detections[(detections.image_index > 1) | (detections.labels % 2 == 0)]
    if with_background:
        detections = detections.replace(background=(1 - detections.scores) / 2)
    actual = rescorer(detections)
    expected = run_plain_algorithm(rescorer, detections)
    assert (actual.labels != detections.labels).any()
    assert torch.equal(actual.labels, expected.labels)
    assert (actual.scores - expected.scores).abs().max() < 1e-4


@pytest.mark.parametrize(("confidence", "expected_label"), [(0.9799, 0), (0.9801, 1)])
def test_algorithm_1_relabels_only_above_0_98(confidence, expected_label):
    """The network's output is fixed, with `confidence` for class 1, and both detections have class 0."""
    probabilities = torch.tensor([0.01, confidence, 0.99 - confidence])
    rescorer = CalibrationCnn(2)
    rescorer.prior_weight.zero_()
    rescorer.network.classifier[-1].bias.data = probabilities.log()
    boxes = [[0, 10, 40, 50], [20, 30, 100, 100]]
    result = rescorer(build_detections(boxes, [0.5, 0.6], [0, 0], background=[0.1, 0.3]))
    assert result.labels.tolist() == [expected_label] * 2
    torch.testing.assert_close(result.scores, probabilities[expected_label] * torch.tensor([0.9, 0.7]))


def test_untrained_network_keeps_the_detectors_labels_and_ranking():
    detections = create_random_detections([20, 30])
    result = CalibrationCnn(5)(detections)
    assert torch.equal(result.labels, detections.labels)
    assert torch.equal(result.scores.argsort(), detections.scores.argsort())


def test_background_is_never_a_label_and_unchanged_input_is_not_run_again():
    rescorer = build_untrained_rescorer()
    passes = []
    rescorer.network.classifier[-1].bias.data[-1] = 50
    rescorer.network.classifier.register_forward_hook(lambda *_: passes.append(1))
    detections = create_random_detections([6, 3])
    result = rescorer(detections)
    assert torch.equal(result.labels, detections.labels) and result.scores.max() < 1e-6
    assert len(passes) == 2


def test_only_box_of_an_image_is_unchanged():
    detections = create_random_detections([1, 0, 4])
    result = build_untrained_rescorer()(detections)
    assert result.scores[0] == detections.scores[0] and (result.scores[1:] != detections.scores[1:]).all()


def test_target_labels_and_table_2():
    def annotation(box, category, crowd=0):
        return {"image_id": 0, "bbox": box, "category_id": category, "iscrowd": crowd}

    ground_truth = parse_annotations(
        {
            "images": [{"id": 0, "width": 200, "height": 100}],
            "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
            "annotations": [annotation([0, 0, 10, 10], 1), annotation([50, 50, 10, 10], 0, crowd=1)],
        }
    )
    boxes = [[0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 5], [50, 50, 60, 60]]
    detections = build_detections(boxes, [0.9, 0.8, 0.1, 0.2], [1, 0, 1, 0])
    labels = assign_ground_truth_labels(ground_truth, detections)
    assert labels.tolist() == [1, 1, 2, 2]
    table = compute_classification_table(ground_truth, detections, torch.eye(3)[labels])
    assert table["network"] == {"precision": 1, "recall": 1, "f1": 1}
    assert table["detector"] == pytest.approx({"precision": 2 / 3, "recall": 1.5 / 3, "f1": (2 / 3 + 1) / 3})


def test_background_is_downsampled_tenfold():
    labels = torch.tensor([0] * 7 + [2] * 200)
    assert labels[downsample(labels, 2)].bincount().tolist() == [7, 0, 20]


@pytest.mark.parametrize("network", ["pointwise", "mlp"])
def test_cnn_raises_ap_on_synthetic_data(files, network):
    calibrator = ctxcalib.fit(files.annotations, files.detections, method="cnn", network=network)
    raw = ctxcalib.read_detections(files.new_detections, files.new_annotations)
    before, after = (
        ctxcalib.evaluate(files.new_annotations, detections)["AP50"] for detections in (raw, calibrator(raw))
    )
    assert after > before + 5


@pytest.mark.parametrize("guard", [True, False])
def test_guard_withholds_algorithm_1_without_a_measured_gain(files, guard):
    ground_truth = ctxcalib.read_annotations(files.annotations).select_images(range(10))
    detections = ctxcalib.read_detections(files.detections, files.annotations).select_images(range(10))
    calibrator = ctxcalib.fit(ground_truth, detections, method="cnn", guard=guard, epochs=1)
    assert torch.equal(calibrator(detections).scores, detections.scores) == guard


def test_openmp_dynamic_teams_are_disabled_and_restored():
    before = _load_openmp().omp_get_dynamic()
    _load_openmp().omp_set_dynamic(1)
    with disable_autocast_and_dynamic_threads(torch.device("cpu")):
        assert not _load_openmp().omp_get_dynamic()
    assert _load_openmp().omp_get_dynamic()
    _load_openmp().omp_set_dynamic(before)
