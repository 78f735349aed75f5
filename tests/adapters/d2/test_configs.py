"""Configs that the commands and the wrapper must accept or refuse: other evaluators, unknown keys, rotated boxes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator, PascalVOCDetectionEvaluator, inference_on_dataset
from detectron2.modeling import build_model
from detectron2.structures import Instances, RotatedBoxes

import ctxcalib
from ctxcalib.adapters.detectron2 import ContextEvaluator, ContextTrainer
from ctxcalib.adapters.detectron2.convert import load_dataset_ground_truth
from tests.adapters.checks import check_weights_only_remedy, evaluate_with_cli, write_voc_dataset, write_without_fields
from tests.adapters.d2.building import CONFIGS, ScoreSumEvaluator, build_small_config
from tests.adapters.d2.test_evaluator import evaluate_annotations
from tests.synthetic import NAMES, run_cli_expecting_error

pytestmark = pytest.mark.usefixtures("sample_image")


def list_arguments(cfg, dataset_name="scenes_test"):
    return [Path(cfg.OUTPUT_DIR, "config.yaml"), cfg.MODEL.WEIGHTS, "DATASETS.TEST", f"('{dataset_name}',)"]


def test_voc_evaluator_is_wrapped_and_difficult_objects_are_ignored(trained, files, scenes, tmp_path, monkeypatch):
    # Detectron2 0.6's VOC loader uses an alias that numpy 1.24 removed.
    monkeypatch.setitem(vars(np), "str", str)
    ground_truth = ctxcalib.read_annotations(scenes / "test.json")
    ground_truth = ground_truth.replace(
        boxes=ground_truth.boxes.floor(), crowd=torch.arange(len(ground_truth)) % 3 == 0
    )
    write_voc_dataset(ground_truth, scenes / "images", tmp_path)
    register_pascal_voc("scenes_voc", str(tmp_path), "test", 2012, NAMES)
    MetadataCatalog.get("scenes_voc").evaluator_type = "pascal_voc"
    assert torch.equal(load_dataset_ground_truth("scenes_voc").crowd, ground_truth.crowd)

    argv = [*list_arguments(trained, "scenes_voc"), "--save-detections", tmp_path / "detections.json"]
    metrics = evaluate_with_cli(tmp_path, *argv, "--with-context", files.model)
    cfg = trained.clone()
    cfg.merge_from_list(["CONTEXT.MODEL", str(files.model), "OUTPUT_DIR", str(tmp_path)])
    detector = DefaultPredictor(cfg).model
    loader = build_detection_test_loader(cfg, "scenes_voc")
    wrapped = inference_on_dataset(detector, loader, ContextTrainer.build_evaluator(cfg, "scenes_voc"))
    for variant, task in (("context", "context_bbox"), ("raw", "bbox")):
        detector.context_hook.enabled = variant == "context"
        expected = inference_on_dataset(detector, loader, PascalVOCDetectionEvaluator("scenes_voc"))["bbox"]
        assert wrapped[task] == expected and metrics[variant]["evaluator/bbox/AP50"] == expected["AP50"] > 0
    detections = ctxcalib.read_detections(tmp_path / "detections.json", load_dataset_ground_truth("scenes_voc"))
    expected_ap = ctxcalib.evaluate(load_dataset_ground_truth("scenes_voc"), detections)["AP"]
    assert metrics["context"]["AP"] == pytest.approx(expected_ap, abs=0.01)


def test_evaluator_from_metadata_is_wrapped(trained, files, tmp_path, capsys):
    DatasetCatalog.register("scenes_custom", lambda: DatasetCatalog.get("scenes_test"))
    MetadataCatalog.get("scenes_custom").set(thing_classes=list(NAMES), build_evaluator=lambda _: ScoreSumEvaluator())
    metrics = evaluate_with_cli(tmp_path, *list_arguments(trained, "scenes_custom"), "--with-context", files.model)
    assert "scores/sum" in capsys.readouterr().out
    baseline = evaluate_with_cli(tmp_path, *list_arguments(trained), "--save-detections", tmp_path / "raw.json")
    raw = ctxcalib.read_detections(tmp_path / "raw.json", load_dataset_ground_truth("scenes_test"))
    assert metrics["raw"]["evaluator/scores/sum"] == pytest.approx(float(raw.scores.sum()), abs=0.01)
    assert metrics["context"]["evaluator/scores/sum"] != metrics["raw"]["evaluator/scores/sum"]
    assert metrics["raw"]["AP"] == pytest.approx(baseline["raw"]["AP"], abs=0.01)


@pytest.mark.parametrize("evaluator", ["L(ScoreSumEvaluator)()", "[L(ScoreSumEvaluator)(), coco_evaluator]"])
def test_lazy_configs_evaluator_is_wrapped(evaluator, files, scenes, tmp_path):
    config = tmp_path / "config.py"
    config.write_text(f"""
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.evaluation import COCOEvaluator
from ctxcalib.adapters.detectron2 import add_context
from tests.adapters.d2.building import ScoreSumEvaluator

model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
model.pixel_std = [999, 999, 999]
model.proposal_generator.post_nms_topk = [3, 3]
model.roi_heads.update(num_classes=4, mask_in_features=None)
dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.test.num_workers = 0
dataloader.test.dataset.names = "scenes_test"
dataloader.test.mapper.augmentations[0].short_edge_length = 64
coco_evaluator = L(COCOEvaluator)(dataset_name="${{...test.dataset.names}}")
dataloader.evaluator = {evaluator}
del coco_evaluator
add_context(model, dataloader)
""")
    results = evaluate_annotations(instantiate(LazyConfig.load(str(config)).dataloader.evaluator))
    assert results["scores"] == results["context_scores"] and results["ctxcalib"]["raw_AP"] == pytest.approx(100)
    assert ("context_bbox" in results) == ("coco" in evaluator)

    torch.save({"model": {}}, tmp_path / "empty.pth")
    metrics = evaluate_with_cli(tmp_path, config, tmp_path / "empty.pth", "--with-context", files.model)
    assert 0 < metrics["raw"]["evaluator/scores/sum"] != metrics["context"]["evaluator/scores/sum"]


def test_evaluator_takes_positional_arguments(files, tmp_path):
    results = evaluate_annotations(ContextEvaluator("scenes_test", ("bbox",), False, str(tmp_path), model=files.model))
    assert results["bbox"]["AP"] == pytest.approx(100) and "context_bbox" in results
    raw, context = ((tmp_path / name / "coco_instances_results.json").read_text() for name in ("", "context"))
    assert raw != context
    with pytest.raises(ctxcalib.InputError, match="pass them to that evaluator"):
        ContextEvaluator("scenes_test", output_dir=str(tmp_path), evaluator=COCOEvaluator("scenes_test"))


def test_evaluator_accepts_annotations_without_iscrowd_and_area(files, scenes, tmp_path):
    path = write_without_fields(scenes, tmp_path, "iscrowd", "area")
    register_coco_instances("scenes_minimal", {}, str(path), str(scenes / "images"))
    results = evaluate_annotations(ContextEvaluator("scenes_minimal", model=files.model))
    assert results["bbox"]["AP"] == pytest.approx(100) and results["context_bbox"]["AP"] > 0


def test_unknown_context_keys_are_rejected(trained, tmp_path):
    config, checkpoint = list_arguments(trained)[:2]
    expected = "CONTEXT.MODLE does not exist; the most similar one is CONTEXT.MODEL"
    assert expected in run_cli_expecting_error("test", config, checkpoint, "CONTEXT.MODLE", "x")
    (tmp_path / "config.yaml").write_text(f"_BASE_: {config}\nCONTEXT: {{MODLE: x}}")
    assert expected in run_cli_expecting_error("test", tmp_path / "config.yaml", checkpoint)
    (tmp_path / "config.yaml").write_text(f"_BASE_: {config}\nCONTEXT: {{FIT: {{EPOCH: 1}}}}")
    assert "is CONTEXT.FIT.EPOCHS" in run_cli_expecting_error("test", tmp_path / "config.yaml", checkpoint)


def test_optional_float_options_accept_floats():
    cfg = build_small_config(CONFIGS / "faster_rcnn_R_50_FPN.yaml")
    assert (cfg.CONTEXT.MIN_PRECISION, cfg.CONTEXT.MODEL) == (0.0, "")
    cfg.merge_from_list(["CONTEXT.MIN_PRECISION", "0.8"])
    assert build_model(cfg).context_hook.settings.min_precision == 0.8


def test_rotated_boxes_are_rejected():
    changes = {
        "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
        "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
        "MODEL.RPN.BBOX_REG_WEIGHTS": (1.0,) * 5,
        "MODEL.ROI_HEADS.NAME": "RROIHeads",
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
        "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (1.0,) * 5,
    }
    with pytest.raises(ctxcalib.InputError, match="predicts rotated boxes"):
        build_model(build_small_config(CONFIGS / "faster_rcnn_R_50_FPN.yaml", **changes))
    fields = {"pred_boxes": RotatedBoxes(torch.ones(1, 5)), "scores": torch.ones(1), "pred_classes": torch.zeros(1)}
    with pytest.raises(ctxcalib.InputError, match="predicts rotated boxes"):
        ContextEvaluator("scenes_test").process([{"image_id": 1}], [{"instances": Instances((9, 9), **fields)}])


def test_weights_only_failure_names_its_remedy(trained, tmp_path, monkeypatch):
    check_weights_only_remedy(*list_arguments(trained)[:2], tmp_path, monkeypatch)
