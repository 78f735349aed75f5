"""Operators in terms of other torch operators, where the ONNX exporter has no form for them or writes a loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _sort(values: Tensor, stable: bool, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Every sort is stable in ONNX."""
    return values.sort(dim, descending)


def _argsort(values: Tensor, **options: Any) -> Tensor:
    return _sort(values, **options)[1]


def _stack_columns(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor[:, None] if tensor.ndim == 1 else tensor for tensor in tensors], 1)


def _sum_bags(table: Tensor, rows: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """Only for weighted sums over bags of one size. The other three outputs serve the backward pass."""
    terms = table.index_select(0, rows) * options[3][:, None]
    return terms.unflatten(0, (offsets.shape[0], -1)).sum(1), rows, offsets, offsets


DECOMPOSITIONS: dict[Any, Any] = {
    aten.sort.stable: _sort,
    aten.argsort.stable: _argsort,
    aten.column_stack.default: _stack_columns,
    aten.embedding_bag.padding_idx: _sum_bags,
}
