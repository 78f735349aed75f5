"""The autoencoder paper's third experiment, beside plain thresholding at equal recall: python -m benchmarks.booster.

Each model is fitted under the protocol. `--curve` adds the paper's Fig. 5, from train2017's autoencoder.
"""

import sys
from functools import partial

import torch
from tabulate import tabulate

import ctxcalib
from benchmarks.protocol import ROWS, cross_apply, get_data_directory, load_row
from ctxcalib.evaluation.presence import compute_presence_metrics
from ctxcalib.grouping.folds import UNSEEN
from ctxcalib.modeling.cooccurrence.booster import PaperBooster
from ctxcalib.modeling.train_loop import use_seed

FIT_OPTIONS = {"paper": {"method": "none", "booster": "paper"}, "masked": {"method": "none"}, "after context": {}}


def print_precision_table() -> None:
    table = []
    for row in ROWS:
        ground_truth, raw = load_row(row)
        table.append([row])
        for options in FIT_OPTIONS.values():
            result = cross_apply(partial(ctxcalib.fit, **options), ground_truth, raw)
            metrics = compute_presence_metrics(ground_truth, result[result.accepted], raw)
            precision = metrics["presence_precision"]
            table[-1] += [metrics["presence_recall"], precision, precision - metrics["plain_precision"]]
    table.append(["mean", *torch.tensor([table_row[1:] for table_row in table]).mean(0).tolist()])
    headers = [
        "",
        *(f"{kind}: {name}" for kind in FIT_OPTIONS for name in ("recall", "precision", "over plain")),
    ]
    print(tabulate(table, headers, "github", floatfmt=["", *[".1f", ".1f", "+.1f"] * len(FIT_OPTIONS)]))


def print_floor_curve() -> None:
    ground_truth, raw = load_row("yolox_nano")
    train = ctxcalib.read_annotations(get_data_directory() / "coco-train" / "annotations.json.gz")
    with use_seed(0):
        booster = PaperBooster(len(ground_truth.categories), 0, hidden=10, floor=0)
        booster.fit_cooccurrence(
            train.with_categories(ground_truth.categories, "val2017"), torch.full([len(train.images)], UNSEEN)
        )
    table = []
    for floor in (0.1, 0.2, 0.3, 0.4, 0.5):
        booster.floor = floor
        result = booster(raw, torch.full([len(raw.images)], UNSEEN), False)
        threshold_metrics = compute_presence_metrics(ground_truth, raw[raw.scores > booster.floor], raw)
        boosted = compute_presence_metrics(ground_truth, result[result.accepted], raw)
        pairs = [
            metrics[f"presence_{name}"] for metrics in (threshold_metrics, boosted) for name in ("precision", "recall")
        ]
        table.append([booster.floor, *pairs, boosted["plain_precision"]])
    headers = ["T", "precision at T", "recall at T", "boosted precision", "boosted recall", "plain at that recall"]
    print(tabulate(table, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    print_precision_table()
    if "--curve" in sys.argv:
        print_floor_curve()
