"""Recognising the images that a model was fitted on. Ids repeat across data sets, so content and names decide."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from ctxcalib.runtime.devices import to_numpy
from ctxcalib.structures.box_table import Detections, Image

# A framework has /data/video3/0001.jpg where the annotations have video3/0001.jpg.
_MAX_PATH_COMPONENTS = 4
# How many top detections of an image must match in one fold, and how many are stored at most.
_MATCHED_ROWS = 2
_MAX_STORED_ROWS = 4
_SCORE_STEP = 0.01
# In cells: enough for boxes rounded to one decimal and scores rounded to three.
_ROUNDING_MARGIN = 0.051


def _hash_name_suffixes(image: Image) -> Iterator[str]:
    """Yield a short hash of the image size with each suffix of its path, the longest first."""
    parts = (image.file_name or f"#{image.id}").replace("\\", "/").split("/")[-_MAX_PATH_COMPONENTS:]
    for start in range(len(parts)):
        text = f"{'/'.join(parts[start:])}|{round(image.width)}x{round(image.height)}"
        yield hashlib.blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()


def build_fold_index(detections: Detections, folds: Sequence[int]) -> dict[str, int]:
    """Build the table from which `lookup_folds` gives each image's fold.

    Args:
        detections: the raw detections of I images.
        folds: each image's fold.

    Returns:
        The fold for each key of a name and size, and for each key of a top detection that only one fold has.
    """
    name_index = {
        key: fold for image, fold in zip(detections.images, folds, strict=True) for key in _hash_name_suffixes(image)
    }
    top_rows = _find_top_rows(detections, _MAX_STORED_ROWS)
    scores = np.append(to_numpy(detections.scores), -1)[top_rows]
    # Rounded scores can tie, and then any of the tied rows can be among the top ones.
    is_stored = (top_rows >= 0) & (scores >= scores[:, _MATCHED_ROWS - 1, None] - _SCORE_STEP)
    values = _scale_to_cells(detections, top_rows[is_stored])
    row_folds = np.array(folds, dtype=np.int64)[is_stored.nonzero()[0]]
    # A value near a cell boundary is stored in both cells, since rounding in a file can move it across.
    for column, step in enumerate(np.eye(values.shape[1]) * _ROUNDING_MARGIN):
        is_split = (values[:, column] - _ROUNDING_MARGIN).round() != (values[:, column] + _ROUNDING_MARGIN).round()
        values = np.concatenate([values - step, values[is_split] + step])
        row_folds = np.concatenate([row_folds, row_folds[is_split]])
    content_index: dict[str, int] = {}
    for key, fold in zip(_hash_values(values), row_folds.tolist(), strict=True):
        content_index[key] = fold if content_index.get(key, fold) == fold else -1
    return name_index | {key: fold for key, fold in content_index.items() if fold >= 0}


def lookup_folds(detections: Detections, fold_index: dict[str, int]) -> list[int]:
    """Look up each image by its highest-scoring detections, and otherwise by its name and size.

    Args:
        detections: the raw detections of I images, in any row order, possibly rounded or cut at a score.
        fold_index: from `build_fold_index`.

    Returns:
        Each image's fold, or -1 if it was not in the fit.
    """
    folds = lookup_folds_by_name(detections.images, fold_index)
    if not len(detections):
        return folds
    top_rows = _find_top_rows(detections, _MATCHED_ROWS)
    # An image with fewer rows repeats its first.
    top_rows = np.where(top_rows >= 0, top_rows, top_rows[:, :1]).flatten()
    keys = _hash_values(_scale_to_cells(detections, top_rows) * (top_rows >= 0)[:, None])
    row_folds = [fold_index.get(key, -1) for key in keys]
    return [
        first if first == second >= 0 else fold
        for fold, first, second in zip(folds, row_folds[::2], row_folds[1::2], strict=True)
    ]


def _find_top_rows(detections: Detections, row_count: int) -> np.ndarray:
    """Return (I, row_count) each image's rows of a positive score, by descending score and padded with -1."""
    scores, image_index = map(to_numpy, (detections.scores, detections.image_index))
    order = np.concatenate([np.lexsort((scores, image_index)), [-1]])
    image_count = len(detections.images)
    ranks = np.arange(row_count)
    ends = np.bincount(image_index, minlength=image_count).cumsum()
    positive_counts = np.bincount(image_index[scores > 0], minlength=image_count)
    return order[np.where(ranks < positive_counts[:, None], ends[:, None] - 1 - ranks, -1)]


def _scale_to_cells(detections: Detections, rows: np.ndarray) -> np.ndarray:
    """Return (R, 5) COCO's x, y, width and height in pixels, and the score in units of `_SCORE_STEP`."""
    boxes = to_numpy(detections.boxes)[rows].astype(np.float64)
    scores = to_numpy(detections.scores)[rows, None] / _SCORE_STEP
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores], 1)


def _hash_values(values: np.ndarray) -> list[str]:
    return [hashlib.blake2b(cells.tobytes(), digest_size=5).hexdigest() for cells in values.round().astype("<i8")]


def lookup_folds_by_name(images: Sequence[Image], fold_index: dict[str, int]) -> list[int]:
    """Return each image's fold by its name and size, or -1."""
    return [next((fold_index[key] for key in _hash_name_suffixes(image) if key in fold_index), -1) for image in images]
