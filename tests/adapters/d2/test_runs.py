"""Training and test workflows: augmentation, custom datasets, resuming and several ranks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.engine import DefaultPredictor, hooks
from detectron2.structures import BoxMode

import ctxcalib
from ctxcalib.adapters.common import collecting
from ctxcalib.adapters.detectron2 import ContextEvaluator, ContextRCNNWithTTA, ContextTrainer
from tests.adapters.checks import (
    check_two_ranks_match_one,
    check_views_as_sources,
    check_yolo_annotations_and_hook_options,
    run_on_two_ranks,
)
from tests.synthetic import NAMES, count_offered_train_images, run_cli, save_backbone, write_json


def get_tool_arguments(cfg):
    return [Path(cfg.OUTPUT_DIR, "config.yaml"), cfg.MODEL.WEIGHTS]


def test_augmented_views_are_the_sources_of_the_merged_detections(trained, tmp_path, monkeypatch):
    argv = [*get_tool_arguments(trained), "TEST.AUG.MIN_SIZES", "(128,160)", "--tta"]
    check_views_as_sources(argv, 4, tmp_path, monkeypatch)


def test_augmented_views_are_rescored_once_after_merge(trained, scenes, tmp_path):
    views = ["TEST.AUG.MIN_SIZES", "(128,)"]
    run_cli(
        "train",
        *get_tool_arguments(trained),
        *views,
        "--tta",
        "-o",
        tmp_path / "model",
        "--no-guard",
        "--evidence",
        "none",
    )
    cfg = trained.clone()
    cfg.merge_from_list([*views, "CONTEXT.MODEL", str(tmp_path / "model")])
    inputs = next(iter(build_detection_test_loader(cfg, "scenes_test")))
    detector = DefaultPredictor(cfg).model
    with torch.no_grad():
        detections = ContextRCNNWithTTA(cfg, detector)(inputs)[0]["instances"]
        detector.context_hook.enabled = False
        merged = ContextRCNNWithTTA.__base__(cfg, detector)(inputs)[0]["instances"]
    calibrator = ctxcalib.Calibrator.load(tmp_path / "model")
    columns = merged.pred_boxes.tensor, merged.scores, merged.pred_classes
    raw = ctxcalib.Detections.from_image(*columns, width=160, height=160, categories=calibrator.categories)
    assert torch.equal(detections.raw_scores, merged.scores) and torch.equal(detections.scores, calibrator(raw).scores)
    assert calibrator.header.detector.settings["test-time augmentation"]


def test_custom_dataset_matches_coco_json(trained, scenes, tmp_path):
    def load_records():
        return [
            record
            | {"image_id": f"frame-{record['image_id']}"}
            | {
                "annotations": [
                    row | {"bbox": np.array(row["bbox"]), "bbox_mode": BoxMode.XYWH_ABS}
                    for row in record["annotations"]
                ]
            }
            for record in DatasetCatalog.get("scenes_val")
        ]

    DatasetCatalog.register("custom_records", load_records)
    MetadataCatalog.get("custom_records").thing_classes = list(NAMES)
    argv = [*get_tool_arguments(trained), "DATASETS.TEST", "('custom_records',)"]
    run_cli("train", *argv, "-o", tmp_path / "model")
    run_cli("test", *argv, "--with-context", tmp_path / "model", "--json", tmp_path / "custom.json")
    run_cli("test", *get_tool_arguments(trained), "--json", tmp_path / "coco.json")
    custom, coco = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("custom", "coco"))
    assert custom["raw"]["AP"] == pytest.approx(coco["raw"]["AP"]) and "context" in custom


def test_other_annotations_are_matched_to_detector_by_name(trained, scenes, tmp_path):
    content = json.loads((scenes / "val.json").read_text())
    for rows, key in ((content["categories"], "id"), (content["annotations"], "category_id")):
        for row in rows:
            row[key] = 9 - row[key]
    data = ["--annotations", write_json(tmp_path / "reversed.json", content), "--images", scenes / "images"]
    run_cli("test", *get_tool_arguments(trained), *data, "--save-detections", tmp_path / "detections.json")
    run_cli("test", *get_tool_arguments(trained), "--json", tmp_path / "baseline.json")
    baseline = json.loads((tmp_path / "baseline.json").read_text())["raw"]["AP"]
    assert ctxcalib.evaluate(data[1], tmp_path / "detections.json")["AP"] == pytest.approx(baseline)


def test_yolo_annotations_and_hook_options(trained, scenes, tmp_path, monkeypatch, capsys):
    model = Path(trained.OUTPUT_DIR, "model_final.ctxcalib.safetensors")
    check_yolo_annotations_and_hook_options(*get_tool_arguments(trained), model, scenes, tmp_path, monkeypatch, capsys)


def test_evaluator_options_configure_calibrator_instance(sample_image, files):
    calibrator = ctxcalib.Calibrator.load(files.model)
    ContextEvaluator("scenes_test", model=calibrator, options={"best_f1": True})
    assert calibrator.options.best_f1


def build_resumed_trainer(trained, directory):
    cfg = trained.clone()
    cfg.merge_from_list(["OUTPUT_DIR", str(shutil.copytree(cfg.OUTPUT_DIR, directory / "run")), "SOLVER.MAX_ITER", 123])
    trainer = ContextTrainer(cfg)
    trainer.resume_or_load(resume=True)
    return trainer


def test_resumed_training_refits_model(trained, tmp_path):
    build_resumed_trainer(trained, tmp_path).train()
    old, new = (
        ctxcalib.Calibrator.load(Path(directory, "model_final.ctxcalib.safetensors"))
        for directory in (trained.OUTPUT_DIR, tmp_path / "run")
    )
    assert old.header.detector.fingerprint != new.header.detector.fingerprint


@pytest.mark.usefixtures("short_head_training")
def test_image_head_is_trained_on_the_configs_training_sets(trained, tmp_path):
    backbone = save_backbone(tmp_path / "backbone")
    options = {"use_images": True, "backbone": backbone, "image_side": 64}
    cfg = trained.clone()
    cfg.CONTEXT.FIT.update({name.upper(): value for name, value in options.items()})
    build_resumed_trainer(cfg, tmp_path).train()
    calibrator = ctxcalib.Calibrator.load(tmp_path / "run" / "model_final.ctxcalib.safetensors")
    assert count_offered_train_images(calibrator.summary()) == 160

    argv = ["-o", tmp_path / "model", "--use-images", "--backbone", backbone, "--image-side", "64"]
    run_cli("train", *get_tool_arguments(trained), "DATASETS.TRAIN", "('scenes_train','scenes_test')", *argv)
    assert count_offered_train_images(ctxcalib.Calibrator.load(tmp_path / "model").summary()) == 168
    run_cli("train", *get_tool_arguments(trained), "DATASETS.TRAIN", "('not_registered',)", *argv)
    assert "cross-fitted" in ctxcalib.Calibrator.load(tmp_path / "model").summary()


def test_checkpoint_is_saved_before_fit_in_any_hook_order(trained, tmp_path, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(collecting, "fit_and_validate", raise_interrupt)
    trainer = build_resumed_trainer(trained, tmp_path)
    trainer._hooks.sort(key=lambda hook: isinstance(hook, hooks.PeriodicCheckpointer))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert torch.load(tmp_path / "run" / "model_final.pth", weights_only=False)["iteration"] == 122


def test_commands_on_two_ranks_match_one_rank(trained, scenes, tmp_path):
    check_two_ranks_match_one(*get_tool_arguments(trained), scenes, tmp_path)


def test_training_hook_fits_on_two_ranks(trained, scenes, tmp_path):
    """This release's `launch` needs a GPU, so the script starts the processes' group as that would."""
    (tmp_path / "start.py").write_text(f"""
import functools, torch
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import defaults
from ctxcalib.adapters.detectron2 import ContextTrainer, add_context_config

torch.distributed.init_process_group("gloo")
defaults.create_ddp_model = functools.partial(defaults.create_ddp_model, device_ids=None)
for split in ("train", "val"):
    register_coco_instances("scenes_" + split, {{}}, "{scenes}/" + split + ".json", "{scenes}/images")
cfg = add_context_config(get_cfg())
cfg.merge_from_file({str(get_tool_arguments(trained)[0])!r})
cfg.merge_from_list(["OUTPUT_DIR", ".", "SOLVER.MAX_ITER", 3, "MODEL.RESNETS.NORM", "FrozenBN"])
trainer = ContextTrainer(cfg)
trainer.resume_or_load(resume=False)
trainer.train()
torch.distributed.destroy_process_group()
""")
    run_on_two_ranks(tmp_path, "start.py")
    last = json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])
    fit_summary = ctxcalib.Calibrator.load(tmp_path / "model_final.ctxcalib.safetensors").header.verdict
    assert last["ctxcalib/fitted_images"] == fit_summary.image_count == 48
    assert (last["ctxcalib/raw_AP"], last["ctxcalib/gain"]) == pytest.approx(
        (fit_summary.raw_ap, fit_summary.gain), abs=0.02
    )
