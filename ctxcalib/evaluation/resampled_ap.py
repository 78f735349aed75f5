"""COCO's AP from one matching, for any subset of the images. The guard needs it hundreds of times.

Shapes: D detections, K classes, T IoU thresholds, I images.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.evaluation.coco_ap import rank_image_ids
from ctxcalib.evaluation.detection_limit import is_within_limit
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import Matches, Overlaps, match_detections
from ctxcalib.structures.segments import compute_offsets, sort_rows

_RECALL_THRESHOLDS = torch.from_numpy(np.linspace(0, 1, 101))
# Precisions are summed as integers, since a GPU's sums of floats are not reproducible.
_FIXED_POINT_SCALE = 2.0**40


class ResampledAP:
    """On all images, the mean over annotated classes equals the AP of `compute_coco_ap` at equal `max_detections`."""

    def __init__(
        self,
        ground_truth: GroundTruth,
        detections: Detections,
        pairs: Overlaps | None = None,
        max_detections: int | None = None,
        matches: Matches | None = None,
    ) -> None:
        """`pairs` is as in `match_detections`, and `matches` replaces that function's result. Both are on the CPU."""
        self._device = detections.device if pairs is None and matches is None else torch.device("cpu")
        ground_truth = ground_truth.to(self._device)
        detections = detections.to(self._device)
        matches = matches or match_detections(ground_truth, detections, pairs=pairs)
        self._objects = ground_truth[~ground_truth.crowd]
        self._class_count = len(ground_truth.categories)
        self._recall_thresholds = _RECALL_THRESHOLDS.to(self._device)
        self._threshold_count = matches.iou.shape[1]
        # Matching is greedy by score, so the rows beyond the limit have not changed the matches of the others.
        order = is_within_limit(ground_truth, detections, max_detections).nonzero()[:, 0]
        image_ranks = rank_image_ids(ground_truth.images).to(self._device)[detections.image_index]
        for key in (image_ranks, -detections.scores, detections.labels):
            order = sort_rows(order, key)
        labels = detections.labels[order]
        self._image_index = detections.image_index[order]
        class_offsets = compute_offsets(labels.bincount(minlength=self._class_count))

        # Only true positives set the precision envelope. Each (threshold, class) is one segment of them.
        threshold_index, rows = matches.is_true_positive.index_select(0, order).T.nonzero().unbind(1)
        self._segment_index = threshold_index * self._class_count + labels[rows]
        self._true_positive_images = self._image_index[rows]
        # Each one's rank counts the rows in a range, less those in a range of the ignored (threshold, row) entries.
        self._row_ranges = torch.stack([class_offsets[labels[rows]], rows + 1])
        ignored_thresholds, ignored_rows = matches.is_ignored.index_select(0, order).T.nonzero().unbind(1)
        self._ignored_images = self._image_index[ignored_rows]
        ignored_keys = ignored_thresholds * len(order) + ignored_rows
        self._ignored_ranges = torch.searchsorted(ignored_keys, threshold_index * len(order) + self._row_ranges)

    def __call__(self, included: Tensor) -> tuple[Tensor, Tensor]:
        """Compute AP on a subset of the images.

        Args:
            included: (I,) mask of the images.

        Returns:
            (K,) each class's AP in points, and (K,) its number of objects, on the CPU.
        """
        included = included.to(self._device)
        object_counts = self._objects.labels[included[self._objects.image_index]].bincount(minlength=self._class_count)
        ranks = _sum_ranges(included.index_select(0, self._image_index), *self._row_ranges)
        ranks -= _sum_ranges(included.index_select(0, self._ignored_images), *self._ignored_ranges)
        entries = included.index_select(0, self._true_positive_images).nonzero()[:, 0]
        segment_index = self._segment_index.index_select(0, entries)
        lengths = segment_index.bincount(minlength=self._threshold_count * self._class_count)
        starts = compute_offsets(lengths)
        true_positive_counts = torch.arange(1, len(entries) + 1, device=self._device) - starts[segment_index]
        precision = true_positive_counts.double() / ranks.index_select(0, entries)
        envelope = (precision - 2 * segment_index).flip(0).cummax(0).values.flip(0) + 2 * segment_index
        # The number of COCO's recall points that each true positive is the first to reach.
        recall = true_positive_counts.double() / object_counts.repeat(self._threshold_count)[segment_index]
        points = torch.searchsorted(self._recall_thresholds, recall, right=True)
        point_counts = points - points.roll(1) * (true_positive_counts > 1)
        sums = _sum_ranges((envelope * _FIXED_POINT_SCALE).round().long() * point_counts, starts, starts + lengths)
        mean_sums = sums.double().unflatten(0, (self._threshold_count, self._class_count)).mean(0)
        return (mean_sums * (100 / _FIXED_POINT_SCALE / len(_RECALL_THRESHOLDS))).cpu(), object_counts.cpu()


def _sum_ranges(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    totals = F.pad(values.cumsum(0), (1, 0))
    return totals.index_select(0, ends) - totals.index_select(0, starts)
