"""Any timm model as a frozen extractor of feature maps."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctxcalib.errors import InputError
from ctxcalib.runtime.fingerprint import compute_fingerprint
from ctxcalib.runtime.numerics import select_dtype
from ctxcalib.settings import Precision

_STAGE_COUNT = 4


class Backbone:
    """`name` is a timm model's name, or a directory that holds its config.json and model.safetensors."""

    def __init__(self, name: str, precision: Precision = "auto") -> None:
        try:
            import timm
        except ImportError as error:
            raise InputError("using images needs timm; install ctxcalib with its `images` extra") from error
        source = f"local-dir:{name}" if Path(name).is_dir() else name
        try:
            model: Any = timm.create_model(source, pretrained=True, num_classes=0)
            if hasattr(model, "dynamic_img_size"):
                model = timm.create_model(source, pretrained=True, num_classes=0, dynamic_img_size=True)
        except Exception as error:
            raise InputError(
                f"cannot load the backbone {name}: {error}; give a timm model's name or directory"
            ) from error
        self.name = name
        self.fingerprint = compute_fingerprint(model)
        self._model = model.eval().requires_grad_(False)
        self._precision = precision
        self._device: torch.device | None = None
        config = model.pretrained_cfg
        self._mean, self._std = (255 * torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
        has_dynamic_size = hasattr(model, "dynamic_img_size")
        self._fixed_size = (
            tuple(config["input_size"][1:]) if config.get("fixed_input_size") and not has_dynamic_size else None
        )
        self._stride = model.patch_embed.patch_size[0] if has_dynamic_size else 32

    def compute_input_size(self, pixels: Tensor, side: int) -> tuple[int, ...]:
        """Return the (height, width) of about `side` squared pixels that has the aspect ratio of (3, H, W) `pixels`."""
        scale = side / math.sqrt(pixels.shape[1] * pixels.shape[2]) / self._stride
        return self._fixed_size or tuple(max(round(length * scale), 1) * self._stride for length in pixels.shape[1:])

    def compute_square_size(self, side: int) -> tuple[int, ...]:
        """Return the (height, width) nearest to `side` x `side` that the model accepts."""
        return self._fixed_size or (max(round(side / self._stride), 1) * self._stride,) * 2

    @torch.no_grad()
    def extract_stages(self, images: Tensor) -> Tensor:
        """Concatenate the layer-normalized outputs of up to four evenly spaced stages.

        Args:
            images: (B, 3, H, W) RGB from 0 to 255.

        Returns:
            (B, h, w, C) float32, at the resolution of the last stage but one.
        """
        if not hasattr(self._model, "forward_intermediates"):
            raise InputError(f"backbone={self.name!r} does not expose its intermediate stages; choose another model")
        inputs = self._prepare_inputs(images)
        stages = self._model.forward_intermediates(inputs, intermediates_only=True)
        indices = sorted({math.ceil(len(stages) * (number + 1) / _STAGE_COUNT) - 1 for number in range(_STAGE_COUNT)})
        size = stages[-2:][0].shape[2:]
        outputs = []
        for stage in (stages[index].float() for index in indices):
            if stage.shape[2:] != size:
                stage = F.interpolate(stage, size, mode="bilinear", antialias=True)
            outputs.append(F.layer_norm(stage.permute(0, 2, 3, 1), stage.shape[1:2]))
        return torch.cat(outputs, 3)

    @torch.no_grad()
    def count_last_stage_channels(self, images: Tensor) -> int:
        """Return how many of the last channels of `extract_stages(images)` are the last stage's."""
        return self._model.forward_intermediates(self._prepare_inputs(images), intermediates_only=True)[-1].shape[1]

    def get_model(self, device: torch.device) -> nn.Module:
        """Return the timm model, after moving it to `device`."""
        if self._device != device:
            self._device = device
            self._model.to(device, select_dtype(self._precision, device))
            self._mean, self._std = self._mean.to(device), self._std.to(device)
            if device.type == "cpu" and torch.__version__ < "2.3":
                # These releases' fused attention is several times slower on a CPU than the unfused one.
                for module in self._model.modules():
                    if hasattr(module, "fused_attn"):
                        module.fused_attn = False
        return self._model

    def _prepare_inputs(self, images: Tensor) -> Tensor:
        """Normalize `images`, and move the model to their device."""
        dtype = next(self.get_model(images.device).parameters()).dtype
        return ((images - self._mean) / self._std).to(dtype).contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) RGB images from 0 to 255 to the last stage's (B, C, h, w) feature maps."""
        inputs = self._prepare_inputs(images)
        output = self._model.forward_features(inputs).float()
        if output.ndim == 3:
            grid = [length // self._stride for length in images.shape[2:]]
            if self._fixed_size:
                grid = [math.isqrt(output.shape[1])] * 2
            return output[:, -math.prod(grid) :].unflatten(1, grid).permute(0, 3, 1, 2)
        return output.permute(0, 3, 1, 2) if "NHWC" in str(getattr(self._model, "output_fmt", "")) else output


def resize_image(pixels: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (3, H, W) `pixels` to (1, 3, *size)."""
    return F.interpolate(pixels[None].float(), size, mode="bilinear", antialias=True)
