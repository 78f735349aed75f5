"""The metric's keys and its detection limit."""

import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner

import ctxcalib
from ctxcalib.adapters.mmdet import ContextCocoMetric
from tests.adapters.checks import check_annotation_metadata, check_max_detections
from tests.adapters.mm.building import CONFIG
from tests.synthetic import NAMES


@pytest.mark.parametrize("save_best", ["auto", "coco/bbox_mAP", "context/bbox_mAP"])
def test_training_handles_validation_without_detections(save_best, scenes, tmp_path):
    cfg = Config.fromfile(CONFIG)
    cfg.work_dir = str(tmp_path)
    cfg.custom_hooks = []
    cfg.model.test_cfg.score_thr = 1.0
    cfg.train_dataloader.dataset.indices = cfg.val_dataloader.dataset.indices = 2
    cfg.train_cfg.update(max_epochs=2, val_interval=1)
    cfg.default_hooks.checkpoint.save_best = save_best
    Runner.from_cfg(cfg).train()
    assert [path.name for path in tmp_path.glob("*.pth")] == ["epoch_2.pth"]


def evaluate_dense_image(metric, scenes):
    """One annotation's box, ranked behind 120 false positives of its class."""
    ground_truth = ctxcalib.read_annotations(scenes / "test.json")
    boxes = torch.tensor([[0.0, 0, 2, 2]] * 120 + [ground_truth.boxes[0].tolist()])
    instances = {"bboxes": boxes, "scores": torch.linspace(0.2, 0.1, 121), "labels": ground_truth.labels[0].expand(121)}
    image_id = ground_truth.images[ground_truth.image_index[0]].id
    metric.dataset_meta = {"classes": NAMES}
    metric.process(None, [{"img_id": image_id, "ori_shape": (160, 160), "pred_instances": instances}])
    return metric.evaluate(1)


def test_context_keys_stay_when_threshold_rejects_every_detection(files, scenes):
    calibrator = ctxcalib.Calibrator.load(files.model)
    calibrator.pipeline.probability.curves.probability[:, 0] = 2
    metric = ContextCocoMetric(calibrator, {"best_f1": True}, ann_file=str(scenes / "test.json"))
    results = evaluate_dense_image(metric, scenes)
    assert results["context/bbox_mAP"] == 0 and results["coco/bbox_mAP_50"] > 0


@pytest.mark.parametrize(("proposal_nums", "is_counted"), [((100, 300, 1000), False), ((1, 10, 300), True)])
def test_max_detections_matches_coco_metric(proposal_nums, is_counted, scenes):
    arguments = {"ann_file": str(scenes / "test.json"), "proposal_nums": proposal_nums}
    assert (evaluate_dense_image(ContextCocoMetric(**arguments), scenes)["ctxcalib/raw_AP"] > 0) == is_counted


def test_commands_use_metric_max_detections(trained, tmp_path):
    check_max_detections([CONFIG, trained, "val_evaluator.proposal_nums=(1,1,1)"], [], tmp_path)


def test_annotation_file_metadata_is_preserved(scenes, tmp_path):
    check_annotation_metadata(CONFIG, scenes, tmp_path)
