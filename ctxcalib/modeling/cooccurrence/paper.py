"""The paper's autoencoder, which reconstructs a presence vector through one narrow layer.

Shapes: F fold models, I images, K classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.errors import InputError
from ctxcalib.modeling.cooccurrence.class_presence import ClassPresence
from ctxcalib.modeling.ensemble import EnsembleLinear, compute_ensemble_loss
from ctxcalib.modeling.optimizers import TorchOptimizer
from ctxcalib.modeling.train_loop import minimize

HIDDEN_WIDTH = 20
EPOCHS = 120
BATCH_SIZE = 256
# The paper splits training and validation images 10:1.
VALIDATION_DIVISOR = 11


class PaperAutoencoder(nn.Module):
    """The last model is trained on every fold and alone predicts new images, since the paper has no ensemble."""

    excluded_classes: Tensor
    validation_loss: Tensor

    def __init__(self, class_count: int, fold_count: int, width: int = HIDDEN_WIDTH) -> None:
        super().__init__()
        self.encoder = EnsembleLinear(fold_count + 1, class_count, width)
        self.decoder = EnsembleLinear(fold_count + 1, width, class_count)
        self.register_buffer("excluded_classes", torch.zeros(class_count, dtype=torch.bool))
        self.register_buffer("validation_loss", torch.tensor(torch.nan))

    def forward(self, presence: ClassPresence, folds: Tensor) -> Tensor:
        """Return (I, K) the logits of the output vector. `folds` is (I,)."""
        return self._reconstruct(presence.to_dense())[folds, torch.arange(len(presence), device=folds.device)]

    def fit(self, presence: ClassPresence, folds: Tensor) -> None:
        self.excluded_classes.copy_(presence.find_overrepresented_classes())
        class_counts = presence.image[~self.excluded_classes[presence.label]].bincount(minlength=len(presence))
        indices = (class_counts >= 2).nonzero()[:, 0]
        if not len(indices):
            raise InputError("booster='paper' needs images with two classes, and there are none; use another booster")
        indices = indices[torch.randperm(len(indices))]
        validation_indices, train_indices = indices.tensor_split([len(indices) // VALIDATION_DIVISOR])
        minimize(
            lambda batch: compute_ensemble_loss(self._compute_losses(presence.select(batch)), folds[batch]),
            TorchOptimizer(torch.optim.Adadelta(self.parameters(), lr=1.0, rho=0.95, eps=1e-7)),
            lambda: train_indices,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            description="training the autoencoder",
            schedule=lambda _: 1.0,
        )
        self.validation_loss.copy_(self._compute_losses(presence.select(validation_indices))[-1].mean().detach())

    def _reconstruct(self, vectors: Tensor) -> Tensor:
        return self.decoder(self.encoder(vectors * ~self.excluded_classes).relu())

    def _compute_losses(self, presence: ClassPresence) -> Tensor:
        """Return (F + 1, I)."""
        vectors = presence.to_dense()
        logits = self._reconstruct(vectors)
        losses = F.binary_cross_entropy_with_logits(logits, vectors.expand_as(logits), reduction="none")
        return losses[..., ~self.excluded_classes].mean(2)
