"""Several sources' detections of the same images, as one row for each object.

A source is a detector, or one view of test-time augmentation. Nothing here is fitted. Shapes: D rows, S sources.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from ctxcalib.structures.box_table import Detections
from ctxcalib.structures.matching import find_overlaps
from ctxcalib.structures.segments import scatter_argmax

# `Detections.source_features` has, for each source, 1, its score and its normalized box, or zeros if it has none.
SOURCE_WIDTH = 6
_MIN_IOU = 0.55


def merge_sources(sources: Sequence[Detections]) -> tuple[Detections, Tensor]:
    """Group the boxes of `sources`, which have the same images and categories, with at most one of each in a group.

    Returns:
        A row for each group, with its best member's box and score, and `source_features`; and (D,) the group's first
        member, as an index into the concatenated sources. Both are ordered by that index.
    """
    first = sources[0]
    names = "boxes", "scores", "labels", "image_index"
    columns: dict = {name: torch.cat([getattr(source, name) for source in sources]) for name in names}
    joined = Detections(images=first.images, categories=first.categories, **columns)
    if any(source.file_rows is not None for source in sources):
        records = chain.from_iterable(map(_list_source_records, sources))
        joined = joined.replace(source_records=list(records), file_rows=torch.arange(len(joined), device=first.device))
    first_rows = best_rows = joined.labels[:0]
    features = joined.boxes.new_zeros(0, len(sources), SOURCE_WIDTH, dtype=torch.float32)
    all_rows = torch.arange(len(joined), device=first.device).split([len(source) for source in sources])
    for index, (source, rows) in enumerate(zip(sources, all_rows, strict=True)):
        groups = _match_rows(joined[best_rows], source)
        is_new = groups < 0
        groups[is_new] = len(first_rows) + torch.arange(int(is_new.sum()), device=first.device)
        first_rows, best_rows = (torch.cat([table, rows[is_new]]) for table in (first_rows, best_rows))
        is_better = joined.scores[rows] > joined.scores[best_rows[groups]]
        best_rows[groups[is_better]] = rows[is_better]
        features = torch.cat([features, features.new_zeros(len(first_rows) - len(features), *features.shape[1:])])
        features[groups, index] = _describe_rows(source)
    best = joined[best_rows]
    merged = joined[first_rows].replace(boxes=best.boxes, scores=best.scores, source_features=features.flatten(1))
    return merged, first_rows


def compute_source_features(merged: Detections, sources: Sequence[Detections]) -> Tensor:
    """Return `source_features` for D rows that a framework has `merged` from `sources`."""
    features = merged.boxes.new_zeros(len(merged), len(sources), SOURCE_WIDTH, dtype=torch.float32)
    for index, source in enumerate(sources):
        groups = _match_rows(merged, source)
        features[groups[groups >= 0], index] = _describe_rows(source)[groups >= 0]
    return features.flatten(1)


def split_source_features(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (D, S) 1 where a source has the box, (D, S) its score, and (D, S, 4) its normalized box."""
    table = features.unflatten(1, (-1, SOURCE_WIDTH))
    return table[..., 0], table[..., 1], table[..., 2:]


def extract_source(merged: Detections, index: int) -> Detections:
    """Return the detections of one source of `merged`."""
    assert merged.source_features is not None
    presence, scores, boxes = (column[:, index] for column in split_source_features(merged.source_features))
    return merged.replace(boxes=boxes * merged.get_clip_bounds(), scores=scores, source_features=None)[presence > 0]


def _describe_rows(source: Detections) -> Tensor:
    scores = source.scores.float()
    return torch.column_stack([torch.ones_like(scores), scores, source.boxes.float() / source.get_clip_bounds()])


def _list_source_records(source: Detections) -> list:
    if source.file_rows is None:
        return [b"{}"] * len(source)
    return [source.source_records[row] for row in source.file_rows.tolist()]


def _match_rows(groups: Detections, source: Detections) -> Tensor:
    """Return each row of `source`'s row in `groups`, or -1. Pairs are taken greedily, by overlap and both scores."""
    pairs = find_overlaps(source, groups, same_class=True)
    pairs = pairs.filter_pairs(pairs.iou > _MIN_IOU)
    left, right = pairs.left, pairs.right
    affinities = pairs.iou * (source.scores[left] + 1e-6).sqrt() * (groups.scores[right] + 1e-6).sqrt()
    matches = torch.full_like(source.labels, -1)
    is_taken = torch.zeros_like(groups.labels, dtype=torch.bool)
    # Each round takes every pair that is the best of both of its rows.
    while len(left):
        best = scatter_argmax(affinities, left, len(source))[left]
        best = best[best == scatter_argmax(affinities, right, len(groups))[right]]
        matches[left[best]] = right[best]
        is_taken[right[best]] = True
        is_open = (matches[left] < 0) & ~is_taken[right]
        left, right, affinities = left[is_open], right[is_open], affinities[is_open]
    return matches


def select_sources(merged: Detections, indices: Sequence[int]) -> Detections:
    """Return the rows that one of the sources `indices` has, as if the others had not been given."""
    assert merged.source_features is not None
    table = merged.source_features.unflatten(1, (-1, SOURCE_WIDTH)).index_select(1, merged.labels.new_tensor(indices))
    best = table[torch.arange(len(table), device=table.device), (table[..., 0] + table[..., 1]).argmax(1)]
    boxes = best[:, 2:] * merged.get_clip_bounds()
    return merged.replace(boxes=boxes, scores=best[:, 1], source_features=table.flatten(1))[best[:, 0] > 0]
