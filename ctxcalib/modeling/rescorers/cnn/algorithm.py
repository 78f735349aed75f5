"""The paper's Algorithm 1. Shapes: D detections, K classes, E embedding channels."""

import torch
from torch import Tensor, nn

from ctxcalib.modeling.image_features import select_embeddings
from ctxcalib.modeling.metadata import BackboneInfo
from ctxcalib.modeling.rescorers.cnn.features import SupportPairs, has_support
from ctxcalib.modeling.rescorers.cnn.network import build_network
from ctxcalib.runtime.progress import track_progress
from ctxcalib.structures import Detections
from ctxcalib.structures.segments import split_by_cost

RELABEL_THRESHOLD = 0.98
BACKGROUND_DOWNSAMPLING = 10
_OTHER_CLASS_SHARE = 0.02
_INITIAL_CROP_LOGIT_WEIGHT = 0.3
# In pairs. A CPU is fastest while a chunk's activations fit in its cache, a GPU on large batches.
_PAIR_CHUNK_SIZES = {"cpu": 2048, "cuda": 131_072}


class CalibrationCnn(nn.Module):
    """The paper leaves the classifier open. This one adds the network's output to logits from the detector's score.

    Attributes:
        prior_weight: 1, or 0 for a model in format 1 or 2, whose network predicts the logits alone.
        crop_logit_weight: scales the crop classifier's log-probabilities, if the embeddings end with those.
    """

    prior_weight: Tensor

    def __init__(self, class_count: int, network: str = "pointwise", backbone: BackboneInfo | None = None) -> None:
        super().__init__()
        self.class_count = class_count
        has_crop_logits = backbone is not None and backbone.head_count > 0
        self._vector_width = backbone.width - has_crop_logits * (class_count + 1) if backbone else 0
        self.network = build_network(network, class_count, self._vector_width)
        self.crop_logit_weight = nn.Parameter(torch.tensor(_INITIAL_CROP_LOGIT_WEIGHT)) if has_crop_logits else None
        self.register_buffer("prior_weight", torch.tensor(1.0))

    def compute_prior_logits(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return (D, K + 1) from the detector's (D,) scores and labels, for the downsampled background of training."""
        scores = scores.float().clamp(1e-5, 1 - 1e-5)[:, None]
        other_classes = (_OTHER_CLASS_SHARE * (1 - scores) / self.class_count).expand(-1, self.class_count)
        probabilities = torch.cat([other_classes, (1 - scores) / BACKGROUND_DOWNSAMPLING], 1)
        return self.prior_weight * probabilities.scatter(1, labels[:, None], scores).log()

    def compute_logits(self, encoded: Tensor, prior_logits: Tensor, embeddings: Tensor | None) -> Tensor:
        """Return (T, K + 1) from `Network.encode`'s output, `compute_prior_logits` and optional (T, E) embeddings."""
        vectors = None if embeddings is None else embeddings[:, : self._vector_width]
        logits = self.network.classify(encoded, vectors) + prior_logits
        if self.crop_logit_weight is not None and embeddings is not None:
            logits = logits + self.crop_logit_weight * embeddings[:, self._vector_width :].to(logits)
        return logits

    def forward(
        self, detections: Detections, dtype: torch.dtype = torch.float32, embeddings: Tensor | None = None
    ) -> Detections:
        """Run Algorithm 1. A box that is alone in its image is not changed.

        Args:
            detections: D rows.
            dtype: the precision of the pointwise layers.
            embeddings: (D, E) for the image branch.

        Returns:
            The same rows with new scores and labels.
        """
        rows = has_support(detections)
        result = self._run_three_passes(detections[rows], dtype, select_embeddings(embeddings, rows))
        return detections.replace(
            scores=detections.scores.masked_scatter(rows, result.scores.to(detections.scores.dtype)),
            labels=detections.labels.masked_scatter(rows, result.labels),
        )

    @torch.no_grad()
    def predict_probabilities(
        self,
        detections: Detections,
        dtype: torch.dtype = torch.float32,
        embeddings: Tensor | None = None,
        raw: Detections | None = None,
    ) -> Tensor:
        """Return (D, K + 1) from one pass, background last. `raw` is the detector's output, if `detections` is not."""
        raw = detections if raw is None else raw
        pairs = SupportPairs(detections)
        weights = self.network.cast_weights(dtype)
        chunk_size = _PAIR_CHUNK_SIZES.get(detections.device.type, _PAIR_CHUNK_SIZES["cpu"])
        counts, by_count = pairs.counts.sort(stable=True)
        probabilities = torch.empty(len(detections), self.class_count + 1, device=detections.device)
        # The features and the classifier are many small operations, so they take larger blocks than the wide layers.
        for block in track_progress(split_by_cost(counts + 1, 8 * chunk_size), "calibration CNN"):
            targets = by_count[block]
            chunk_counts = [counts[block][chunk] for chunk in split_by_cost(counts[block] + 1, chunk_size)]
            chunk_features = pairs.compute_features(targets).split([int(chunk.sum()) for chunk in chunk_counts])
            encoded = [self.network.encode(*chunk, weights) for chunk in zip(chunk_features, chunk_counts, strict=True)]
            prior_logits = self.compute_prior_logits(raw.scores[targets], raw.labels[targets])
            logits = self.compute_logits(torch.cat(encoded), prior_logits, select_embeddings(embeddings, targets))
            probabilities[targets] = logits.softmax(1)
        return probabilities

    def _run_three_passes(self, detections: Detections, dtype: torch.dtype, embeddings: Tensor | None) -> Detections:
        foreground = detections.scores if detections.background is None else 1 - detections.background

        def update_scores(current: Detections, probabilities: Tensor) -> Detections:
            return current.replace(scores=probabilities.gather(1, current.labels[:, None])[:, 0] * foreground)

        first = update_scores(detections, self.predict_probabilities(detections, dtype, embeddings))
        probabilities = self.predict_probabilities(first, dtype, embeddings, detections)
        confidence, best_labels = probabilities[:, :-1].max(1)
        second = first.replace(labels=torch.where(confidence > RELABEL_THRESHOLD, best_labels, first.labels))
        # In an image where no label changed, the third pass would have the same input as the second.
        is_stale = torch.isin(second.image_index, second.image_index[second.labels != first.labels])
        if is_stale.any():
            stale_embeddings = select_embeddings(embeddings, is_stale)
            probabilities[is_stale] = self.predict_probabilities(
                second[is_stale], dtype, stale_embeddings, detections[is_stale]
            )
        return update_scores(second, probabilities)
