"""Matching perceptual hashes in near-linear time. Shapes: I and J images, V views per image, P image pairs.

A hash holds the signs of an 8 x 8 block of DCT coefficients, with bit `8 * row + column` for each. The first
`QUERY_VIEW_COUNT` views are the whole image and its central crop. A view without contrast has the hash 0.
"""

import numpy as np
import torch
from torch import Tensor

QUERY_VIEW_COUNT = 2
# For up to 100 reference images. Each factor of 10 lowers it by 1.5 bits, to keep chance matches as rare.
_MAX_HAMMING_DISTANCE = 8.5
_TABLE_COUNT = 24
_KEY_BITS = 28
# A flip negates the coefficients of odd frequency along its axis.
_ODD_COLUMNS = np.uint64(0xAAAAAAAAAAAAAAAA)
_ODD_ROWS = np.uint64(0xFF00FF00FF00FF00)
_FLIP_MASKS = np.array([0, _ODD_COLUMNS, _ODD_ROWS, _ODD_COLUMNS ^ _ODD_ROWS], dtype=np.uint64).view(np.int64)
_BIT_COUNTS = np.array([value.bit_count() for value in range(256)], dtype=np.uint8)


def match_image_hashes(query_hashes: Tensor, reference_hashes: Tensor) -> Tensor:
    """Find near copies: images that differ by resizing, compression, brightness, a flip, or a small shift or crop.

    Args:
        query_hashes: (I, V) from `compute_image_hashes`.
        reference_hashes: (J, V) of another set, or of the same one.

    Returns:
        (P, 2) a query index and a reference index. A query with many near copies is paired with some of them.
    """
    query_index, query_view = query_hashes[:, :QUERY_VIEW_COUNT].nonzero().unbind(1)
    queries = (query_hashes[query_index, query_view].numpy()[:, None] ^ _FLIP_MASKS).ravel()
    query_index = query_index.repeat_interleave(len(_FLIP_MASKS))
    reference_index, reference_view = reference_hashes.nonzero().unbind(1)
    references = reference_hashes[reference_index, reference_view].numpy()
    pairs = [torch.empty(0, 2, dtype=torch.long)]
    max_distance = _MAX_HAMMING_DISTANCE - 1.5 * np.log10(max(len(reference_hashes) / 100, 1))
    generator = np.random.default_rng(0)
    # Each table sorts by a random subset of the bits, in which near copies are likely to be adjacent.
    for _ in range(_TABLE_COUNT if len(references) else 0):
        bits = generator.permutation(np.arange(1, 64))[:_KEY_BITS]
        keys = _extract_bits(references, bits)
        order = keys.argsort(kind="stable")
        query_keys = _extract_bits(queries, bits)
        start = keys[order].searchsorted(query_keys)
        for distance in range(-3, 4):
            rows = order[(start + distance).clip(0, len(order) - 1)]
            differences = (queries ^ references[rows]).view(np.uint8).reshape(-1, 8)
            is_close = torch.from_numpy(_BIT_COUNTS[differences].sum(1) <= max_distance)
            pairs.append(torch.stack([query_index, reference_index[rows]], 1)[is_close])
    pair_keys = (torch.cat(pairs) * torch.tensor([len(reference_hashes), 1])).sum(1).unique()
    return torch.stack([pair_keys // len(reference_hashes), pair_keys % len(reference_hashes)], 1)


def _extract_bits(hashes: np.ndarray, bits: np.ndarray) -> np.ndarray:
    keys = np.zeros_like(hashes)
    for bit in bits:
        keys = keys << 1 | (hashes >> bit) & 1
    return keys
