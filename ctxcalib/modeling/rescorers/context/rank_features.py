"""Features of each box from all boxes of its image, whether or not they overlap it.

Shapes: D detections, sorted by image and then by falling score. The groups are those of `overlap_features`.
"""

import torch
from torch import Tensor

from ctxcalib.structures.segments import invert_permutation, sum_within_segments

# Scores are summed as integers, since torch 2.1 has no deterministic cumulative sum of floats on a GPU.
_FIXED_POINT_SCALE = 2.0**36


def compute_rank_features(
    scores: Tensor, labels: Tensor, image_index: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Summarise each detection's four groups of other detections.

    Args:
        scores, labels, image_index: (D,).
        class_count: an upper bound on `labels`.

    Returns:
        (D, 4) each group's highest score, and (D, 8) the logarithms of each group's size and sum of scores.
    """
    count = scores.shape[0]
    keys = labels.add(image_index, alpha=class_count)
    sorted_keys, by_class = keys.sort(stable=True)
    # Three lists of the rows are concatenated, so that one pass covers all segments: by image, by class, and
    # consecutive rows of one class in the image's order. Signs keep the lists' keys apart.
    segment_keys = torch.cat([-1 - image_index, sorted_keys, -1 - keys])
    values = torch.cat([scores, scores.index_select(0, by_class), scores])
    terms = torch.stack([torch.ones_like(segment_keys), (values * _FIXED_POINT_SCALE).long()])
    table = torch.cat(sum_within_segments(terms, segment_keys))
    class_rows = invert_permutation(by_class) + count
    same_class = table.gather(1, class_rows.expand(4, -1))
    totals = torch.cat([same_class, table[:, :count] - same_class]).unflatten(0, (4, 2))
    sizes, sums = totals.unbind(1)

    # The best row of another class is the image's first, or the first after consecutive rows of one class.
    first_rows = torch.arange(count, device=scores.device) - table[0, :count]
    next_other = torch.arange(1, count + 1, device=scores.device) + table[2, 2 * count :]
    has_top_class = labels == labels.index_select(0, first_rows)
    first_other = torch.where(has_top_class, next_other.index_select(0, first_rows), first_rows)
    top_rows = torch.cat([class_rows - sizes[0], class_rows + 1, first_other, next_other])
    top_scores = values.index_select(0, top_rows).view_as(sizes) * sizes.clamp(max=1)
    return top_scores.T, torch.stack([sizes.float(), sums / _FIXED_POINT_SCALE], 1).flatten(0, 1).log1p().T
