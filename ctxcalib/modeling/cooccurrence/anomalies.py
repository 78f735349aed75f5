"""Classes that are unexpected in an image, or missing from it. Shapes: D detections, I images, K classes."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ctxcalib.grouping.folds import UNSEEN
from ctxcalib.modeling.cooccurrence.class_presence import ClassPresence
from ctxcalib.modeling.cooccurrence.masked import MaskedAutoencoder, get_masked_width
from ctxcalib.modeling.cooccurrence.paper import HIDDEN_WIDTH, PaperAutoencoder
from ctxcalib.structures import BoxTable, Detections

Kind = Literal["masked", "paper"]

FALSE_ALARM_RATE = 0.05
_CHUNK_SIZE = 2048
_MAX_THRESHOLD_IMAGES = 5000


class Anomalies(NamedTuple):
    """Each field is (I, K). `support` is the autoencoder's output, between 0 and 1."""

    support: Tensor
    unexpected: Tensor
    missing: Tensor


class CooccurrenceModel(nn.Module):
    """An autoencoder of class presence.

    Attributes:
        thresholds: (2,) the support below which a present class is unexpected, and above which an absent one is
            missing.
    """

    thresholds: Tensor

    def __init__(self, kind: Kind, class_count: int, fold_count: int, width: int) -> None:
        super().__init__()
        self.network = (PaperAutoencoder if kind == "paper" else MaskedAutoencoder)(class_count, fold_count, width)
        self.register_buffer("thresholds", torch.tensor([0.5, 0.25]))

    def compute_logits(self, presence: ClassPresence, folds: Tensor | None = None) -> Tensor:
        """Return (I, K) the logits of the support. Without (I,) `folds`, all images are taken to be new."""
        if folds is None:
            folds = torch.full_like(presence.lengths, UNSEEN)
        return _predict_in_chunks(self.network, presence, folds)

    def compute_support_logits(self, detections: Detections, folds: Tensor) -> Tensor:
        """Return (D,) the logit of each detection's class, given the other classes. Only for the masked network."""
        assert isinstance(self.network, MaskedAutoencoder)
        presence, entries = ClassPresence.from_boxes(detections, detections.scores)
        return _predict_in_chunks(self.network.compute_entry_logits, presence, folds).index_select(0, entries)

    def get_prior_logits(self, labels: Tensor) -> Tensor:
        """Return the logit of each of `labels` in an arbitrary image. Only for the masked network."""
        assert isinstance(self.network, MaskedAutoencoder)
        return self.network.prior.index_select(0, labels)

    def anomalies(self, boxes: BoxTable, folds: Tensor | None = None) -> Anomalies:
        """Find the anomalies in annotations.

        Args:
            boxes: annotations of I images, with the fit's categories.
            folds: (I,) the folds of images that were in the fit, and -1 for the others.

        Returns:
            Each class's support, and whether it is unexpected or missing.
        """
        presence, _ = ClassPresence.from_boxes(boxes)
        support = self.compute_logits(presence, folds).sigmoid()
        is_present = presence.to_dense() > 0
        is_modeled = ~self.network.excluded_classes if isinstance(self.network, PaperAutoencoder) else True
        lower, upper = self.thresholds
        return Anomalies(
            support, is_present & (support < lower) & is_modeled, ~is_present & (support > upper) & is_modeled
        )

    def fit(self, presence: ClassPresence, folds: Tensor) -> None:
        """Train the network, and set the masked one's thresholds for `FALSE_ALARM_RATE`. `folds` is (I,)."""
        self.network.fit(presence, folds)
        if not isinstance(self.network, MaskedAutoencoder):
            return
        # Anomalies are detectable only with enough context, so the quarter of the images with most classes is used.
        indices = presence.lengths.argsort(descending=True, stable=True)[: max(len(presence) // 4, 1)]
        indices = indices[:: 1 + len(indices) // _MAX_THRESHOLD_IMAGES]
        sample = presence.select(indices)
        support = self.compute_logits(sample, folds[indices]).sigmoid()
        is_present = sample.to_dense() > 0
        quantiles = (support[is_present], FALSE_ALARM_RATE), (support[~is_present], 1 - FALSE_ALARM_RATE)
        for index, (values, level) in enumerate(quantiles):
            if len(values):
                self.thresholds[index] = values.kthvalue(1 + int(level * (len(values) - 1))).values


def get_default_width(kind: Kind, image_count: int) -> int:
    return HIDDEN_WIDTH if kind == "paper" else get_masked_width(image_count)


@torch.no_grad()
def _predict_in_chunks(
    predict: Callable[[ClassPresence, Tensor], Tensor], presence: ClassPresence, folds: Tensor
) -> Tensor:
    if len(presence) <= _CHUNK_SIZE:
        return predict(presence, folds)
    chunks = torch.arange(len(presence), device=folds.device).split(_CHUNK_SIZE)
    return torch.cat([predict(presence.select(indices), folds[indices]) for indices in chunks])
