"""Fig. 4's network, and Table 2's MLP.

Both take the (P, N) pairs of T targets without padding and each target's (T,) count of pairs, and give what the
paper's network gives for the zero-padded (T, 99, N) tensor: (T, K + 1) logits, background last.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.modeling.rescorers.cnn.features import MAX_SUPPORTS, count_features, pad_pairs
from ctxcalib.modeling.rescorers.cnn.quantization import Int8Weight, Int8WeightCache

POINTWISE_WIDTHS = (256, 512, 1024, 2048)
MLP_WIDTHS = (2048, 2048, 2048)
CLASSIFIER_WIDTH = 256

# Each layer's weight and bias. A weight is a tensor or an `Int8Weight`.
Weights = list[tuple[Any, Tensor]]


class Network(nn.Module):
    def __init__(self, class_count: int, input_count: int, widths: tuple[int, ...], embedding_width: int) -> None:
        super().__init__()
        layers = [nn.Linear(a, b) for a, b in pairwise((input_count, *widths))]
        self.layers = nn.ModuleList(layers)
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
        # The network starts by adding nothing to the detector's logits.
        output_layer = nn.Linear(CLASSIFIER_WIDTH, class_count + 1)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.classifier = nn.Sequential(
            nn.LayerNorm(widths[-1] + embedding_width),
            nn.Linear(widths[-1] + embedding_width, CLASSIFIER_WIDTH),
            nn.ReLU(),
            output_layer,
        )

    def cast_weights(self, dtype: torch.dtype) -> Weights:
        """Layers that have no int8 form stay in fp32."""
        dtype = torch.float32 if dtype == torch.int8 else dtype
        return [
            (layer.get_parameter("weight").to(dtype), layer.get_parameter("bias").to(dtype)) for layer in self.layers
        ]

    def encode(self, pairs: Tensor, counts: Tensor, weights: Weights) -> Tensor:
        """Return (T, 2048) before the last ReLU, computed in the precision of `weights`."""
        raise NotImplementedError

    def classify(self, encoded: Tensor, embeddings: Tensor | None) -> Tensor:
        """Return (T, K + 1) fp32 logits. The image branch's (T, E) `embeddings` are concatenated here."""
        features = encoded.float().relu()
        if embeddings is not None:
            # Each part is normalized separately, so that neither dominates.
            parts = (features, embeddings.to(features))
            features = torch.cat([F.layer_norm(part, part.shape[1:], eps=1e-12) for part in parts], 1)
        return self.classifier(features)


class PointwiseNetwork(Network):
    def __init__(self, class_count: int, embedding_width: int) -> None:
        super().__init__(class_count, count_features(class_count), POINTWISE_WIDTHS, embedding_width)
        self._int8_cache = Int8WeightCache()

    def cast_weights(self, dtype: torch.dtype) -> Weights:
        first, *others = super().cast_weights(dtype)
        if dtype == torch.int8:
            quantized = self._int8_cache.get_weights(self.layers[1:])
            others = [(weight, bias) for weight, (_, bias) in zip(quantized, others, strict=True)]
        return [first, *others]

    def encode(self, pairs: Tensor, counts: Tensor, weights: Weights) -> Tensor:
        """It is fastest when equal counts are adjacent."""
        *inner, (last, last_bias) = weights
        # All zero rows give the same vector, so one represents them in the max-pool.
        hidden = F.pad(pairs.to(last_bias.dtype), (0, 0, 0, 1))
        for weight, bias in inner:
            hidden = _apply_pointwise(hidden, weight, bias).relu_()
        lengths, repeats = counts.unique_consecutive(return_counts=True)
        *segments, padding_output = _apply_pointwise(hidden, last, None).split([*(lengths * repeats).tolist(), 1])
        pooled = torch.cat(
            [
                rows.view(targets, length, -1).amax(1) if length else padding_output.expand(targets, -1)
                for rows, length, targets in zip(segments, lengths.tolist(), repeats.tolist(), strict=True)
            ]
        )
        pooled = torch.where(counts[:, None] < MAX_SUPPORTS, torch.maximum(pooled, padding_output), pooled)
        # The last bias and ReLU commute with the pool, so they are applied to far fewer rows.
        return pooled.float() + last_bias


class MlpNetwork(Network):
    def __init__(self, class_count: int, embedding_width: int) -> None:
        super().__init__(class_count, MAX_SUPPORTS * count_features(class_count), MLP_WIDTHS, embedding_width)

    def encode(self, pairs: Tensor, counts: Tensor, weights: Weights) -> Tensor:
        (first, bias), *rest = weights
        flat = pad_pairs(pairs.to(first.dtype), counts, max(int(counts.max()), 1)).flatten(1)
        hidden = F.linear(flat, first[:, : flat.shape[1]], bias)
        for weight, bias in rest:
            hidden = F.linear(hidden.relu(), weight, bias)
        return hidden


def _apply_pointwise(rows: Tensor, weight: Tensor | Int8Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Int8Weight):
        return weight.apply(rows, bias)
    if rows.is_cpu and rows.dtype == torch.float32:
        # On CPUs, fp32 convolutions go to oneDNN, which is up to twice as fast as the BLAS behind `linear`.
        image = rows[None, :, None].permute(0, 3, 1, 2)
        return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(len(rows), -1)
    return F.linear(rows, weight, bias)


def build_network(kind: str, class_count: int, embedding_width: int) -> Network:
    return (MlpNetwork if kind == "mlp" else PointwiseNetwork)(class_count, embedding_width)
