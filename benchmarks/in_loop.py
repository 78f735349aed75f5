"""Real detectors in MMDetection's test loop, and the hook's overhead there."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import torch

from benchmarks.detr import convert_weights
from benchmarks.protocol import get_data_directory
from ctxcalib import Calibrator
from ctxcalib.adapters.common.collecting import DetectionCollector
from ctxcalib.adapters.loader import open_experiment


@contextmanager
def open_collector(detector: str, annotations: Path, images: Path, cache: Path) -> Iterator[DetectionCollector]:
    sample = get_data_directory() / "coco-sample"
    overrides = []
    config = sample / "yolox_nano.py"
    checkpoint = sample / "yolox_nano.pth"
    if detector == "detr":
        config = Path(__file__).parents[1] / "configs" / "mmdet" / "detr_r50.py"
        checkpoint = cache / "detr.pth"
        overrides.append("test_dataloader.dataset.pipeline.1.scale=(800,480)")
        cache.mkdir(parents=True, exist_ok=True)
        torch.save({"state_dict": convert_weights()}, checkpoint)
    overrides += ["test_dataloader.num_workers=0", "test_dataloader.persistent_workers=False"]
    data = {"annotations": annotations, "images": images}
    with open_experiment(config, str(checkpoint), split="test", overrides=overrides, **data) as experiment:
        experiment.collector.detector.eval()
        yield experiment.collector


@torch.no_grad()
def measure_hook_overhead(collector: DetectionCollector, models: dict[str, Calibrator], steps: int) -> dict[str, float]:
    """Return each model's hook time as a percentage of the rest of the detector's step, timed in the same `steps`."""
    hook = collector.hook
    timestamps = []
    durations = defaultdict(list)
    timer_handle = collector.detector.register_forward_hook(
        lambda *_: timestamps.append(time.perf_counter()), prepend=True
    )
    batches = list(islice(collector.batches, steps))
    for name, model in models.items():
        hook.set_model(model)
        for batch in batches:
            start = time.perf_counter()
            getattr(collector.detector, "test_step", collector.detector)(batch)
            durations[name].append((time.perf_counter() - timestamps[-1], timestamps[-1] - start))
    timer_handle.remove()
    return {
        name: 100
        * sum(hook_seconds for hook_seconds, _ in pairs[1:])
        / sum(detector_seconds for _, detector_seconds in pairs[1:])
        for name, pairs in durations.items()
    }
