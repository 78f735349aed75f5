"""How often a minimum precision or recall holds on new images: python -m benchmarks.operating_points."""

import argparse
import logging
import random
from collections import Counter, defaultdict

import torch
from tabulate import tabulate

import ctxcalib
from benchmarks.protocol import load_row
from benchmarks.scoreboard import match_at_iou_50

MINIMUMS = {"min_precision": 0.9, "min_recall": 0.6}
TEST_IMAGE_COUNT = 2500
# A class's rate on the test images is too noisy to judge below this many detections or objects.
MIN_TEST_COUNT = 20


def measure_draw(row_data: tuple, image_count: int, seed: int, totals: dict[tuple, Counter]) -> None:
    """Fit on a random draw of images, and add the outcomes on other images to `totals`."""
    order = random.Random(seed).sample(range(len(row_data[0].images)), image_count + TEST_IMAGE_COUNT)
    calibrator = ctxcalib.fit(*(table.select_images(order[:image_count]) for table in row_data))
    ground_truth, detections = (table.select_images(order[image_count:]) for table in row_data)
    result = calibrator(detections)
    is_true_positive, is_counted = (torch.as_tensor(mask) for mask in match_at_iou_50(ground_truth, result))
    class_count = len(ground_truth.categories)
    objects = ground_truth.labels[~ground_truth.crowd].bincount(minlength=class_count)

    for name, minimum in MINIMUMS.items():
        for per_class in (False, True):
            total = totals[image_count, name, per_class]
            try:
                calibrator.configure(**dict.fromkeys(MINIMUMS) | {name: minimum, "per_class": per_class})
            except ctxcalib.InputError:
                total["refused"] += 1
                continue
            is_kept = calibrator.kept(result) & is_counted
            kept, correct = (
                result.labels[rows].bincount(minlength=class_count) for rows in (is_kept, is_kept & is_true_positive)
            )
            trials = kept if name == "min_precision" else objects
            total["draws"] += 1
            total["draws missed"] += int(correct.sum() < minimum * trials.sum())
            total["precision"] += float(correct.sum() / kept.sum())
            total["recall"] += float(correct.sum() / objects.sum())
            thresholds = calibrator.get_class_thresholds().values()
            is_guaranteed = torch.tensor([per_class and threshold.is_guaranteed for threshold in thresholds])
            for kind, rows in (("guaranteed", is_guaranteed), ("other", ~is_guaranteed)):
                rows = rows & (trials >= MIN_TEST_COUNT)
                total[f"{kind} classes"] += int(rows.sum())
                total[f"{kind} missed"] += int((correct < minimum * trials)[rows].sum())


def main(rows: list[str], draws: int, sizes: list[int]) -> None:
    logging.getLogger("ctxcalib").setLevel(logging.ERROR)
    totals: dict[tuple, Counter] = defaultdict(Counter)
    for row in rows:
        row_data = load_row(row)
        for image_count in sizes:
            for seed in range(draws):
                measure_draw(row_data, image_count, seed, totals)
    table = [
        dict(zip(("images", "option", "per_class"), key, strict=True))
        | {name: value / total["draws"] if name in ("precision", "recall") else value for name, value in total.items()}
        for key, total in totals.items()
    ]
    print(tabulate(table, "keys", floatfmt=".3f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["faster_rcnn_r50", "yolov2", "mobilenet_yolo"])
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--sizes", nargs="+", type=int, default=[200, 1000], help="numbers of fitting images")
    main(**vars(parser.parse_args()))
