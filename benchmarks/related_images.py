"""Printed and true gains when the fitted images are related: python -m benchmarks.related_images [SCENARIO ...].

`video` and `copies` run YOLOX-nano on transformed `coco-person` images, so they need MMDetection and `--images`. They
are scored on the odd `coco-person` images, of which no fit sees any. `mot17` is scored on the videos that were
not fitted.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import PIL.Image
import torch

import ctxcalib
from benchmarks.protocol import get_data_directory, load_row, split_images
from ctxcalib import Calibrator, Detections, GroundTruth, Image
from ctxcalib.converters import from_dicts

# The number of source images, copies of each, the largest shift and log zoom, and the probability of a flip.
AUGMENTATIONS = {"video": (30, 20, 0.015, 0.0, 0.0), "copies": (150, 5, 0.06, 0.2, 0.5)}
SCENARIOS = (*AUGMENTATIONS, "mot17", "renamed")


def build_copies(scenario: str, image_directory: Path) -> tuple[GroundTruth, Detections, list[PIL.Image.Image]]:
    """Transformed copies of even `coco-person` images under random names, with the detector's output for them."""
    from mmdet.apis import inference_detector, init_detector

    source_count, copy_count, max_shift, max_log_zoom, flip_probability = AUGMENTATIONS[scenario]
    sample = get_data_directory() / "coco-sample"
    detector = init_detector(str(sample / "yolox_nano.py"), str(sample / "yolox_nano.pth"), "coco", device="cpu")
    source = ctxcalib.read_annotations(get_data_directory() / "coco-person" / "annotations.json.gz")
    generator = random.Random(0)
    images: list[Image] = []
    pixels = []
    outputs = []
    rows = []
    boxes = []
    for index in range(0, 2 * source_count, 2):
        original = PIL.Image.open(image_directory / source.images[index].file_name).convert("RGB")
        size = np.array(original.size)
        source_rows = (source.image_index == index).nonzero()[:, 0]
        for _ in range(copy_count):
            scale = np.exp(generator.uniform(-max_log_zoom, max_log_zoom)) * np.ones(2)
            scale[0] *= -1 if generator.random() < flip_probability else 1
            offset = size * ((1 - scale) / 2 + [generator.uniform(-max_shift, max_shift) for _ in range(2)])
            inverse = (1 / scale[0], 0, -offset[0] / scale[0], 0, 1 / scale[1], -offset[1] / scale[1])
            pixels.append(original.transform(original.size, PIL.Image.AFFINE, inverse, PIL.Image.BILINEAR))
            images.append(Image(len(images), *original.size, f"{generator.getrandbits(64):016x}.jpg"))
            corners = source.boxes[source_rows].numpy().reshape(-1, 2, 2) * scale + offset
            corners = np.sort(corners, 1).clip(0, size)
            is_visible = torch.from_numpy((np.diff(corners, axis=1) > 2).all((1, 2)))
            boxes.append(torch.from_numpy(corners).flatten(1)[is_visible])
            rows.append(source_rows[is_visible])
            output = inference_detector(detector, np.array(pixels[-1])[..., ::-1].copy()).pred_instances
            outputs.append({"boxes": output.bboxes, "scores": output.scores, "labels": output.labels})
    ground_truth = source[torch.cat(rows)].replace(
        boxes=torch.cat(boxes).to(source.boxes.dtype),
        image_index=torch.repeat_interleave(torch.tensor([len(image_rows) for image_rows in rows])),
        images=images,
    )
    detections = from_dicts(outputs, images, source.categories.names).replace(categories=source.categories)
    return ground_truth, detections, pixels


def measure_gain(calibrator: Calibrator, ground_truth: GroundTruth, detections: Detections) -> float:
    rescored_ap = ctxcalib.evaluate(ground_truth, calibrator(detections))["AP"]
    return rescored_ap - ctxcalib.evaluate(ground_truth, detections)["AP"]


def print_gains(name: str, calibrator: Calibrator, ground_truth: GroundTruth, detections: Detections) -> None:
    summary = calibrator.header.verdict
    print(
        f"{name}: {summary.group_count} groups in {summary.image_count} images, printed {summary.gain:+.2f} "
        f"({summary.gain_ci_lower:+.2f} to {summary.gain_ci_upper:+.2f}), "
        f"true {measure_gain(calibrator, ground_truth, detections):+.2f}",
        flush=True,
    )


def select_images(ground_truth: GroundTruth, detections: Detections, indices) -> tuple[GroundTruth, Detections]:
    return ground_truth.select_images(list(indices)), detections.select_images(list(indices))


def run_mot17() -> None:
    ground_truth, detections = load_row("mot17-valhalf/yolox_x")
    halves = split_images(ground_truth)
    without_sequences = [image._replace(sequence=None) for image in ground_truth.images]
    generator = random.Random(0)
    with_random_names = [
        image._replace(file_name=f"{generator.getrandbits(64):016x}.jpg") for image in without_sequences
    ]
    for name, images in (
        ("sequence", ground_truth.images),
        ("no sequence", without_sequences),
        ("random names", with_random_names),
    ):
        data = (ground_truth.replace(images=images), detections.replace(images=images))
        for fit_indices, test_indices in (halves, halves[::-1]):
            print_gains(
                f"mot17, {name}", ctxcalib.fit(*select_images(*data, fit_indices)), *select_images(*data, test_indices)
            )


def run_renamed() -> None:
    """The model is applied to the fit's images under new names, where only the out-of-fold gain is unbiased."""
    ground_truth, detections = select_images(*load_row("yolox_nano"), range(0, 2000, 2))
    calibrator = ctxcalib.fit(ground_truth, detections)
    images = [image._replace(file_name=f"renamed_{image.file_name}") for image in ground_truth.images]
    print_gains("renamed", calibrator, ground_truth.replace(images=images), detections.replace(images=images))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS, help=", ".join(SCENARIOS))
    parser.add_argument("--images", type=Path, help="the directory of the coco-person images")
    arguments = parser.parse_args()
    if not arguments.images and AUGMENTATIONS.keys() & set(arguments.scenarios):
        parser.error("the scenarios video and copies need --images")
    for scenario in arguments.scenarios:
        if scenario in AUGMENTATIONS:
            ground_truth, detections = load_row("yolox_nano")
            test_data = select_images(ground_truth, detections, range(1, len(ground_truth.images), 2))
            print_gains(scenario, ctxcalib.fit(*build_copies(scenario, arguments.images)[:2]), *test_data)
        else:
            {"mot17": run_mot17, "renamed": run_renamed}[scenario]()


if __name__ == "__main__":
    main()
