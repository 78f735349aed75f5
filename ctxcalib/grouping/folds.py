"""Dividing images into folds so that related ones, such as video frames and augmented copies, stay together."""

import re
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.grouping.hash_matching import match_image_hashes
from ctxcalib.grouping.related_images import find_related_pairs, label_components
from ctxcalib.structures.box_table import Detections, GroundTruth, Image
from ctxcalib.structures.segments import invert_permutation

FOLD_COUNT = 5
# The fold index of an image that no fold model was trained on.
UNSEEN = -1
_ROBOFLOW_COPY = r"^(.*)\.rf\.[0-9a-f]+\.\w+$"
# A cluster of similar pixels that exceeds both of these limits is not treated as copies of one image.
_MAX_COPY_FRACTION = 0.05
_MAX_COPY_COUNT = 10


def argsort_by_name(images: Sequence[Image]) -> list[int]:
    """Return the indices of `images` in natural file-name order, with frame9 before frame10."""

    def get_sort_key(image_index: int) -> tuple:
        image = images[image_index]
        parts = re.split(r"(\d+)", image.file_name or str(image.id))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(image.id)

    return sorted(range(len(images)), key=get_sort_key)


def find_groups(
    ground_truth: GroundTruth,
    detections: Detections | None = None,
    pattern: str | None = None,
    image_hashes: Tensor | None = None,
) -> Tensor:
    """Group the images that are not independent of each other.

    Args:
        ground_truth: the annotations of I images.
        detections: the detections of the same images.
        pattern: a regular expression. File names with the same match (its first group, if it has one) form a group,
            and nothing else is considered. Without it, images are grouped by `Image.sequence`, by Roboflow's names
            for copies, by their boxes and by `image_hashes`.
        image_hashes: (I, V) from `compute_image_hashes`.

    Returns:
        (I,) each image's group index, ascending in file-name order, on the CPU.
    """
    order = torch.tensor(argsort_by_name(ground_truth.images), dtype=torch.long)
    images = [ground_truth.images[index] for index in order.tolist()]
    pairs = [_pair_equal_keys(_match_file_names(images, pattern))]
    if not pattern and images:
        pairs.append(_pair_equal_keys([image.sequence for image in images]))
        if detections is not None:
            detections = detections.select_images(order)
        pairs.append(find_related_pairs(ground_truth.select_images(order), detections))
        if image_hashes is not None:
            pairs.append(_pair_copies(image_hashes[order]))
    return label_components(torch.cat(pairs), len(images)).unique(return_inverse=True)[1][invert_permutation(order)]


def _match_file_names(images: Sequence[Image], pattern: str | None) -> list[str | None]:
    """Return each file name's match of `pattern`, or else the name of its Roboflow original, or None."""
    try:
        search = re.compile(pattern or _ROBOFLOW_COPY).search
    except re.error as error:
        raise InputError(f"group_by={pattern!r} is not a valid regular expression: {error}") from error
    keys = []
    for image in images:
        match = search(image.file_name)
        if pattern and not match:
            raise InputError(
                f"group_by={pattern!r} does not match the file name {image.file_name!r}; it must match all"
            )
        keys.append((match[min(match.re.groups, 1)] or "") if match else None)
    return keys


def _pair_equal_keys(keys: Sequence[Hashable]) -> Tensor:
    """Return (P, 2) each index whose key is not None, with the first index of that key."""
    first_indices: dict[Hashable, int] = {}
    pairs = [(index, first_indices.setdefault(key, index)) for index, key in enumerate(keys) if key is not None]
    return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2)


def _pair_copies(image_hashes: Tensor) -> Tensor:
    """Return (P, 2) near copies. A large cluster is a fixed camera's background, so only boxes may group its frames."""
    pairs = match_image_hashes(image_hashes, image_hashes)
    roots = label_components(pairs, len(image_hashes))
    max_size = max(_MAX_COPY_FRACTION * len(image_hashes), _MAX_COPY_COUNT)
    return pairs[roots.bincount()[roots[pairs[:, 0]]] <= max_size]


def assign_folds(groups: Tensor, fold_count: int = FOLD_COUNT) -> Tensor:
    """Divide consecutive whole groups into folds of about equal size.

    Args:
        groups: (I,) each image's group index.
        fold_count: the maximum number of folds. With few groups there are fewer.

    Returns:
        (I,) each image's fold index.
    """
    sizes = groups.bincount()
    midpoints = sizes.cumsum(0) - sizes / 2
    group_folds = (midpoints * fold_count / len(groups)).long() if len(sizes) > fold_count else torch.arange(len(sizes))
    return group_folds.unique(return_inverse=True)[1][groups]
