"""The module that is exported: a model for one new image with any number D of detections."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError, format_examples
from ctxcalib.grouping.folds import UNSEEN
from ctxcalib.modeling.class_mapping import list_model_labels
from ctxcalib.modeling.embedder_loader import load_backbone
from ctxcalib.modeling.image_features import RoiHeadEmbedder
from ctxcalib.modeling.image_features.roi_head.single_image import SingleImageEmbedder
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.modeling.rescorers.context.tiles import MAX_NEIGHBORS
from ctxcalib.modeling.single_image import SingleImageModel
from ctxcalib.structures import Categories


class ExportedModel(nn.Module):
    """The rows of a class that the model does not rescore, or of a label outside `classes`, pass through.

    Attributes:
        input_names, output_names: those of `forward`'s arguments and results.
    """

    def __init__(self, calibrator: Calibrator, pipeline: Pipeline, classes: Categories) -> None:
        super().__init__()
        header = calibrator.header
        model_labels = list_model_labels(classes, header)
        if max(model_labels, default=-1) < 0:
            raise InputError(
                f"none of the classes {format_examples(classes.names)} is one of the model's "
                f"({format_examples(header.categories.names)}); list the detector's class names, one on each line"
            )
        self.embedder = None
        if isinstance(calibrator.embedder, RoiHeadEmbedder):
            backbone = load_backbone(calibrator.embedder.info, calibrator.options, "fp32")
            self.embedder = SingleImageEmbedder(calibrator.embedder, backbone)
        fields = ["boxes", "scores", "labels", *["background"] * header.uses_background]
        has_embedder = self.embedder is not None
        self.model = SingleImageModel(
            copy.deepcopy(pipeline).cpu(),
            calibrator.options,
            header.categories,
            model_labels,
            fields + ["embeddings"] * has_embedder,
            passes_padding=True,
        )
        thresholds = calibrator.list_label_thresholds(pipeline, classes)
        self.thresholds = torch.tensor(thresholds) if thresholds else None
        self.input_names = ["size", *fields, *["image"] * has_embedder]
        self.output_names = [f"new_{name}" if name in fields else name for name in self.model.output_fields]
        self.output_names += ["kept"] * bool(thresholds)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """`inputs` are as in `input_names`."""
        columns = dict(zip(self.input_names, inputs, strict=True))
        size = columns.pop("size")
        labels = columns["labels"]
        row_count = labels.shape[0]
        if self.embedder is not None:
            # One more row, since the head's reshapes need one.
            boxes, head_labels = (_pad_rows(columns[name], row_count + 1, 0) for name in ("boxes", "labels"))
            head_labels = self.model.map_labels(head_labels).clamp(min=0)
            columns["embeddings"] = self.embedder(columns.pop("image"), size, boxes, head_labels)[:row_count]
        # Tiles serve any number of rows above `MAX_NEIGHBORS`, so the graph needs no branch.
        length = torch.sym_max(row_count, MAX_NEIGHBORS + 1)
        padded = [_pad_rows(column, length, -1 if name == "labels" else 0) for name, column in columns.items()]
        rows = torch.arange(row_count)
        outputs = [output[rows] for output in self.model(size, torch.tensor([UNSEEN]), *padded)]
        if self.thresholds is not None:
            probability = outputs[self.output_names.index("probability")]
            outputs.append(probability >= self.thresholds[labels.clamp(-1, len(self.thresholds) - 1)])
        return tuple(outputs)


def _pad_rows(column: Tensor, length: Any, value: int) -> Tensor:
    rows = torch.arange(length).clamp(max=column.shape[0])
    return torch.cat([column, column.new_full((1, *column.shape[1:]), value)])[rows]
