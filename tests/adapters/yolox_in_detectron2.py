"""A Detectron2 meta-architecture around MMDetection's YOLOX, so that the same weights run in both loops."""

import torch
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from mmdet.apis import inference_detector, init_detector


@META_ARCH_REGISTRY.register()
class WrappedYolox(torch.nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.yolox = init_detector(cfg.MODEL.YOLOX_CONFIG, palette="coco", device="cpu")

    def forward(self, batched_inputs):
        outputs = []
        for record in batched_inputs:
            detections = inference_detector(self.yolox, record["image"].permute(1, 2, 0).numpy()).pred_instances
            fields = {
                "pred_boxes": Boxes(detections.bboxes),
                "scores": detections.scores,
                "pred_classes": detections.labels,
            }
            outputs.append({"instances": Instances((record["height"], record["width"]), **fields)})
        return outputs
