"""Training and test workflows: augmentation, custom datasets, resuming and several ranks."""

import json
import shutil
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

import ctxcalib
from ctxcalib.adapters.common import collecting
from ctxcalib.adapters.mmdet import training_hook
from tests.adapters.checks import (
    check_two_ranks_match_one,
    check_views_as_sources,
    check_yolo_annotations_and_hook_options,
    run_on_two_ranks,
    write_voc_dataset,
)
from tests.adapters.mm.building import CONFIG, run_test_loop
from tests.synthetic import count_offered_train_images, run_cli, run_cli_expecting_error, save_backbone

FLIPS = [{"type": "RandomFlip", "prob": prob} for prob in (1.0, 0.0)]
KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "flip", "flip_direction")
VIEWS = [[{"type": "Resize", "scale": (160, 160)}], FLIPS, [{"type": "PackDetInputs", "meta_keys": KEYS}]]
TTA = {
    "tta_model": {"type": "DetTTAModel", "tta_cfg": {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 30}},
    "tta_pipeline": [{"type": "LoadImageFromFile"}, {"type": "TestTimeAug", "transforms": VIEWS}],
}


def test_augmented_views_are_rescored_once_after_merge(trained, scenes, tmp_path):
    cfg = Config.fromfile(CONFIG)
    cfg.merge_from_dict(TTA)
    cfg.dump(tmp_path / "config.py")
    argv = [tmp_path / "config.py", trained, "--tta"]
    run_cli("train", *argv, "-o", tmp_path / "model", "--no-guard", "--evidence", "none")
    run_cli("test", *argv, "--save-detections", tmp_path / "raw.json")
    raw = ctxcalib.read_detections(tmp_path / "raw.json", scenes / "test.json")
    expected = [
        ctxcalib.evaluate(scenes / "test.json", variant)["AP"]
        for variant in (raw, ctxcalib.Calibrator.load(tmp_path / "model")(raw))
    ]

    # As the stock test.py --tta does it.
    cfg.model.context = {"model": str(tmp_path / "model")}
    cfg.model = {**cfg.tta_model, "module": cfg.model}
    cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline
    cfg.merge_from_dict({"work_dir": str(tmp_path), "load_from": str(trained)})
    metrics = Runner.from_cfg(cfg).test()
    assert [metrics["ctxcalib/raw_AP"], metrics["ctxcalib/context_AP"]] == pytest.approx(expected, abs=0.01)
    assert expected[0] != run_test_loop(trained, tmp_path)["ctxcalib/raw_AP"]


def test_augmented_views_are_the_sources_of_the_merged_detections(trained, tmp_path, monkeypatch):
    cfg = Config.fromfile(CONFIG)
    cfg.merge_from_dict(TTA)
    cfg.dump(tmp_path / "config.py")
    check_views_as_sources([tmp_path / "config.py", trained, "--tta"], 2, tmp_path, monkeypatch)


def test_best_checkpoint_has_matching_model(trained, tmp_path):
    (best,) = trained.parent.glob("best_*.pth")
    assert (
        run_test_loop(
            best,
            tmp_path,
            **{
                "test_dataloader.dataset.ann_file": "val.json",
                "test_evaluator.ann_file": None,
                "test_evaluator.format_only": True,
                "test_evaluator.outfile_prefix": str(tmp_path / "x"),
                "test_dataloader.dataset.pipeline.3.meta_keys": (*KEYS[:5], "instances"),
            },
        )
        == {}
    )
    assert all("score" in json.loads((tmp_path / f"x{side}.bbox.json").read_text())[0] for side in ("", ".context"))


def build_resumed_config(trained, directory):
    cfg = Config.fromfile(CONFIG)
    cfg.merge_from_dict({"work_dir": str(directory), "resume": True, "load_from": str(trained)})
    cfg.custom_hooks.append({"type": "EMAHook", "momentum": 0.3, "update_buffers": True})
    cfg.train_cfg.update(max_epochs=5)
    return cfg


def test_resumed_training_refits_model(trained, model, tmp_path):
    shutil.copytree(trained.parent, tmp_path / "run")
    Runner.from_cfg(build_resumed_config(tmp_path / "run" / trained.name, tmp_path / "run")).train()
    old, new = (ctxcalib.Calibrator.load(path) for path in (model, tmp_path / "run" / "epoch_5.ctxcalib.safetensors"))
    assert old.header.detector.fingerprint != new.header.detector.fingerprint
    assert "ctxcalib/gain" in run_test_loop(tmp_path / "run" / "epoch_5.pth", tmp_path)


@pytest.mark.usefixtures("short_head_training")
def test_image_head_is_trained_on_the_configs_training_sets(trained, scenes, tmp_path):
    backbone = save_backbone(tmp_path / "backbone")
    shutil.copytree(trained.parent, tmp_path / "run")
    cfg = build_resumed_config(tmp_path / "run" / trained.name, tmp_path / "run")
    cfg.custom_hooks[0].update(use_images=True, backbone=backbone, image_side=64)
    Runner.from_cfg(cfg).train()
    calibrator = ctxcalib.Calibrator.load(tmp_path / "run" / "epoch_5.ctxcalib.safetensors")
    assert count_offered_train_images(calibrator.summary()) == 160

    def fit_and_summarize(*argv):
        options = ["-o", tmp_path / "model", "--use-images", "--backbone", backbone, "--image-side", "64"]
        run_cli("train", tmp_path / "config.py", trained, *argv, *options)
        return ctxcalib.Calibrator.load(tmp_path / "model").summary()

    cfg = Config.fromfile(CONFIG)
    dataset = cfg.train_dataloader.dataset
    parts = [{"type": "RepeatDataset", "times": 2, "dataset": dataset}, {**dataset, "ann_file": "test.json"}]
    cfg.train_dataloader.dataset = {"type": "ConcatDataset", "datasets": parts}
    cfg.dump(tmp_path / "config.py")
    assert count_offered_train_images(fit_and_summarize()) == 168
    assert "cross-fitted" in fit_and_summarize("train_dataloader.dataset.datasets.1.ann_file=missing.json")
    explicit_set = ["--train-annotations", scenes / "train.json", "--train-images", scenes / "images"]
    assert count_offered_train_images(fit_and_summarize(*explicit_set)) == 160


def test_failed_fit_preserves_checkpoint(trained, tmp_path, monkeypatch):
    def raise_memory_error(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(collecting, "fit_and_validate", raise_memory_error)
    shutil.copytree(trained.parent, tmp_path / "run")
    Runner.from_cfg(build_resumed_config(tmp_path / "run" / trained.name, tmp_path / "run")).train()
    assert [path.name for path in (tmp_path / "run").glob("epoch_5.*")] == ["epoch_5.pth"]


def test_interrupted_collection_resumes_from_cache(trained, tmp_path, monkeypatch):
    image_ids = []
    read = training_hook.read_predictions
    stop_at = [24]

    def read_and_record(samples, *rest):
        if len(image_ids) in stop_at:
            raise KeyboardInterrupt
        image_ids.extend(sample.img_id for sample in samples)
        return read(samples, *rest)

    monkeypatch.setattr(training_hook, "read_predictions", read_and_record)
    argv = ["train", CONFIG, trained, "--evidence", "none", "-o"]
    with pytest.raises(SystemExit):
        run_cli(*argv, tmp_path / "resumed", "--cache-dir", tmp_path / "a")
    stop_at.clear()
    run_cli(*argv, tmp_path / "resumed", "--cache-dir", tmp_path / "a")
    assert image_ids == list(range(1, 49))
    for path in (tmp_path / "a").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
    run_cli(*argv, tmp_path / "whole", "--cache-dir", tmp_path / "a")
    assert image_ids == 2 * list(range(1, 49))
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()


def test_yolo_annotations_and_hook_options(trained, model, scenes, tmp_path, monkeypatch, capsys):
    check_yolo_annotations_and_hook_options(CONFIG, trained, model, scenes, tmp_path, monkeypatch, capsys)


def test_output_cannot_overwrite_dataset_files(trained, scenes):
    assert "also an input" in run_cli_expecting_error("test", CONFIG, trained, "--json", scenes / "test.json")
    assert "also an input" in run_cli_expecting_error(
        "train", CONFIG, trained, "-o", scenes / "images" / "val_0001.png"
    )


def test_voc_xml_dataset_matches_coco_json(trained, scenes, tmp_path):
    write_voc_dataset(ctxcalib.read_annotations(scenes / "val.json"), scenes / "images", tmp_path)
    cfg = Config.fromfile(CONFIG)
    voc = {
        "type": "VOCDataset",
        "data_root": str(tmp_path),
        "ann_file": "ImageSets/Main/test.txt",
        "data_prefix": {"sub_data_root": ""},
    }
    cfg.val_dataloader.dataset = {**cfg.val_dataloader.dataset, **voc}
    cfg.val_evaluator = {"type": "VOCMetric"}
    cfg.dump(tmp_path / "voc.py")

    argv = [tmp_path / "voc.py", trained, "--split", "val"]
    run_cli("train", *argv, "-o", tmp_path / "model")
    run_cli("test", *argv, "--with-context", tmp_path / "model", "--json", tmp_path / "voc.json")
    run_cli("test", CONFIG, trained, "--split", "val", "--json", tmp_path / "coco.json")
    voc, coco = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("voc", "coco"))
    assert voc["raw"]["AP"] == pytest.approx(coco["raw"]["AP"]) and voc["context"]["AP"] > voc["raw"]["AP"]


def test_commands_on_two_ranks_match_one_rank(trained, scenes, tmp_path):
    check_two_ranks_match_one(CONFIG, trained, scenes, tmp_path)


def test_training_hook_fits_on_two_ranks(trained, tmp_path):
    cfg = build_resumed_config(trained, tmp_path)
    cfg.merge_from_dict(
        {"resume": False, "launcher": "pytorch", "train_cfg.max_epochs": 1, "custom_hooks.0.guard": False}
    )
    cfg.model_wrapper_cfg = {"type": "MMDistributedDataParallel", "device_ids": None}
    cfg.default_hooks.checkpoint.save_best = "coco/bbox_mAP"
    cfg.dump(tmp_path / "config.py")
    # MMEngine's launcher needs a GPU, and is skipped if the process group already exists.
    (tmp_path / "start.py").write_text(
        "import torch; from mmengine.config import Config; from mmengine.runner import Runner\n"
        "torch.distributed.init_process_group('gloo'); Runner.from_cfg(Config.fromfile('config.py')).train()\n"
        "torch.distributed.destroy_process_group()"
    )
    run_on_two_ranks(tmp_path, "start.py")
    last = json.loads(next(tmp_path.glob("*/vis_data/scalars.json")).read_text().splitlines()[-1])
    assert len(list(Path(tmp_path).glob("*.ctxcalib.safetensors"))) == 2
    fit_summary = ctxcalib.Calibrator.load(tmp_path / "epoch_1.ctxcalib.safetensors").header.verdict
    assert last["ctxcalib/fitted_images"] == fit_summary.image_count == 48
    assert last["ctxcalib/gain"] == pytest.approx(fit_summary.gain, abs=0.02)
