"""Applying a `cnn` model, against the paper's computation in fp32: python -m benchmarks.cnn_speed."""

from functools import partial

import torch
from tabulate import tabulate

import ctxcalib
from benchmarks.plain_cnn import run_plain_algorithm
from benchmarks.protocol import load_row, measure_best_times
from ctxcalib import Calibrator, Detections
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads, select_dtype

IMAGE_COUNTS = {"detr_r50": 12, "faster_rcnn_r50": 120}
PRECISIONS = ("fp32", "auto")


def apply_model(calibrator: Calibrator, precision: str, batches: list[Detections]) -> list[Detections]:
    return list(map(calibrator.configure(precision=precision), batches))


def main() -> None:
    ground_truth, detections = load_row("faster_rcnn_r50")
    fit_tables, test_tables = (
        [table.select_images(range(start, 2000, 2)) for table in (ground_truth, detections)] for start in (0, 1)
    )
    # Fitted weights matter: images in which a label changes need a third pass.
    calibrator = ctxcalib.fit(*fit_tables, method="cnn", guard=False).configure(allow_other_detector=True)
    print("auto is", select_dtype("auto", detections.device, allow_int8=True))
    for precision in PRECISIONS:
        (result,) = apply_model(calibrator, precision, test_tables[1:])
        print(f"AP in {precision}: {ctxcalib.evaluate(test_tables[0], result)['AP']:.3f}")

    table = []
    for row, image_count in IMAGE_COUNTS.items():
        sample = load_row(row)[1].select_images(range(2001, 2001 + image_count))
        single_images = [sample.select_images([index]) for index in range(image_count)]
        jobs = {"plain": partial(run_plain_algorithm, calibrator.pipeline.rescorer.fold_models[-1], sample)}
        jobs |= {precision: partial(apply_model, calibrator, precision, [sample]) for precision in PRECISIONS}
        jobs |= {
            f"{name}, an image a call": partial(apply_model, calibrator, name, single_images) for name in PRECISIONS
        }
        with disable_autocast_and_dynamic_threads(torch.device("cpu")):
            plain_seconds, *other_seconds = measure_best_times(jobs).values()
        table.append([row, 1000 * plain_seconds / image_count, *(plain_seconds / seconds for seconds in other_seconds)])
    print(tabulate(table, ["detections", "plain, ms an image", *list(jobs)[1:]], floatfmt=".1f"))


if __name__ == "__main__":
    main()
