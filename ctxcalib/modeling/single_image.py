"""A pipeline for one image, as a function of plain tensors. Shapes: D rows.

No shape and no branch depends on a tensor's values, so a replay, `torch.compile` and `torch.export` each take it as it
is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ctxcalib.modeling.class_mapping import compute_passed_outputs
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.modeling.rescorers import Batch
from ctxcalib.settings import ApplySettings
from ctxcalib.structures import Categories, Detections, Image
from ctxcalib.structures.box_table import PADDING_IMAGE

_IMAGES = (Image(0, 1, 1), PADDING_IMAGE)


class SingleImageModel(nn.Module):
    """A row whose label the model does not rescore, or is out of range, is padding: it affects no other row.

    Attributes:
        input_fields, output_fields: the names of the columns that `forward` takes and returns.
    """

    model_labels: Tensor

    def __init__(
        self,
        pipeline: Pipeline,
        options: ApplySettings,
        categories: Categories,
        model_labels: Sequence[int],
        input_fields: Sequence[str],
        passes_padding: bool,
    ) -> None:
        """Args:
        pipeline: one that supports padding.
        options: how it is applied.
        categories: the model's classes.
        model_labels: for each input label, its index in `categories`, or -1.
        input_fields: `boxes`, `scores`, `labels`, and optionally `CAPTURED_FIELDS` and `embeddings`.
        passes_padding: whether padding rows get the outputs of `compute_passed_outputs`, instead of arbitrary ones.
        """
        super().__init__()
        self.pipeline = pipeline
        self.input_fields = tuple(input_fields)
        self.output_fields = pipeline.output_fields
        self._options = options
        self._categories = categories
        self._passes_padding = passes_padding
        self.register_buffer("model_labels", torch.tensor([-1, *model_labels, -1], device=pipeline.device))

    def forward(self, size: Tensor, fold: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
        """Map the image's (2,) width and height, its (1,) fold and the (D, ...) `columns` to the outputs."""
        inputs: dict[str, Any] = dict(zip(self.input_fields, columns, strict=True))
        embeddings = inputs.pop("embeddings", None)
        labels = self.map_labels(inputs["labels"])
        is_padding = labels < 0
        raw = Detections(image_index=is_padding.long(), images=_IMAGES, categories=self._categories, **inputs)
        vars(raw)["image_sizes"] = size.expand(2, 2)
        padded = raw.replace(
            boxes=torch.where(is_padding[:, None], 0, raw.boxes),
            scores=torch.where(is_padding, 0, raw.scores),
            labels=labels.clamp(min=0),
        )
        folds = fold.expand(2)
        batch = Batch(padded, folds, torch.zeros_like(folds, dtype=torch.bool), embeddings)
        outputs = self.pipeline(batch, self._options).get_columns()
        if self._passes_padding:
            passed = compute_passed_outputs(raw, self.pipeline.probability)
            for name in self.output_fields:
                mask = is_padding[:, None] if name == "boxes" else is_padding
                # onnxruntime cannot select between booleans.
                dtype = torch.promote_types(outputs[name].dtype, torch.uint8)
                outputs[name] = torch.where(mask, passed[name].to(dtype), outputs[name].to(dtype)).to(
                    outputs[name].dtype
                )
        return tuple(outputs[name] for name in self.output_fields)

    def map_labels(self, labels: Tensor) -> Tensor:
        """Return (D,) the model's label for each of the input `labels`, or -1."""
        return self.model_labels.index_select(0, labels.clamp(-1, len(self.model_labels) - 2) + 1)
