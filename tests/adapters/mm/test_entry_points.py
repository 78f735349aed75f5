"""Every entry point of a detector rescores exactly once, or raises."""

import copy

import msgspec
import pytest
import torch
from mmdet.apis import init_detector
from mmdet.models import DetTTAModel
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config, ConfigDict

import ctxcalib
from ctxcalib.adapters.mmdet.probes import find_probe
from ctxcalib.modeling.detection_statistics import TopScores
from tests.adapters.mm.building import CONFIG


def build_detector(model, **options):
    cfg = Config.fromfile(CONFIG)
    cfg.model.context = {"model": str(model), **options}
    torch.manual_seed(0)
    detector = init_detector(cfg, palette="random", device="cpu")
    detector.bbox_head.retina_cls.bias.data.fill_(1)
    return detector.requires_grad_(False)


def build_batch(image_count=1):
    metainfo = {"ori_shape": (64, 64), "img_shape": (64, 64), "scale_factor": (1, 1), "flip": False}
    samples = [
        DetDataSample(metainfo=metainfo | {"img_id": index, "flip_direction": None}) for index in range(image_count)
    ]
    return torch.rand(image_count, 3, 64, 64, generator=torch.Generator().manual_seed(0)), samples


def test_tta_model_given_as_class_rescores_after_merge(files, scenes):
    detector = build_detector(files.model)
    tta_cfg = ConfigDict(nms={"type": "nms", "iou_threshold": 0.5}, max_per_img=30)
    model = MODELS.build({"type": DetTTAModel, "module": detector, "tta_cfg": tta_cfg})
    images, samples = build_batch()
    views = {"inputs": [255 * images, 200 * images], "data_samples": [samples, copy.deepcopy(samples)]}
    actual = model.test_step(views)[0].pred_instances
    detector.context_hook.enabled = False
    merged = model.test_step(views)[0].pred_instances
    calibrator = ctxcalib.Calibrator.load(files.model)
    columns = merged.bboxes, merged.scores, merged.labels
    expected = calibrator(
        ctxcalib.Detections.from_image(*columns, width=64, height=64, categories=calibrator.categories)
    )
    assert torch.equal(actual.raw_scores, merged.scores) and not torch.equal(actual.scores, merged.scores)
    assert torch.equal(actual.scores, expected.scores)


def test_predict_matches_forward(files, scenes):
    detector = copy.deepcopy(build_detector(files.model))
    expected = detector(*build_batch(), mode="predict")[0].pred_instances
    actual = detector.predict(*build_batch())[0].pred_instances
    assert torch.equal(actual.scores, expected.scores) and not torch.equal(actual.scores, actual.raw_scores)
    with pytest.raises(ctxcalib.InputError, match="rescale=False"):
        detector.predict(*build_batch(), rescale=False)
    detector.context_hook.enabled = False
    assert torch.equal(detector.predict(*build_batch())[0].pred_instances.scores, actual.raw_scores)


def test_score_statistics_count_only_for_unverified_weights(files, scenes, tmp_path):
    calibrator = ctxcalib.Calibrator.load(files.model)
    calibrator.header = msgspec.structs.replace(calibrator.header, top_scores=TopScores(1.0, 6.0, 6.5, 6.9))
    calibrator.save(tmp_path / "model")

    def predict(**options):
        return build_detector(tmp_path / "model", **options)(*build_batch(20), mode="predict")[0].pred_instances

    with pytest.raises(ctxcalib.InputError, match="allow_other_detector"):
        predict()
    assert "probability" in predict(allow_other_weights=True)
    detector = build_detector(tmp_path / "model")
    calibrator.header = msgspec.structs.replace(calibrator.header, detector=detector.context_hook.describe(detector))
    calibrator.save(tmp_path / "model")
    assert "probability" in predict()


def test_grounding_head_has_no_probe():
    """MM-Grounding-DINO sets num_classes to its 256 words, so the width does not tell them apart."""
    arguments = {"num_classes": 256, "loss_cls": {"type": "FocalLoss", "use_sigmoid": True}, "train_cfg": None}
    detector = torch.nn.Module()
    detector.bbox_head = MODELS.build({"type": "DINOHead", **arguments})
    assert find_probe(detector) is not None
    detector.bbox_head = MODELS.build({"type": "GroundingDINOHead", **arguments})
    assert find_probe(detector) is None
