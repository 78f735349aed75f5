"""From a caller's detections to a pipeline's output, for one image or many. Shapes: D detections, I images."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from ctxcalib.grouping.fold_index import lookup_folds, lookup_folds_by_name
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.chunking import apply_in_chunks
from ctxcalib.modeling.class_mapping import ClassMapping, list_model_labels
from ctxcalib.modeling.image_features import Embedder
from ctxcalib.modeling.input_checks import list_input_warnings
from ctxcalib.modeling.metadata import ModelMetadata
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.modeling.rescorers import Batch
from ctxcalib.modeling.single_image import SingleImageModel
from ctxcalib.modeling.single_image_runner import SingleImageRunner
from ctxcalib.runtime.devices import start_host_copy
from ctxcalib.settings import ApplySettings
from ctxcalib.structures import Categories, Detections
from ctxcalib.structures.box_table import MATRIX_FIELDS

InputCheck = Callable[[Detections], None]

_MAX_RUNNER_COUNT = 16


class ImageFolds(NamedTuple):
    """The values of `Batch.folds` and `Batch.is_holdout`."""

    folds: list[int]
    is_holdout: list[bool]


def find_image_folds(detections: Detections, metadata: ModelMetadata) -> ImageFolds:
    return _merge_folds(lambda fold_index: lookup_folds(detections, fold_index), metadata)


def _merge_folds(lookup: Callable[[dict[str, int]], list[int]], metadata: ModelMetadata) -> ImageFolds:
    folds = lookup(metadata.fitted_images)
    holdout_folds = lookup(metadata.holdout_images) if metadata.holdout_images else [-1] * len(folds)
    return ImageFolds(
        [fold if holdout_fold < 0 else holdout_fold for fold, holdout_fold in zip(folds, holdout_folds, strict=True)],
        [fold >= 0 for fold in holdout_folds],
    )


class RunnerCache:
    """Keeps a `SingleImageRunner` for each kind of input. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self.get = lru_cache(_MAX_RUNNER_COUNT)(_build_runner)

    def __reduce__(self) -> tuple:
        return RunnerCache, ()


def _build_runner(
    pipeline: Pipeline,
    options: ApplySettings,
    categories: Categories,
    model_labels: tuple[int, ...],
    fields: tuple[str, ...],
) -> SingleImageRunner:
    with torch.inference_mode(False):
        model = SingleImageModel(pipeline, options, categories, model_labels, fields, -1 in model_labels)
    return SingleImageRunner(model)


class Inference(NamedTuple):
    """One call of a model. Both methods return the D output rows and each image's fold.

    Attributes:
        check: raises for invalid input.
        warn: receives a message for each difference from the fit's input.
    """

    pipeline: Pipeline
    metadata: ModelMetadata
    options: ApplySettings
    check: InputCheck
    warn: Callable[[str], None]

    def run_single_image(self, detections: Detections, runners: RunnerCache) -> tuple[Detections, list[int]]:
        """Start the model, and inspect a copy of the input on the host while the device computes."""
        metadata = self.metadata
        wait_for_copies = start_host_copy(detections.get_non_matrix_columns(), detections.device)
        fields = ["boxes", "scores", "labels", *self.pipeline.get_feature_widths()]
        fields += ["background"] * (metadata.uses_background and detections.background is not None)
        runner = runners.get(
            self.pipeline,
            self.options,
            metadata.categories,
            list_model_labels(detections.categories, metadata),
            tuple(fields),
        )
        expected_folds, _ = _merge_folds(lambda index: lookup_folds_by_name(detections.images, index), metadata)
        outputs = runner(detections, expected_folds[0])
        _, (folds, _) = self._inspect(detections.replace(**dict.fromkeys(MATRIX_FIELDS), **wait_for_copies()))
        if folds != expected_folds:
            outputs = runner(detections, folds[0])
        return detections.replace(labels=detections.labels.clone(), **outputs), folds

    def run_in_chunks(
        self, detections: Detections, embedder: Embedder | None, open_images: Callable[[Detections], ImageReader]
    ) -> tuple[Detections, list[int]]:
        """`open_images` gives the reader of the rows that `embedder` needs."""
        mapping, image_folds = self._inspect(detections)
        inputs = mapping.model_detections
        background = inputs.background if self.metadata.uses_background else None
        inputs = inputs.replace(background=background, file_rows=None, source_records=())
        folds, is_holdout = inputs.labels.new_tensor(image_folds).reshape(2, -1)
        reader = open_images(inputs) if embedder else None

        def run_chunk(chunk: Detections, images: slice) -> Detections:
            embeddings = None
            if embedder is not None and reader is not None:
                embeddings = embedder(chunk, reader.select(range(len(reader))[images]), folds[images])
            return self.pipeline(Batch(chunk, folds[images], is_holdout[images].bool(), embeddings), self.options)

        with torch.inference_mode():
            result = apply_in_chunks(run_chunk, inputs)
        return mapping.restore(result, self.pipeline.probability), image_folds.folds

    def _inspect(self, detections: Detections) -> tuple[ClassMapping, ImageFolds]:
        self.check(detections)
        mapping = ClassMapping(detections, self.metadata)
        for message in list_input_warnings(mapping.model_detections, self.metadata, mapping.has_unknown_classes):
            self.warn(message)
        return mapping, find_image_folds(mapping.model_detections, self.metadata)
