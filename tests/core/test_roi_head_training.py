"""The RoI head's training does not depend on how its steps are run."""

from types import SimpleNamespace

import pytest
import torch

import ctxcalib
from ctxcalib.modeling.image_features.roi_head import training
from ctxcalib.modeling.image_features.roi_head.network import RoiHead
from ctxcalib.modeling.metadata import RoiHeadConfig
from ctxcalib.modeling.train_loop import minimize, use_seed
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads, use_deterministic_algorithms
from tests.core.test_replay import DEVICES

CONFIG = RoiHeadConfig(feature_channels=24, hidden_channels=24, grid_size=6, batch_size=16, max_steps=14)


def train_head(files, device, precision):
    ground_truth = ctxcalib.read_annotations(files.annotations).to(device)
    with use_seed(0), use_deterministic_algorithms(ground_truth.device):
        maps = torch.randn(len(ground_truth.images), 5, 5, CONFIG.feature_channels).half().to(device)
        loader = SimpleNamespace(iterate=lambda batches: (maps[batch] for batch in batches))
        head = RoiHead(CONFIG, len(ground_truth.categories)).to(device)
        head.precision = precision
        training.train_roi_head(head, CONFIG, ground_truth, loader, CONFIG.max_steps)
    return head.state_dict()


@pytest.mark.parametrize("device", DEVICES)
def test_replayed_steps_give_the_same_head(files, device, monkeypatch):
    """Only a GPU replays this network by default."""

    def train(is_static):
        monkeypatch.setattr(training, "minimize", lambda *args, **kw: minimize(*args, **kw | {"is_static": is_static}))
        return train_head(files, device, "auto" if device == "cuda" else "fp32")

    torch.testing.assert_close(train(True), train(False), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_steps_use_the_current_weights_within_a_fit(files, device):
    """Autocast keeps its casts of the weights until the outermost autocast block ends, even a disabled one."""
    expected = train_head(files, device, "bf16")
    with disable_autocast_and_dynamic_threads(torch.device(device)):
        torch.testing.assert_close(train_head(files, device, "bf16"), expected, atol=1e-4, rtol=1e-4)
