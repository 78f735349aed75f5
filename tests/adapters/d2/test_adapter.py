import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import build_detection_test_loader
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model

import ctxcalib
from ctxcalib.adapters.detectron2 import ContextEvaluator, add_context_config
from tests.adapters.d2.building import CONFIGS, STOCK_SCRIPTS, build_small_config
from tests.synthetic import NAMES, run_cli, run_cli_expecting_error, save_backbone


@pytest.mark.parametrize(
    ("name", "zoo"),
    [("R_50_C4", "R_50_C4"), ("R_101_C4", "R_101_C4"), ("R_50_FPN", "R_50_FPN"), ("X_101_FPN", "X_101_32x8d_FPN")],
)
def test_shipped_configs_build_model_zoos_detectors(name, zoo):
    cfg = add_context_config(get_cfg())
    cfg.merge_from_file(str(CONFIGS / f"faster_rcnn_{name}.yaml"))
    stock = model_zoo.get_config(f"COCO-Detection/faster_rcnn_{zoo}_3x.yaml")
    stock.MODEL.META_ARCHITECTURE = "ContextDetector"
    stock.MODEL.ROI_MASK_HEAD = cfg.MODEL.ROI_MASK_HEAD
    assert (cfg.MODEL, cfg.TEST, cfg.SOLVER.STEPS) == (stock.MODEL, stock.TEST, stock.SOLVER.STEPS)
    cfg.MODEL.DEVICE = "cpu"
    detector = build_model(cfg)
    assert type(detector).__name__ == "GeneralizedRCNN" and detector.context_hook.enabled
    assert not any("context" in key for key in detector.state_dict())


def test_both_papers_config_fits_cnn_and_booster(sample_image, tmp_path, trained):
    cfg = trained.clone()
    cfg.CONTEXT.FIT = build_small_config(CONFIGS / "both_papers.yaml").CONTEXT.FIT
    cfg.CONTEXT.MODEL = str(tmp_path / "model")
    (tmp_path / "config.yaml").write_text(cfg.dump())
    options = ["--epochs", "1", "--backbone", save_backbone(tmp_path / "backbone"), "--image-side", "160"]
    run_cli("train", tmp_path / "config.yaml", cfg.MODEL.WEIGHTS, "-o", cfg.CONTEXT.MODEL, *options)
    settings = ctxcalib.Calibrator.load(cfg.CONTEXT.MODEL).header.settings
    assert (settings.method, settings.booster, settings.booster_hidden) == ("cnn", "paper", 20)
    assert settings.use_images
    detections = DefaultPredictor(cfg)(sample_image)["instances"]
    assert detections.accepted[detections.scores > 0.5].all() and len(detections.support) == len(detections) > 0


def test_training_hook_fits_before_last_evaluation(trained):
    directory = Path(trained.OUTPUT_DIR)
    rows = map(json.loads, (directory / "metrics.json").read_text().splitlines())
    first, last = (row for row in rows if "ctxcalib/gain" in row)
    assert first["ctxcalib/gain"] == 0 and first["context_bbox/AP"] == first["bbox/AP"]
    assert last["ctxcalib/gain"] == pytest.approx(last["context_bbox/AP"] - last["bbox/AP"])
    assert last["ctxcalib/gain"] >= 0
    assert last["ctxcalib/fitted_images"] == 48 and last["ctxcalib/context_presence_f1"] > 0
    assert "ctxcalib: saved the context model" in (directory / "log.txt").read_text()
    assert ctxcalib.Calibrator.load(directory / "model_final.ctxcalib.safetensors").header.uses_background


def test_evaluator_results_match_with_and_without_hook(trained, files):
    def compute_ap(hooked, evaluator):
        cfg = trained.clone()
        cfg.CONTEXT.MODEL = str(files.model)
        cfg.MODEL.META_ARCHITECTURE = "ContextDetector" if hooked else "GeneralizedRCNN"
        results_by_task = inference_on_dataset(
            DefaultPredictor(cfg).model, build_detection_test_loader(cfg, "scenes_test"), evaluator
        )
        return {task: metrics["AP"] for task, metrics in results_by_task.items() if "AP" in metrics}

    rescoring_evaluator = ContextEvaluator("scenes_test", model=files.model)
    hooked = compute_ap(True, ContextEvaluator("scenes_test"))
    assert hooked == compute_ap(False, rescoring_evaluator) == compute_ap(True, rescoring_evaluator)
    assert hooked["bbox"] != hooked["context_bbox"]
    assert compute_ap(False, COCOEvaluator("scenes_test")) == {"bbox": hooked["bbox"]}
    assert compute_ap(True, COCOEvaluator("scenes_test")) == {"bbox": hooked["context_bbox"]}


def test_train_and_test_commands_accept_yaml_config(trained, tmp_path):
    argv = [
        Path(trained.OUTPUT_DIR, "config.yaml"),
        trained.MODEL.WEIGHTS,
        "MODEL.META_ARCHITECTURE",
        "GeneralizedRCNN",
    ]
    run_cli("train", *argv, "-o", tmp_path / "model", "--epochs", "1")
    output = ["--json", tmp_path / "metrics.json", "--save-detections", tmp_path / "detections.json"]
    run_cli(
        "test", *argv, *output, "--with-context", "DATASETS.TEST=('scenes_test',)", f"CONTEXT.MODEL={tmp_path}/model"
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["raw"]["AP"] > 0 and metrics["context"]["AP"] > 0
    assert "background_score" in json.loads((tmp_path / "detections.json").read_text())[0]
    assert "--import" in run_cli_expecting_error("test", *argv, "DATASETS.TEST", "('unregistered',)")


def test_stock_script_applies_model(trained, files, scenes, tmp_path):
    """train_net.py supports only built-in datasets, so the scenes are laid out as COCO's val2017."""
    content = json.loads((scenes / "test.json").read_text())
    (tmp_path / "coco" / "annotations").mkdir(parents=True)
    (tmp_path / "coco" / "val2017").symlink_to(scenes / "images")
    (tmp_path / "coco" / "annotations" / "instances_val2017.json").write_text(json.dumps(content))
    (tmp_path / "start.py").write_text(
        "import runpy; from detectron2.data import MetadataCatalog\n"
        "meta = MetadataCatalog.get('coco_2017_val'); del meta.thing_classes, meta.thing_dataset_id_to_contiguous_id\n"
        f"runpy.run_path({str(STOCK_SCRIPTS / 'train_net.py')!r}, run_name='__main__')"
    )
    argv = ["--config-file", Path(trained.OUTPUT_DIR, "config.yaml"), "--eval-only", "OUTPUT_DIR", tmp_path]
    argv += ["DATASETS.TEST", "('coco_2017_val',)", "CONTEXT.MODEL", files.model]
    environment = {"DETECTRON2_ENV_MODULE": "ctxcalib.adapters.detectron2", "DETECTRON2_DATASETS": str(tmp_path)}
    subprocess.run([sys.executable, tmp_path / "start.py", *argv], env=os.environ | environment, check=True)
    assert (tmp_path / "log.txt").read_text().count(f"context is on: detections are rescored with {files.model}") == 1
    written = json.loads((tmp_path / "inference" / "coco_instances_results.json").read_text())
    cfg = trained.clone()
    cfg.CONTEXT.MODEL = str(files.model)
    inputs = next(iter(build_detection_test_loader(cfg, "scenes_test")))
    with torch.no_grad():
        detections = DefaultPredictor(cfg).model(inputs)[0]["instances"]
    assert [row["score"] for row in written[: len(detections)]] == pytest.approx(detections.scores.tolist(), abs=1e-3)
    assert not torch.equal(detections.scores, detections.raw_scores)


def test_lazy_config_takes_overrides_and_runs_through_tools(sample_image, files, scenes, tmp_path):
    path = CONFIGS / "mask_rcnn_R_50_FPN_lazy.py"
    overrides = [
        "model.roi_heads.num_classes=4",
        "model.proposal_generator.post_nms_topk=[9,9]",
        "model.roi_heads.mask_in_features=null",
    ]
    overrides += [
        "model.pixel_std=[999,999,999]",
        "dataloader.test.num_workers=0",
        "model.backbone.bottom_up.stages.norm=BN",
    ]
    overrides += [
        "dataloader.test.mapper.augmentations.0.short_edge_length=64",
        "dataloader.test.dataset.names=scenes_test",
    ]
    cfg = LazyConfig.apply_overrides(LazyConfig.load(str(path)), overrides)
    LazyConfig.save(cfg, str(tmp_path / "saved.yaml"))
    detector = instantiate(cfg.model)
    assert detector.roi_heads.num_classes == 4 and detector.context_hook.enabled
    assert isinstance(instantiate(cfg.dataloader.evaluator), ContextEvaluator)
    DetectionCheckpointer(detector, str(tmp_path)).save("weights")
    detections = {}
    for name, argv in {"raw": [], "context": ["--with-context", files.model]}.items():
        run_cli("test", path, tmp_path / "weights.pth", *overrides, *argv, "--save-detections", tmp_path / name)
        detections[name] = ctxcalib.read_detections(tmp_path / name, scenes / "test.json")
    expected = ctxcalib.Calibrator.load(files.model)(detections["raw"])
    assert not torch.equal(detections["raw"].scores, detections["context"].scores)
    torch.testing.assert_close(detections["context"].scores, expected.scores, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml", "pred_masks"),
        ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", "pred_keypoints"),
    ],
)
def test_masks_and_keypoints_stay_aligned_in_predictor(name, field, files, sample_image, tmp_path):
    predictor = DefaultPredictor(
        build_small_config(model_zoo.get_config_file(name), **{"CONTEXT.MODEL": str(files.model)})
    )
    assert tuple(predictor.metadata.get("thing_classes", NAMES)) == NAMES
    detections = predictor(sample_image)["instances"]
    threshold = detections.probability.median()
    strict = ctxcalib.Calibrator.load(files.model)
    strict.pipeline.probability.curves.probability[:, 0] = threshold
    strict.save(tmp_path / "strict")
    options = {"CONTEXT.MODEL": str(tmp_path / "strict"), "CONTEXT.BEST_F1": True}
    filtered = DefaultPredictor(build_small_config(model_zoo.get_config_file(name), **options))(sample_image)
    assert 0 < len(filtered["instances"]) < len(detections)
    assert torch.equal(filtered["instances"].get(field), detections.get(field)[filtered["all_instances"].kept])
    predictor.model.context_hook.enabled = False
    raw = predictor(sample_image)["instances"]
    assert len(raw) > 1 and not torch.equal(detections.scores, raw.scores)
    assert torch.equal(detections.get(field), raw.get(field)) and torch.equal(detections.raw_scores, raw.scores)


@pytest.mark.parametrize(
    "name",
    [
        "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml",
        "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    ],
)
def test_background_is_exact(name, sample_image):
    """With every box kept, the four class scores of a candidate and its background add up to one."""
    keep_all = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0, "MODEL.ROI_HEADS.NMS_THRESH_TEST": 1.1}
    predictor = DefaultPredictor(
        build_small_config(model_zoo.get_config_file(name), **keep_all, **{"TEST.DETECTIONS_PER_IMAGE": 999})
    )
    predictor.model.context_hook.enabled = False
    detections = predictor(sample_image)["instances"]
    values, candidate = detections.background.unique(return_inverse=True)
    assert len(values) > 10
    totals = values.index_add(0, candidate, detections.scores)
    torch.testing.assert_close(totals, torch.ones_like(totals))


@pytest.mark.parametrize("order", ["BGR", "RGB"])
@pytest.mark.usefixtures("short_head_training")
def test_predictor_passes_rgb_images_to_model(order, sample_image, scenes, tmp_path):
    ground_truth = ctxcalib.read_annotations(scenes / "val.json")
    fields = {name: getattr(ground_truth, name) for name in ("boxes", "labels", "image_index", "images", "categories")}
    synthetic_detections = ctxcalib.Detections(scores=torch.linspace(0.1, 0.9, len(ground_truth)), **fields)
    synthetic_detections = synthetic_detections.replace(
        labels=torch.where(torch.arange(len(ground_truth)) % 2 == 0, ground_truth.labels, 0)
    )
    options = {"backbone": save_backbone(tmp_path / "backbone"), "image_side": 160, "guard": False}
    calibrator = ctxcalib.fit(ground_truth, synthetic_detections, images=scenes / "images", **options)
    calibrator.save(tmp_path / "model")
    changes = {"CONTEXT.MODEL": str(tmp_path / "model"), "INPUT.FORMAT": order, "INPUT.MIN_SIZE_TEST": 160}
    detections = DefaultPredictor(build_small_config(CONFIGS / "faster_rcnn_R_50_FPN.yaml", **changes))(sample_image)[
        "instances"
    ]
    columns = detections.raw_boxes, detections.raw_scores, detections.raw_labels
    raw = ctxcalib.Detections.from_image(*columns, width=160, height=160, categories=ground_truth.categories)
    torch.testing.assert_close(detections.scores, calibrator(raw, [sample_image[:, :, ::-1]]).scores)
    assert not torch.equal(detections.scores, calibrator(raw, [sample_image]).scores)
