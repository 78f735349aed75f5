"""Enabling the hook from a YAML or a lazy config."""

import difflib
from collections.abc import Iterable
from typing import Any, cast

import msgspec
from detectron2.config import CfgNode, instantiate
from detectron2.evaluation import COCOEvaluator, DatasetEvaluators
from detectron2.modeling import META_ARCH_REGISTRY
from omegaconf import OmegaConf
from torch import nn

from ctxcalib.adapters.detectron2.evaluator import ContextEvaluator
from ctxcalib.adapters.detectron2.model_hook import attach
from ctxcalib.errors import InputError
from ctxcalib.settings import FitSettings, HookSettings

_SIZE_KEYS = ("MIN_SIZE_TEST", "MAX_SIZE_TEST")


def add_context_config(cfg: CfgNode) -> CfgNode:
    """Add the CONTEXT section's defaults, before a YAML file is merged."""
    if "CONTEXT" not in cfg:
        defaults = {
            field.name.upper(): _get_yaml_default(field)
            for field in cast(msgspec.inspect.StructType, msgspec.inspect.type_info(HookSettings)).fields
        }
        cfg.CONTEXT = CfgNode({"DETECTOR": "GeneralizedRCNN", **defaults})
        cfg.CONTEXT.FIT = CfgNode(new_allowed=True)
    return cfg


def _get_yaml_default(field: msgspec.inspect.Field) -> Any:
    """YAML configs fix each key's type, so an optional setting is off at 0.0 or "" and not at None."""
    if field.default is not None:
        return field.default
    variants = (
        variant.type if isinstance(variant, msgspec.inspect.Metadata) else variant
        for variant in cast(msgspec.inspect.UnionType, field.type).types
    )
    return 0.0 if any(isinstance(variant, msgspec.inspect.FloatType) for variant in variants) else ""


def check_context_keys(keys: Iterable[str]) -> None:
    """Raise an `InputError` if one of the dotted `keys` is under CONTEXT and is not an option."""
    known_keys = [
        *(f"CONTEXT.{name.upper()}" for name in ("detector", "fit", *HookSettings.__struct_fields__)),
        *(f"CONTEXT.FIT.{name.upper()}" for name in ("dataset", *FitSettings.__struct_fields__)),
    ]
    for key in keys:
        if key.startswith("CONTEXT.") and key not in known_keys:
            closest_key = difflib.get_close_matches(key.upper(), known_keys, 1, 0)[0]
            raise InputError(f"the config key {key} does not exist; the most similar one is {closest_key}")


def get_fit_options(cfg: CfgNode) -> dict[str, Any]:
    """Return CONTEXT.FIT with lower-case keys."""
    return {name.lower(): value for name, value in cfg.CONTEXT.FIT.items()}


@META_ARCH_REGISTRY.register()
def ContextDetector(cfg: CfgNode) -> nn.Module:
    """Build the model that CONTEXT.DETECTOR names, and attach the hook."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.META_ARCHITECTURE = add_context_config(cfg).CONTEXT.DETECTOR
    # A config that allows new keys accepts a misspelled one.
    check_context_keys(f"CONTEXT.{name}" for name in cfg.CONTEXT)
    check_context_keys(f"CONTEXT.FIT.{name.upper()}" for name in cfg.CONTEXT.FIT)
    return attach(
        META_ARCH_REGISTRY.get(cfg.CONTEXT.DETECTOR)(cfg),
        checkpoint=cfg.MODEL.WEIGHTS,
        dataset_name=next(iter(cfg.DATASETS.TEST), None),
        image_format=cfg.INPUT.FORMAT,
        input_size=[cfg.INPUT[key] for key in _SIZE_KEYS],
        **{name: value for name in HookSettings.__struct_fields__ if (value := cfg.CONTEXT[name.upper()])},
    )


def context_detector(detector_type: Any, context: Any, **arguments: Any) -> nn.Module:
    """A lazy config's `model._target_`: build `detector_type` from `arguments`, and attach the hook."""
    return attach(instantiate({"_target_": detector_type, **arguments}), **context)


def context_evaluator(
    evaluator_type: Any, context_dataset: Any, model: Any = None, options: Any = None, **arguments: Any
) -> ContextEvaluator:
    """A lazy config's `evaluator._target_`: build `evaluator_type` from `arguments`, and wrap it."""
    name = arguments.get("dataset_name") or context_dataset
    evaluator = instantiate({"_target_": evaluator_type, **arguments})
    return ContextEvaluator(
        name if isinstance(name, str) else name[0], evaluator=evaluator, model=model, options=options
    )


def combine_evaluators(**evaluators: Any) -> DatasetEvaluators:
    return DatasetEvaluators(list(evaluators.values()))


def wrap_evaluator(dataloader: Any) -> None:
    """Make a lazy config's `dataloader.evaluator` build a ContextEvaluator."""
    if OmegaConf.is_list(dataloader.get("evaluator")):
        # With the indices as keys, overrides and relative interpolations stay valid.
        parts = cast(list, OmegaConf.to_container(dataloader.evaluator))
        dataloader.evaluator = {"_target_": combine_evaluators} | {str(index): part for index, part in enumerate(parts)}
    node = dataloader.get("evaluator")
    if not OmegaConf.is_dict(node) or node.get("_target_") in (None, ContextEvaluator, context_evaluator):
        return
    if node._target_ is COCOEvaluator:
        node._target_ = ContextEvaluator
    elif "dataset_name" in node or OmegaConf.select(dataloader, "test.dataset.names"):
        node.context_dataset = None if "dataset_name" in node else "${..test.dataset.names}"
        node.evaluator_type = node._target_
        node._target_ = context_evaluator


def add_context(model: Any, dataloader: Any = None, **options: Any) -> None:
    """Enable the hook in a lazy config.

    Targets are swapped, not nested, so that overrides and relative interpolations stay valid.

    Args:
        model: the config's `model` node.
        dataloader: its `dataloader` node, whose evaluator becomes a ContextEvaluator.
        options: fields of `HookSettings`.
    """
    if "detector_type" not in model:
        model.detector_type = model._target_
        model._target_ = context_detector
        model.context = {
            "checkpoint": "${oc.select:train.init_checkpoint,null}",
            "dataset_name": "${oc.select:dataloader.test.dataset.names,null}",
            "image_format": "${oc.select:dataloader.test.mapper.image_format,null}",
            "input_size": "${oc.select:dataloader.test.mapper.augmentations.0.short_edge_length,null}",
            **msgspec.structs.asdict(HookSettings()),
        }
    model.context.update(options)
    if dataloader is not None:
        wrap_evaluator(dataloader)
