import copy
import re

import pytest
import torch
from mmdet.apis import inference_detector, init_detector

from tests.adapters.checks import assert_background_matches_boxes, check_hook_evaluator_and_fit
from tests.adapters.mm.building import build_small_config, build_small_detector

DETECTORS = {
    "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py": True,
    "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py": True,
    "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py": True,
    "retinanet/retinanet_r50_fpn_1x_coco.py": False,
    "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py": False,
    "yolox/yolox_nano_8xb8-300e_coco.py": False,
    "rtmdet/rtmdet_tiny_8xb32-300e_coco.py": False,
    "detr/detr_r50_8xb2-150e_coco.py": True,
    "dino/dino-4scale_r50_8xb2-12e_coco.py": False,
}


@pytest.mark.parametrize("name", DETECTORS, ids=lambda name: name.split("/")[0])
def test_detector_supports_hook_evaluator_and_fit(name, scenes, tmp_path, monkeypatch):
    cfg = build_small_config(name)
    cfg.dump(tmp_path / "config.py")
    torch.manual_seed(0)
    detector = init_detector(cfg, palette="random", device="cpu")
    # One step in training mode sets the BatchNorm statistics, without which the features vanish.
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1
    # Heads that predict distances start with boxes that have no area.
    for key, weight in detector.named_parameters():
        if re.search(r"\.(conv_reg|rtm_reg\.\d)\.bias", key):
            weight.data += 2.5
        if "multi_level_conv_reg" in key:
            weight.data /= 1000
    inference_detector(detector, str(scenes / "images" / "test_0001.png"))
    torch.save({"state_dict": detector.state_dict()}, tmp_path / "weights.pth")
    extra_tasks = [("mask", "segm")] * ("mask" in name)
    paths = tmp_path / "config.py", tmp_path / "weights.pth", scenes, tmp_path
    check_hook_evaluator_and_fit(*paths, monkeypatch, DETECTORS[name], extra_tasks)


def test_head_with_custom_decoding_has_no_candidate_features(files, scenes):
    detector = build_small_detector("gfl/gfl_r50_fpn_1x_coco.py", model=str(files.model))
    assert len(inference_detector(detector, str(scenes / "images" / "test_0001.png")).pred_instances.probability)
    with detector.context_hook.capture_raw("maps"):
        detections = inference_detector(detector, str(scenes / "images" / "test_0001.png")).pred_instances
    assert detector.context_hook.enabled
    assert "roi_features" in detections and "evidence" not in detections


def test_r_cnn_background_is_exact_in_half_precision_and_in_copy(scenes):
    def simulate_autocast(head, args, output):
        logits = 2 * torch.randn(output[0].shape, generator=torch.Generator().manual_seed(0))
        return logits.bfloat16(), output[1][:, :4].repeat(1, 4).bfloat16()

    detector = copy.deepcopy(build_small_detector("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"))
    detector.context_hook.enabled = False
    detector.roi_head.bbox_head.register_forward_hook(simulate_autocast, prepend=True)
    detector.roi_head.test_cfg.update(score_thr=0, nms=None, max_per_img=1000)
    detections = inference_detector(detector, str(scenes / "images" / "test_0001.png")).pred_instances
    assert len(detections.scores.unique()) < len(detections)
    assert_background_matches_boxes(detections.bboxes, detections.scores, detections.background)


def test_detr_background_is_exact_under_autocast(scenes):
    detector = build_small_detector("detr/detr_r50_8xb2-150e_coco.py")
    head_outputs = []
    detector.context_hook.enabled = False

    def randomize_outputs(head, args, output):
        generator = torch.Generator().manual_seed(0)
        head_outputs[:] = (torch.rand(part.shape, generator=generator).to(part) for part in output)
        return tuple(head_outputs)

    detector.bbox_head.register_forward_hook(randomize_outputs, prepend=True)
    with torch.autocast("cpu"):
        detections = inference_detector(detector, str(scenes / "images" / "test_0001.png")).pred_instances
    probabilities = head_outputs[0][-1, 0].softmax(1)
    assert detections.scores.dtype == torch.bfloat16 and len(detections.scores.unique()) < 80
    assert torch.equal(
        detections.background, probabilities[probabilities[:, :-1].amax(1).topk(100).indices, -1].float()
    )


def test_probe_handles_repeated_head_calls_and_decoding_errors(scenes):
    detector = build_small_detector("scnet/scnet_r50_fpn_1x_coco.py")
    sample_image = str(scenes / "images" / "test_0001.png")
    detector.context_hook.enabled = False
    assert "background" in inference_detector(detector, sample_image).pred_instances

    # The probe records one RoI while the head receives all of them.
    extractor = detector.roi_head.bbox_roi_extractor[-1]
    probe = detector.context_hook._capture._head_probe
    extractor.register_forward_pre_hook(lambda module, args: probe._on_extractor(module, (args[0], args[1][:1])))
    detections = inference_detector(detector, sample_image).pred_instances
    assert len(detections) and "background" not in detections
