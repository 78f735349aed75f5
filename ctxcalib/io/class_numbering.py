"""Resolving a results file's class numbers where they need not be the data set's category ids. Shapes: D rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.ids import IdColumn, normalize_id
from ctxcalib.io.validation import count_matches, select_top_detections
from ctxcalib.structures import Categories, Detections, GroundTruth
from ctxcalib.structures.categories import Id
from ctxcalib.structures.matching import assign_ground_truth_labels

# For each label, its number in the file.
Numbering = tuple[Id, ...]

_COCO_IDS = tuple(id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))
# A class is misnumbered if this fraction of its matches, and at least this many, are objects of one other class.
_MISNUMBERED_FRACTION = 0.8
_MISNUMBERED_COUNT = 10


def list_json_numberings(categories: Categories) -> list[Numbering]:
    """Ultralytics counts from 0 or, in later releases, from 1. For COCO's classes it writes COCO's ids."""
    numberings: list[Numbering] = [tuple(range(start, start + len(categories))) for start in (1, 0)]
    return numberings + [_COCO_IDS] * (len(categories) == len(_COCO_IDS))


def list_index_numberings(categories: Categories, has_ids: bool) -> list[Numbering]:
    """YOLO's text files count from 0, by ascending id. Roboflow's COCO export starts with one more, empty class."""
    order = sorted(categories.ids, key=lambda id_: (isinstance(id_, str), id_))
    rank_by_id = {id_: rank for rank, id_ in enumerate(order)}
    offsets = (0, 1) if has_ids and order[0] == 0 else (0,)
    return [tuple(rank_by_id[id_] - offset for id_ in categories.ids) for offset in offsets]


def select_numbering(
    detections: Detections, numbers: IdColumn, info: GroundTruth, numberings: Sequence[Numbering], is_first_likely: bool
) -> tuple[Tensor, Numbering]:
    """Select the numbering that lists all `numbers` and, among several, gives the most matches.

    Args:
        detections: D rows with their boxes and images, and any labels.
        numbers: each row's class number.
        info: the data set, with its annotations if it has any.
        numberings: the hypotheses.
        is_first_likely: take the first hypothesis, instead of raising an error, if no annotation decides.

    Returns:
        (D,) labels, and their numbering.
    """
    keys = list(map(normalize_id, numbers.get_keys()))
    candidates: dict[tuple[int, ...], Numbering] = {}
    for numbering in numberings:
        label_by_number = {number: label for label, number in enumerate(numbering)}
        if label_by_number.keys() >= set(keys):
            candidates.setdefault(tuple(map(label_by_number.__getitem__, keys)), numbering)
    if not candidates:
        raise InputError(
            f"its class numbers {format_examples(sorted(keys, key=str), 10)} do not fit the data set's "
            f"{len(info.categories)} classes ({format_examples(info.categories.names)}); list all of the detector's "
            "classes, in its order, in `names` of data.yaml or in a classes.txt beside the annotations"
        )
    results = {labels: detections.replace(labels=numbers.expand(list(labels))) for labels in candidates}
    counts = {labels: count_matches(info, select_top_detections(info, result)) for labels, result in results.items()}
    best = max(counts, key=counts.__getitem__)
    if len(candidates) > 1 and not counts[best] and not is_first_likely:
        names = format_examples(info.categories.names[labels[0]] for labels in candidates)
        raise InputError(
            f"its class numbers are ambiguous: {keys[0]!r} may mean {names}, and no annotation decides. Give the "
            "data set with its labels, or give each row a `category_name`"
        )
    if not info.origin.has_class_order:
        _check_class_order(info, select_top_detections(info, results[best]))
    return results[best].labels, candidates[best]


def _check_class_order(ground_truth: GroundTruth, detections: Detections) -> None:
    """VOC's files name their classes, so the detector's order is only assumed to be alphabetical."""
    actual = assign_ground_truth_labels(ground_truth, detections)
    is_object = actual < len(ground_truth.categories)
    pairs, counts = torch.stack([detections.labels, actual], 1)[is_object].unique(dim=0, return_counts=True)
    totals = detections.labels[is_object].bincount()[pairs[:, 0]]
    is_misnumbered = (pairs[:, 0] != pairs[:, 1]) & (counts >= _MISNUMBERED_FRACTION * totals)
    if int(counts[is_misnumbered].sum()) >= _MISNUMBERED_COUNT:
        read_name, actual_name = (
            ground_truth.categories.names[label] for label in pairs[(counts * is_misnumbered).argmax()].tolist()
        )
        raise InputError(
            f"its class numbers are not in alphabetical order: those read as {read_name!r} lie on objects of "
            f"{actual_name!r}. List the classes in the detector's order in a classes.txt beside the XML files"
        )
