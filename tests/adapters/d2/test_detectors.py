import copy

import pytest
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

from tests.adapters.checks import assert_background_matches_boxes, check_hook_evaluator_and_fit
from tests.adapters.d2.building import build_small_config

MASKS = [("mask", "segm")]
KEYPOINTS = [("keypoint", "keypoints")]
DETECTORS = {
    "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml": [],
    "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml": [],
    "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml": MASKS,
    "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml": KEYPOINTS,
    "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml": MASKS,
    "COCO-Detection/retinanet_R_50_FPN_1x.yaml": [],
    "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml": MASKS,
}
SMALL_HEADS = {
    "DATASETS.TRAIN": ("keypoints_coco_2017_train",),
    "MODEL.RETINANET.NUM_CLASSES": 4,
    "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
}


@pytest.mark.parametrize("name", DETECTORS, ids=lambda name: name.split("/")[1][:-8])
def test_detector_supports_hook_evaluator_and_fit(name, sample_image, scenes, tmp_path, monkeypatch):
    cfg = build_small_config(model_zoo.get_config_file(name), **SMALL_HEADS)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    detector = build_model(cfg)
    if DETECTORS[name] == MASKS:
        detector.roi_heads.mask_head.predictor.bias.data += 1
    DetectionCheckpointer(detector, str(tmp_path)).save("weights")
    paths = tmp_path / "config.yaml", tmp_path / "weights.pth", scenes, tmp_path
    check_hook_evaluator_and_fit(*paths, monkeypatch, "retinanet" not in name, DETECTORS[name])


@pytest.mark.parametrize(
    "name", ["COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml"]
)
def test_background_is_exact_in_half_precision_and_in_copy(name, sample_image):
    def simulate_autocast(predictions, proposals):
        """Scores with ties, in the floats to which CUDA's NMS casts them."""
        logits = 2 * torch.randn(predictions[0].shape, generator=torch.Generator().manual_seed(0))
        return [logits.bfloat16().softmax(1).float()]

    keep_all = {"SCORE_THRESH_TEST": 0.0, "NMS_THRESH_TEST": 1.1}
    changes = {f"MODEL.ROI_HEADS.{key}": value for key, value in keep_all.items()} | SMALL_HEADS
    changes |= {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True, "TEST.DETECTIONS_PER_IMAGE": 999}
    predictor = DefaultPredictor(build_small_config(model_zoo.get_config_file(name), **changes))
    predictor.model = copy.deepcopy(predictor.model)
    predictor.model.context_hook.enabled = False
    for module in predictor.model.roi_heads.box_predictor.modules():
        if hasattr(module, "cls_score"):
            module.predict_probs = simulate_autocast
    detections = predictor(sample_image)["instances"]
    assert len(detections.scores.unique()) < len(detections)
    assert_background_matches_boxes(detections.pred_boxes.tensor, detections.scores, detections.background)
