import re
from pathlib import Path

import mmdet.registry
import torch
from mmdet.apis import init_detector
from mmengine.config import Config
from mmengine.registry import Registry
from mmengine.runner import Runner

from tests.synthetic import NAMES

ROOT = Path(__file__).parents[3]
CONFIG = ROOT / "demo" / "detector.py"
MMDET_DATA_DIRECTORY = Path(mmdet.__file__).parent / ".mim"


def run_test_loop(checkpoint, directory, **changes):
    cfg = Config.fromfile(CONFIG)
    cfg.merge_from_dict({"work_dir": str(directory), "load_from": str(checkpoint), **changes})
    if cfg.model.type != "ContextDetector":
        del cfg.model.detector_type
    return Runner.from_cfg(cfg).test()


def build_small_config(name):
    """A shipped config with four classes, small images and narrow layers."""
    text = Config.fromfile(MMDET_DATA_DIRECTORY / "configs" / name).pretty_text.replace(
        "num_classes=80", "num_classes=4"
    )
    for size, small_size in {800: 96, 1333: 128, 640: 128, 416: 128, 900: 30}.items():
        text = re.sub(rf"\b{size}\b", str(small_size), text)
    cfg = Config.fromstring(text.replace("num_layers=6", "num_layers=2"), ".py")
    model = cfg.model
    cfg.custom_hooks = []
    if model.backbone.type == "ResNet":
        model.backbone.base_channels = 8
        model.neck.in_channels = [channels // 8 for channels in model.neck.in_channels]
    if "rpn" in model.test_cfg:
        model.test_cfg.rpn.max_per_img = 30
    model.test_cfg.get("rcnn", model.test_cfg).update(
        max_per_img=100 if model.type == "DETR" else 12, score_thr=1e-5 * (100 if model.type == "YOLOX" else 1)
    )
    cfg.test_dataloader.update(num_workers=0, persistent_workers=False, batch_size=3)
    cfg.test_dataloader.dataset.metainfo = {"classes": NAMES}
    cfg.val_dataloader = cfg.test_dataloader
    return cfg


def build_small_detector(name, **context):
    """Build the detector of `build_small_config(name)` with the hook and random weights."""
    cfg = build_small_config(name)
    cfg.model.update(type="ContextDetector", detector_type=cfg.model.type, context=context)
    torch.manual_seed(0)
    detector = init_detector(cfg, palette="random", device="cpu")
    detector.dataset_meta["classes"] = NAMES
    return detector


def build_pure_python_config():
    """Return the text of the demo's config without ctxcalib, with imported classes as types and no default scope."""
    cfg = Config.fromfile(CONFIG)
    cfg.model.type = cfg.model.pop("detector_type")
    cfg.val_evaluator.type = cfg.test_evaluator.type = "CocoMetric"
    cfg.merge_from_dict({"default_scope": None, "custom_hooks": [], "custom_imports": None})
    imports = set()

    def import_type(match):
        registries = [
            value for value in vars(mmdet.registry).values() if isinstance(value, Registry) and value.scope == "mmdet"
        ]
        found = next(filter(None, (registry.get(match[1]) for registry in registries)), None)
        if found is None:
            return match[0]
        imports.add(f"from {found.__module__} import {found.__name__}\n")
        return f"type={found.__name__}"

    text = Config(cfg.to_dict(), format_python_code=False).pretty_text
    text = re.sub(r"\btype='([A-Z]\w+)'", import_type, re.sub(r"_scope_='mmdet',", "", text))
    return "".join(sorted(imports)) + text
