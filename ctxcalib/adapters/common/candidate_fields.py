"""The fields that one image's detections get from a probe's candidates. Shapes: D detections, R candidates."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ctxcalib.adapters.common.predictions import CANDIDATE_FIELD, Fields, Prediction
from ctxcalib.modeling.rescorers.context.candidates import Candidates, compute_candidate_features, find_source_rows
from ctxcalib.runtime.devices import copy_to_device, select_float64_device
from ctxcalib.runtime.replay import Outputs, PaddedFunction, mask_padding
from ctxcalib.structures.box_table import RESCORED_FIELDS

_PADDED_LENGTHS = (128, 384, 1024, 2048)
# A graph keeps its memory, which grows with the pairs of a detection and a candidate.
_MAX_PADDED_PAIR_COUNT = 384 * 1024


class CandidateFieldBuilder:
    """On a GPU it replays its operations. On a CPU the padding would cost more than a replay saves."""

    def __init__(self) -> None:
        self._functions: dict[tuple, PaddedFunction] = {}

    def __call__(self, prediction: Prediction, candidates: Candidates, with_features: bool) -> Fields:
        """Return `background` (D,), if the head has it, and, if `with_features`, the (D, F) candidate features."""
        device = select_float64_device(candidates.boxes.device)
        columns = [prediction.fields[name].to(device) for name in RESCORED_FIELDS]
        tables = {name: table.to(device) for name, table in candidates._asdict().items() if table is not None}
        row_counts = len(columns[0]), len(candidates.boxes)
        key = tuple(tables), with_features
        if key not in self._functions:
            self._functions[key] = PaddedFunction(partial(_compute_padded_fields, *key), _PADDED_LENGTHS)
        function = self._functions[key]
        size = prediction.image[1:3]
        if device.type != "cpu" and _is_replayable(function, *row_counts):
            outputs: Sequence[Tensor] = function([*size, *row_counts], [*columns, *tables.values()])
        else:
            size_tensor = copy_to_device(size, columns[1].float())
            outputs = _compute_fields(columns, size_tensor, Candidates(**tables), with_features)
        names = ["background"] * ("background" in tables) + [CANDIDATE_FIELD] * with_features
        return {name: output.to(candidates.boxes.device) for name, output in zip(names, outputs, strict=True)}


def _is_replayable(function: PaddedFunction, *row_counts: int) -> bool:
    if min(row_counts) == 0 or max(row_counts) > _PADDED_LENGTHS[-1]:
        return False
    return math.prod(map(function.get_length, row_counts)) <= _MAX_PADDED_PAIR_COUNT


def _compute_fields(columns: Sequence[Tensor], size: Tensor, candidates: Candidates, with_features: bool) -> Outputs:
    boxes, scores, labels = columns
    source_rows = find_source_rows(boxes, scores, labels, candidates)
    outputs = []
    if candidates.background is not None:
        outputs.append(candidates.background[source_rows].float())
    if with_features:
        outputs.append(compute_candidate_features(boxes, scores, labels, size, candidates, source_rows))
    return tuple(outputs)


def _compute_padded_fields(
    table_names: Sequence[str], with_features: bool, scalars: Tensor, *buffers: Tensor
) -> Outputs:
    size, detection_count, candidate_count = scalars.split([2, 1, 1])
    boxes, scores, labels, *tables = buffers
    # A candidate with NaN is no detection's source, and has no vote.
    masked = {
        name: mask_padding(table, candidate_count, math.nan) for name, table in zip(table_names, tables, strict=True)
    }
    columns = boxes, scores, mask_padding(labels, detection_count, 0)
    return _compute_fields(columns, size, Candidates(**masked), with_features)
