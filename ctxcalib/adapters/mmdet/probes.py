"""Capturing the pre-NMS candidates of R-CNN, DETR and dense heads."""

from functools import partial
from typing import Any

import torch
from mmdet.models import BBoxHead, CascadeRoIHead, DETRHead, StandardRoIHead, YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, cat_boxes, get_box_tensor
from torch import Tensor, nn

from ctxcalib.adapters.common.probing import MapProbe, Probe, flatten_dense_outputs, select_dense_candidates
from ctxcalib.modeling.rescorers.context.candidates import Candidates


class RoiProbe:
    has_background = True

    def __init__(self, backbone: nn.Module, extractors: list[nn.Module], heads: list[nn.Module]) -> None:
        self._rois = torch.zeros(0, 5)
        self._stages: dict[nn.Module, tuple[Tensor, Tensor, Tensor]] = {}
        backbone.register_forward_pre_hook(self._on_backbone)
        for extractor in extractors:
            extractor.register_forward_pre_hook(self._on_extractor)
        for head in heads:
            head.register_forward_hook(self._on_head)

    def _on_backbone(self, backbone: nn.Module, args: tuple) -> None:
        self._stages = {}

    def _on_extractor(self, extractor: nn.Module, args: tuple) -> None:
        # Mask heads may share the extractor, and run after the box head has taken its RoIs.
        self._rois = args[1].detach()

    def _on_head(self, head: nn.Module, args: tuple, output: tuple) -> None:
        # SCNet runs its last box head again, for the masks.
        if not head.training:
            self._stages.setdefault(head, (self._rois, output[0].detach(), output[1].detach()))

    def pop(self, outputs: list) -> list[Candidates] | None:
        stages = self._stages
        self._stages = {}
        if not stages or not outputs:
            return None
        # A cascade keeps its last stage's boxes and averages the logits.
        head: Any = list(stages)[-1]
        rois, _, deltas = stages[head]
        logits: Any = sum(stage[1] for stage in stages.values()) / len(stages)
        candidates = []
        for image, sample in enumerate(outputs):
            rows = rois[:, 0] == image
            (dense,) = head.predict_by_feat([rois[rows]], [logits[rows]], [deltas[rows]], [sample.metainfo], None, True)
            # Without a RoI, the head gives flat tensors.
            scores = dense.scores.reshape(len(dense), head.num_classes + 1)
            candidates.append(Candidates(scores[:, :-1], dense.bboxes.unflatten(1, (-1, 4)), scores[:, -1]))
        return candidates


class QueryProbe:
    def __init__(self, head: Any) -> None:
        self.has_background = _is_softmax(head)
        self._output: tuple[Tensor, Tensor] | None = None
        head.register_forward_hook(self._on_head)

    def _on_head(self, head: Any, args: tuple, output: tuple) -> None:
        self._output = None if head.training else (output[0][-1].detach(), output[1][-1].detach())

    def pop(self, outputs: list) -> list[Candidates] | None:
        output = self._output
        self._output = None
        if output is None or not outputs:
            return None
        candidates = []
        for sample, logits, boxes in zip(outputs, *output, strict=True):
            # The same operations as in the head, so that half precision rounds identically.
            input_size = torch.tensor(tuple(sample.img_shape[1::-1]) * 2, device=boxes.device)
            corners = (bbox_cxcywh_to_xyxy(boxes).float() * input_size).clamp(min=0).minimum(input_size).to(boxes.dtype)
            corners = _scale_to_original(corners, sample)[:, None]
            if self.has_background:
                probabilities = logits.softmax(-1)
                candidates.append(Candidates(probabilities[:, :-1], corners, probabilities[:, -1]))
            else:
                candidates.append(Candidates(logits.sigmoid(), corners))
        return candidates


class DenseProbe:
    has_background = False

    def __init__(self, head: Any) -> None:
        self._head = head
        self._output: tuple | None = None
        self._priors: tuple[Any, Any] = None, None
        head.register_forward_hook(self._on_head)

    def _on_head(self, head: nn.Module, args: tuple, output: tuple) -> None:
        self._output = None if head.training else tuple([level.detach() for level in part] for part in output[:3])

    def pop(self, outputs: list) -> list[Candidates] | None:
        output = self._output
        self._output = None
        if output is None or not outputs or len({level.shape[1] for level in output[0]}) > 1:
            return None
        logits, deltas, *factors = map(flatten_dense_outputs, output, (self._head.cls_out_channels, 4, 1))
        priors = self._get_priors(output[0])
        return [
            select_dense_candidates(
                logits[image],
                deltas[image],
                factors[0][image] if factors else None,
                sample.pred_instances.scores,
                partial(self._decode, priors, sample),
            )
            for image, sample in enumerate(outputs)
        ]

    def _get_priors(self, levels: list[Tensor]) -> Any:
        layout = [level.shape[2:] for level in levels], levels[0].dtype, levels[0].device
        if layout != self._priors[0]:
            strides = {"with_stride": True} if isinstance(self._head, YOLOXHead) else {}
            self._priors = layout, cat_boxes(self._head.prior_generator.grid_priors(*layout, **strides))
        return self._priors[1]

    def _decode(self, priors: Any, sample: Any, rows: Tensor, deltas: Tensor) -> Tensor:
        if isinstance(self._head, YOLOXHead):
            return _scale_to_original(self._head._bbox_decode(priors[rows], deltas), sample)
        boxes = self._head.bbox_coder.decode(priors[rows], deltas, max_shape=sample.img_shape)
        return _scale_to_original(get_box_tensor(boxes), sample)


def _scale_to_original(boxes: Tensor, sample: Any) -> Tensor:
    return boxes / boxes.new_tensor(sample.get("scale_factor", (1, 1))).repeat(2)


def find_probe(detector: nn.Module) -> Probe | None:
    """Attach a probe and return it; None for a head with custom decoding (GFL, CenterNet, Grounding DINO)."""
    roi_head: Any = getattr(detector, "roi_head", None)
    if isinstance(roi_head, StandardRoIHead | CascadeRoIHead) and roi_head.with_bbox:
        heads = _list_stages(roi_head.bbox_head)
        if all(_inherits_decoding(BBoxHead, head) and _is_softmax(head) and head.with_reg for head in heads):
            return RoiProbe(detector.get_submodule("backbone"), _list_stages(roi_head.bbox_roi_extractor), heads)
    head: Any = None if roi_head else getattr(detector, "bbox_head", None)
    if isinstance(head, DETRHead):
        # Only DETR's decoding guarantees class logits. A grounding head has token logits, of any width.
        return QueryProbe(head) if _inherits_decoding(DETRHead, head, ("_predict_by_feat_single",)) else None
    has_standard_decoding = (
        _inherits_decoding(BaseDenseHead, head) and getattr(getattr(head, "bbox_coder", None), "encode_size", 0) == 4
    )
    return (
        DenseProbe(head)
        if (has_standard_decoding and getattr(head, "use_sigmoid_cls", 0)) or _inherits_decoding(YOLOXHead, head)
        else None
    )


def find_map_probe(detector: Any) -> MapProbe | None:
    backbone = getattr(detector, "backbone", None)
    return None if backbone is None else MapProbe(backbone, detector.neck if detector.with_neck else backbone)


def _list_stages(module: nn.Module) -> list[Any]:
    return list(module) if isinstance(module, nn.ModuleList) else [module]


def _is_softmax(head: Any) -> bool:
    return not getattr(head.loss_cls, "use_sigmoid", False) and not getattr(head, "custom_activation", False)


def _inherits_decoding(
    base_class: type, head: Any, method_names: tuple[str, ...] = ("predict_by_feat", "_predict_by_feat_single")
) -> bool:
    return isinstance(head, base_class) and all(
        getattr(type(head), method_name) is getattr(base_class, method_name) for method_name in method_names
    )
