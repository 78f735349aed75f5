import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ctxcalib.modeling.rescorers.context import features
from ctxcalib.modeling.rescorers.context.quantile_mapping import QuantileMapping
from ctxcalib.modeling.rescorers.context.rank_features import compute_rank_features
from tests.synthetic import create_random_detections


def test_quantile_mapping_is_strictly_increasing_and_matches_quantiles():
    generator = torch.Generator().manual_seed(0)
    scale = QuantileMapping()
    new = torch.rand(5000, generator=generator) ** 3
    raw = torch.rand(5000, generator=generator).round(decimals=2)
    scale.fit(new, raw)
    mapped = scale(torch.linspace(1e-9, 1 - 1e-9, 10_000, dtype=torch.float64))
    assert (mapped.diff() > 0).all() and mapped.min() > 0 and mapped.max() < 1
    assert (scale(new) > 0.705).sum() == pytest.approx(int((raw > 0.705).sum()), rel=0.02)


def test_features_are_independent_of_padding_and_chunk_size(monkeypatch):
    detections = create_random_detections([3, 0, 40, 1, 90])
    expected = features.extract_features(detections)
    monkeypatch.setitem(features._PAIR_CHUNK_SIZES, "cpu", 50)
    for whole, chunked in zip(expected, features.extract_features(detections), strict=True):
        torch.testing.assert_close(whole, chunked)


def compute_reference_rank_features(detections):
    """By the definition: for each group, the best score and the logarithms of the number and of the sum."""
    scores = detections.scores
    rows = []
    for row in range(len(detections)):
        image = detections.image_index == detections.image_index[row]
        same = detections.labels == detections.labels[row]
        groups = [
            scores[image & class_mask & score_mask]
            for class_mask in (same, ~same)
            for score_mask in (scores > scores[row], scores < scores[row])
        ]
        totals = [math.log1p(amount) for group in groups for amount in (len(group), group.sum())]
        rows.append([max(group.tolist(), default=0) for group in groups] + totals)
    return torch.tensor(rows)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 3), st.integers(0, 99))
def test_rank_features_match_the_reference_implementation(counts, classes, seed):
    detections = create_random_detections(counts, classes, seed)
    detections = detections[detections.argsort_by_score()]
    actual = torch.cat(compute_rank_features(detections.scores, detections.labels, detections.image_index, classes), 1)
    torch.testing.assert_close(actual, compute_reference_rank_features(detections))


def test_tiling_gives_the_same_features_at_linear_cost(monkeypatch):
    """Small boxes, as in a real crowd, whose neighbours all fit into their tile's."""
    crowd = create_random_detections([5, 3000], 3)
    pairs = []
    compute_overlap_features = features.compute_overlap_features
    crowd = crowd.replace(boxes=torch.cat([crowd.boxes[:, :2], crowd.boxes[:, :2] + torch.tensor([2, 1])], 1))

    def count_pairs(targets, neighbors):
        pairs.append(targets.scores.numel() * neighbors.scores.shape[1])
        return compute_overlap_features(targets, neighbors)

    monkeypatch.setattr(features, "compute_overlap_features", count_pairs)
    tiled = features.extract_features(crowd)
    assert sum(pairs) < 140 * len(crowd) and max(pairs) < 100_000
    monkeypatch.setattr(features.tiles, "MAX_NEIGHBORS", 3000)
    assert ((tiled.values - features.extract_features(crowd).values).abs().amax(1) < 1e-3).float().mean() > 0.99
