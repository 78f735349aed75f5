"""Each detection's probability of being a true positive at IoU 0.5. Shapes: D detections, I images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctxcalib.evaluation.thresholds import Sample
from ctxcalib.modeling.ensemble import EnsembleLogisticRegression, select_out_of_fold
from ctxcalib.modeling.operating_curves import OperatingCurves
from ctxcalib.modeling.rescorers import Rescored
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import IOU_THRESHOLDS, match_detections
from ctxcalib.structures.segments import compute_offsets, invert_permutation, scatter_max

INPUT_COUNT = 11
_SCORE_CUTS = (0.1, 0.3, 0.5)
_TOP_K = 20
_MIN_TRUNCATED_FRACTION = 0.02


def list_truncations(detections: Detections) -> list[Tensor]:
    """Return (D,) masks of the rows that remain under the usual score cuts and top-k limit, where these matter.

    Users fit on a low-threshold evaluation run, and deploy with a higher threshold. The weak detections that are then
    missing were context for the others.
    """
    rank = (
        invert_permutation(detections.argsort_by_score())
        - compute_offsets(detections.count_per_image())[detections.image_index]
    )
    masks = [*(detections.scores >= cut for cut in _SCORE_CUTS), rank < _TOP_K]
    return [mask for mask in masks if 0 < mask.double().mean() < 1 - _MIN_TRUNCATED_FRACTION]


class ProbabilityModel(nn.Module):
    """A logistic model of the raw score, the new score and the context, with the operating curves of both outputs."""

    def __init__(self, class_count: int, fold_count: int) -> None:
        super().__init__()
        self.logistic = EnsembleLogisticRegression(
            fold_count, input_count=INPUT_COUNT, monotonic_input_count=0, class_count=class_count
        )
        self.score_logistic = EnsembleLogisticRegression(1, input_count=2, monotonic_input_count=2)
        self.curves = OperatingCurves(class_count)

    def fit(self, ground_truth: GroundTruth, variants: Sequence[Rescored], folds: Tensor, groups: Tensor) -> None:
        """Fit the logistic model and the curves.

        Args:
            ground_truth: the annotations of the I images.
            variants: the out-of-fold output on all detections, and then on each of `list_truncations`.
            folds, groups: (I,) each image's fold, and its group of related images.
        """
        tables = []
        for variant in variants:
            matches = match_detections(ground_truth, variant.result, IOU_THRESHOLDS[:1])
            columns = (
                _build_inputs(variant),
                matches.is_true_positive,
                variant.result.image_index,
                variant.result.labels,
            )
            tables.append([column[~matches.is_ignored[:, 0]] for column in (*columns, variant.result.scores)])
        # Each image is learnt from twice, whole and in one truncation, so that the priors keep their weight.
        parts = [tables[0]]
        for number, table in enumerate(tables[1:]):
            parts.append([column[table[2] % (len(tables) - 1) == number] for column in table])
        inputs, is_true_positive, image_index, labels, _ = map(torch.cat, zip(*parts, strict=True))
        self.logistic.fit(inputs, is_true_positive, folds[image_index], labels)

        inputs, is_true_positive, image_index, _, _ = tables[0]
        self.score_logistic.fit(inputs[:, 0:3:2], is_true_positive, folds[image_index])

        groups = groups.to(folds.device)
        with torch.no_grad():
            samples = [
                Sample(self._predict(inputs, labels, folds[image_index]), is_true_positive[:, 0], groups[image_index])
                for inputs, is_true_positive, image_index, labels, _ in tables
            ]
        self.curves.fit(
            samples, [table[3] for table in tables], tables[0][-1], ground_truth[~ground_truth.crowd], groups
        )

    def forward(self, rescored: Rescored, folds: Tensor) -> Tensor:
        """Return (D,) probabilities. `folds` is (I,)."""
        return self._predict(_build_inputs(rescored), rescored.result.labels, rescored.result.broadcast_to_rows(folds))

    def calibrate_scores(self, scores: Tensor) -> Tensor:
        """Return (D,) probabilities from raw `scores` alone, for classes that the model was not fitted on."""
        scores = scores.float()
        return self.score_logistic(torch.stack([scores.logit(1e-6), scores], 1))[0, :, 0].sigmoid()

    def _predict(self, inputs: Tensor, labels: Tensor, folds: Tensor) -> Tensor:
        return select_out_of_fold(self.logistic(inputs, labels)[..., 0], folds).sigmoid()


def _build_inputs(rescored: Rescored) -> Tensor:
    """Return (D, INPUT_COUNT). The last four depend on the image's lowest score, which reveals a truncation."""
    raw = rescored.raw
    scores = torch.stack([raw.scores, rescored.result.scores], 1).float()
    logits = scores.logit(1e-6)
    lowest_score = 1 - raw.broadcast_to_rows(scatter_max(1 - scores[:, 0], raw.image_index, len(raw.images)))
    truncation = lowest_score.clamp(max=0.4).sqrt()[:, None]
    interactions = truncation * torch.column_stack([logits, rescored.logit_delta])
    return torch.column_stack([logits, scores, logits.clamp(min=2), rescored.logit_delta, truncation, interactions])
