"""Reducing the backbone's channels, so that feature maps are small enough to cache. Shapes: C and P channels."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class FeatureProjection(nn.Module):
    """PCA of the standardized features, half whitened."""

    mean: Tensor
    weight: Tensor

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(input_channels))
        self.register_buffer("weight", torch.zeros(input_channels, output_channels))

    def fit(self, batches: Iterable[Tensor]) -> None:
        """Estimate the projection from `batches` of (..., C) features, so that its outputs' mean variance is 1."""
        row_count = 0
        first_moment = torch.zeros(len(self.mean), dtype=torch.float64)
        second_moment = torch.outer(first_moment, first_moment)
        for batch in batches:
            rows = batch.flatten(0, -2)
            row_count += len(rows)
            first_moment += rows.sum(0).cpu()
            second_moment += (rows.T @ rows).cpu()
        mean = first_moment / row_count
        covariance = second_moment / row_count - torch.outer(mean, mean)
        std = (covariance.diag().clamp(min=0) + 1e-4).sqrt()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance / torch.outer(std, std))
        component_count = min(self.weight.shape)
        variances = eigenvalues.flip(0)[:component_count].clamp(min=1e-3)
        scales = variances**-0.25 / variances.sqrt().mean().sqrt()
        self.mean.copy_(mean)
        self.weight[:, :component_count] = eigenvectors.flip(1)[:, :component_count] * scales / std[:, None]

    def forward(self, features: Tensor, copied_count: int) -> Tensor:
        """Map (..., C) float32 to (..., P + `copied_count`) float16. The last channels are the input's last."""
        copied = features[..., features.shape[-1] - copied_count :]
        return torch.cat([(features - self.mean) @ self.weight, copied], -1).half()
