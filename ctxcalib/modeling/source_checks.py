"""Whether the sources given to a model are those of its fit, in the same order."""

from collections.abc import Sequence
from itertools import combinations

import torch

from ctxcalib.errors import InputError, format_examples
from ctxcalib.modeling.metadata import SourceInfo
from ctxcalib.structures import Detections

_SCORE_EDGES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99)
# Of a log ratio of two counts, beyond sampling noise: other scenes shift it.
_SCENE_VARIANCE = 0.02
_MIN_SWAP_EVIDENCE = 30
# A source is missing if it is empty although another one is confident in this many images.
_MIN_CONFIDENT_IMAGE_COUNT = 20
_CONFIDENT_SCORE = 0.5


def count_scores(detections: Detections) -> list[int]:
    """Return the histogram of the scores, by which a source is recognised."""
    bins = torch.bucketize(detections.scores.cpu().float(), torch.tensor(_SCORE_EDGES))
    return bins.bincount(minlength=len(_SCORE_EDGES) + 1).tolist()


def require_distinct(sources: Sequence[Detections]) -> None:
    for (first, a), (second, b) in combinations(enumerate(sources, 1), 2):
        if len(a) == len(b) > 0 and torch.equal(a.boxes, b.boxes) and torch.equal(a.scores, b.scores):
            raise InputError(f"sources {first} and {second} are identical; give each detector's results once")


def require_source_count(fitted: Sequence[SourceInfo], count: int) -> None:
    if count != max(len(fitted), 1):
        expected = f"{len(fitted)} sources ({format_examples(source.name for source in fitted)})"
        raise InputError(
            f"the model was fitted on {expected if fitted else 'one source of detections'}, and got {count}; "
            "give the same detectors' results, in the same order"
        )


def check_source_order(fitted: Sequence[SourceInfo], sources: Sequence[Detections], names: Sequence[str]) -> None:
    """Raise `InputError` if `sources` or their file `names` suggest that one is missing, or that two are swapped."""
    fitted_names = [source.name for source in fitted]
    order = f"give them in the fit's order ({format_examples(fitted_names)}), or set allow_other_detector"
    if sorted(names) == sorted(fitted_names) and list(names) != fitted_names:
        raise InputError(f"the sources have the fit's file names in another order; {order}")
    expected = torch.tensor([source.score_counts for source in fitted]) + 1.0
    actual = torch.tensor([count_scores(source) for source in sources]) + 1.0
    image_count = max(len(source.image_index[source.scores > _CONFIDENT_SCORE].unique()) for source in sources)
    for number, source in enumerate(sources, 1):
        if not len(source) and image_count >= _MIN_CONFIDENT_IMAGE_COUNT:
            raise InputError(f"source {number} has no detections, unlike the others; {order}")
    # Ratios between two sources hardly depend on the scenes.
    for first, second in combinations(range(len(sources)), 2):
        counts = torch.stack([expected[first], expected[second], actual[first], actual[second]])
        variances = counts.reciprocal().sum(0) + _SCENE_VARIANCE
        log_ratios = (counts[::2] / counts[1::2]).log()
        # Twice the log-likelihood ratio of the reciprocal of the fit's ratios against those ratios.
        if (-4 * log_ratios.prod(0) / variances).sum() > _MIN_SWAP_EVIDENCE:
            raise InputError(f"by their scores, sources {first + 1} and {second + 1} are swapped; {order}")
