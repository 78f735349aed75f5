"""Which classes each image holds. Shapes: I images, K classes, E entries: the (image, class) pairs that are present."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ctxcalib.structures import BoxTable, box_ops
from ctxcalib.structures.matching import compute_image_class_keys
from ctxcalib.structures.segments import scatter_max, scatter_sum, select_segments

VALUE_COUNT = 4


@dataclass(frozen=True)
class ClassPresence:
    """A sparse (I, K) table.

    Attributes:
        image, label: (E,) each entry's image index and class, sorted by image.
        values: (E, 4) presence (for detections the highest score, Eq. 3), log count, largest and smallest box size.
        lengths: (I,) the number of entries of each image.
    """

    image: Tensor
    label: Tensor
    values: Tensor
    lengths: Tensor
    class_count: int

    @classmethod
    def from_boxes(cls, boxes: BoxTable, weights: Tensor | None = None) -> tuple["ClassPresence", Tensor]:
        """Aggregate D boxes by image and class.

        Args:
            boxes: annotations or detections.
            weights: (D,) each box's confidence; by default 1.

        Returns:
            The table, and (D,) each box's entry. For padded `boxes` it has D unsorted entries, and the values of the
            unused ones are zero.
        """
        class_count = len(boxes.categories)
        keys = compute_image_class_keys(boxes)
        if boxes.is_padded:
            rows = torch.arange(keys.shape[0], device=keys.device)
            entries = scatter_max(rows, keys, len(boxes.images) * class_count).index_select(0, keys)
        else:
            keys, entries = keys.unique(return_inverse=True)
        entry_count = keys.shape[0]
        normalized = box_ops.normalize_boxes(boxes.boxes, boxes.broadcast_to_rows(boxes.image_sizes))
        sizes = box_ops.compute_area(normalized).pow(0.25)
        weights = torch.ones_like(sizes) if weights is None else weights.float()
        weighted_sizes = weights * sizes
        columns = torch.stack([weights, weighted_sizes, weights - weighted_sizes], 1)
        presence, extreme_sizes = scatter_max(columns, entries[:, None].expand(-1, 3), entry_count).split([1, 2], 1)
        log_counts = scatter_sum(weights, entries, entry_count).clamp(min=1).log()[:, None] * presence / 2
        values = torch.cat([presence, log_counts, 2 * extreme_sizes - presence], 1)
        image = keys // class_count
        lengths = scatter_sum(torch.ones_like(image), image, len(boxes.images))
        return cls(image, keys % class_count, values, lengths, class_count), entries

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, indices: Tensor) -> "ClassPresence":
        """Return the table of the images at `indices`."""
        rows, image = select_segments(self.lengths, indices)
        return replace(
            self, image=image, label=self.label[rows], values=self.values[rows], lengths=self.lengths[indices]
        )

    def to_dense(self) -> Tensor:
        """Return the (I, K) presence vectors of Eq. 1."""
        dense = self.values.new_zeros(len(self), self.class_count)
        return dense.index_put_((self.image, self.label), self.values[:, 0])

    def compute_frequencies(self) -> Tensor:
        """Return (K,) the fraction of the images that hold each class."""
        return self.label.bincount(minlength=self.class_count) / len(self)

    def compute_prior_logits(self) -> Tensor:
        """Return (K,) the logits of the Laplace-smoothed frequencies."""
        return torch.logit((self.compute_frequencies() * len(self) + 1) / (len(self) + 2))

    def find_overrepresented_classes(self) -> Tensor:
        """Return (K,) whether a class is, like COCO's person, in over a third of the images and twice the next."""
        frequencies = self.compute_frequencies()
        second_highest = frequencies.topk(min(2, self.class_count)).values[-1]
        return (frequencies > 1 / 3) & (frequencies > 2 * second_highest)
