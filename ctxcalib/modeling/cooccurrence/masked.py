"""The default autoencoder. It predicts each class from the other classes, so it cannot learn the identity.

Shapes: F fold models, I images, K classes, E entries, H hidden units.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.modeling.cooccurrence.class_presence import VALUE_COUNT, ClassPresence
from ctxcalib.modeling.ensemble import EnsembleLinear, compute_ensemble_loss, select_out_of_fold
from ctxcalib.modeling.optimizers import AdamW
from ctxcalib.modeling.train_loop import minimize
from ctxcalib.structures.segments import scatter_sum

INPUT_DROPOUT = 0.1
EPOCHS = 10
_LARGE_IMAGE_COUNT = 20_000


def get_masked_width(image_count: int) -> int:
    return 32 if image_count < _LARGE_IMAGE_COUNT else 128


class MaskedAutoencoder(nn.Module):
    prior: Tensor

    def __init__(self, class_count: int, fold_count: int, width: int) -> None:
        super().__init__()
        self.fold_count = max(fold_count, 1)
        self.embedding = nn.Parameter(torch.randn(class_count * VALUE_COUNT, self.fold_count * width) * 0.1)
        self.mixer = EnsembleLinear(self.fold_count, width, width)
        self.decoder = EnsembleLinear(self.fold_count, width, class_count, gain=0.1)
        self.register_buffer("prior", torch.zeros(class_count))

    def forward(self, presence: ClassPresence, folds: Tensor) -> Tensor:
        """Return (I, K) the logit that each class is present, given all the others. `folds` is (I,)."""
        logits = select_out_of_fold(self._predict_absent(self._embed(presence, presence.values)[1]), folds)
        return logits.index_put((presence.image, presence.label), self.compute_entry_logits(presence, folds))

    def compute_entry_logits(self, presence: ClassPresence, folds: Tensor) -> Tensor:
        """Return (E,) what `forward` gives for the classes that are present."""
        logits = self._predict_present(presence, *self._embed(presence, presence.values))
        return select_out_of_fold(logits, folds.index_select(0, presence.image))

    def fit(self, presence: ClassPresence, folds: Tensor) -> None:
        def compute_loss(indices: Tensor) -> Tensor:
            batch = presence.select(indices)
            is_kept = (torch.rand(len(batch.label), 1) > INPUT_DROPOUT).to(indices.device)
            entry_embeddings, image_embeddings = self._embed(batch, batch.values * is_kept)
            absent_losses = (F.softplus(self._predict_absent(image_embeddings)) * (1 - batch.to_dense())).sum(2)
            present_losses = F.softplus(-self._predict_present(batch, entry_embeddings, image_embeddings))
            return compute_ensemble_loss(absent_losses.index_add(1, batch.image, present_losses), folds[indices])

        self.prior.copy_(presence.compute_prior_logits())
        minimize(
            compute_loss,
            AdamW(self.parameters(), 0.015, weight_decay=0.05),
            lambda: torch.arange(len(presence), device=folds.device),
            epochs=EPOCHS,
            batch_size=min(max(len(presence) // 20, 16), 512),
            description="training the co-occurrence model",
        )

    def _embed(self, presence: ClassPresence, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return (E, F * H) each entry's term of the first layer, and (I, F * H) each image's sum of them."""
        rows = presence.label[:, None] * VALUE_COUNT + torch.arange(VALUE_COUNT, device=values.device)
        entry_embeddings = F.embedding_bag(rows, self.embedding, per_sample_weights=values, mode="sum")
        return entry_embeddings, scatter_sum(entry_embeddings, presence.image, len(presence))

    def _encode(self, embeddings: Tensor) -> Tensor:
        hidden = embeddings.unflatten(1, (self.fold_count, -1)).transpose(0, 1)
        # `relu` has no `out` kernel, so its replay would be slower than that of `threshold`.
        return hidden + self.mixer(F.threshold(hidden, 0, 0)).relu_()

    def _predict_present(self, presence: ClassPresence, entry_embeddings: Tensor, image_embeddings: Tensor) -> Tensor:
        """Return (F, E). Masking a class is one subtraction, and only that class's output is needed."""
        hidden = self._encode(image_embeddings.index_select(0, presence.image) - entry_embeddings)
        weights = self.decoder.weight.transpose(1, 2).index_select(1, presence.label)
        return (hidden * weights).sum(2) + (self.decoder.bias[:, 0] + self.prior).index_select(1, presence.label)

    def _predict_absent(self, image_embeddings: Tensor) -> Tensor:
        """Return (F, I, K), which is valid for the classes that are absent."""
        return self.decoder(self._encode(image_embeddings)) + self.prior
