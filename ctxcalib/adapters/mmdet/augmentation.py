"""Test-time augmentation."""

from functools import partial, wraps
from typing import Any

from mmdet.structures.bbox import bbox_flip
from mmengine.model import BaseTTAModel
from torch import nn

from ctxcalib.adapters.common.postprocessor import get_postprocessor
from ctxcalib.adapters.common.predictions import Fields

_run_views = BaseTTAModel.test_step


@wraps(_run_views)
def _run_test_step(self: BaseTTAModel, data: Any) -> list:
    run_views = partial(_run_views, self, data)
    hook = get_postprocessor(self.module)
    if hook is None:
        return run_views()
    views: list[list[Fields]] = []

    def record_view(detector: nn.Module, args: tuple, samples: list) -> None:
        views.extend([] for _ in samples[len(views) :])
        for image_views, sample in zip(views, samples, strict=True):
            image_views.append(_read_view(sample))

    with self.module.register_forward_hook(record_view):
        return hook.run_tta(self.module, run_views, views)


def _read_view(sample: Any) -> Fields:
    """A view's boxes are at the original scale, but still flipped."""
    instances = sample.pred_instances
    boxes = instances.bboxes
    if sample.get("flip"):
        boxes = bbox_flip(boxes, sample.ori_shape, sample.flip_direction)
    return {"boxes": boxes, "scores": instances.scores, "labels": instances.labels}


def patch_tta_models() -> None:
    """Make every TTA model rescore once, after the merge, if its detector has the hook.

    The base class is patched because a config may give a TTA model as a class, which bypasses the registry.
    """
    BaseTTAModel.test_step = _run_test_step
