"""Configs that the commands and the stock runner must accept: pure Python, concatenated datasets, other metrics."""

import json
import pickle

import pytest
import torch
from mmdet.apis import DetInferencer
from mmengine.config import Config
from mmengine.runner import Runner

import ctxcalib
from ctxcalib.adapters.common import collecting
from tests.adapters.checks import check_weights_only_remedy, evaluate_with_cli, write_without_fields
from tests.adapters.mm.building import CONFIG, build_pure_python_config, run_test_loop
from tests.synthetic import run_cli

VOC_METRIC = {"type": "VOCMetric", "eval_mode": "area"}


def write_config(directory, **changes):
    Config(Config.fromfile(CONFIG).to_dict() | changes, format_python_code=False).dump(directory / "config.py")
    return directory / "config.py"


def write_pure_python_config(directory, text=""):
    (directory / "plain_base.py").write_text(build_pure_python_config())
    header = "from mmengine.config import read_base\nwith read_base():\n    from .plain_base import *\n"
    (directory / "pure.py").write_text(header + text)
    return directory / "pure.py"


def test_commands_accept_pure_python_config(trained, scenes, tmp_path):
    config = write_pure_python_config(tmp_path)
    run_cli("train", config, trained, "--split", "test", "--no-guard", "--epochs", "1", "-o", tmp_path / "model")
    argv = [trained, "--with-context", tmp_path / "model"]
    expected = evaluate_with_cli(tmp_path, CONFIG, *argv)
    assert evaluate_with_cli(tmp_path, config, *argv) == expected
    data = ["--annotations", scenes / "test.json", "--images", scenes / "images"]
    assert evaluate_with_cli(tmp_path, config, *argv, *data) == expected


def test_stock_runner_accepts_pure_python_config_and_fits_best_checkpoint_once(trained, tmp_path, monkeypatch):
    config = write_pure_python_config(
        tmp_path,
        """
from mmdet.models import RetinaNet
from ctxcalib.adapters.mmdet import ContextCocoMetric, ContextDetector, ContextFitHook
model.update(type=ContextDetector, detector_type=RetinaNet)
val_dataloader = test_dataloader
test_evaluator.update(type=ContextCocoMetric)
val_evaluator = test_evaluator
custom_hooks = [dict(type=ContextFitHook, guard=False, epochs=1)]
train_cfg.update(max_epochs=1)
train_dataloader["dataset"].update(indices=8)
optim_wrapper["optimizer"].update(lr=1e-5)
default_hooks["checkpoint"].update(save_best="coco/bbox_mAP")
""",
    )
    fit_calls = []
    fit = collecting.fit_and_validate
    monkeypatch.setattr(collecting, "fit_and_validate", lambda *args: fit_calls.append(args) or fit(*args))
    cfg = Config.fromfile(config, format_python_code=False)
    work_dir = tmp_path / "run"
    cfg.merge_from_dict({"work_dir": str(work_dir), "load_from": str(trained)})
    Runner.from_cfg(cfg).train()
    best_model, last_model = sorted(work_dir.glob("*.ctxcalib.safetensors"))
    assert len(fit_calls) == 1 and best_model.read_bytes() == last_model.read_bytes()

    checkpoint = work_dir / "epoch_1.pth"
    cfg.merge_from_dict({"work_dir": str(tmp_path / "test"), "load_from": str(checkpoint), "experiment_name": "pure"})
    metrics = Runner.from_cfg(cfg).test()
    assert metrics["ctxcalib/fitted_images"] == 8
    log_lines = next(tmp_path.glob("test/*/*.log")).read_text().splitlines()
    assert [line.split()[-1] for line in log_lines if "context is on" in line] == [str(last_model)]
    assert not any("was fitted with" in line for line in log_lines)
    actual = evaluate_with_cli(tmp_path, config, checkpoint, "--with-context")
    assert actual["context"]["AP"] == pytest.approx(metrics["ctxcalib/context_AP"])


def build_concatenated_loader(scenes, directory):
    """The test images as two datasets of four, both with the ids 1 to 4."""
    content = json.loads((scenes / "test.json").read_text())
    loader = Config.fromfile(CONFIG).test_dataloader.to_dict()
    parts = []
    for index, shift in enumerate((0, -4)):
        images = content["images"][4 * index : 4 * index + 4]
        ids = {row["id"] for row in images}
        rows = [row | {"image_id": row["image_id"] + shift} for row in content["annotations"] if row["image_id"] in ids]
        part = content | {"images": [row | {"id": row["id"] + shift} for row in images], "annotations": rows}
        (directory / f"part{index}.json").write_text(json.dumps(part))
        parts.append(loader["dataset"] | {"ann_file": str(directory / f"part{index}.json")})
    return loader | {"dataset": {"type": "ConcatDataset", "datasets": parts}}


def test_commands_accept_concatenated_datasets_with_equal_ids(trained, scenes, tmp_path):
    config = write_config(tmp_path, test_dataloader=build_concatenated_loader(scenes, tmp_path))
    run_cli("train", config, trained, "--split", "test", "--no-guard", "--epochs", "1", "-o", tmp_path / "model")
    argv = [trained, "--with-context", tmp_path / "model"]
    outputs = ["--save-detections", tmp_path / "detections.json", "--report", tmp_path / "report.html"]
    actual = evaluate_with_cli(tmp_path, config, *argv, *outputs)
    expected = evaluate_with_cli(tmp_path, CONFIG, *argv)
    for variant in ("raw", "context"):
        for name in ("AP", "evaluator/coco/bbox_mAP"):
            assert actual[variant][name] == pytest.approx(expected[variant][name])
    verdict = ctxcalib.Calibrator.load(tmp_path / "model").header.verdict
    assert verdict.image_count == 8 and verdict.raw_ap == pytest.approx(expected["raw"]["AP"], abs=0.02)
    assert json.loads((tmp_path / "detections.json").read_text())[-1]["image_id"] == "1/4"


def test_each_concatenated_dataset_keeps_its_metric(trained, model, scenes, tmp_path):
    loader = build_concatenated_loader(scenes, tmp_path)
    metrics = [{"type": "CocoMetric", "ann_file": part["ann_file"]} for part in loader["dataset"]["datasets"]]
    evaluator = {"type": "MultiDatasetsEvaluator", "metrics": metrics, "dataset_prefixes": ["day", "night"]}
    config = write_config(tmp_path, test_dataloader=loader, test_evaluator=evaluator)
    actual = evaluate_with_cli(tmp_path, config, trained, "--with-context")
    second_part = f"test_dataloader.dataset.ann_file={tmp_path / 'part1.json'}"
    expected = evaluate_with_cli(tmp_path, CONFIG, trained, second_part, "--with-context")
    for variant in ("raw", "context"):
        assert actual[variant]["evaluator/night/coco/bbox_mAP"] == expected[variant]["evaluator/coco/bbox_mAP"] > 0


def test_configured_metrics_are_reported_raw_and_with_context(trained, files, tmp_path, capsys):
    dump = {"type": "DumpDetResults", "out_file_path": str(tmp_path / "dump.pkl")}
    config = write_config(tmp_path, test_evaluator=[VOC_METRIC, dump])
    actual = evaluate_with_cli(tmp_path, config, trained, "--with-context", files.model)
    assert "pascal_voc/mAP" in capsys.readouterr().out
    raw, context = (pickle.loads((tmp_path / name).read_bytes())[0] for name in ("dump.pkl", "dump.context.pkl"))
    assert not torch.equal(raw["pred_instances"]["scores"], context["pred_instances"]["scores"])

    def run_stock_loop(metric, **changes):
        changes |= {"test_evaluator": metric | {"_delete_": True}, "model.context": {"model": str(files.model)}}
        return run_test_loop(trained, tmp_path, **changes)

    wrapped = run_stock_loop(VOC_METRIC | {"type": "ContextMetric", "metric_type": "VOCMetric"})
    assert wrapped["context/mAP"] == run_stock_loop(VOC_METRIC)["pascal_voc/mAP"] != wrapped["pascal_voc/mAP"]
    for variant, key in (("raw", "pascal_voc/mAP"), ("context", "context/mAP")):
        assert actual[variant]["evaluator/pascal_voc/mAP"] == pytest.approx(wrapped[key])
        assert actual[variant]["AP"] == pytest.approx(wrapped[f"ctxcalib/{variant}_AP"], abs=0.01)


def test_metric_of_replaced_dataset_is_skipped_with_warning(trained, scenes, tmp_path, capsys):
    config = write_config(tmp_path, test_evaluator={"type": "LVISMetric", "ann_file": "missing.json"})
    data = ["--annotations", write_without_fields(scenes, tmp_path, "iscrowd", "area"), "--images", scenes / "images"]
    assert evaluate_with_cli(tmp_path, config, trained, *data)["raw"]["AP"] > 0
    assert "LVISMetric is not run" in capsys.readouterr().err


def test_metric_accepts_annotations_without_iscrowd_and_area(trained, scenes, tmp_path):
    path = write_without_fields(scenes, tmp_path, "iscrowd", "area")
    metrics = run_test_loop(trained, tmp_path, **{"test_evaluator.ann_file": str(path)})
    assert 100 * metrics["coco/bbox_mAP"] == pytest.approx(metrics["ctxcalib/raw_AP"], abs=0.06)
    assert metrics["context/bbox_mAP"] > 0


def test_inferencer_output_has_probability(trained, model, scenes, tmp_path):
    cfg = Config.fromfile(CONFIG)
    cfg.model.context = {"model": model}
    inferencer = DetInferencer(cfg, str(trained), device="cpu", show_progress=False)
    path = str(scenes / "images" / "test_0001.png")
    (prediction,) = inferencer(path, out_dir=str(tmp_path), no_save_pred=False, no_save_vis=True)["predictions"]
    (sample,) = inferencer(path, return_datasamples=True)["predictions"]
    assert prediction["probability"] == sample.pred_instances.probability.tolist() != []
    assert json.loads((tmp_path / "preds" / "test_0001.json").read_text()) == prediction


def test_weights_only_failure_names_its_remedy(trained, tmp_path, monkeypatch):
    check_weights_only_remedy(CONFIG, trained, tmp_path, monkeypatch)
