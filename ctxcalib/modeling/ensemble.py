"""Layers that hold one model per fold, and train and run them all at once.

Model f is never trained on fold f, and alone predicts that fold's rows. New rows get the mean of all models.
Shapes: F fold models, B rows, C inputs, O outputs.
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.modeling.optimizers import AdamW
from ctxcalib.modeling.train_loop import minimize

# L2 penalties on the per-class offsets and on the weights, relative to the loss of one row.
_OFFSET_PENALTY = 2.0
_WEIGHT_PENALTY = 0.2
_LOGISTIC_STEP_COUNT = 300
_LOGISTIC_BATCH_SIZE = 2048


class EnsembleLinear(nn.Module):
    def __init__(self, fold_count: int, input_count: int, output_count: int, gain: float = 1.0) -> None:
        super().__init__()
        bound = gain * math.sqrt(6 / (input_count + output_count))
        self.weight = nn.Parameter(torch.empty(fold_count, input_count, output_count).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(fold_count, 1, output_count))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (F, B, C) inputs, or (B, C) inputs that all models share, to (F, B, O)."""
        weight = self.weight
        if inputs.ndim == 3:
            return torch.baddbmm(self.bias, inputs, weight)
        # One wide matrix product is faster than one per model.
        outputs = torch.addmm(self.bias.flatten(), inputs, weight.transpose(0, 1).flatten(1))
        return outputs.reshape(-1, len(weight), weight.shape[2]).transpose(0, 1)


def select_class_rows(table: Tensor, labels: Tensor) -> Tensor:
    """Return (F, B, C) from an (F, K, C) `table` and (B,) `labels`."""
    # Before torch 2.4, the deterministic gradient of `index_select` waits for the GPU, so no graph can capture it.
    rows = F.embedding(labels, table.transpose(0, 1).flatten(1))
    return rows.unflatten(1, (len(table), table.shape[2])).transpose(0, 1)


def build_train_mask(folds: Tensor, fold_count: int) -> Tensor:
    """Return (F, B) whether each model is trained on each row of (B,) `folds`. A single model is trained on all."""
    mask = torch.arange(fold_count, device=folds.device)[:, None] != folds
    # torch 2.1 cannot record `|` with a Python boolean.
    return mask if fold_count > 1 else torch.ones_like(mask)


def compute_ensemble_loss(losses: Tensor, folds: Tensor) -> Tensor:
    """Return the sum over the models of each one's mean of (F, B) `losses` on its training rows."""
    mask = build_train_mask(folds, len(losses))
    return ((losses * mask).sum(1) / mask.sum(1).clamp(min=1)).sum()


def select_out_of_fold(outputs: Tensor, folds: Tensor) -> Tensor:
    """Reduce (F, B, ...) `outputs` to (B, ...): the model of each row's fold, or the mean where the fold is -1."""
    models = torch.arange(len(outputs), device=folds.device)
    table = torch.cat([(models[:, None] == models).float(), torch.ones_like(models)[None] / len(outputs)])
    weights = table.index_select(0, folds % len(table)).T
    return (outputs * weights[(..., *[None] * (outputs.ndim - 2))]).sum(0)


def compute_epoch_count(step_count: int, row_count: int, batch_size: int, max_epochs: int) -> int:
    """Return the number of epochs that gives about `step_count` updates."""
    return min(max(round(step_count / math.ceil(row_count / batch_size)), 1), max_epochs)


class _ProjectedAdam(AdamW):
    """Keeps `positive_weights`, a view of one of `parameters`, positive."""

    def __init__(self, parameters: Iterable[Tensor], positive_weights: Tensor) -> None:
        super().__init__(parameters, 0.1, betas=(0.9, 0.95))
        self._positive_weights = positive_weights

    def step(self, factor: Tensor) -> None:
        super().step(factor)
        self._positive_weights.clamp_(min=1e-2)


class EnsembleLogisticRegression(nn.Module):
    """Logistic regression, with an offset for each class if `class_count` is positive.

    The weights of the first `monotonic_input_count` inputs are constrained to be positive.
    """

    def __init__(
        self, fold_count: int, input_count: int, monotonic_input_count: int, output_count: int = 1, class_count: int = 0
    ) -> None:
        super().__init__()
        self.monotonic_input_count = monotonic_input_count
        self.linear = EnsembleLinear(fold_count, input_count, output_count, gain=0)
        self.offsets = nn.Parameter(torch.zeros(fold_count, class_count, output_count))

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map (B, C) `inputs` and optional (B,) `labels` to (F, B, O) logits."""
        logits = self.linear(inputs)
        return logits if labels is None else logits + select_class_rows(self.offsets, labels)

    def fit(self, inputs: Tensor, targets: Tensor, folds: Tensor, labels: Tensor | None = None) -> None:
        """Minimise the penalised cross-entropy.

        Args:
            inputs: (B, C).
            targets: (B, O) booleans.
            folds: (B,).
            labels: (B,), if the model has class offsets.
        """
        weight = self.linear.weight
        # Training uses standardized inputs, and the transform is folded into the parameters afterwards.
        mean = inputs.mean(0)
        std = inputs.std(0, correction=0) + 0.05
        standardized = (inputs - mean) / std
        # Each model's inputs are centred on its own training rows. Otherwise, where one fold dominates the data, that
        # fold's model uses its weights as a bias, and extrapolates wrongly to the fold.
        fold_means = standardized.new_zeros(len(weight), 1, inputs.shape[1])
        if len(weight) > 1:
            mask = build_train_mask(folds, len(weight)).to(inputs.dtype)
            fold_means = (mask @ standardized / mask.sum(1, keepdim=True).clamp(min=1))[:, None]

        def compute_loss(rows: Tensor) -> Tensor:
            logits = self(standardized[rows], None if labels is None else labels[rows]) - fold_means @ weight
            losses = F.softplus(torch.where(targets[rows], -logits, logits)).mean(2)
            weight_penalty = _WEIGHT_PENALTY * weight.square().sum() / targets.shape[1]
            penalty = _OFFSET_PENALTY * self.offsets.square().sum() + weight_penalty
            return compute_ensemble_loss(losses, folds[rows]) + penalty / len(inputs)

        minimize(
            compute_loss,
            _ProjectedAdam(self.parameters(), weight.detach()[:, : self.monotonic_input_count]),
            lambda: torch.randperm(len(inputs))[: _LOGISTIC_STEP_COUNT * _LOGISTIC_BATCH_SIZE].to(inputs.device),
            epochs=compute_epoch_count(_LOGISTIC_STEP_COUNT, len(inputs), _LOGISTIC_BATCH_SIZE, _LOGISTIC_STEP_COUNT),
            batch_size=_LOGISTIC_BATCH_SIZE,
            description="calibrating",
            is_static=True,
        )
        with torch.no_grad():
            self.linear.bias.sub_(fold_means @ weight)
            weight.div_(std[:, None])
            self.linear.bias.sub_(mean[None] @ weight)
