"""The mapping between labels, category ids and class names."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ctxcalib.errors import InputError, format_examples

Id = int | str
_VOC_TO_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


@dataclass(frozen=True)
class Categories:
    """Label `i` is the class with the data set's id `ids[i]` and the name `names[i]`."""

    ids: tuple[Id, ...]
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.names):
            raise InputError(f"got {len(self.ids)} category ids and {len(self.names)} names; give one name per id")
        if duplicate_ids := [id_ for id_, count in Counter(self.ids).items() if count > 1]:
            raise InputError(
                f"category ids {format_examples(duplicate_ids)} are listed twice; give each category a unique id"
            )

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "Categories":
        """Create categories whose ids are the indices of `names`."""
        names = tuple(names)
        return cls(tuple(range(len(names))), names)

    def map_labels_to(self, other: "Categories", unused_labels: frozenset[int] | None = None) -> tuple[int, ...]:
        """Match classes by name, since exports renumber ids. Ids distinguish classes with equal names.

        Args:
            other: the target categories.
            unused_labels: labels of `other` without annotations, which have the lowest priority where only `other`
                repeats a name. The default is the class with id 0, which in Roboflow's exports is an empty root
                that may have the name of a real class.

        Returns:
            For each class, its label in `other`, or -1.
        """
        return _map_labels(self, other, unused_labels)


@lru_cache(maxsize=32)
def _map_labels(source: Categories, other: Categories, unused_labels: frozenset[int] | None) -> tuple[int, ...]:
    if unused_labels is None:
        unused_labels = frozenset(label for label, id_ in enumerate(other.ids) if id_ == 0)
    name_counts = Counter(name.strip() for name in source.names)
    used_names = {name.strip() for label, name in enumerate(other.names) if label not in unused_labels}
    label_by_key = {
        key: label
        for label, (id_, name) in enumerate(zip(other.ids, other.names, strict=True))
        if label not in unused_labels or name.strip() not in used_names or name_counts[name.strip()] > 1
        for key in _build_lookup_keys(id_, name)
    }
    # A class that has an exact name match is not also matched to a class with a similar spelling.
    for name in {name.strip() for name in source.names} & {name.strip() for name in other.names}:
        label_by_key.pop(_build_lookup_keys(0, name)[-1], None)
    pairs = zip(source.ids, source.names, strict=True)
    return tuple(
        next((label_by_key[key] for key in _build_lookup_keys(*pair) if key in label_by_key), -1) for pair in pairs
    )


def _build_lookup_keys(id_: Id, name: str) -> tuple[tuple, ...]:
    """Return the keys by which a class is matched, the most specific first."""
    normalized_name = re.sub(r"[\s_-]", "", name).casefold()
    return (
        ("id_and_name", id_, name.strip()),
        ("name", name.strip()),
        ("normalized", _VOC_TO_COCO.get(normalized_name, normalized_name)),
    )
