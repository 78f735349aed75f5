"""Every entry point of a detector rescores exactly once, or raises."""

import copy

import pytest
import torch
from detectron2.data import build_detection_test_loader
from detectron2.modeling import build_model
from detectron2.modeling.test_time_augmentation import GeneralizedRCNNWithTTA

import ctxcalib
from tests.adapters.d2.building import CONFIGS, build_small_config

pytestmark = pytest.mark.usefixtures("sample_image")


@pytest.fixture
def cfg(files):
    return build_small_config(CONFIGS / "faster_rcnn_R_50_FPN.yaml", **{"CONTEXT.MODEL": str(files.model)})


@pytest.fixture
def inputs(cfg):
    with torch.no_grad():
        yield next(iter(build_detection_test_loader(cfg, "scenes_test")))


def test_inference_matches_forward(cfg, inputs):
    detector = copy.deepcopy(build_model(cfg).eval())
    expected = detector(inputs)[0]["instances"]
    actual = detector.inference(batched_inputs=inputs)[0]["instances"]
    detector.context_hook.enabled = False
    raw = detector.inference(inputs)[0]["instances"]
    assert len(raw) > 1 and not torch.equal(actual.scores, raw.scores)
    assert torch.equal(actual.raw_scores, raw.scores)
    for name in ("scores", "probability", "background"):
        assert torch.equal(actual.get(name), expected.get(name))


def test_detected_instances_argument_is_not_rescored(cfg, inputs):
    detector = build_model(cfg).eval()
    instances = detector(inputs)[0]["instances"]
    instances.scores = torch.full_like(instances.scores, 0.25)
    assert detector.inference(inputs, [instances])[0]["instances"].scores.unique().tolist() == [0.25]


def test_outputs_that_cannot_be_rescored_are_rejected(cfg, inputs):
    detector = build_model(cfg).eval()
    with pytest.raises(ctxcalib.InputError, match="do_postprocess=False"):
        detector.inference(inputs, do_postprocess=False)
    with pytest.raises(ctxcalib.InputError, match="ContextRCNNWithTTA"):
        GeneralizedRCNNWithTTA(cfg, detector)(inputs)
    detector.context_hook.enabled = False
    assert len(detector.inference(inputs, do_postprocess=False)[0]) > 1


def run_as_export_script(model, inputs):
    return [{"instances": model.inference(inputs, do_postprocess=False)[0]}]


@pytest.mark.parametrize("run_model", [run_as_export_script, torch.nn.Module.__call__])
def test_tracing_is_rejected(cfg, inputs, run_model):
    detector = build_model(cfg).eval().requires_grad_(False)
    with pytest.raises(ctxcalib.InputError, match="ctxcalib export"):
        torch.jit.trace(
            lambda image: run_model(detector, [{"image": image}])[0]["instances"].scores, inputs[0]["image"]
        )


def test_scripting_is_rejected(cfg):
    with pytest.raises(ctxcalib.InputError, match="ctxcalib export"):
        torch.jit.script(build_model(cfg).eval())
