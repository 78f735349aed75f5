"""Leaving incomplete annotations out of a fit, where correct detections would be learnt as false positives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ctxcalib.errors import format_examples
from ctxcalib.evaluation.completeness import find_unannotated_classes, find_unlabeled_images
from ctxcalib.training.splits import Split


class Exclusions(NamedTuple):
    """Attributes:
    splits: without their unlabelled images, and without the detections of `unannotated_labels`.
    unannotated_labels: the classes that a split's detections imply, but that it never annotates.
    notes: what was left out, for the fit's summary.
    """

    splits: list[Split]
    unannotated_labels: list[int]
    notes: list[str]


def exclude_incomplete_data(splits: Sequence[Split]) -> Exclusions:
    """`splits` are the training split and, if there is one, the holdout. They have the same categories."""
    class_masks = [find_unannotated_classes(split.ground_truth, split.detections) for split in splits]
    is_unannotated = torch.stack(class_masks).any(0)
    labels = is_unannotated.nonzero()[:, 0].tolist()
    notes = []
    if labels:
        names = format_examples(splits[0].ground_truth.categories.names[label] for label in labels)
        notes.append(f"The classes {names} are detected but never annotated, so their boxes and scores are kept.")
    remaining = []
    for split in splits:
        split = split._replace(detections=split.detections[~is_unannotated[split.detections.labels]])
        is_unlabeled = find_unlabeled_images(split.ground_truth, split.detections)
        if images := [split.ground_truth.images[index] for index in is_unlabeled.nonzero()[:, 0].tolist()]:
            names = format_examples((image.file_name or image.id for image in images), 3)
            notes.append(f"{len(images)} images look unlabelled rather than empty, and are left out: {names}.")
        remaining.append(split.select_images((~is_unlabeled).nonzero()[:, 0]))
    return Exclusions(remaining, labels, notes)
