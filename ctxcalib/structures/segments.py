"""Index operations on segments: consecutive rows that belong together, such as the boxes of each image.

Shapes: S segments, N rows.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def compute_offsets(lengths: Tensor) -> Tensor:
    """Return (S,) the first row of each segment, given their (S,) `lengths`."""
    return lengths.cumsum(0) - lengths


def expand_segments(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the indices of each row.

    Args:
        lengths: (S,) segment lengths, which sum to N.

    Returns:
        (N,) each row's segment index, and (N,) its index within the segment.
    """
    segment_index = torch.repeat_interleave(lengths)
    return segment_index, torch.arange(len(segment_index), device=lengths.device) - compute_offsets(lengths)[
        segment_index
    ]


def sum_within_segments(values: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Sum (C, N) integer `values` over the rows before, and over those after, each row of its segment.

    A segment is a run of equal (N,) `keys`.
    """
    segment_index = (keys != torch.cat([keys[:1], keys[:-1]])).cumsum(0).expand_as(values)
    totals = torch.zeros_like(values).scatter_add_(1, segment_index, values)
    # A GPU scans only one-dimensional tensors fast. What one quantity carries over to the next cancels out.
    total_sums, value_sums = (table.flatten().cumsum(0).view_as(values) for table in (totals, values))
    after = total_sums.gather(1, segment_index) - value_sums
    return totals.gather(1, segment_index) - after - values, after


def split_rows(rows: Tensor, chunk_size: int) -> tuple[Tensor, ...]:
    """As `rows.split`, but with one chunk under `torch.export`, which cannot loop over an unknown length."""
    return (rows,) if isinstance(rows.shape[0], torch.SymInt) else rows.split(chunk_size)


def split_by_cost(costs: Tensor, budget: int) -> list[slice]:
    """Split items into chunks of bounded cost.

    Args:
        costs: (N,) each item's cost.
        budget: the target cost of a chunk.

    Returns:
        Consecutive slices that each cost about `budget`, or contain one item.
    """
    lengths = (compute_offsets(costs) // budget).unique_consecutive(return_counts=True)[1]
    return [
        slice(start, start + length)
        for start, length in zip(compute_offsets(lengths).tolist(), lengths.tolist(), strict=True)
    ]


def iterate_equal_key_pairs(
    left: Tensor, right: Tensor, budget: int = 1 << 18, earlier_only: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Enumerate all pairs of rows with equal keys, in chunks.

    Args:
        left, right: (N,) and (M,) keys.
        budget: the target number of pairs in a chunk.
        earlier_only: pair each row only with the rows before it. Both sides must be the same ascending keys.

    Returns:
        For each chunk, (P,) left rows and (P,) right rows, sorted by left and then by right row.
    """
    keys, order = right.sort(stable=True)
    starts = torch.searchsorted(keys, left)
    ends = torch.arange(len(left), device=left.device) if earlier_only else torch.searchsorted(keys, left, right=True)
    lengths = ends - starts
    for chunk in split_by_cost(lengths, budget):
        segment_index, row_index = expand_segments(lengths[chunk])
        yield segment_index + chunk.start, order[starts[chunk][segment_index] + row_index]


def sort_rows(rows: Tensor, keys: Tensor, descending: bool = False) -> Tensor:
    """Return `rows`, which index `keys`, in a stable order by their keys."""
    return rows.index_select(0, keys.index_select(0, rows).sort(descending=descending, stable=True).indices)


def invert_permutation(order: Tensor) -> Tensor:
    """Return the inverse of the (N,) permutation `order`."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def select_segments(lengths: Tensor, selected: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the rows of some segments.

    Args:
        lengths: (S,) segment lengths.
        selected: segment indices.

    Returns:
        (N,) the rows of the selected segments, and (N,) for each row its segment's index in `selected`.
    """
    segment_index, row_index = expand_segments(lengths[selected])
    return compute_offsets(lengths)[selected][segment_index] + row_index, segment_index


def split_rows_by_key(keys: Tensor, key_count: int) -> tuple[Tensor, ...]:
    """Return, for each value below `key_count`, the ascending rows at which (N,) `keys` has it."""
    return keys.argsort(stable=True).split(keys.bincount(minlength=key_count).tolist())


def scatter_sum(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Return (size, ...) the sums of the (N, ...) `values`, grouped by the (N,) `index`."""
    # Not `index_add`, in whose ONNX form threads may race over repeated indices.
    index = index.reshape(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return values.new_zeros(size, *values.shape[1:]).scatter_add_(0, index, values)


def scatter_max(values: Tensor, index: Tensor, size: int, initial: float = 0) -> Tensor:
    """Return (size, ...) the maximum of `initial` and the (N, ...) `values`, grouped by the (N, ...) `index`."""
    return values.new_full((size, *values.shape[1:]), initial).scatter_reduce_(0, index, values, "amax")


def compute_fractional_ranks(values: Tensor) -> Tensor:
    """Return (N,) the ranks of `values`, scaled to (0, 1). Equal values get their mean rank."""
    sorted_values, order = values.sort()
    _, inverse, counts = sorted_values.unique_consecutive(return_inverse=True, return_counts=True)
    return ((counts.cumsum(0).double() - counts / 2) / max(len(values), 1))[inverse[invert_permutation(order)]]


def scatter_argmax(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Find the maximum of each group.

    Args:
        values: (N,).
        index: (N,) each row's group.
        size: the number of groups.

    Returns:
        (size,) the last row with the group's largest value, or -1 if no value is positive.
    """
    is_maximum = (values == scatter_max(values, index, size)[index]) & (values > 0)
    return scatter_max(is_maximum.nonzero()[:, 0], index[is_maximum], size, -1)


def reduce_by_key(
    values: Tensor, keys: Tensor, queries: Tensor, reduce: Callable[[Tensor, Tensor, int], Tensor]
) -> Tensor:
    """For each of (Q,) `queries`, apply a `scatter_*` function to the (N,) `values` with that key in (N,) `keys`."""
    unique_keys, groups = torch.cat([keys, queries]).unique(return_inverse=True)
    return reduce(values, groups[: len(keys)], len(unique_keys))[groups[len(keys) :]]
