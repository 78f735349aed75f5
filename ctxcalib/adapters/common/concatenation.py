"""Several datasets as one, whose image ids are unique."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from ctxcalib.adapters.common.ground_truth import LazyEncodedRecords
from ctxcalib.adapters.common.predictions import Prediction
from ctxcalib.errors import InputError
from ctxcalib.structures import Categories, GroundTruth, Image
from ctxcalib.structures.box_table import FederatedLabels
from ctxcalib.structures.categories import Id


class JoinedDataset(NamedTuple):
    """The annotations of one or more datasets.

    Attributes:
        unique_ids: the id in `ground_truth` of each original id and file name; empty if no id has changed.
    """

    ground_truth: GroundTruth
    unique_ids: dict[tuple[Id, str], Id]

    def get_unique_id(self, image: Image) -> Id:
        """Return the id that `ground_truth` has for `image`, which has its dataset's id."""
        if not self.unique_ids:
            return image.id
        if (image.id, image.file_name) not in self.unique_ids:
            raise InputError(
                f"the concatenated datasets share image ids, and none has the id {image.id!r} with the path "
                f"{image.file_name!r}; keep each image's id and path in the pipeline's output"
            )
        return self.unique_ids[image.id, image.file_name]

    def assign_unique_ids(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        return [row._replace(image=row.image._replace(id=self.get_unique_id(row.image))) for row in predictions]


def join_datasets(parts: Sequence[GroundTruth]) -> JoinedDataset:
    """Concatenate results of `build_ground_truth`.

    Args:
        parts: classes are matched to those of the first by name. An image that is in several parts counts once.

    Returns:
        All images. If different images share an id, every id becomes "INDEX/ID", with the index of its part.
    """
    if len(parts) == 1:
        return JoinedDataset(parts[0], {})
    part_indices: dict[tuple[Id, str], int] = {}
    for index, part in enumerate(parts):
        for image in part.images:
            part_indices.setdefault((image.id, image.file_name), index)
    has_collisions = max(Counter(id_ for id_, _ in part_indices).values()) > 1
    renamed_parts = []
    for index, part in enumerate(parts):
        rows = [row for row, image in enumerate(part.images) if part_indices[image.id, image.file_name] == index]
        part = part.select_images(rows).with_categories(parts[0].categories, "the first concatenated dataset")
        renamed_parts.append(_prefix_ids(part, f"{index}/", has_collisions))
    unique_ids: dict[tuple[Id, str], Id] = {key: f"{index}/{key[0]}" for key, index in part_indices.items()}
    return JoinedDataset(_concat_tables(renamed_parts), unique_ids if has_collisions else {})


def _prefix_ids(part: GroundTruth, prefix: str, includes_images: bool) -> GroundTruth:
    """Prefix the sequence ids, which are not comparable between files, and if `includes_images` the image ids."""
    ids = {image.id: f"{prefix}{image.id}" if includes_images else image.id for image in part.images}
    images = [
        image._replace(id=ids[image.id], sequence=None if image.sequence is None else f"{prefix}{image.sequence}")
        for image in part.images
    ]
    federated = part.federated and _remap_federated_labels(part.federated, ids, part.categories)
    return part.replace(images=images, federated=federated)


def _remap_federated_labels(federated: FederatedLabels, ids: dict[Id, Id], categories: Categories) -> FederatedLabels:
    new_labels = federated.categories.map_labels_to(categories)
    negative, not_exhaustive = (
        {
            ids[image_id]: [new_labels[label] for label in labels if new_labels[label] >= 0]
            for image_id, labels in class_lists.items()
            if image_id in ids
        }
        for class_lists in (federated.negative, federated.not_exhaustive)
    )
    return FederatedLabels(categories, negative, not_exhaustive)


def _concat_tables(parts: Sequence[GroundTruth]) -> GroundTruth:
    offsets = accumulate((len(part.images) for part in parts), initial=0)
    ignore = torch.cat([torch.zeros_like(part.crowd) if part.ignore is None else part.ignore for part in parts])
    class_lists = [part.federated for part in parts if part.federated]
    federated = FederatedLabels(
        parts[0].categories,
        {id_: labels for lists in class_lists for id_, labels in lists.negative.items()},
        {id_: labels for lists in class_lists for id_, labels in lists.not_exhaustive.items()},
    )
    shapes = [shape for part in parts for shape in _list_masks_and_keypoints(part)]
    return GroundTruth(
        boxes=torch.cat([part.boxes for part in parts]),
        labels=torch.cat([part.labels for part in parts]),
        crowd=torch.cat([part.crowd for part in parts]),
        areas=torch.cat([part.areas for part in parts]),
        image_index=torch.cat([part.image_index + offset for part, offset in zip(parts, offsets, strict=False)]),
        ignore=ignore if ignore.any() else None,
        federated=federated if class_lists else None,
        source_records=LazyEncodedRecords(shapes) if any(shapes) else (),
        file_rows=torch.arange(len(ignore)),
        images=[image for part in parts for image in part.images],
        categories=parts[0].categories,
    )


def _list_masks_and_keypoints(part: GroundTruth) -> list[dict]:
    if not isinstance(part.source_records, LazyEncodedRecords) or part.file_rows is None:
        return [{}] * len(part)
    return [part.source_records.data[row] for row in part.file_rows.tolist()]
