"""The annotated images on which an embedder's heads are trained. Shapes: I images."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.grouping.folds import find_groups
from ctxcalib.grouping.image_hash import compute_image_hashes
from ctxcalib.io.datasets import GroundTruthSource, load_ground_truth
from ctxcalib.io.image_reader import ImageReader, ImageSource, is_directory_source
from ctxcalib.io.image_sizes import require_image_sizes
from ctxcalib.modeling.image_features import AnnotatedImages
from ctxcalib.modeling.image_features.base import CROSS_FIT_FOLD_COUNT, MAX_TRAIN_IMAGES
from ctxcalib.structures import Categories, GroundTruth
from ctxcalib.training.splits import FoldedSplit, Split

logger = logging.getLogger("ctxcalib")


class TrainSet(NamedTuple):
    """The detector's training annotations, with the source of their images."""

    annotations: GroundTruth
    images: ImageSource


def build_train_set(
    annotations: GroundTruthSource | None, images: ImageSource | None, fit_images: ImageSource | None
) -> TrainSet | None:
    """Combine the options `train_annotations` and `train_images`: by default its own images, else `fit_images`."""
    if annotations is None:
        if images is not None:
            raise InputError("train_images is set, but train_annotations is not; give both")
        return None
    ground_truth = load_ground_truth(annotations, images, "train")
    if images is None:
        images = ground_truth.origin.image_directory
    if images is None and fit_images is None:
        raise InputError("train_annotations needs images; give the directory with --images, or --train-images")
    if images is None and not is_directory_source(fit_images):
        raise InputError("images are arrays, so train_annotations needs its own train_images")
    return TrainSet(ground_truth, cast(ImageSource, fit_images) if images is None else images)


def find_train_set(ground_truth: GroundTruth) -> TrainSet | None:
    """Return the training split that the config of `ground_truth` names, or None if this machine does not have it."""
    try:
        return build_train_set(ground_truth.origin.train_source, None, None)
    except InputError as error:
        logger.warning("the data set's training split is not used for the image head: %s", error)
        return None


def concat_annotations(tables: Sequence[GroundTruth], categories: Categories) -> GroundTruth:
    """Join the images of `tables`, on the CPU, with their boxes of `categories`. Each image's id becomes its index."""
    tables = [table.to("cpu").with_ignored_as_crowd().filter_by_categories(categories) for table in tables]
    offsets = torch.tensor([0, *(len(table.images) for table in tables)]).cumsum(0)
    # Ids of images and of sequences are not comparable between files.
    images = [image for table in tables for image in table.images]
    return GroundTruth(
        images=[image._replace(id=index, sequence=None) for index, image in enumerate(images)],
        categories=categories,
        image_index=torch.cat([table.image_index + offset for table, offset in zip(tables, offsets, strict=False)]),
        boxes=torch.cat([table.boxes.double() for table in tables]),
        labels=torch.cat([table.labels for table in tables]),
        crowd=torch.cat([table.crowd for table in tables]),
        areas=torch.cat([table.areas.double() for table in tables]),
    )


def load_train_set(train_set: TrainSet, splits: Sequence[Split]) -> tuple[AnnotatedImages | None, str]:
    """Read the training annotations, without the images that are related to those of `splits`.

    Args:
        train_set: the annotations and images.
        splits: the fit's splits, whose categories the annotations are matched to by name.

    Returns:
        The data, or None if cross-fitting on the first split gives each head more objects; and a note for the summary.
    """
    fit_annotations = splits[0].ground_truth
    ground_truth = load_ground_truth(train_set.annotations, train_set.images)
    ground_truth = ground_truth.to(fit_annotations.device).with_ignored_as_crowd()
    reader = ImageReader(ground_truth.images, train_set.images)
    names = ground_truth.categories.names
    ground_truth = ground_truth.filter_by_categories(fit_annotations.categories)
    indices = ground_truth.image_index[~ground_truth.crowd].unique().cpu()
    if not len(indices):
        raise InputError(
            f"train_annotations has no object of the classes {format_examples(fit_annotations.categories.names)}; "
            f"its classes are {format_examples(names)}"
        )
    if len(indices) > MAX_TRAIN_IMAGES:
        indices = indices[torch.linspace(0, len(indices) - 1, MAX_TRAIN_IMAGES, dtype=torch.float64).round().long()]
    ground_truth = ground_truth.select_images(indices)
    reader = reader.select(indices.tolist())
    require_image_sizes(ground_truth)
    reader.check(ground_truth)

    is_related = _find_related_images(ground_truth, compute_image_hashes(reader), splits)
    indices = (~is_related).nonzero()[:, 0]
    ground_truth = ground_truth.select_images(indices)
    left_out = f" {int(is_related.sum())} that are near copies of validation images are left out." * bool(
        is_related.any()
    )
    if len(ground_truth) * CROSS_FIT_FOLD_COUNT < len(fit_annotations) * (CROSS_FIT_FOLD_COUNT - 1):
        return None, f"The {len(indices)} training images are not used, since they have too few objects.{left_out}"
    note = f"The image head is trained on {len(indices)} training images.{left_out}"
    return AnnotatedImages(ground_truth, reader.select(indices.tolist())), note


def build_cross_fit_data(folded: Sequence[FoldedSplit]) -> AnnotatedImages:
    """Return the first split with its folds, and without the objects of images that are related to a holdout's."""
    split = folded[0].split
    assert split.reader is not None and split.image_hashes is not None
    ground_truth = split.ground_truth.with_ignored_as_crowd()
    if len(folded) > 1:
        is_related = _find_related_images(ground_truth, split.image_hashes, [folded[1].split])
        ground_truth = ground_truth[~is_related.to(ground_truth.device)[ground_truth.image_index]]
    return AnnotatedImages(ground_truth, split.reader, folded[0].folds)


def _find_related_images(ground_truth: GroundTruth, image_hashes: Tensor, splits: Sequence[Split]) -> Tensor:
    """Return (I,) on the CPU, whether an image shares a group with one of `splits` when all are grouped together."""
    union = concat_annotations([ground_truth, *(split.ground_truth for split in splits)], ground_truth.categories)
    hashes = [image_hashes, *(split.image_hashes for split in splits if split.image_hashes is not None)]
    groups = find_groups(union, image_hashes=torch.cat(hashes))
    count = len(ground_truth.images)
    # The grouping does not link the frames of a fixed camera by their pixels, but identical ones must be left out.
    is_identical = torch.isin(image_hashes.sum(1), torch.cat(hashes[1:]).sum(1)) & image_hashes.any(1)
    return torch.isin(groups[:count], groups[count:]) | is_identical
