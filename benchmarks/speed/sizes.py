"""Models in memory, on many classes, on crowds and on a GPU."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import ctxcalib
from benchmarks.plain_cnn import run_plain_algorithm
from benchmarks.protocol import measure_best_times
from benchmarks.speed.simulated import simulate_dataset
from ctxcalib import Calibrator, Detections
from ctxcalib.modeling.rescorers.cnn import CalibrationCnn
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads


def _apply_to_each(calibrator: Calibrator, images: list[Detections]) -> None:
    for image in images:
        # Reading a value synchronizes with the GPU.
        calibrator(image).scores[-1].item()


def _measure_single_and_batched(
    calibrator: Calibrator, detections: Detections, single_call_count: int = 100
) -> list[float]:
    """Return milliseconds per image, with one image per call and with all images in one call."""
    single_images = [detections.select_images([index]) for index in range(single_call_count)]
    times = measure_best_times(
        {
            "one": partial(_apply_to_each, calibrator, single_images),
            "all": partial(_apply_to_each, calibrator, [detections]),
        }
    )
    return [1000 * times["one"] / single_call_count, 1000 * times["all"] / len(detections.images)]


def measure_many_classes(directory: Path) -> Iterator[dict]:
    """1,203 classes and 300 detections an image, beside COCO's 80 and 100."""
    for options in ({}, {"method": "none"}, {"method": "none", "booster": "paper"}, {"method": "cnn", "epochs": 1}):
        image_count = 6 if options.get("method") == "cnn" else 400
        costs = []
        for ground_truth, detections in (simulate_dataset(image_count), simulate_dataset(image_count, 300, 1203)):
            costs.append(
                _measure_single_and_batched(
                    ctxcalib.fit(ground_truth, detections, guard=False, **options), detections, image_count // 4
                )
            )
        (single, batched), (lvis_single, lvis_batched) = costs
        yield {
            "options": str(options),
            "ms, an image a call": lvis_single,
            "times COCO's": lvis_single / single,
            "ms, batched": lvis_batched,
            "times COCO's batched": lvis_batched / batched,
        }


def measure_crowds(directory: Path) -> Iterator[dict]:
    """One image whose detections all lie on a few objects, which is the worst case."""
    calibrator = ctxcalib.fit(*simulate_dataset(200), guard=False)
    counts = (300, 1000, 3000, 10_000, 30_000)
    times = measure_best_times({count: partial(calibrator, simulate_dataset(1, count)[1]) for count in counts})
    for count, seconds in times.items():
        growth = seconds / times[300] / (count * math.log(count) / (300 * math.log(300)))
        yield {"detections": count, "ms": 1000 * seconds, "growth from 300, over n log n's": growth}


def measure_device(directory: Path) -> Iterator[dict]:
    """100 detections an image, on a GPU if there is one."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    calibrator = ctxcalib.fit(*simulate_dataset(200), guard=False)
    detections = simulate_dataset(2000)[1].to(device)
    single, batched = _measure_single_and_batched(
        calibrator, detections.replace(images=[image._replace(file_name="") for image in detections.images])
    )
    network = CalibrationCnn(80).to(device)
    sample = detections.select_images(range(4 if device.type == "cpu" else 100))
    with disable_autocast_and_dynamic_threads(device):
        plain_seconds, tuned_seconds = measure_best_times(
            {
                "plain": lambda: run_plain_algorithm(network, sample).scores[-1].item(),
                "tuned": lambda: network(sample, torch.bfloat16).scores[-1].item(),
            }
        ).values()
    yield {
        "": device.type,
        "ms, one image": single,
        "images a second": 1000 / batched,
        "cnn's speed-up in bf16": plain_seconds / tuned_seconds,
    }
