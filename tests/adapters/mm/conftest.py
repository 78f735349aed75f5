from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from tests.adapters.mm.building import CONFIG


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """A short real training run with EMA weights and the training hook."""
    cfg = Config.fromfile(CONFIG)
    cfg.work_dir = str(tmp_path_factory.mktemp("training"))
    # MMEngine would reuse an earlier run's visualizer, with that run's directory.
    cfg.merge_from_dict({"visualizer.name": Path(cfg.work_dir).name})
    cfg.train_cfg.update(max_epochs=4, val_interval=2)
    cfg.custom_hooks.append({"type": "EMAHook", "momentum": 0.3, "update_buffers": True})
    cfg.default_hooks.checkpoint.save_best = "coco/bbox_mAP"
    Runner.from_cfg(cfg).train()
    return Path(cfg.work_dir) / "epoch_4.pth"


@pytest.fixture(scope="session")
def model(trained):
    return str(trained.with_name("epoch_4.ctxcalib.safetensors"))
