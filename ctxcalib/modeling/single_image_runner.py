"""Running a `SingleImageModel` with little overhead: one image is too small to hide that of each operation."""

from functools import partial

from torch import Tensor

from ctxcalib.modeling.rescorers.context.tiles import MAX_NEIGHBORS
from ctxcalib.modeling.single_image import SingleImageModel
from ctxcalib.runtime.replay import Outputs, PaddedFunction, mask_padding
from ctxcalib.structures import Detections

# Beyond this, arithmetic dominates the time.
_MAX_ROW_COUNT = 8 * MAX_NEIGHBORS
# Only a CPU's time depends on the padding, so it has more lengths.
_ACCELERATOR_LENGTHS = range(MAX_NEIGHBORS, _MAX_ROW_COUNT + 1, MAX_NEIGHBORS)
_CPU_LENGTHS = sorted({20, 40, 60, 80, 100, 200, 300, *_ACCELERATOR_LENGTHS})


def is_single_image(detections: Detections) -> bool:
    """Return whether `detections` are an input for `SingleImageRunner`."""
    return len(detections.images) == 1 and detections.images[0].width > 0 and 0 < len(detections) <= _MAX_ROW_COUNT


class SingleImageRunner:
    def __init__(self, model: SingleImageModel) -> None:
        self._model = model
        lengths = _CPU_LENGTHS if model.model_labels.is_cpu else _ACCELERATOR_LENGTHS
        self._function = PaddedFunction(partial(_run_padded, model), lengths)

    def __call__(self, detections: Detections, fold: int) -> dict[str, Tensor]:
        """Return new tensors for the model's output fields. On a GPU, this does not wait for the device."""
        image = detections.images[0]
        columns = [getattr(detections, name) for name in self._model.input_fields]
        outputs = self._function([image.width, image.height, fold, len(detections)], columns)
        return dict(zip(self._model.output_fields, outputs, strict=True))


def _run_padded(
    model: SingleImageModel, scalars: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor, *other_columns: Tensor
) -> Outputs:
    size, fold, row_count = scalars.split([2, 1, 1])
    return model(size, fold.long(), boxes, scores, mask_padding(labels, row_count, -1), *other_columns)
