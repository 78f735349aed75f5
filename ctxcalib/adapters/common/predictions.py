"""One image's output under framework-independent field names, and its conversion to `Detections`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.calibrator import Calibrator
from ctxcalib.io.image_reader import ImageSource
from ctxcalib.modeling.detection_statistics import check_same_detector
from ctxcalib.structures import Categories, Detections, Image
from ctxcalib.structures.box_table import CAPTURED_FIELDS, DECISION_FIELDS, OUTPUT_FIELDS, RESCORED_FIELDS
from ctxcalib.structures.sources import compute_source_features

Fields = dict[str, Tensor]

# Users read `Detections.candidate_features` under this name in a framework's instances.
CANDIDATE_FIELD = "evidence"


def _get_instance_name(column_name: str) -> str:
    return CANDIDATE_FIELD if column_name == "candidate_features" else column_name


# The fields that ctxcalib adds to a framework's instances.
EXTRA_FIELDS = (
    *map(_get_instance_name, CAPTURED_FIELDS),
    *DECISION_FIELDS,
    "kept",
    *(f"raw_{name}" for name in RESCORED_FIELDS),
)


class Prediction(NamedTuple):
    """The D detections of one image.

    Attributes:
        fields: a (D, ...) tensor for each of `RESCORED_FIELDS`, and for the available ones of `EXTRA_FIELDS`.
        is_fitted: whether the model was fitted on this image.
        source_records: encoded masks and keypoints, as in `Detections`.
    """

    image: Image
    fields: Fields
    is_fitted: bool = False
    source_records: Sequence[bytes] = ()

    @property
    def is_rescored(self) -> bool:
        return "raw_scores" in self.fields

    def apply_threshold(self) -> "Prediction":
        """Return the rows that pass the options' threshold; all rows if they set none."""
        kept = self.fields.get("kept")
        return (
            self if kept is None else self._replace(fields={name: field[kept] for name, field in self.fields.items()})
        )

    def copy_to_cpu(self) -> "Prediction":
        # Copy, since pickling a view would serialize the storage of its whole batch.
        return self._replace(fields={name: field.detach().to("cpu", copy=True) for name, field in self.fields.items()})

    def get_raw(self) -> "Prediction":
        """Return the detector's original values, with the captured features."""
        fields = {name: self.fields[f"raw_{name}" if self.is_rescored else name] for name in RESCORED_FIELDS}
        captured_names = map(_get_instance_name, CAPTURED_FIELDS)
        return Prediction(
            self.image, fields | {name: self.fields[name] for name in captured_names if name in self.fields}
        )


def to_detections(predictions: Sequence[Prediction], categories: Categories) -> Detections:
    """Concatenate `predictions`, whose labels index `categories`, into one table."""
    parts = []
    for image, fields, _, source_records in predictions:
        part = Detections.from_image(
            *(fields[name] for name in RESCORED_FIELDS),
            width=image.width,
            height=image.height,
            image_id=image.id,
            file_name=image.file_name,
            categories=categories,
        )
        names = ((name, _get_instance_name(name)) for name in CAPTURED_FIELDS + DECISION_FIELDS)
        added = {name: fields[instance_name] for name, instance_name in names if instance_name in fields}
        if source_records:
            added["file_rows"] = torch.arange(len(part), device=part.device)
        parts.append(part.replace(source_records=source_records, **added))
    return Detections.concat(parts)


def describe_views(merged: Prediction, views: Sequence[Fields]) -> Tensor:
    """Return `Detections.source_features` for a framework's merge of `views`, which have `RESCORED_FIELDS`."""
    tables = [merged.fields, *views]
    class_count = (
        int(torch.cat([merged.fields["labels"].new_zeros(1), *(table["labels"] for table in tables)]).max()) + 1
    )
    categories = Categories.from_names(map(str, range(class_count)))
    rows, *sources = (to_detections([Prediction(merged.image, table)], categories) for table in tables)
    return compute_source_features(rows, sources)


def rescore(
    predictions: Sequence[Prediction],
    calibrator: Calibrator,
    categories: Categories,
    images: ImageSource = "",
    check_detector: bool = False,
) -> list[Prediction]:
    """Apply the calibrator, row for row, and keep the raw values beside the new ones.

    Args:
        predictions: one for each image. Those that were rescored before start from their raw values again.
        calibrator: the model.
        categories: what the labels index.
        images: for a model that reads image features; by default the images' files.
        check_detector: reject scores that are clearly from another detector, unless the model's options allow them.

    Returns:
        One prediction for each image, with the same rows.
    """
    raw = [prediction.get_raw() for prediction in predictions]

    # Not `forward`'s checks: the framework's image sizes are exact, even if a head does not clip its boxes.
    def check_input(detections: Detections) -> None:
        detections.check()
        if check_detector and not calibrator.options.allow_other_detector:
            check_same_detector(calibrator.header.top_scores, detections)
        calibrator.log_drift(detections)

    result, folds = calibrator.run(to_detections(raw, categories), images, check_input)
    columns = {name: column for name, column in result.get_columns().items() if name in (*OUTPUT_FIELDS, "background")}
    if (kept := calibrator.kept(result)) is not None:
        columns["kept"] = kept
    row_counts = [len(prediction.fields["scores"]) for prediction in raw]
    columns_by_image = {name: column.split(row_counts) for name, column in columns.items()}
    rescored = []
    for index, (raw_prediction, fold) in enumerate(zip(raw, folds, strict=True)):
        fields = {name: column[index] for name, column in columns_by_image.items()}
        # Explanations rerun the model, and need the same features.
        names = raw_prediction.fields.keys() & {CANDIDATE_FIELD, "source_features"}
        fields |= {name: raw_prediction.fields[name] for name in names}
        fields |= {f"raw_{name}": raw_prediction.fields[name] for name in RESCORED_FIELDS}
        rescored.append(Prediction(raw_prediction.image, fields, fold >= 0))
    return rescored
