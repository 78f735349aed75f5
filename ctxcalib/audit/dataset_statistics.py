"""Out-of-fold statistics of a dataset's annotations.

Shapes: A annotations, I images, K classes, F folds, G groups, N rows, V values.
"""

import torch
from torch import Tensor

from ctxcalib.modeling.cooccurrence import ClassPresence, CooccurrenceModel
from ctxcalib.modeling.cooccurrence.masked import get_masked_width
from ctxcalib.structures import BoxTable, GroundTruth, box_ops
from ctxcalib.structures.segments import scatter_sum

# The minimum data for a co-occurrence model.
MIN_MULTICLASS_IMAGE_COUNT = 100
MIN_CLASS_COUNT = 4
_FREQUENT_CLASS_IMAGE_COUNT = 15


class OutOfFoldMeans:
    """Group means of (N, V) `values`, shrunk towards the global mean by `prior_weight` pseudo-observations.

    Attributes:
        means: (F, G, V) for each fold, computed from the other folds.
    """

    def __init__(
        self, values: Tensor, groups: Tensor, group_count: int, folds: Tensor, fold_count: int, prior_weight: float
    ) -> None:
        columns = torch.column_stack([values.float(), torch.ones(len(values))])
        fold_sums = scatter_sum(columns, folds * group_count + groups, fold_count * group_count)
        fold_sums = fold_sums.reshape(fold_count, group_count, -1)
        sums = fold_sums.sum(0) - fold_sums
        global_sums = sums.sum(1, keepdim=True)
        prior = box_ops.safe_divide(global_sums[..., :-1], global_sums[..., -1:])
        self.means = (sums[..., :-1] + prior_weight * prior) / (sums[..., -1:] + prior_weight)

    def __call__(self, groups: Tensor, folds: Tensor) -> Tensor:
        """Return the (N, V) means for (N,) `groups` and `folds`."""
        return self.means[folds, groups]


def compute_geometry(boxes: BoxTable) -> Tensor:
    """Describe each box relative to its image.

    Args:
        boxes: A boxes.

    Returns:
        (A, 4) log size, log aspect ratio, the center's horizontal distance from the image center, and its y coordinate.
    """
    image_sizes = boxes.image_sizes[boxes.image_index]
    log_sizes = box_ops.compute_box_size(boxes.boxes.float()).clamp(min=1).log()
    x, y = box_ops.compute_center(box_ops.normalize_boxes(boxes.boxes, image_sizes)).unbind(1)
    log_aspect = log_sizes[:, 0] - log_sizes[:, 1]
    return torch.stack([(log_sizes - image_sizes.log()).mean(1), log_aspect, (x - 0.5).abs(), y], 1)


class DatasetStatistics:
    """Per-class box geometry, class frequencies and class co-occurrence.

    Attributes:
        objects, crowds: the annotations that are not crowd regions, and those that are.
        labeled_images: the indices of the images to train on, in ascending order.
        cooccurrence_model: None if there is too little data to fit one.
        is_frequent_class: (K,) whether the class occurs in enough images to be reported as unlikely.
        log_frequency: (K,) the log of the fraction of images that contain the class.
    """

    def __init__(self, ground_truth: GroundTruth, folds: Tensor, is_labeled: Tensor) -> None:
        """`folds` (I,) is each image's fold. `is_labeled` (I,) is false for images that were never annotated."""
        self.ground_truth = ground_truth
        self.labeled_images = is_labeled.nonzero()[:, 0]
        self.folds = folds
        self.fold_count = int(folds.max()) + 1
        self.class_count = len(ground_truth.categories)
        self.objects = ground_truth[~ground_truth.crowd]
        self.crowds = ground_truth[ground_truth.crowd]
        geometry = compute_geometry(self.objects)
        moments = torch.cat([geometry, geometry.square()], 1)
        self._geometry_moments = self.compute_class_means(self.objects, moments, prior_weight=5)
        presence, _ = ClassPresence.from_boxes(ground_truth.select_images(self.labeled_images))
        self.cooccurrence_model = None
        multiclass_image_count = (presence.lengths > 1).sum()
        if multiclass_image_count >= MIN_MULTICLASS_IMAGE_COUNT and len(presence.label.unique()) >= MIN_CLASS_COUNT:
            width = get_masked_width(len(presence))
            self.cooccurrence_model = CooccurrenceModel("masked", self.class_count, self.fold_count, width)
            self.cooccurrence_model.fit(presence, folds[is_labeled])
        self.is_frequent_class = presence.label.bincount(minlength=self.class_count) >= _FREQUENT_CLASS_IMAGE_COUNT
        self.log_frequency = (presence.compute_frequencies() + 1 / len(presence)).log()

    def compute_class_means(self, boxes: BoxTable, values: Tensor, prior_weight: float) -> OutOfFoldMeans:
        """Average values by class.

        Args:
            boxes: N boxes on the dataset's images.
            values: (N,) or (N, V).
            prior_weight: the number of pseudo-observations at the global mean.

        Returns:
            The (F, K, V) out-of-fold means.
        """
        folds = self.folds[boxes.image_index]
        return OutOfFoldMeans(values, boxes.labels, self.class_count, folds, self.fold_count, prior_weight)

    def compute_deviations(self, boxes: BoxTable, folds: Tensor) -> tuple[Tensor, Tensor]:
        """Compare each box's geometry with that of its class.

        Args:
            boxes: A boxes.
            folds: (A,) each box's fold.

        Returns:
            (A, 4) `compute_geometry` minus its class mean, and (A, 4) its class standard deviation.
        """
        mean, mean_square = self._geometry_moments(boxes.labels, folds).chunk(2, 1)
        return compute_geometry(boxes) - mean, ((mean_square - mean.square()).clamp(min=0) + 1e-3).sqrt()
