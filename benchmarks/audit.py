"""The audit and cleanlab's ObjectLab on annotations with injected errors: python -m benchmarks.audit.

Each tool starts from the same two files and ends with a score for every image; both are already imported.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

from sklearn.metrics import average_precision_score
from tabulate import tabulate

import ctxcalib
from benchmarks.objectlab import compute_objectlab_scores, read_json
from benchmarks.protocol import ROWS, get_data_directory, measure_best_times

PIXEL_IMAGE_COUNT = 2400


def compute_audit_scores(annotations: Path, detections: Path | None) -> dict[int, float]:
    return {image.image_id: image.score for image in ctxcalib.audit_annotations(annotations, detections).images}


def measure_row(row: str) -> list:
    directory = get_data_directory() / ROWS[row]
    files = directory / "planted.json.gz", directory / "detections" / f"{row}.json.gz"
    noisy_image_ids = {error["image_id"] for error in read_json(directory / "planted_key.json.gz")}
    average_precision = {}

    def evaluate_tool(name, tool, *paths):
        scores = tool(*paths)
        average_precision[name] = average_precision_score(
            [image in noisy_image_ids for image in scores], list(scores.values())
        )

    times = measure_best_times(
        {
            name: partial(evaluate_tool, name, tool, *files)
            for name, tool in (("objectlab", compute_objectlab_scores), ("ctxcalib", compute_audit_scores))
        },
        1,
    )
    evaluate_tool("annotations_only", compute_audit_scores, files[0], None)
    ratios = average_precision["ctxcalib"] / average_precision["objectlab"], times["objectlab"] / times["ctxcalib"]
    return [
        f"{ROWS[row]}, {row}",
        average_precision["objectlab"],
        average_precision["ctxcalib"],
        *ratios,
        average_precision["annotations_only"],
    ]


def measure_pixels(images: Path, cache: Path | None) -> None:
    """Print the average precision on the first images of VOC, without and with detections and pixels."""
    directory = get_data_directory() / "voc07-test"
    ground_truth = ctxcalib.read_annotations(directory / "planted.json.gz")
    detections = ctxcalib.read_detections(directory / "detections" / "yolov2.json.gz", ground_truth)
    ground_truth, detections = (table.select_images(range(PIXEL_IMAGE_COUNT)) for table in (ground_truth, detections))
    noisy_image_ids = {error["image_id"] for error in read_json(directory / "planted_key.json.gz")}
    for source, image_directory in product((None, detections), (None, images)):
        scores = ctxcalib.audit_annotations(ground_truth, source, images=image_directory, feature_cache=cache).images
        precision = average_precision_score(
            *zip(*((row.image_id in noisy_image_ids, row.score) for row in scores), strict=True)
        )
        print(f"detections: {source is not None}, pixels: {image_directory is not None}: {precision:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="also measure the image head, with the images of voc07-test")
    parser.add_argument("--cache", type=Path, help="the directory for its feature maps")
    arguments = parser.parse_args()
    table = [measure_row(row) for row in ("faster_rcnn_r50", "yolov2", "detr_r50")]
    headers = ["", "ObjectLab", "ctxcalib", "ratio", "speed-up", "annotations alone"]
    print(tabulate(table, headers, "github", floatfmt=".2f"))
    if arguments.images:
        measure_pixels(arguments.images, arguments.cache)
