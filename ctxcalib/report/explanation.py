"""Why a detection's score and box changed: each other detection is removed in turn, and the model is run again."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.modeling.cooccurrence import ClassPresence
from ctxcalib.modeling.input_checks import check_model_input
from ctxcalib.structures import Detections, box_ops

_SUPPORTED_CLASS_COUNT = 5
_MIN_SCORE_CHANGE = 1e-5
_MIN_BOX_SHIFT = 1e-2


class Influence(NamedTuple):
    """The presence of the detection in `row`, of the class `name`, adds `change` to the score, or moves the box."""

    row: int
    name: str
    change: float


class Explanation(NamedTuple):
    """Attributes:
    influences: by falling magnitude. They need not sum to the change, since duplicates substitute for each other.
    supported: the classes that the scene suggests most, each from 0 to 1 and predicted from the other classes.
    raw_box, box: (x1, y1, x2, y2) before and after.
    box_influences: like `influences`, with the largest shift of a box edge, in pixels, as `change`.
    isolated_score, isolated_box: the model's output for this detection without the image's other detections.
    """

    name: str
    raw_score: float
    score: float
    influences: list[Influence]
    supported: dict[str, float]
    raw_box: Sequence[float] = ()
    box: Sequence[float] = ()
    box_influences: Sequence[Influence] = ()
    isolated_score: float | None = None
    isolated_box: Sequence[float] = ()

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.raw_score:.2f} became {self.score:.2f}"]
        lines += [f"  {change:+.3f} from {name} in row {row}" for row, name, change in self.influences[:5]]
        if self.isolated_score is not None:
            lines.append(f"  {self.isolated_score - self.raw_score:+.3f} from the detection itself")
        lines += [f"  box moved {shift:.1f} px by {name} in row {row}" for row, name, shift in self.box_influences[:3]]
        supported = ", ".join(f"{name} {support:.2f}" for name, support in self.supported.items())
        return "\n".join(lines + [f"  the scene supports {supported}"] * bool(supported))


def explain(
    calibrator: Calibrator, detections: Detections, row: int, images: ImageSource | None = None, most: int = 200
) -> Explanation:
    """Explain the new score and box of one detection.

    Args:
        calibrator: the model.
        detections: the raw detections.
        row: the detection to explain.
        images: as for `Calibrator.forward`.
        most: the maximum number of other detections to remove; the highest-scoring and nearest are chosen.

    Returns:
        The influence of each of those detections.
    """
    if not 0 <= row < len(detections):
        raise InputError(f"row={row} is out of range for {len(detections)} detections")
    return explain_image(calibrator, detections, row, images, most)[row]


def explain_image(
    calibrator: Calibrator, detections: Detections, row: int, images: ImageSource | None, max_neighbors: int
) -> dict[int, Explanation]:
    """As `explain`, for every row of the image that holds `row`, at no extra cost.

    Only `row` gets `isolated_score` and `isolated_box`.
    """
    index = int(detections.image_index[row])
    rows = (detections.image_index == index).nonzero()[:, 0]
    image = detections[rows].replace(image_index=torch.zeros_like(rows), images=[detections.images[index]])
    check_model_input(image, calibrator.header, calibrator.options)
    proximity = 0.1 + box_ops.compute_iou(image.boxes, detections.boxes[row])
    removed = (image.scores * proximity).topk(min(max_neighbors + 1, len(image))).indices

    # Copy 0 is complete, each later one lacks one detection, and the last has only `row`.
    is_present = (
        torch.arange(len(image), device=image.device) != torch.cat([removed.new_tensor([-1]), removed])[:, None]
    )
    is_present = torch.cat([is_present, (rows == row)[None]])
    copy_index, copied_rows = is_present.nonzero().unbind(1)
    copies = image[copied_rows].replace(image_index=copy_index, images=[*image.images] * len(is_present))
    reader = None if images is None else ImageReader(detections.images, images).select([index] * len(is_present))
    output = calibrator.run(copies, reader)[0]
    scores = output.scores.new_zeros(is_present.shape).index_put((copy_index, copied_rows), output.scores)
    boxes = output.boxes.new_zeros(*is_present.shape, 4).index_put((copy_index, copied_rows), output.boxes)
    score_changes = ((scores[:1] - scores[1:-1]) * is_present[1:-1]).T.tolist()
    box_shifts = ((boxes[:1] - boxes[1:-1]).abs().amax(2) * is_present[1:-1]).T.tolist()

    names = [image.categories.names[label] for label in image.labels.tolist()]
    supported = _find_supported_classes(calibrator, image)
    row_numbers = rows.tolist()

    def list_influences(changes: list[float], min_change: float) -> list[Influence]:
        influences = [
            Influence(row_numbers[other], names[other], change)
            for other, change in zip(removed.tolist(), changes, strict=True)
            if abs(change) > min_change
        ]
        return sorted(influences, key=lambda influence: -abs(influence.change))

    explanations = {
        row_number: Explanation(
            names[target],
            float(image.scores[target]),
            float(scores[0, target]),
            list_influences(score_changes[target], _MIN_SCORE_CHANGE),
            supported,
            raw_box=image.boxes[target].tolist(),
            box=boxes[0, target].tolist(),
            box_influences=list_influences(box_shifts[target], _MIN_BOX_SHIFT),
        )
        for target, row_number in enumerate(row_numbers)
    }
    explanations[row] = explanations[row]._replace(
        isolated_score=float(output.scores[-1]), isolated_box=output.boxes[-1].tolist()
    )
    return explanations


def _find_supported_classes(calibrator: Calibrator, image: Detections) -> dict[str, float]:
    model = calibrator.pipeline.get_cooccurrence_model()
    if model is None:
        return {}
    image = image.filter_by_categories(calibrator.categories)
    presence, _ = ClassPresence.from_boxes(image, image.scores)
    support = model.compute_logits(presence, calibrator.lookup_folds(image))[0].sigmoid()
    values, labels = support.topk(min(_SUPPORTED_CLASS_COUNT, len(support)))
    return {image.categories.names[label]: value for label, value in zip(labels.tolist(), values.tolist(), strict=True)}
