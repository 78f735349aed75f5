"""The evaluator wrapper's results, on synthetic outputs."""

import math

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import hooks
from detectron2.engine.train_loop import TrainerBase
from detectron2.evaluation import COCOEvaluator, DatasetEvaluators
from detectron2.structures import Boxes, BoxMode, Instances

from ctxcalib.adapters.detectron2 import ContextEvaluator
from ctxcalib.adapters.detectron2.convert import load_dataset_ground_truth
from ctxcalib.adapters.detectron2.evaluator import find_max_detections
from tests.adapters.checks import check_annotation_metadata, check_max_detections
from tests.adapters.d2.building import CONFIGS, build_small_config

pytestmark = pytest.mark.usefixtures("sample_image")


def evaluate_annotations(evaluator, row_count=None):
    """Evaluate the first `row_count` annotations of each image as detections."""
    ground_truth = load_dataset_ground_truth("scenes_test")
    evaluator.reset()
    for index, image in enumerate(ground_truth.images):
        rows = ground_truth[ground_truth.image_index == index][:row_count]
        fields = {"pred_boxes": Boxes(rows.boxes), "pred_classes": rows.labels, "scores": torch.full((len(rows),), 0.9)}
        evaluator.process([{"image_id": image.id}], [{"instances": Instances((160, 160), **fields)}])
    return evaluator.evaluate()


@pytest.mark.parametrize("key", ["bbox/AP", "context_bbox/AP", "ctxcalib/context_AP"])
def test_best_checkpointer_handles_validation_without_detections(key, files, tmp_path):
    class Trainer(TrainerBase):
        def run_step(self):
            pass

    trainer = Trainer()
    evaluator = ContextEvaluator("scenes_test", model=files.model)
    checkpointer = DetectionCheckpointer(torch.nn.Linear(1, 1), str(tmp_path))
    evaluation = hooks.EvalHook(1, lambda: evaluate_annotations(evaluator, None if trainer.iter else 0))
    best = hooks.BestCheckpointer(1, checkpointer, key)
    trainer.register_hooks([evaluation, best])
    trainer.train(0, 2)
    assert math.isnan(trainer.storage.history(key).values()[0][0])
    assert best.best_metric > 50 and (tmp_path / "model_best.pth").is_file()


def test_max_detections_comes_from_evaluator():
    evaluator = ContextEvaluator("scenes_test", max_dets_per_image=20)
    evaluate_annotations(evaluator)
    assert "AR20" in evaluator.evaluation_result.metrics["raw"]
    assert find_max_detections(DatasetEvaluators([COCOEvaluator("scenes_test", max_dets_per_image=300)])) == 300
    assert find_max_detections(COCOEvaluator("scenes_test")) is None


def test_commands_use_same_max_detections(trained, scenes, tmp_path):
    check_max_detections(
        [f"{trained.OUTPUT_DIR}/config.yaml", trained.MODEL.WEIGHTS], ["--max-detections", "1"], tmp_path
    )


def test_annotation_file_metadata_is_preserved(scenes, tmp_path):
    (tmp_path / "config.yaml").write_text(build_small_config(CONFIGS / "faster_rcnn_R_50_FPN.yaml").dump())
    check_annotation_metadata(tmp_path / "config.yaml", scenes, tmp_path)


def test_record_metadata_is_preserved():
    row = {"bbox": [0, 0, 9, 9], "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}
    record = {"image_id": 7, "width": 20, "height": 20, "video_id": "clip", "neg_category_ids": [1]}
    DatasetCatalog.register("with_metadata", lambda: [record | {"annotations": [row, row | {"ignore": 1}]}])
    MetadataCatalog.get("with_metadata").set(thing_classes=["cat", "dog"])
    ground_truth = load_dataset_ground_truth("with_metadata")
    assert ground_truth.images[0].sequence == "clip" and ground_truth.ignore.tolist() == [False, True]
    assert ground_truth.federated.negative == {7: [1]}
