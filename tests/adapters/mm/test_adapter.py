import copy
import json
import runpy
import shutil
import sys

import msgspec
import PIL.Image
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine.config import Config

import ctxcalib
from ctxcalib.adapters.mmdet import attach
from tests.adapters.mm.building import CONFIG, MMDET_DATA_DIRECTORY, ROOT, build_small_detector, run_test_loop
from tests.synthetic import NAMES, run_cli, run_cli_expecting_error, save_backbone, write_json


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "mmdet").glob("*.py")), ids=lambda path: path.stem)
def test_shipped_configs_build_ordinary_detector(path):
    detector = init_detector(path, palette="coco", device="cpu")
    assert type(detector).__name__ == detector.cfg.model.detector_type
    assert detector.context_hook.enabled and not any("context" in key for key in detector.state_dict())
    assert detector.cfg.test_evaluator.type == "ContextCocoMetric" and detector.cfg.test_evaluator.ann_file


def test_training_hook_fits_before_last_validation(trained, model):
    scalars = next(trained.parent.glob("*/vis_data/scalars.json")).read_text().splitlines()
    first, last = (row for row in map(json.loads, scalars) if "ctxcalib/gain" in row)
    assert first["ctxcalib/gain"] == 0 and first["context/bbox_mAP"] == first["coco/bbox_mAP"]
    assert last["ctxcalib/gain"] > 0 and last["ctxcalib/fitted_images"] == 48
    assert f"ctxcalib: saved the context model to {model}" in next(trained.parent.glob("*/*.log")).read_text()


def test_metric_results_match_with_and_without_hook(trained, model, tmp_path):
    without_hook = {"model.type": "RetinaNet", "custom_hooks": []}
    with_metric_model = {"test_evaluator.model": model}
    stock = run_test_loop(trained, tmp_path, **without_hook, **{"test_evaluator.type": "CocoMetric"})
    hooked, metric_only, both = (
        run_test_loop(trained, tmp_path, **changes)
        for changes in ({}, without_hook | with_metric_model, with_metric_model)
    )
    assert hooked == pytest.approx(both, nan_ok=True)
    # Without the hook there are no detector features, so the metric uses the fallback model.
    calibrator = ctxcalib.Calibrator.load(model)
    if calibrator.fallback_pipeline is not None:
        header = msgspec.structs.replace(calibrator.header, evidence=None)
        calibrator = ctxcalib.Calibrator(header, calibrator.fallback_pipeline)
    calibrator.save(tmp_path / "fallback")
    fallback_metrics = run_test_loop(trained, tmp_path, **{"model.context": {"model": str(tmp_path / "fallback")}})
    assert fallback_metrics == pytest.approx(metric_only, nan_ok=True)
    assert {key: hooked[key] for key in stock} == stock
    assert hooked["ctxcalib/gain"] > 0 and metric_only["ctxcalib/gain"] > 0
    assert hooked["ctxcalib/context_plain_recall"] == hooked["ctxcalib/context_presence_recall"] > 0
    for variant, prefix in (("raw", "coco"), ("context", "context")):
        assert hooked[f"ctxcalib/{variant}_AP"] == pytest.approx(100 * hooked[f"{prefix}/bbox_mAP"], abs=0.051)


def test_stock_script_applies_model(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["test.py", str(CONFIG), str(trained), "--work-dir", str(tmp_path)])
    monkeypatch.setenv("LOCAL_RANK", "0")
    runpy.run_path(str(MMDET_DATA_DIRECTORY / "tools" / "test.py"), run_name="__main__")
    assert json.loads(next(tmp_path.glob("*/*.json")).read_text())["ctxcalib/gain"] > 0


def test_inference_apis_apply_model(trained, scenes, tmp_path):
    run_cli("train", CONFIG, trained, "-o", model := str(tmp_path / "model"), "--evidence", "none")
    cfg = Config.fromfile(CONFIG)
    sample_image = str(scenes / "images" / "test_0001.png")
    cfg.model.context = {"model": model}
    detector = init_detector(cfg, str(trained), palette="random", device="cpu")
    detections = inference_detector(detector, sample_image).pred_instances
    calibrator = ctxcalib.Calibrator.load(model)
    raw = (detections.raw_boxes, detections.raw_scores, detections.raw_labels)
    expected = calibrator(ctxcalib.Detections.from_image(*raw, width=160, height=160, categories=calibrator.categories))
    assert torch.equal(detections.scores, expected.scores) and not torch.equal(detections.scores, detections.raw_scores)
    assert torch.equal(
        inference_detector(copy.deepcopy(detector), sample_image).pred_instances.scores, detections.scores
    )
    inferencer = DetInferencer(cfg, str(trained), device="cpu", show_progress=False)
    assert inferencer(sample_image)["predictions"][0]["scores"] == pytest.approx(detections.scores.tolist())

    with torch.no_grad():
        detector.bbox_head.retina_reg.weight.data += 0.01
    with pytest.raises(ctxcalib.InputError, match="another detector"):
        inference_detector(detector, sample_image)


def test_labels_follow_files_order_not_configs(trained, files, scenes, tmp_path):
    argv = ["test", CONFIG, trained, "--with-context", files.model, "--json"]
    run_cli(*argv, tmp_path / "baseline.json")
    run_cli(*argv, tmp_path / "shuffled.json", f"test_dataloader.dataset.metainfo.classes={NAMES[::-1]}")
    assert (tmp_path / "baseline.json").read_text() == (tmp_path / "shuffled.json").read_text()


def test_other_settings_warn_and_other_weights_can_be_allowed(trained, model, tmp_path, capsys):
    run_cli("test", CONFIG, trained, "--with-context", "model.test_cfg.score_thr=0.2")
    assert "fitted with test_cfg" in capsys.readouterr().err
    checkpoint = torch.load(trained, weights_only=False)
    checkpoint["state_dict"]["backbone.conv1.weight"] *= 1.01
    torch.save(checkpoint, tmp_path / "other.pth")
    run_cli("test", CONFIG, tmp_path / "other.pth", "--with-context", model, "--allow-other-weights")
    assert "context" in capsys.readouterr().out


def test_detection_cache_is_invalidated_by_changed_inputs(trained, scenes, tmp_path, capsys):
    shutil.copytree(scenes, tmp_path / "scenes")
    checkpoint = torch.load(trained, weights_only=False)
    torch.save(checkpoint, tmp_path / "weights.pth")

    def is_cache_reused(*argv):
        data = ["--annotations", tmp_path / "scenes" / "test.json", "--images", tmp_path / "scenes" / "images"]
        run_cli("train", CONFIG, tmp_path / "weights.pth", *data, "--cache-dir", tmp_path, "--epochs", "1", *argv)
        return "reusing the detections" in capsys.readouterr().err

    assert not is_cache_reused()
    first = (tmp_path / "weights.ctxcalib.safetensors").read_bytes()
    assert is_cache_reused() and (tmp_path / "weights.ctxcalib.safetensors").read_bytes() == first
    assert is_cache_reused("--seed", "1", "-o", tmp_path / "second")
    assert not is_cache_reused("model.test_cfg.score_thr=0.15")
    shutil.copy(scenes / "images" / "val_0001.png", tmp_path / "scenes" / "images" / "test_0001.png")
    assert not is_cache_reused()
    checkpoint["state_dict"]["bbox_head.retina_cls.bias"] += 0.1
    torch.save(checkpoint, tmp_path / "weights.pth")
    assert not is_cache_reused()


def test_command_uses_metric_model_and_reports_missing_weights(trained, files, tmp_path, capsys):
    checkpoint = torch.load(trained, weights_only=False)
    del checkpoint["state_dict"]["bbox_head.retina_reg.bias"]
    torch.save(checkpoint, tmp_path / "partial.pth")
    run_cli("test", CONFIG, tmp_path / "partial.pth", "--with-context", f"test_evaluator.model={files.model}")
    stdout = capsys.readouterr().out
    assert "bbox_head.retina_reg.bias" in stdout and "presence_f1" in stdout


def test_any_split_can_be_saved(trained, scenes, tmp_path):
    run_cli("test", CONFIG, trained, "--split", "train", "--save-detections", tmp_path / "train.json")
    assert ctxcalib.read_detections(tmp_path / "train.json", scenes / "train.json").image_index.max() == 159


def test_threshold_filters_output_but_not_raw_metrics(trained, model, scenes, tmp_path):
    baseline = run_test_loop(trained, tmp_path)
    filtered = run_test_loop(trained, tmp_path, **{"model.context": {"best_f1": True}})
    assert filtered["coco/bbox_mAP"] == baseline["coco/bbox_mAP"]
    assert filtered["ctxcalib/context_AP"] < baseline["ctxcalib/context_AP"]
    assert filtered["ctxcalib/context_AP"] == pytest.approx(100 * filtered["context/bbox_mAP"], abs=0.051)


def test_fit_on_train_split_validates_on_val_split(trained, tmp_path):
    run_cli("train", CONFIG, trained, "--split", "train", "-o", tmp_path / "model")
    assert ctxcalib.Calibrator.load(tmp_path / "model").header.verdict.image_count == 48


def test_invalid_input_reports_error(trained, scenes, tmp_path):
    (tmp_path / "broken.py").write_text("model = dict(")
    assert "cannot read" in run_cli_expecting_error("test", tmp_path / "broken.py", trained)
    assert "cannot load" in run_cli_expecting_error("test", CONFIG, tmp_path / "broken.py")
    assert "does not exist" in run_cli_expecting_error("test", CONFIG, tmp_path / "absent.pth")
    data = ["test", CONFIG, trained, "--annotations"]
    assert "cannot find the image" in run_cli_expecting_error(*data, scenes / "test.json", "--images", tmp_path)
    content = json.loads((scenes / "test.json").read_text())
    content["categories"] = [row | {"name": f"thing {row['id']}"} for row in content["categories"]]
    assert "'goal'" in run_cli_expecting_error(
        *data, write_json(tmp_path / "other.json", content), "--images", scenes / "images"
    )


def test_other_annotations_are_matched_to_detector_by_name(trained, scenes, tmp_path, capsys):
    """The file has other ids and order, lacks one class of the detector, and has one unknown class."""
    content = json.loads((scenes / "val.json").read_text())
    names = {7: "Orange", 3: "forklift", 0: "ball", 5: "goal"}
    content["categories"] = [{"id": id_, "name": name} for id_, name in names.items()]
    content["annotations"] = [
        {
            "image_id": str(row["image_id"]),
            "category_id": {1: 5, 2: 0, 3: 3, 4: 7}[row["category_id"]],
            "bbox": row["bbox"],
        }
        for row in content["annotations"]
    ]
    data = ["--annotations", write_json(tmp_path / "other.json", content), "--images", scenes / "images"]
    run_cli("train", CONFIG, trained, *data, "-o", tmp_path / "model")
    assert "no class named 'forklift'" in capsys.readouterr().err
    calibrator = ctxcalib.Calibrator.load(tmp_path / "model")
    assert calibrator.categories.names == ("Orange", "ball", "goal")

    outputs = ["--json", tmp_path / "metrics.json", "--save-detections", tmp_path / "detections.json"]
    run_cli("test", CONFIG, trained, *data, "--with-context", tmp_path / "model", *outputs)
    raw, context = (metrics["AP"] for metrics in json.loads((tmp_path / "metrics.json").read_text()).values())
    fit_summary = calibrator.header.verdict
    assert context >= raw > 20 and (raw, context - raw) == pytest.approx(
        (fit_summary.raw_ap, fit_summary.gain), abs=0.02
    )
    assert ctxcalib.evaluate(data[1], tmp_path / "detections.json")["AP"] == pytest.approx(0.75 * context)

    # As deployed: no dataset defines the label order.
    cfg = Config.fromfile(CONFIG)
    sample_image = str(scenes / "images" / "val_0001.png")
    cfg.model.context = {"model": str(tmp_path / "model")}
    cfg.test_dataloader.dataset.ann_file = "absent.json"
    detections = inference_detector(
        init_detector(cfg, str(trained), palette="random", device="cpu"), sample_image
    ).pred_instances
    saved = [row["score"] for row in json.loads((tmp_path / "detections.json").read_text()) if row["image_id"] == 1]
    assert detections.scores[detections.labels != 2].tolist() == pytest.approx(saved, abs=1e-3)


def test_masks_stay_aligned(files, scenes):
    name = "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
    detector = build_small_detector(name, model=str(files.model))
    sample_image = str(scenes / "images" / "test_0001.png")
    detections = inference_detector(detector, sample_image).pred_instances
    detector.context_hook.enabled = False
    raw = inference_detector(detector, sample_image).pred_instances
    assert len(raw) > 1 and not torch.equal(detections.scores, raw.scores)
    assert torch.equal(detections.masks, raw.masks) and torch.equal(detections.raw_scores, raw.scores)


@pytest.mark.parametrize("nms", ["nms", "soft_nms"])
@pytest.mark.parametrize(
    "name", ["faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"]
)
def test_r_cnn_background_is_exact(name, nms, scenes):
    """With every box kept, the four class scores of a candidate and its background add up to one."""
    detector = build_small_detector(name)
    sample_image = str(scenes / "images" / "test_0001.png")
    detector.context_hook.enabled = False
    settings = detector.roi_head.test_cfg
    settings.update(score_thr=0, nms={"type": nms, "iou_threshold": 0.5}, max_per_img=60)
    kept = inference_detector(detector, sample_image).pred_instances
    settings.update(nms={"type": "nms", "iou_threshold": 1.1}, max_per_img=1000)
    unfiltered = inference_detector(detector, sample_image).pred_instances
    values, candidate = unfiltered.background.unique(return_inverse=True)
    assert len(values) > 10
    totals = values.index_add(0, candidate, unfiltered.scores)
    torch.testing.assert_close(totals, torch.ones_like(totals))
    same = (kept.bboxes[:, None] == unfiltered.bboxes).all(2) & (kept.labels[:, None] == unfiltered.labels)
    assert (same & (kept.background[:, None] == unfiltered.background)).any(1).all()


def test_detr_background_is_exact(scenes):
    detector = build_small_detector("detr/detr_r50_8xb2-150e_coco.py")
    logits = []
    detector.context_hook.enabled = False
    detector.bbox_head.fc_cls.register_forward_hook(lambda module, inputs, output: logits.append(output[-1, 0]))
    detections = inference_detector(detector, str(scenes / "images" / "test_0001.png")).pred_instances
    probabilities = logits[0].softmax(1)
    expected = probabilities[probabilities[:, :-1].amax(1).topk(100).indices, -1]
    torch.testing.assert_close(detections.background, expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "config",
    ["yolox/yolox_nano_8xb8-300e_coco.py", "retinanet/retinanet_r18_fpn_1x_coco.py"],
    ids=["padded", "normalised"],
)
def test_hook_recovers_input_image(config, tmp_path):
    """A wide image, red in its top left quarter, through resizing, padding and either channel order."""
    sample_image = PIL.Image.new("RGB", (300, 40), "blue")
    sample_image.paste("red", (0, 0, 150, 20))
    sample_image.save(tmp_path / "wide.png")
    detector = attach(init_detector(MMDET_DATA_DIRECTORY / "configs" / config, palette="random", device="cpu"))
    input_images = []
    detector.context_hook.enabled = False
    detector.register_forward_hook(
        lambda *call: input_images.extend(detector.context_hook.get_input_images(*call)), with_kwargs=True
    )
    inference_detector(detector, str(tmp_path / "wide.png"))
    quarters = torch.nn.functional.adaptive_avg_pool2d(input_images[0].permute(2, 0, 1), 2).flatten(1).T
    torch.testing.assert_close(quarters, 255 * torch.eye(3)[[0, 2, 2, 2]], atol=8, rtol=0)


@pytest.mark.usefixtures("short_head_training")
def test_image_features_match_between_hook_and_metric(trained, tmp_path):
    options = ["--use-images", "--backbone", save_backbone(tmp_path / "backbone"), "--image-side", "160", "--no-guard"]
    options += ["--evidence", "none"]
    run_cli("train", CONFIG, trained, "-o", tmp_path / "model", *options)
    assert ctxcalib.Calibrator.load(tmp_path / "model").header.backbone
    run_cli("test", CONFIG, trained, "--with-context", tmp_path / "model", "--json", tmp_path / "metrics.json")
    without_hook = {"model.type": "RetinaNet", "custom_hooks": [], "test_evaluator.model": str(tmp_path / "model")}
    from_files = run_test_loop(trained, tmp_path, **without_hook)["ctxcalib/context_AP"]
    assert json.loads((tmp_path / "metrics.json").read_text())["context"]["AP"] == pytest.approx(from_files, abs=0.05)
