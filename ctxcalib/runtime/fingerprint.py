"""Fingerprints of a detector's weights."""

import hashlib

import torch
from torch import Tensor, nn

_SAMPLED_LAYER_COUNT = 8


def compute_tensor_digest(tensor: Tensor) -> bytes:
    """Return the SHA-256 digest of the bytes of `tensor`."""
    raw_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return hashlib.sha256(raw_bytes.numpy().data).digest()


def _get_kernels(detector: nn.Module) -> list[Tensor]:
    return [weight for weight in detector.parameters() if weight.ndim > 1]


def compute_fingerprint(detector: nn.Module) -> str:
    """Hash the weights, independently of their names and order, the framework, and fp16 or fp32 storage.

    Args:
        detector: the model. Only its kernels and matrices are hashed, since the frameworks disagree on whether
            frozen normalization layers have parameters.

    Returns:
        16 hexadecimal digits.
    """
    digests = sorted(compute_tensor_digest(weight.half()) for weight in _get_kernels(detector))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


class WeightChangeDetector:
    """Detects, cheaply enough for every batch, that a checkpoint or EMA weights were loaded."""

    def __init__(self) -> None:
        self._sampled_kernels: list[Tensor] = []
        self._last_sample: Tensor | None = None

    def reset(self) -> None:
        self._last_sample = None

    def has_changed(self, detector: nn.Module) -> bool:
        """Return whether a sample of the weights differs from the last call's. The first call returns True."""
        if self._last_sample is None:
            kernels = _get_kernels(detector)
            self._sampled_kernels = kernels[:: -max(len(kernels) // _SAMPLED_LAYER_COUNT, 1)]
        samples = [weight.detach()[0].flatten()[:4].float() for weight in self._sampled_kernels]
        previous = self._last_sample
        self._last_sample = torch.cat(samples) if samples else torch.zeros(0)
        return (
            previous is None
            or previous.device != self._last_sample.device
            or not torch.equal(previous, self._last_sample)
        )
