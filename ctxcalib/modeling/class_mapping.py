"""Between the classes of a caller's detections and those of a model. Shapes: D detections."""

import torch
from torch import Tensor

from ctxcalib.modeling.cooccurrence.booster import ACCEPT_THRESHOLD
from ctxcalib.modeling.metadata import ModelMetadata
from ctxcalib.modeling.probability import ProbabilityModel
from ctxcalib.structures import Categories, Detections
from ctxcalib.structures.box_table import OUTPUT_FIELDS


class ClassMapping:
    """Classes are matched by name. Rows of a class that the model was not fitted on pass through unchanged.

    Attributes:
        model_detections: the rows that the model rescores, with labels that index its categories.
        has_unknown_classes: whether some rows have a class that the model does not list.
    """

    def __init__(self, detections: Detections, metadata: ModelMetadata) -> None:
        self._detections = detections
        self._is_rescored: Tensor | None = None
        self.has_unknown_classes = False
        categories = metadata.categories
        # Only a list that holds all of the model's classes is clearly the same detector's.
        if len(detections.categories) > len(categories) and -1 not in categories.map_labels_to(detections.categories):
            self._is_rescored = detections.map_labels_to(categories) >= 0
            self.has_unknown_classes = not self._is_rescored.all()
            detections = detections[self._is_rescored]
        detections = detections.with_categories(categories, "the model")
        if metadata.unannotated_labels:
            is_annotated = ~torch.isin(detections.labels, detections.labels.new_tensor(metadata.unannotated_labels))
            detections = detections[is_annotated]
            is_known = self._is_rescored
            self._is_rescored = is_annotated if is_known is None else is_known.masked_scatter(is_known, is_annotated)
        self.model_detections = detections

    def restore(self, result: Detections, probability_model: ProbabilityModel) -> Detections:
        """Return the caller's D detections with the output fields of `result`, which is row for row the model's."""
        detections = self._detections
        rows = self._is_rescored
        # Copies, so that callers may change them in place.
        columns = {name: column.clone() for name, column in result.get_columns().items() if name in OUTPUT_FIELDS}
        if result.categories != detections.categories:
            labels = result.map_labels_to(detections.categories)
            is_unchanged = (labels < 0) | (result.labels == self.model_detections.labels)
            columns["labels"] = torch.where(
                is_unchanged, detections.labels[slice(None) if rows is None else rows], labels
            )
        if rows is not None:
            defaults = compute_passed_outputs(detections, probability_model)
            columns = {
                name: defaults[name].to(column.dtype).index_put((rows,), column) for name, column in columns.items()
            }
        return detections.replace(**columns)


def list_model_labels(categories: Categories, metadata: ModelMetadata) -> tuple[int, ...]:
    """Return the model's label for each of `categories`, or -1 if the model does not rescore that class."""
    labels = categories.map_labels_to(metadata.categories)
    unannotated = set(metadata.unannotated_labels)
    return tuple(-1 if label in unannotated else label for label in labels) if unannotated else labels


def compute_passed_outputs(raw: Detections, probability_model: ProbabilityModel) -> dict[str, Tensor]:
    """Return the output fields of rows that pass through, which follow from the detector's score alone."""
    return raw.get_columns() | {
        "probability": probability_model.calibrate_scores(raw.scores),
        "accepted": raw.scores > ACCEPT_THRESHOLD,
        "support": torch.ones_like(raw.scores),
    }
