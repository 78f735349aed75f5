"""Resolving each result row's image: by its file name, its id, or a file stem written as the id."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.ids import IdColumn, normalize_id, require_known_images
from ctxcalib.structures import BoxTable
from ctxcalib.structures.box_table import Detections, GroundTruth
from ctxcalib.structures.categories import Id
from ctxcalib.structures.matching import find_overlaps
from ctxcalib.structures.segments import scatter_max

_REMEDY = "write the data set's image ids, or give each row its image's full `file_name`"
_SAMPLE_SIZE = 5000
# Pooling the annotations of images that share a stem adds some matches by chance.
_POOLING_MARGIN = 1.1
_ULTRALYTICS_SCORE_DECIMALS = 5


def assign_images(detections: Detections, column: IdColumn, info: BoxTable, uses_pixels: bool = False) -> Detections:
    """Set `image_index` from a results file. File names take precedence over ids. Ultralytics writes stems as ids.

    Args:
        detections: D rows with the images of `info`, and any `image_index`.
        column: each row's `image_id`, or its (`image_id`, `file_name`).
        info: the images, and the annotations if there are any.
        uses_pixels: whether the caller reads the image files, so that images of equal size are not interchangeable.

    Returns:
        The detections with their `image_index`.
    """
    keys = [key if isinstance(key, tuple) else (key, "") for key in column.get_keys()]
    ids = [normalize_id(id_) for id_, _ in keys]
    paths = [_parse_path(image.file_name) for image in info.images]
    index_by_id = {image.id: index for index, image in enumerate(info.images)}
    by_id = [index_by_id.get(id_, -1) for id_ in ids]
    by_name = _look_up_names([name for _, name in keys], paths)
    if -1 not in by_name:
        return detections.replace(image_index=column.expand(by_name))
    if any(index not in (-1, id_index) for index, id_index in zip(by_name, by_id, strict=True)):
        names = [name for (_, name), index in zip(keys, by_name, strict=True) if index < 0]
        raise InputError(
            f"it has boxes for unknown images: the file names {format_examples(names)} fit no single image; {_REMEDY}"
        )

    stems = [_parse_stem(path.stem) for path in paths]
    index_by_stem = {stem: index for index, stem in enumerate(stems)}
    by_stem = [index_by_stem.get(_parse_stem(str(id_)), -1) for id_ in ids]
    if -1 in by_stem:
        require_known_images(ids, by_id, info.images)
        return detections.replace(image_index=column.expand(by_id))

    # Images that share a stem are represented by the last of them.
    representatives = torch.tensor([index_by_stem[stem] for stem in stems])
    with_stems = detections.replace(image_index=column.expand(by_stem))
    is_shared = (representatives.bincount() > 1)[with_stems.image_index]
    if -1 not in by_id:
        with_ids = detections.replace(image_index=column.expand(by_id))
        rows = is_shared | (with_ids.image_index != with_stems.image_index)
        if not _are_ids_stems(info, with_ids[rows], with_stems[rows], representatives, uses_pixels):
            return with_ids
    if is_shared.any():
        shared = (representatives == with_stems.image_index[is_shared][0]).nonzero()[:, 0].tolist()
        raise InputError(
            "its image ids look like file stems, as Ultralytics writes them, but several images share a stem, such as "
            f"{format_examples(info.images[index].file_name for index in shared)}; {_REMEDY}"
        )
    return with_stems


def find_images_by_stem(stems: Sequence[str], info: BoxTable) -> Tensor:
    """Return (N,) the index of the image whose file has each of the N `stems`, or raise an `InputError`."""
    image_stems = [_parse_path(image.file_name).stem for image in info.images]
    index_by_stem = _index_unique(map(_parse_stem, image_stems)) | _index_unique(image_stems)
    indices = [index_by_stem.get(stem, index_by_stem.get(_parse_stem(stem), -1)) for stem in stems]
    if shared := {stem for stem, index in zip(stems, indices, strict=True) if index < 0}.intersection(image_stems):
        raise InputError(f"several images share the stems {format_examples(sorted(shared))}; give one split at a time")
    require_known_images(stems, indices, info.images)
    return torch.tensor(indices, dtype=torch.long)


def _are_ids_stems(
    info: BoxTable, with_ids: Detections, with_stems: Detections, representatives: Tensor, uses_pixels: bool
) -> bool:
    """Decide between two interpretations of the rows on which they differ: by annotations, else by image sizes."""
    if not len(with_ids):
        return False
    has_shared_stems = bool((representatives.bincount() > 1)[with_stems.image_index].any())
    if isinstance(info, GroundTruth):
        ground_truth = info.to("cpu")
        rows = with_ids.scores.topk(min(len(with_ids), _SAMPLE_SIZE)).indices
        pooled = ground_truth.replace(image_index=representatives[ground_truth.image_index])
        id_overlap = _sum_best_ious(ground_truth, with_ids[rows])
        stem_overlap = _sum_best_ious(pooled, with_stems[rows])
        if id_overlap or stem_overlap:
            return stem_overlap > id_overlap * (_POOLING_MARGIN if has_shared_stems else 1)
    # Ultralytics rounds its scores. Any other program is assumed to follow COCO and write ids.
    if not torch.allclose(with_ids.scores, with_ids.scores.round(decimals=_ULTRALYTICS_SCORE_DECIMALS), 0, 1e-12):
        return False
    if has_shared_stems:
        return True
    id_count, stem_count = (
        int((side.boxes > side.get_clip_bounds() + 1).any(1).sum()) for side in (with_ids, with_stems)
    )
    if id_count != stem_count:
        return stem_count < id_count
    if uses_pixels or not torch.equal(with_ids.get_clip_bounds(), with_stems.get_clip_bounds()):
        by_id, by_stem = (info.images[int(side.image_index[0])] for side in (with_ids, with_stems))
        raise InputError(
            f"its image ids are ambiguous: {by_id.id!r} is the id of {by_id.file_name!r} and the stem of "
            f"{by_stem.file_name!r}, which Ultralytics would write; give each row its image's `file_name`"
        )
    return False


def _sum_best_ious(ground_truth: GroundTruth, detections: Detections) -> float:
    pairs = find_overlaps(detections, ground_truth, same_class=True)
    return float(scatter_max(pairs.iou * (pairs.iou >= 0.5), pairs.left, len(detections)).sum())


def _look_up_names(names: Sequence[str], paths: Sequence[PurePosixPath]) -> list[int]:
    """Return each name's index in `paths`, by the whole path or else the base name, or -1 if that is not unique."""
    if not any(names):
        return [-1] * len(names)
    index_by_path = _index_unique(paths)
    index_by_name = _index_unique(path.name for path in paths)
    return [
        index_by_path.get(path, index_by_name.get(path.name, -1)) if path.name else -1
        for path in map(_parse_path, names)
    ]


def _parse_path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _parse_stem(stem: str) -> Id:
    return int(stem) if stem.isdecimal() else stem


def _index_unique(keys: Iterable[object]) -> dict[object, int]:
    """Return the index of each key that occurs once."""
    keys = list(keys)
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}
