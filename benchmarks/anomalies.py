"""The autoencoder paper's first two run_experiments, with false alarms: python -m benchmarks.anomalies [--sweep].

Models are trained on train2017 and evaluated on val2017. Person is neither added, removed nor counted.
"""

import sys
from dataclasses import replace

import torch
from tabulate import tabulate
from torch import Tensor

import ctxcalib
from benchmarks.protocol import get_data_directory
from ctxcalib.cooccurrence import fit_scene_model
from ctxcalib.modeling.cooccurrence import ClassPresence, CooccurrenceModel

FALSE_ALARM_RATE = 0.05


def add_class(class_presence: ClassPresence, label: int) -> ClassPresence:
    """Add one medium-sized box of class `label` to each image."""
    image = torch.cat([class_presence.image, torch.arange(len(class_presence))])
    labels = torch.cat([class_presence.label, torch.full([len(class_presence)], label)])
    values = torch.cat([class_presence.values, torch.tensor([1.0, 0, 0, 0]).expand(len(class_presence), -1)])
    order = image.argsort(stable=True)
    return ClassPresence(
        image[order], labels[order], values[order], class_presence.lengths + 1, class_presence.class_count
    )


def remove_class(class_presence: ClassPresence, label: int) -> ClassPresence:
    is_kept = class_presence.label != label
    rows = {name: getattr(class_presence, name)[is_kept] for name in ("image", "label", "values")}
    return replace(class_presence, lengths=class_presence.lengths - 1, **rows)


def compute_detection_rates(anomalous: Tensor, clean: Tensor, threshold: Tensor) -> list[float]:
    """Return, in percent, recall and false alarms at `threshold`, recall at 5% false alarms, and AUROC.

    `anomalous` and `clean` are anomaly scores, where higher is more anomalous.
    """
    auroc = torch.searchsorted(clean.sort().values, anomalous).float().mean() / len(clean)
    is_above_quantile = anomalous > clean.quantile(1 - FALSE_ALARM_RATE)
    return [
        100 * float(values.float().mean())
        for values in (anomalous > threshold, clean > threshold, is_above_quantile, auroc)
    ]


def run_experiments(model: CooccurrenceModel, class_presence: ClassPresence) -> list[float]:
    """Every class is added to every image of 3 or more classes, and removed from every one of 5 or more."""
    is_counted = ~class_presence.find_overrepresented_classes()
    present = (class_presence.to_dense() > 0) & is_counted
    logits = model.compute_logits(class_presence)
    has_three_classes = present.sum(1) >= 3
    has_five_classes = present.sum(1) >= 5
    added = []
    removed = []
    for label in is_counted.nonzero()[:, 0].tolist():
        images_without_class = (has_three_classes & ~present[:, label]).nonzero()[:, 0]
        images_with_class = (has_five_classes & present[:, label]).nonzero()[:, 0]
        added.append(model.compute_logits(add_class(class_presence.select(images_without_class), label))[:, label])
        removed.append(model.compute_logits(remove_class(class_presence.select(images_with_class), label))[:, label])
    lower_threshold, upper_threshold = model.thresholds.logit()
    return [
        *compute_detection_rates(-torch.cat(added), -logits[present & has_three_classes[:, None]], -lower_threshold),
        *compute_detection_rates(
            torch.cat(removed), logits[~present & is_counted & has_five_classes[:, None]], upper_threshold
        ),
    ]


def main() -> None:
    train, val = (
        ctxcalib.read_annotations(get_data_directory() / name / "annotations.json.gz")
        for name in ("coco-train", "coco-val")
    )
    class_presence, _ = ClassPresence.from_boxes(val.with_categories(train.categories, "train2017"))
    table = [["masked", None, *run_experiments(fit_scene_model(train), class_presence)]]
    for hidden in (5, 10, 15, 20, 25, 30, 40) if "--sweep" in sys.argv else (10, 20):
        model = fit_scene_model(train, "paper", hidden)
        table.append(
            [f"paper, {hidden} units", float(model.network.validation_loss), *run_experiments(model, class_presence)]
        )
    columns = ["caught", "false alarms", "caught at 5%", "AUROC"]
    headers = ["", "validation loss", *(f"{kind}: {name}" for kind in ("added", "removed") for name in columns)]
    print(tabulate(table, headers, "github", floatfmt=["", ".4f", *[".1f"] * 8]))


if __name__ == "__main__":
    main()
