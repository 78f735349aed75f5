"""A small MLP that is trained on injected label noise to recognize annotation errors. Shapes: N rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.audit.features import FeatureTable
from ctxcalib.modeling.ensemble import EnsembleLinear, compute_ensemble_loss, compute_epoch_count, select_out_of_fold
from ctxcalib.modeling.optimizers import AdamW
from ctxcalib.modeling.train_loop import minimize

GCE_EXPONENT = 0.6
_HIDDEN_WIDTH = 48
_STEP_COUNT = 500
_MAX_EPOCH_COUNT = 12
_BATCH_SIZE = 384
_CHUNK_SIZE = 4096
_CLEAR_ERROR_FRACTION = 0.2


class Examples(NamedTuple):
    """Training rows: columns of (N,) features, (N,) targets in which 0 means no error, and (N,) folds."""

    features: FeatureTable
    targets: Tensor
    folds: Tensor


def predict_error_odds(
    examples: list[Examples], features: FeatureTable, folds: Tensor, fold_count: int, output_count: int
) -> tuple[Tensor, Tensor]:
    """Train one classifier for each fold on `examples`, and apply them out of fold.

    Args:
        examples: the training data.
        features: columns of (N,), in the order of the examples' columns.
        folds: (N,) each row's fold. A row is scored by the classifier that was not trained on its fold.
        fold_count: the number of folds.
        output_count: the number of target values, including 0.

    Returns:
        (N, output_count - 1) the odds of each error type against no error, and (output_count - 1,) the
        estimated number of errors of each type among the N rows.
    """
    if not len(folds):
        return torch.zeros(0, output_count - 1), torch.zeros(output_count - 1)
    inputs = torch.cat([_stack_columns(batch.features) for batch in examples])
    targets = torch.cat([batch.targets for batch in examples]).long()
    train_folds = torch.cat([batch.folds for batch in examples])
    error_rows = (targets > 0).nonzero()[:, 0]
    clean_rows = (targets == 0).nonzero()[:, 0]
    if not len(error_rows) or not len(clean_rows):
        return torch.zeros(len(folds), output_count - 1), torch.zeros(output_count - 1)
    feature_mean = inputs.mean(0)
    feature_std = inputs.std(0) + 1e-3
    inputs = (inputs - feature_mean) / feature_std
    network = nn.Sequential(
        EnsembleLinear(fold_count, inputs.shape[1], _HIDDEN_WIDTH),
        nn.ReLU(),
        EnsembleLinear(fold_count, _HIDDEN_WIDTH, _HIDDEN_WIDTH),
        nn.ReLU(),
        EnsembleLinear(fold_count, _HIDDEN_WIDTH, output_count, gain=0.1),
    )
    # Most clean rows are easy negatives, so each epoch subsamples them.
    clean_sample_count = min(len(clean_rows), 3 * len(error_rows))

    def compute_loss(rows: Tensor) -> Tensor:
        logits = network(inputs[rows]).transpose(1, 2)
        losses = F.cross_entropy(logits, targets[rows].expand(fold_count, -1), reduction="none")
        # Real annotation errors have target 0 in the training data. Generalized cross-entropy bounds their loss.
        bounded_losses = (1 - (-GCE_EXPONENT * losses).exp()) / GCE_EXPONENT
        return compute_ensemble_loss(torch.where(targets[rows] == 0, bounded_losses, losses), train_folds[rows])

    minimize(
        compute_loss,
        AdamW(network.parameters(), 0.015, weight_decay=0.1),
        lambda: torch.cat([error_rows, clean_rows[torch.randperm(len(clean_rows))[:clean_sample_count]]]),
        epochs=compute_epoch_count(_STEP_COUNT, len(error_rows) + clean_sample_count, _BATCH_SIZE, _MAX_EPOCH_COUNT),
        batch_size=_BATCH_SIZE,
        description="training the error classifier",
        is_static=True,
    )
    # Preallocated: a list of small results between large temporaries would fragment the heap.
    logits = torch.empty(len(folds), output_count)
    with torch.no_grad():
        for start in range(0, len(folds), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            chunk = _stack_columns({name: column[rows] for name, column in features.items()})
            logits[rows] = select_out_of_fold(network((chunk - feature_mean) / feature_std), folds[rows])
        injected_logits = select_out_of_fold(network(inputs[error_rows]), train_folds[error_rows])
    log_odds, injected_log_odds = (table[:, 1:] - table[:, :1] for table in (logits, injected_logits))
    error_counts = [
        _estimate_error_count(log_odds[:, column], injected_log_odds[targets[error_rows] == column + 1, column])
        for column in range(output_count - 1)
    ]
    return log_odds.clamp(max=20).exp() * clean_sample_count / len(clean_rows), torch.tensor(error_counts)


def _estimate_error_count(log_odds: Tensor, injected_log_odds: Tensor) -> float:
    """Hardly any correct row scores as highly as the clearest injected errors, so the rows that do are errors too."""
    if not len(injected_log_odds):
        return 0.0
    count = int((log_odds > injected_log_odds.quantile(1 - _CLEAR_ERROR_FRACTION)).sum())
    # Less one standard deviation, so that a single false alarm in a small data set counts for nothing.
    return (count - count**0.5) / _CLEAR_ERROR_FRACTION


def _stack_columns(features: FeatureTable) -> Tensor:
    return torch.stack(list(features.values()), 1)
