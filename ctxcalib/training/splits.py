"""Loading the splits of a fit, and assigning their images to folds. Shapes: I images."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.grouping.fold_index import build_fold_index
from ctxcalib.grouping.folds import argsort_by_name, assign_folds, find_groups
from ctxcalib.grouping.image_hash import compute_image_hashes
from ctxcalib.io.datasets import GroundTruthSource, load_ground_truth
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.io.image_sizes import require_image_sizes
from ctxcalib.io.results import DetectionSource, load_detections
from ctxcalib.structures import Categories, Detections, GroundTruth

logger = logging.getLogger("ctxcalib")


class Split(NamedTuple):
    """Annotations and detections of the same images, with their reader and (I, V) hashes if the fit uses images."""

    ground_truth: GroundTruth
    detections: Detections
    reader: ImageReader | None = None
    image_hashes: Tensor | None = None

    def select_images(self, indices: Tensor) -> "Split":
        ground_truth = self.ground_truth.select_images(indices)
        detections = self.detections.select_images(indices).replace(images=ground_truth.images)
        if self.reader is None or self.image_hashes is None:
            return Split(ground_truth, detections)
        return Split(ground_truth, detections, self.reader.select(indices.tolist()), self.image_hashes[indices.cpu()])


class FoldedSplit(NamedTuple):
    """Attributes:
    split: in an order that depends only on its content.
    groups, folds: (I,).
    fold_index: what the model file keeps to recognise the images. It also has those that were sampled out.
    fold_count: the number of folds in `fold_index`.
    """

    split: Split
    groups: Tensor
    folds: Tensor
    fold_index: dict[str, int]
    fold_count: int


def load_split(
    annotations: GroundTruthSource,
    detections: DetectionSource,
    images: ImageSource | None,
    device: torch.device | str,
    categories: Categories | None = None,
    use_images: bool = True,
) -> Split:
    """Read a split onto `device`. A holdout is relabelled with the training split's `categories`."""
    ground_truth = load_ground_truth(annotations, images).to(device)
    require_image_sizes(ground_truth)
    detections = load_detections(detections, ground_truth, check_in_memory=True)
    if categories is not None:
        ground_truth = ground_truth.with_categories(categories, "the training set")
        detections = load_detections(detections, ground_truth)
    if images is None or not use_images:
        return Split(ground_truth, detections)
    reader = ImageReader(ground_truth.images, images)
    reader.check(detections)
    return Split(ground_truth, detections, reader, compute_image_hashes(reader))


def assign_split_folds(split: Split, group_by: str | None, fold_count: int, max_detections: int | None) -> FoldedSplit:
    """Group related images, assign the groups to folds, and subsample a split of over `max_detections` rows."""
    ground_truth, detections, _, image_hashes = split
    groups = find_groups(ground_truth, detections, group_by, image_hashes)
    if not groups.any() and (group_by or len(groups) < 2):
        raise InputError("all images form one group, so none is left to measure the gain on; add images or regroup")
    folds = assign_folds(groups, fold_count)
    order = torch.tensor(argsort_by_name(ground_truth.images))
    # Images that are sampled out keep their folds, since they may be near copies of fitted ones.
    fold_index = build_fold_index(detections.select_images(order), folds[order].tolist())
    if max_detections is not None and len(detections) > max_detections:
        count = max(len(order) * max_detections // len(detections), 2)
        order = order[torch.linspace(0, len(order) - 1, count, dtype=torch.float64).round().long()]
        logger.info("fitting on %d evenly spaced images of the %d, since more add nothing", count, len(groups))
    ground_truth, detections, reader, image_hashes = split.select_images(order)
    return FoldedSplit(
        split=Split(
            ground_truth[ground_truth.argsort_by_content()],
            detections[detections.argsort_by_score()],
            reader,
            image_hashes,
        ),
        groups=groups[order].unique(return_inverse=True)[1],
        folds=folds[order].to(ground_truth.device),
        fold_index=fold_index,
        fold_count=int(folds.max()) + 1,
    )
