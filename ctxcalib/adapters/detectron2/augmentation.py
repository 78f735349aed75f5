"""Test-time augmentation."""

from functools import partial
from typing import Any

from detectron2.modeling.test_time_augmentation import GeneralizedRCNNWithTTA

from ctxcalib.adapters.common.postprocessor import get_postprocessor
from ctxcalib.adapters.common.predictions import Fields
from ctxcalib.adapters.detectron2.convert import Record


class ContextRCNNWithTTA(GeneralizedRCNNWithTTA):
    """GeneralizedRCNNWithTTA, which bypasses forward hooks, with rescoring after the views are merged."""

    def __call__(self, batched_inputs: list[Record]) -> list[Record]:
        run_views = partial(super().__call__, batched_inputs)
        hook = get_postprocessor(self.model)
        self._views: list[list[Fields]] = []
        return run_views() if hook is None else hook.run_tta(self.model, run_views, self._views, batched_inputs)

    def _batch_inference(self, batched_inputs: list[Record], detected_instances: Any = None) -> list:
        self._view_outputs = super()._batch_inference(batched_inputs, detected_instances)
        return self._view_outputs

    def _get_augmented_boxes(self, augmented_inputs: list[Record], tfms: list) -> tuple:
        boxes, *others = super()._get_augmented_boxes(augmented_inputs, tfms)
        pairs = zip(boxes.split([len(output) for output in self._view_outputs]), self._view_outputs, strict=True)
        self._views.append(
            [{"boxes": part, "scores": output.scores, "labels": output.pred_classes} for part, output in pairs]
        )
        return boxes, *others
