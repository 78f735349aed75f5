"""Enabling the hook from a config, and deriving data loaders from one."""

import copy
from typing import Any

from mmdet.registry import DATASETS, MODELS
from mmengine.config import ConfigDict
from torch import nn

from ctxcalib.adapters.common.experiment import suppress_stdout
from ctxcalib.adapters.mmdet.convert import list_dataset_configs, load_dataset_ground_truth
from ctxcalib.adapters.mmdet.model_hook import attach
from ctxcalib.errors import InputError
from ctxcalib.structures import GroundTruth


@MODELS.register_module()
def ContextDetector(detector_type: Any, context: dict[str, Any] | None = None, **arguments: Any) -> nn.Module:
    """Build the model that `detector_type` and `arguments` describe, and attach the hook with the `context` options."""
    return attach(MODELS.build(ConfigDict(type=detector_type, **arguments)), **(context or {}))


def select_evaluation_split(cfg: Any, split: str) -> str:
    """Return `test` or `val`: the part of `cfg` whose pipeline and evaluator are used for `split`."""
    preferred, fallback = ("test", "val") if split == "test" else ("val", "test")
    return preferred if cfg.get(f"{preferred}_dataloader") else fallback


def build_dataloader_config(cfg: Any, split: str) -> Any:
    """Return the config of a loader that yields each image of `split` once, through the test pipeline."""
    test_loader = cfg.get(f"{select_evaluation_split(cfg, split)}_dataloader")
    if not test_loader or (split == "train" and not cfg.get("train_dataloader")):
        raise InputError(f"the config has no data for the {split} split; add a {split}_dataloader")
    loader = copy.deepcopy(test_loader)
    if split == "train":
        parts = copy.deepcopy(list_dataset_configs(cfg["train_dataloader"]["dataset"]))
        pipeline = list_dataset_configs(loader["dataset"])[0]["pipeline"]
        for part in parts:
            part.update(pipeline=pipeline, test_mode=True, filter_cfg=None)
        loader["dataset"] = parts[0] if len(parts) == 1 else {"type": "mmdet.ConcatDataset", "datasets": parts}
    return loader


def load_train_annotations(cfg: Any) -> list[GroundTruth]:
    """Read the annotations of each dataset of the config's `train_dataloader`, without building its pipeline."""
    configs = list_dataset_configs(cfg["train_dataloader"]["dataset"]) if cfg.get("train_dataloader") else []
    with suppress_stdout():
        datasets = [DATASETS.build({**config, "pipeline": [], "lazy_init": False}) for config in configs]
    return list(map(load_dataset_ground_truth, datasets))
