"""The model on a simulated accelerator, which checks device placement and counts what a GPU would have to do."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

import ctxcalib
from ctxcalib import Calibrator, Image, InputError
from ctxcalib.adapters.common.candidate_fields import CandidateFieldBuilder
from ctxcalib.adapters.common.predictions import Prediction
from ctxcalib.modeling.rescorers.context.candidates import CANDIDATE_FEATURE_COUNT, Candidates
from ctxcalib.runtime.replay import ReplayedFunction
from tests.core.test_calibrator import CUDA_MARKS, assert_same
from tests.core.test_roi_head import directory as image_dataset  # noqa: F401
from tests.simulated_device import DEVICE, simulate_device
from tests.synthetic import create_random_detections


def create_image(calibrator, count):
    return create_random_detections([count], len(calibrator.categories), count).replace(
        categories=calibrator.categories
    )


@pytest.fixture
def calibrator(files):
    calibrator = Calibrator.load(files.model)
    calibrator.pipeline.rescorer.correction_scales.fill_(1)
    return calibrator


@pytest.fixture
def mode(monkeypatch):
    """The simulated device. A graph's kernels count as one launch, and must not involve the host."""
    with simulate_device() as mode:
        call = ReplayedFunction.__call__

        def replay_graph(function):
            launch_count, synchronization_count = len(mode.launches), len(mode.synchronizations)
            outputs = call(function)
            assert mode.synchronizations[synchronization_count:] == []
            mode.launches[launch_count:] = ["graph"]
            return outputs

        monkeypatch.setattr(ReplayedFunction, "__call__", replay_graph)
        yield mode


@pytest.mark.parametrize("counts", [(128, 100, 3), (300, 257, 380)])
def test_one_image_takes_under_20_launches_and_no_synchronization(calibrator, mode, counts):
    reference = copy.deepcopy(calibrator)
    calibrator(create_image(calibrator, counts[0]).to(DEVICE))
    for count in counts:
        raw = create_image(calibrator, count)
        inputs = raw.to(DEVICE)
        mode.launches.clear()
        mode.synchronizations.clear()
        result = calibrator(inputs)
        assert "graph" in mode.launches and len(mode.launches) < 20 and mode.synchronizations == []
        assert_same(result.to("cpu"), reference(raw), 1e-4)


@pytest.mark.parametrize("device", [DEVICE, pytest.param("cuda", marks=CUDA_MARKS)])
@pytest.mark.parametrize("box_class_count", [1, 3])
def test_candidate_features_take_one_graph_and_no_synchronization(request, device, box_class_count):
    """Only the simulated device counts launches. A GPU checks the captured graph's values."""
    mode = request.getfixturevalue("mode") if device == DEVICE else None
    build_fields = CandidateFieldBuilder()
    generator = torch.Generator().manual_seed(0)
    for detection_count, candidate_count in ((100, 380), (7, 164), (60, 270), (300, 750), (140, 900), (300, 760)):
        boxes = 100 * torch.rand(candidate_count, box_class_count, 2, 2, generator=generator).sort(2).values.flatten(2)
        probabilities = torch.randn(candidate_count, 4, generator=generator).softmax(1)
        candidates = Candidates(probabilities[:, :3], boxes, probabilities[:, 3])
        rows = torch.arange(detection_count)
        labels = rows % 3
        fields = {
            "boxes": boxes[rows, labels % box_class_count],
            "scores": probabilities[rows, labels],
            "labels": labels,
        }
        inputs = Prediction(Image(0, 100, 100), fields), candidates
        expected = build_fields(*inputs, True)
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
        if mode is not None:
            mode.launches.clear()
            mode.synchronizations.clear()
        actual = build_fields(*inputs, True)
        if mode is not None:
            assert "graph" in mode.launches and len(mode.launches) < 20 and mode.synchronizations == []
        assert torch.equal(actual["background"].cpu(), probabilities[rows, 3])
        torch.testing.assert_close(actual["evidence"].cpu(), expected["evidence"], atol=1e-3, rtol=1e-3)


def test_blocking_operations_are_counted(mode):
    values = torch.ones(3).to(DEVICE)
    for operation in (values.tolist, values.unique, values.sum().item, lambda: values[values > 0]):
        mode.synchronizations.clear()
        operation()
        assert mode.synchronizations
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(3)


@pytest.mark.parametrize(("field", "value"), [("labels", 99), ("scores", 1.5), ("boxes", torch.nan)])
def test_invalid_input_raises_in_the_same_call(calibrator, mode, field, value):
    raw = create_image(calibrator, 10)
    calibrator(raw.to(DEVICE))
    getattr(raw, field)[4] = value
    with pytest.raises(InputError, match="row 4"):
        calibrator(raw.to(DEVICE))


def test_renamed_fitted_image_gets_its_fold_model(calibrator, files, mode):
    fitted = ctxcalib.read_detections(files.detections, files.annotations).select_images([3, 4])
    expected = calibrator(fitted).select_images([0])
    renamed = fitted.select_images([0]).replace(images=[fitted.images[0]._replace(file_name="renamed.jpg")])
    assert_same(calibrator(renamed.to(DEVICE)).to("cpu"), expected)


@pytest.mark.usefixtures("short_head_training", "short_training", "mode")
@pytest.mark.parametrize("method", ["context", "cnn"])
def test_fit_with_images_on_the_device_agrees_with_the_cpu(image_dataset, method):  # noqa: F811
    annotations = ctxcalib.read_annotations(image_dataset / "val.json")
    raw = ctxcalib.read_detections(image_dataset / "val_detections.json", annotations)
    images = image_dataset / "images"
    options = {"backbone": image_dataset / "backbone", "image_side": 64, "epochs": 1, "guard": False, "method": method}
    tables = annotations.select_images(range(6)), raw.select_images(range(6))
    calibrator = ctxcalib.fit(*tables, images=images, device=DEVICE, **options).configure(precision="fp32")
    assert {tensor.device for tensor in calibrator.state_dict().values()} == {DEVICE}
    assert not torch.are_deterministic_algorithms_enabled()
    raw = raw.select_images([10, 11])
    assert_same(calibrator(raw.to(DEVICE), images).to("cpu"), calibrator(raw, images), 0.03)


@pytest.mark.usefixtures("short_head_training", "mode")
def test_audit_runs_its_image_head_on_the_device(image_dataset, monkeypatch):  # noqa: F811
    monkeypatch.setattr("ctxcalib.audit.error_classifier._MAX_EPOCH_COUNT", 1)
    monkeypatch.setattr("ctxcalib.audit.training._MAX_NOISY_COPY_COUNT", 1)
    annotations = ctxcalib.read_annotations(image_dataset / "val.json").select_images(range(12))
    options = {"images": image_dataset / "images", "backbone": image_dataset / "backbone", "image_side": 64}
    audit = ctxcalib.audit_annotations(annotations, device=DEVICE, **options)
    assert any("the image head" in finding.reason for finding in audit.findings)


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr("ctxcalib.modeling.ensemble._LOGISTIC_STEP_COUNT", 5)
    monkeypatch.setattr("ctxcalib.modeling.rescorers.context.fusion._BOX_STEP_COUNT", 2)


@pytest.mark.usefixtures("mode", "short_training")
@pytest.mark.parametrize("options", [{"evidence": "maps"}, {"booster": "paper", "evidence": "none"}])
def test_fit_on_the_device_gives_the_model_of_the_cpu(files, options):
    annotations = ctxcalib.read_annotations(files.annotations).select_images(range(24))
    raw = ctxcalib.read_detections(files.detections, files.annotations).select_images(range(24))
    features = torch.rand(len(raw), CANDIDATE_FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
    raw = raw.replace(candidate_features=features, roi_features=features[:, :6].half())
    expected, actual = (
        ctxcalib.fit(annotations, raw, device=device, epochs=1, **options) for device in ("cpu", DEVICE)
    )
    assert actual.pipeline.device == DEVICE
    assert actual.header.verdict.gain == pytest.approx(expected.header.verdict.gain, abs=1e-3)
    assert_same(actual(raw), expected(raw), 1e-3)


@pytest.mark.usefixtures("mode", "short_training")
def test_fusion_on_the_device_agrees_with_the_cpu(files):
    annotations = ctxcalib.read_annotations(files.annotations).select_images(range(10))
    first = ctxcalib.read_detections(files.detections, files.annotations).select_images(range(10))
    sources = [first, first.replace(boxes=first.boxes + 2, scores=first.scores / 2)[1:]]
    calibrator = ctxcalib.fit(annotations, sources, guard=False, epochs=1, device=DEVICE)
    expected = calibrator(sources)
    assert_same(calibrator([source.to(DEVICE) for source in sources]).to("cpu"), expected)
