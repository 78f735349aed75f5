"""The commands and the Python functions that work on files."""

from collections.abc import Iterator
from pathlib import Path

import torch

import ctxcalib
from benchmarks.plain_cnn import run_plain_algorithm
from benchmarks.protocol import measure_best_times
from benchmarks.speed.running import measure_command, measure_python
from benchmarks.speed.simulated import simulate_dataset, write_simulated_files
from ctxcalib.modeling.rescorers.cnn import CalibrationCnn

PYCOCOTOOLS_SCRIPT = """
import sys; from pycocotools import coco, cocoeval
ground_truth = coco.COCO(sys.argv[1])
evaluation = cocoeval.COCOeval(ground_truth, ground_truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(); evaluation.accumulate(); evaluation.summarize()
"""
OBJECTLAB_SCRIPT = "import sys; from benchmarks.objectlab import compute_objectlab_scores as run; run(*sys.argv[1:])"
FULL_IMAGE_COUNT = 117_000


def _build_commands(directory: Path, image_count: int) -> dict[str, list]:
    annotations, detections = write_simulated_files(directory, image_count)
    model = directory / "model"
    output = directory / "out"
    return {
        "fit": ["fit", annotations, detections, "-o", model],
        "apply": ["apply", model, detections, "--image-info", annotations, "-o", output],
        "eval": ["eval", annotations, detections],
        "audit": ["audit", annotations, "--detections", detections, "-o", output],
    }


def measure_file_commands(directory: Path) -> Iterator[dict]:
    """Files with 100 detections an image. The baselines are the published CNN, pycocotools and ObjectLab."""
    sample = simulate_dataset(4)[1]
    network = CalibrationCnn(80)
    plain_seconds = measure_best_times({"": lambda: run_plain_algorithm(network, sample)})[""] / 4
    yield {"": "--help", "images": None, "command, s": measure_command("--help").seconds}
    for image_count in (200, 5000):
        paths = write_simulated_files(directory, image_count)
        commands = _build_commands(directory, image_count)
        costs = {name: measure_command(*argv) for name, argv in commands.items()}
        baseline_seconds = {
            "apply": plain_seconds * image_count,
            "eval": measure_python("-c", PYCOCOTOOLS_SCRIPT, *paths).seconds,
        }
        baseline_seconds["audit"] = measure_python("-c", OBJECTLAB_SCRIPT, *paths).seconds
        calibrator = ctxcalib.Calibrator.load(directory / "model")
        calls = {
            "fit": lambda paths=paths: ctxcalib.fit(*paths),
            "apply": lambda paths=paths, calibrator=calibrator: ctxcalib.write_detections(
                directory / "out", calibrator(ctxcalib.read_detections(*paths[::-1]))
            ),
            "eval": lambda paths=paths: ctxcalib.evaluate(*paths),
            "audit": lambda paths=paths: ctxcalib.audit_annotations(*paths),
        }
        for name, seconds in measure_best_times(calls, 1).items():
            metrics = {"command, s": costs[name].seconds, "GB": costs[name].gigabytes, "Python, s": seconds}
            speed_up = baseline_seconds[name] / costs[name].seconds if name in baseline_seconds else None
            yield {"": name, "images": image_count, **metrics, "command's speed-up": speed_up}
    for name in ("fit", "eval", "audit"):
        cost = measure_command(*commands[name], "--report", directory / "report.html")
        yield {"": f"{name} --report", "images": image_count, "command, s": cost.seconds, "GB": cost.gigabytes}
    # The environment that holds both frameworks has a torch that cannot export.
    if torch.__version__ >= "2.10":
        cost = measure_command("export", directory / "model", "-o", directory / "out")
        yield {"": "export", "command, s": cost.seconds, "GB": cost.gigabytes}


def measure_scaling(directory: Path) -> Iterator[dict]:
    """117,000 images with 100 detections each, beside a tenth of them."""
    small_commands = _build_commands(directory, FULL_IMAGE_COUNT // 10)
    large_commands = _build_commands(directory, FULL_IMAGE_COUNT)
    for name in ("fit", "apply", "audit"):
        small = measure_command(*small_commands[name])
        large = measure_command(*large_commands[name])
        yield {"": name, "s": large.seconds, "times a tenth's": large.seconds / small.seconds, "GB": large.gigabytes}
