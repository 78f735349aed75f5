"""The training loop that every model uses."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.modeling.optimizers import Optimizer
from ctxcalib.runtime.progress import track_progress
from ctxcalib.runtime.replay import Outputs, ReplayedFunction


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Enable gradients and seed the CPU generator within the block. The caller's random state is restored."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


def compute_warmup_cosine_factor(progress: float) -> float:
    """Return the learning rate factor at `progress` in [0, 1]: a warmup over the first tenth, times a cosine decay."""
    return min(1.0, 0.05 + 10 * progress) * (1 + math.cos(math.pi * progress)) / 2


def minimize(
    compute_loss: Callable[[Tensor], Tensor],
    optimizer: Optimizer,
    sample_epoch: Callable[[], Tensor],
    *,
    epochs: int,
    batch_size: int,
    description: str,
    schedule: Callable[[float], float] = compute_warmup_cosine_factor,
    max_gradient_norm: float | None = None,
    shuffle: bool = True,
    is_static: bool = False,
    load_batch: Callable[[], object] | None = None,
) -> None:
    """Run minibatch gradient descent.

    Args:
        compute_loss: maps (B,) row indices to a scalar loss.
        optimizer: holds the parameters and the peak learning rate.
        sample_epoch: returns one epoch's row indices, equally many on each call.
        epochs: the number of epochs.
        batch_size: the maximum B.
        description: the progress bar's label.
        schedule: maps the progress in [0, 1] to a learning rate factor.
        max_gradient_norm: if set, gradients are clipped to this norm.
        shuffle: if false, batches are consecutive rows of the epoch.
        is_static: whether the whole step can be recorded and replayed, as `ReplayedFunction` requires.
        load_batch: runs before each step, and is not recorded.
    """
    first_epoch = sample_epoch()
    steps_per_epoch = max(math.ceil(len(first_epoch) / batch_size), 1)
    step_count = epochs * steps_per_epoch
    epoch_rows = (sample_epoch() if epoch else first_epoch for epoch in range(epochs))
    if shuffle:
        epoch_rows = (rows[torch.randperm(len(rows))] for rows in epoch_rows)
    # Batches have equal sizes, since a last batch of a few rows would give a very noisy step.
    batches = (batch for rows in epoch_rows for batch in rows.tensor_split(steps_per_epoch))
    parameters = optimizer.parameters
    device = parameters[0].device
    factor = torch.zeros((), device=device)

    def run_step(rows: Tensor) -> Outputs:
        for parameter in parameters:
            parameter.grad = None
        compute_loss(rows).backward()
        if max_gradient_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_gradient_norm)
        optimizer.step(factor)
        return ()

    @cache
    def build_step(row_count: int) -> tuple[Tensor, Callable[[], Outputs]]:
        rows = first_epoch.new_zeros(row_count)
        function = partial(run_step, rows)
        return rows, ReplayedFunction(function, device) if is_static else function

    for number, batch in enumerate(track_progress(batches, description, step_count)):
        rows, step = build_step(len(batch))
        rows.copy_(batch)
        factor.fill_(schedule(number / step_count))
        if load_batch is not None:
            load_batch()
        step()
    for parameter in parameters:
        parameter.grad = None
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise InputError("the fit diverged; lower learning_rate")
