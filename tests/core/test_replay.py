"""A replayed function or training step has the effect of running it."""

import copy

import pytest
import torch
from torch import nn

from ctxcalib import Calibrator, Categories
from ctxcalib.modeling.metadata import DetectorFeatureInfo
from ctxcalib.modeling.optimizers import AdamW, Muon
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.modeling.rescorers import ModelSpec
from ctxcalib.modeling.rescorers.context.candidates import CANDIDATE_FEATURE_COUNT
from ctxcalib.modeling.train_loop import minimize, use_seed
from ctxcalib.runtime.replay import ReplayedFunction
from ctxcalib.runtime.replay.recording import record_operations
from tests.core.test_calibrator import CUDA_MARKS, assert_same
from tests.synthetic import create_random_detections

DEVICES = ["cpu", pytest.param("cuda", marks=CUDA_MARKS)]


def compute_outputs(values, weights):
    totals = torch.zeros(3, device=values.device)
    totals += values.sum(0)
    scaled = 2 - values @ weights[0]
    scaled[:, 1].clamp_(min=2)
    scaled.unsqueeze_(0)
    order = values[:, 0].sort(stable=True).indices
    counts = torch.zeros_like(order).scatter_add_(0, order % 2, order)
    return totals, scaled * torch.arange(3, device=values.device), values.T.reshape(-1)[1:], counts / 3, order // 2


@pytest.mark.parametrize("device", DEVICES)
def test_replay_follows_changes_of_inputs_and_weights(device):
    values, weights = torch.zeros(5, 3, device=device), torch.zeros(2, 3, 3, device=device)
    python_calls = []

    def run():
        python_calls.append(None)
        return compute_outputs(values, weights)

    function = ReplayedFunction(run, values.device)
    with use_seed(0):
        for _ in range(20):
            values.copy_(torch.randn(5, 3))
            weights.copy_(torch.randn(2, 3, 3))
            torch.testing.assert_close(function(), compute_outputs(values, weights))
    assert len(python_calls) < 10


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_replayed_model_repeats_its_first_result_with_every_input_and_option(files, device, dtype):
    with use_seed(0):
        header = Calibrator.load(files.model).header
        features = DetectorFeatureInfo(True, 6)
        pipeline = Pipeline(ModelSpec.from_metadata(header)._replace(detector_features=features))
        for parameter in pipeline.parameters():
            nn.init.normal_(parameter, std=0.1)
        raw = create_random_detections([15], len(header.categories) + 1)
        raw = raw.replace(
            categories=Categories.from_names([*header.categories.names, "unknown"]),
            boxes=raw.boxes.to(dtype),
            scores=raw.scores.to(dtype),
            candidate_features=torch.rand(len(raw), CANDIDATE_FEATURE_COUNT),
            roi_features=torch.rand(len(raw), features.map_width).half(),
        ).to(device)
    for options in ({}, {"boost_scores": True}, {"probability_as_score": True}):
        calibrator = Calibrator(header, pipeline).configure(**options)
        expected = calibrator(raw)
        for count in range(1, 12):
            with torch.inference_mode(count % 3 == 2):
                calibrator(raw[:count])
        assert_same(calibrator(raw), expected, 0)


def test_recording_omits_views_constants_and_unused_results():
    values = torch.ones(4)
    operations, _ = record_operations(lambda: (values.exp(), values[1:] * (torch.arange(3) + 1))[1:])
    assert [operation.operator for operation in operations] == [torch.ops.aten.mul.Tensor]


def test_reading_a_value_cannot_be_recorded():
    values = torch.ones(4)
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        record_operations(lambda: (values if values.sum() > 0 else -values,))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer_type", [AdamW, Muon])
def test_replayed_training_gives_the_same_model(device, optimizer_type):
    with use_seed(0):
        inputs = torch.randn(101, 24).to(device)
        initial = nn.Sequential(nn.Linear(24, 24, bias=False), nn.BatchNorm1d(24), nn.GELU(), nn.Linear(24, 1))

    def train(is_static):
        model = copy.deepcopy(initial).to(device)
        with use_seed(0):
            minimize(
                lambda rows: (model(inputs[rows])[:, 0] - inputs[rows, 0]).square().mean(),
                optimizer_type(model.parameters(), 0.01, 0.1, *[0.5] * (optimizer_type is Muon)),
                lambda: torch.arange(len(inputs), device=device),
                epochs=12,
                batch_size=30,
                description="",
                max_gradient_norm=1.0,
                is_static=is_static,
            )
        assert (model(inputs)[:, 0] - inputs[:, 0]).square().mean() < 0.2
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), atol=1e-4, rtol=1e-4)


def test_adamw_takes_the_steps_of_torch():
    with use_seed(0):
        actual = [torch.randn(3, 2, requires_grad=True), torch.randn(4, requires_grad=True)]
        expected = copy.deepcopy(actual)
        optimizer = AdamW(actual, 0.2, [0.1, 0.5], (0.9, 0.98))
        groups = [{"params": [expected[0]], "weight_decay": 0.1}, {"params": [expected[1]], "weight_decay": 0.5}]
        reference = torch.optim.AdamW(groups, 0.1, (0.9, 0.98))
        for _ in range(10):
            for left, right in zip(actual, expected, strict=True):
                left.grad = right.grad = torch.randn_like(left)
            optimizer.step(torch.tensor(0.5))
            reference.step()
    torch.testing.assert_close(actual, expected)
