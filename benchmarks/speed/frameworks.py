"""Each framework's hook, evaluator and fit, on the 100 sample images."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model

import ctxcalib
from benchmarks.in_loop import measure_hook_overhead, open_collector
from benchmarks.protocol import get_data_directory, load_row
from benchmarks.speed.running import measure_command
from ctxcalib.adapters.common.collecting import DetectionCollector
from ctxcalib.adapters.loader import open_experiment

ROOT = Path(__file__).parents[2]


def _measure_by_thread_count(name: str, collector: DetectionCollector, models: dict, steps: int) -> Iterator[dict]:
    """Measure at each thread count, since the detector scales with threads better than the hook does."""
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        yield {
            "": f"{name}, {threads} threads",
            "more time, %": measure_hook_overhead(collector, models, steps)["default"],
        }


def _measure_hooks(directory: Path) -> Iterator[dict]:
    sample = get_data_directory() / "coco-sample"
    data = {"annotations": sample / "annotations.json", "images": sample / "images"}
    train_data = (table.select_images(range(1000, 1500)) for table in load_row("yolox_nano"))
    models = {"default": ctxcalib.fit(*train_data, guard=False)}
    for detector in ("yolox", "detr"):
        with open_collector(detector, *data.values(), directory) as collector:
            yield from _measure_by_thread_count(
                f"MMDetection's hook, {detector}", collector, models, 13 if detector == "yolox" else 25
            )

    # Random weights take the same time, and with no threshold give 100 detections per image.
    name = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
    cfg = model_zoo.get_config(name)
    cfg.MODEL.DEVICE = "cpu"
    torch.save({"model": build_model(cfg).state_dict()}, directory / "r_cnn.pth")
    overrides = ["MODEL.ROI_HEADS.SCORE_THRESH_TEST=0.0", "MODEL.PIXEL_STD=[1e4,1e4,1e4]", "INPUT.MIN_SIZE_TEST=480"]
    paths = Path(model_zoo.get_config_file(name)), str(directory / "r_cnn.pth")
    with open_experiment(*paths, split="test", overrides=overrides, **data) as experiment:
        yield from _measure_by_thread_count("Detectron2's hook, Faster R-CNN", experiment.collector, models, 6)


def _measure_commands(name: str, directory: Path, *argv: object) -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as cache:
        costs = {
            "test": measure_command("test", *argv),
            "train": measure_command("train", *argv, "--no-guard", "-o", directory / "model", "--cache-dir", cache),
            "test --with-context": measure_command("test", *argv, "--with-context", directory / "model"),
        }
    for job, (seconds, gigabytes) in costs.items():
        overhead = 100 * (seconds / costs["test"].seconds - 1)
        yield {"": f"{name}, yolox: {job}", "more time, %": overhead, "s": seconds, "GB": gigabytes}


def measure_frameworks(directory: Path) -> Iterator[dict]:
    """Hooks from detections alone, over the detector's step; the tools, with their evaluators, over a raw test."""
    yield from _measure_hooks(directory)
    sample = get_data_directory() / "coco-sample"
    yield from _measure_commands("MMDetection", directory, sample / "yolox_nano.py", sample / "yolox_nano.pth")

    weights = torch.load(sample / "yolox_nano.pth")["state_dict"]
    torch.save({"model": {f"yolox.{name}": value for name, value in weights.items()}}, directory / "wrapped.pth")
    model = {"META_ARCHITECTURE": "WrappedYolox", "YOLOX_CONFIG": str(sample / "yolox_nano.py")}
    config = {"VERSION": 2, "MODEL": model, "INPUT": {"MIN_SIZE_TEST": 0}, "DATALOADER": {"NUM_WORKERS": 0}}
    (directory / "wrapped.yaml").write_bytes(msgspec.json.encode(config))
    argv = ["--annotations", sample / "annotations.json", "--images", sample / "images"]
    argv += ["--import", ROOT / "tests" / "adapters" / "yolox_in_detectron2.py"]
    yield from _measure_commands("Detectron2", directory, directory / "wrapped.yaml", directory / "wrapped.pth", *argv)
