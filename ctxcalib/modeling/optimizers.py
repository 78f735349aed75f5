"""Optimizers whose learning rate factor is a tensor. Unlike torch's, a step of `AdamW` or `Muon` can be replayed."""

from collections.abc import Iterable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

_MUON_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5
# A thinner matrix is an input or output layer, whose few directions should not all get equal steps.
_MIN_MATRIX_SIDE = 24


class Optimizer(Protocol):
    parameters: list[Tensor]

    def step(self, factor: Tensor) -> None:
        """Update `parameters` from their gradients, with the learning rate multiplied by the scalar `factor`."""


class TorchOptimizer:
    """Adapts an optimizer of `torch.optim` with one parameter group."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        (self._group,) = optimizer.param_groups
        self.parameters = self._group["params"]
        self._optimizer = optimizer
        self._learning_rate = self._group["lr"]

    def step(self, factor: Tensor) -> None:
        self._group["lr"] = self._learning_rate * float(factor)
        self._optimizer.step()


class AdamW:
    """Updates all parameters as one vector, since in a small model each operation's overhead is most of its time."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        weight_decay: float | Sequence[float] = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        """`weight_decay` has one value for all `parameters`, or one for each."""
        self.parameters = list(parameters)
        self._learning_rate = learning_rate
        self._sizes = [parameter.numel() for parameter in self.parameters]
        decays = torch.tensor(weight_decay).expand(len(self._sizes)).repeat_interleave(torch.tensor(self._sizes))
        self._weight_decays = decays.to(self.parameters[0])
        # The moving averages of the gradients and of their squares, and each average's total weight.
        self._moments = self._weight_decays.new_zeros(2, len(decays))
        self._moment_weights = self._weight_decays.new_zeros(2, 1)
        self._moment_rates = self._weight_decays.new_tensor([[1 - beta] for beta in betas])

    @torch.no_grad()
    def step(self, factor: Tensor) -> None:
        gradients = torch.cat([cast(Tensor, parameter.grad).flatten() for parameter in self.parameters])
        self._moments.lerp_(torch.stack([gradients, gradients * gradients]), self._moment_rates)
        self._moment_weights.lerp_(torch.ones_like(self._moment_weights), self._moment_rates)
        mean, mean_square = self._moments / self._moment_weights
        values = torch.cat([parameter.flatten() for parameter in self.parameters])
        updates = (values * self._weight_decays).addcdiv_(mean, mean_square.sqrt() + 1e-8).mul_(factor)
        pairs = zip(updates.split(self._sizes), self.parameters, strict=True)
        steps = [update.view(parameter.shape) for update, parameter in pairs]
        torch._foreach_sub_(self.parameters, steps, alpha=self._learning_rate)


class Muon:
    """Takes orthogonalized momentum steps (Jordan et al., 2024) for weight matrices, and AdamW steps for the rest.

    The elements of a matrix's step have a root mean square of `matrix_step_size` times the learning rate.
    """

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float, matrix_step_size: float
    ) -> None:
        self.parameters = list(parameters)
        # Matrices of one shape are updated in one batch, since a GPU's time goes to launching kernels.
        self._batches: dict[torch.Size, list[Tensor]] = {}
        others: list[Tensor] = []
        for parameter in self.parameters:
            is_matrix = parameter.ndim in (2, 4) and min(parameter.shape[:2]) >= _MIN_MATRIX_SIDE
            (self._batches.setdefault(parameter.shape, []) if is_matrix else others).append(parameter)
        self._adamw = AdamW(others, learning_rate, weight_decay, (0.9, 0.98))
        self._momenta = [torch.zeros_like(torch.stack(batch)).flatten(2) for batch in self._batches.values()]
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay
        self._matrix_step_size = matrix_step_size

    @torch.no_grad()
    def step(self, factor: Tensor) -> None:
        self._adamw.step(factor)
        for batch, momenta in zip(self._batches.values(), self._momenta, strict=True):
            gradients = torch.stack([cast(Tensor, matrix.grad) for matrix in batch]).flatten(2)
            momenta.lerp_(gradients, 1 - _MUON_MOMENTUM)
            directions = _orthogonalize(gradients.lerp(momenta, _MUON_MOMENTUM))
            step_size = self._matrix_step_size * max(directions.shape[1:]) ** 0.5
            updates = step_size * directions.reshape(-1, *batch[0].shape) + self._weight_decay * torch.stack(batch)
            torch._foreach_sub_(batch, list(factor * updates), alpha=self._learning_rate)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Return (B, rows, columns) `matrices` with their singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
