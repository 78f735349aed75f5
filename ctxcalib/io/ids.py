"""Mapping the ids in a file to image indices and labels."""

from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.structures.box_table import Image
from ctxcalib.structures.categories import Categories, Id

RawId = int | float | str


def normalize_id(raw_id: RawId) -> Id:
    """Return the canonical form of `raw_id`: 7, 7.0 and "7" become 7, and "007" and other text stay strings."""
    if isinstance(raw_id, str):
        digits = raw_id.removesuffix(".0")
        return int(digits) if digits.isdecimal() and str(int(digits)) == digits else raw_id
    if isinstance(raw_id, float):
        return int(raw_id) if raw_id.is_integer() else str(raw_id)
    return raw_id


def build_stem_ids(file_names: Sequence[str]) -> list[Id]:
    """Return ids for images that have none: their stems, if those are unique and all numbers or all text."""
    ids = [normalize_id(PurePosixPath(name).stem) for name in file_names]
    return ids if len(set(ids)) == len(ids) and len(set(map(type, ids))) == 1 else list(file_names)


def require_unique_ids(images: Sequence[Image]) -> None:
    """Raise an `InputError` if several of the `images` have the same id."""
    if duplicate_ids := [id_ for id_, count in Counter(image.id for image in images).items() if count > 1]:
        raise InputError(
            f"different images share the ids {format_examples(duplicate_ids)}; give each image a unique id"
        )


def require_known_images(ids: Sequence[Id], indices: Sequence[int], images: Sequence[Image]) -> None:
    """Raise an `InputError` that names the `ids` whose entry in `indices` is -1."""
    if unknown_ids := [id_ for id_, index in zip(ids, indices, strict=True) if index < 0]:
        raise InputError(
            f"it has boxes for unknown images: the data set lacks the image ids {format_examples(unknown_ids)} (it has "
            f"{format_examples(image.id for image in images)}); use the data set that these boxes were made for, "
            "such as data.yaml:test for another split"
        )


class IdColumn:
    """A dictionary-encoded column of D ids. It is filled in chunks, and resolved once all ids are known."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {}
        self._chunks = [np.zeros(0, np.int64)]

    def add(self, ids: Sequence[Hashable]) -> "IdColumn":
        """Append `ids`, and return this column."""
        for id_ in dict.fromkeys(ids):
            self._codes.setdefault(id_, len(self._codes))
        self._chunks.append(np.fromiter(map(self._codes.__getitem__, ids), np.int64, len(ids)))
        return self

    def get_keys(self) -> list[Any]:
        """Return the distinct values in order of first appearance."""
        return list(self._codes)

    def resolve_labels(
        self,
        categories: Categories,
        file_categories: Categories | None = None,
        unused_labels: frozenset[int] | None = None,
    ) -> Tensor:
        """Interpret the ids as category ids. An unknown id raises an `InputError`.

        Args:
            categories: the data set's categories.
            file_categories: the categories that the file itself lists. Their names take precedence over the ids.
            unused_labels: see `Categories.map_labels_to`.

        Returns:
            (D,) indices into `categories`.
        """
        ids = list(map(normalize_id, self._codes))
        label_by_id = {id_: label for label, id_ in enumerate(categories.ids)}
        if file_categories and max(labels := file_categories.map_labels_to(categories, unused_labels)) >= 0:
            label_by_id = dict(zip(file_categories.ids, labels, strict=True))
            if unknown_names := [
                file_categories.names[file_categories.ids.index(id_)] for id_ in ids if label_by_id.get(id_) == -1
            ]:
                raise InputError(
                    f"the data set lacks its classes {format_examples(unknown_names)}; add them to its categories"
                )
        if unknown_ids := [id_ for id_ in ids if id_ not in label_by_id]:
            raise InputError(
                f"it uses the category ids {format_examples(unknown_ids)}, which the data set does not list "
                f"(it has {format_examples(label_by_id)}); "
                + (_detect_category_id_offset(ids, categories) or "use the data set that these boxes were made for")
            )
        return self.expand([label_by_id[id_] for id_ in ids])

    def expand(self, values: list[int]) -> Tensor:
        """Return (D,) each row's entry of `values`, which has one entry for each of `get_keys`."""
        return torch.from_numpy(np.array(values, np.int64)[np.concatenate(self._chunks)])


def list_category_id_hypotheses(categories: Categories) -> dict[str, dict[Id, int]]:
    """List the common errors in category ids.

    Args:
        categories: the data set's categories.

    Returns:
        For each error's message, the mapping from a file's id to the intended label.
    """
    integer_ids = sorted((id_, label) for label, id_ in enumerate(categories.ids) if isinstance(id_, int))
    if not integer_ids:
        return {}
    first = integer_ids[0][0]
    last = integer_ids[-1][0]
    count = len(integer_ids)
    hypotheses: dict[str, dict[Id, int]] = {}
    for start in (0, 1) * (last - first >= count):
        cause = f"the class ids look like indices {start}..{count - 1 + start} instead of the ids {first}..{last}"
        hypotheses[f"{cause}; map each to its id"] = {start + row: label for row, (_, label) in enumerate(integer_ids)}
    for offset, remedy in ((-1, "add 1 to each"), (1, "subtract 1 from each")):
        hypotheses[f"the class ids look off by one; {remedy}"] = {id_ + offset: label for id_, label in integer_ids}
    return hypotheses


def _detect_category_id_offset(ids: Sequence[Id], categories: Categories) -> str | None:
    """Return the message of the first hypothesis that explains all `ids`, or None."""
    return next(
        (message for message, labels in list_category_id_hypotheses(categories).items() if labels.keys() >= set(ids)),
        None,
    )
