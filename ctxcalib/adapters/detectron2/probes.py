"""Capturing the pre-NMS candidates of R-CNN heads (standard, Res5, cascade) and of RetinaNet."""

from functools import partial
from typing import Any

import torch
from detectron2.modeling import RetinaNet
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import Tensor, nn

from ctxcalib.adapters.common.probing import MapProbe, Probe, flatten_dense_outputs, select_dense_candidates
from ctxcalib.adapters.detectron2.convert import get_batched_inputs
from ctxcalib.modeling.rescorers.context.candidates import Candidates


class RoiProbe:
    def __init__(self, heads: nn.Module, pooler: nn.Module, predictors: list[nn.Module]) -> None:
        self.has_background = not any(getattr(predictor, "use_sigmoid_ce", False) for predictor in predictors)
        self._sizes: list[tuple[int, int]] = []
        self._proposal_boxes: list[Any] = []
        self._stages: list[tuple[Any, Any, list[Any]]] = []
        heads.register_forward_pre_hook(self._on_heads)
        pooler.register_forward_pre_hook(self._on_pooler)
        for predictor in predictors:
            predictor.register_forward_hook(self._on_predictor)

    def _on_heads(self, heads: nn.Module, args: tuple) -> None:
        self._stages = []
        self._sizes = getattr(args[0], "image_sizes", []) if args else []

    def _on_pooler(self, pooler: nn.Module, args: tuple) -> None:
        self._proposal_boxes = [] if pooler.training else args[1]

    def _on_predictor(self, predictor: nn.Module, args: tuple, predictions: Any) -> None:
        if not predictor.training:
            self._stages.append((predictor, tuple(part.detach() for part in predictions), self._proposal_boxes))

    def pop(self, outputs: list) -> list[Candidates] | None:
        stages = self._stages
        self._stages = []
        if not stages or len(outputs) != len(self._sizes):
            return None
        by_stage = []
        for predictor, predictions, proposal_boxes in stages:
            proposals = [
                Instances(size, proposal_boxes=boxes) for size, boxes in zip(self._sizes, proposal_boxes, strict=True)
            ]
            by_stage.append(predictor.predict_probs(predictions, proposals))
        candidates = []
        # A cascade keeps its last stage's boxes and averages the probabilities.
        for image, boxes in enumerate(predictor.predict_boxes(predictions, proposals)):
            probabilities: Any = sum(stage[image] for stage in by_stage) * (1.0 / len(by_stage))
            boxes = _scale_to_original(boxes.unflatten(1, (-1, 4)), self._sizes[image], outputs[image])
            candidates.append(
                Candidates(probabilities[:, :-1], boxes, probabilities[:, -1] if self.has_background else None)
            )
        return candidates


class RetinaProbe:
    has_background = False

    def __init__(self, detector: Any) -> None:
        self._detector = detector
        self._sizes: list[Any] = []
        self._tables: tuple[Tensor, Tensor] | None = None
        self._anchors: list[Any] = []
        detector.register_forward_pre_hook(self._on_detector, with_kwargs=True)
        detector.head.register_forward_hook(self._on_head)
        detector.anchor_generator.register_forward_hook(self._on_anchors)

    def _on_detector(self, detector: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._sizes = [record["image"].shape[1:] for record in get_batched_inputs(args, kwargs)]

    def _on_head(self, head: nn.Module, args: tuple, output: tuple) -> None:
        if not head.training:
            self._tables = (
                flatten_dense_outputs(output[0], self._detector.num_classes),
                flatten_dense_outputs(output[1], 4),
            )

    def _on_anchors(self, generator: nn.Module, args: tuple, anchors: list[Any]) -> None:
        self._anchors = anchors

    def pop(self, outputs: list) -> list[Candidates] | None:
        tables = self._tables
        self._tables = None
        if tables is None or not outputs:
            return None
        anchors = torch.cat([level.tensor for level in self._anchors])
        return [
            select_dense_candidates(
                logits, deltas, None, output["instances"].scores, partial(self._decode, anchors, size, output)
            )
            for logits, deltas, size, output in zip(*tables, self._sizes, outputs, strict=True)
        ]

    def _decode(self, anchors: Tensor, size: Any, output: Any, rows: Tensor, deltas: Tensor) -> Tensor:
        return _scale_to_original(self._detector.box2box_transform.apply_deltas(deltas, anchors[rows]), size, output)


def _scale_to_original(boxes: Tensor, size: tuple[int, int], output: Any) -> Tensor:
    original_size = boxes.new_tensor(output["instances"].image_size[::-1] * 2, dtype=torch.float32)
    return (boxes * original_size / original_size.new_tensor(tuple(size)[::-1] * 2)).clamp(min=0).minimum(original_size)


def find_probe(detector: nn.Module) -> Probe | None:
    """Attach a probe to the detector's head and return it; None for a custom head."""
    if isinstance(detector, RetinaNet):
        return RetinaProbe(detector)
    heads: Any = getattr(detector, "roi_heads", None)
    pooler = getattr(heads, "box_pooler", None) or getattr(heads, "pooler", None)
    predictor = getattr(heads, "box_predictor", None)
    predictors: list[Any] = list(predictor) if isinstance(predictor, nn.ModuleList) else [predictor]
    is_supported = all(isinstance(stage, FastRCNNOutputLayers) for stage in predictors)
    return RoiProbe(heads, pooler, predictors) if is_supported and pooler else None


def find_map_probe(detector: nn.Module) -> MapProbe | None:
    backbone = getattr(detector, "backbone", None)
    return MapProbe(backbone, backbone) if isinstance(backbone, nn.Module) else None
