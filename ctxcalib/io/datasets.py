"""Reading a data set in any supported format."""

import re
from pathlib import Path

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.coco_annotations import CocoDataset
from ctxcalib.io.image_reader import ImageSource, is_directory_source
from ctxcalib.io.image_sizes import complete_image_sizes
from ctxcalib.io.json_file import prefix_errors_with_path
from ctxcalib.io.validation import check_annotations
from ctxcalib.io.voc_annotations import VocDataset, find_voc_files
from ctxcalib.io.yolo_annotations import YoloDataset
from ctxcalib.io.yolo_layout import YAML_SUFFIXES, find_config, locate_directory, locate_split
from ctxcalib.structures import Categories, GroundTruth

GroundTruthSource = GroundTruth | PathLike
Dataset = CocoDataset | YoloDataset | VocDataset

_CONFIG_WITH_SPLIT = re.compile(r"(?P<path>.*\.ya?ml):(?P<split>\w+)", re.I)


def open_dataset(
    source: PathLike,
    images: ImageSource | None = None,
    *,
    split: str = "val",
    categories: Categories | None = None,
    needs_annotations: bool = True,
) -> Dataset:
    """Parse a data set. Its boxes are not validated.

    Args:
        source: see `read_annotations`.
        images: where to read the sizes that the data set lacks.
        split: the split of a YOLO config that does not name one.
        categories: the classes of a YOLO or VOC data set that has no class list.
        needs_annotations: if false, a COCO file's annotations are not read.
    """
    path = Path(source)
    if match := _CONFIG_WITH_SPLIT.fullmatch(str(source)):
        path = Path(match["path"])
        split = match["split"]
    if path.is_dir():
        path = find_config(path) or path
    dataset: Dataset
    if path.suffix.lower() in YAML_SUFFIXES:
        dataset = YoloDataset(locate_split(path, split), categories)
    elif files := find_voc_files(path):
        dataset = VocDataset(path, files, categories)
    elif not path.is_dir():
        dataset = CocoDataset(path, needs_annotations)
    else:
        image_directory = images if images and is_directory_source(images) else None
        dataset = YoloDataset(locate_directory(path, image_directory), categories)
    for image_source in (dataset.ground_truth.origin.image_directory, images):
        dataset.ground_truth = complete_image_sizes(dataset.ground_truth, image_source)
    return dataset


def read_annotations(path: PathLike, images: ImageSource | None = None, *, split: str = "val") -> GroundTruth:
    """Read and validate a data set.

    Args:
        path: a COCO or LVIS file, optionally gzipped. For YOLO, a config, optionally as `data.yaml:SPLIT`, or a
            directory. For Pascal VOC, a directory or an image set's list.
        images: the images' directory, for the sizes that the data set lacks.
        split: the split of a YOLO config that does not name one.

    Returns:
        The annotations on the CPU, with float64 boxes.
    """
    ground_truth = open_dataset(path, images, split=split).ground_truth
    if not len(ground_truth) and not ground_truth.origin.has_ids:
        raise InputError(f"{path} has {len(ground_truth.images)} images, but no labels beside them; check the path")
    with prefix_errors_with_path(path):
        check_annotations(ground_truth)
    return ground_truth


def read_image_info(
    path: PathLike, images: ImageSource | None = None, categories: Categories | None = None
) -> GroundTruth:
    """Read a data set's images and categories. The arguments are those of `open_dataset`.

    Returns:
        No rows for a COCO file. The other formats keep their valid annotations, since only those tell how a results
        file numbers the classes.
    """
    ground_truth = open_dataset(path, images, categories=categories, needs_annotations=False).ground_truth
    return ground_truth[ground_truth.boxes.isfinite().all(1)]


def load_unchecked_ground_truth(source: GroundTruthSource, images: ImageSource | None = None) -> GroundTruth:
    """Like `load_ground_truth`, for the audit, which reports the boxes that are NaN or infinite."""
    if isinstance(source, GroundTruth):
        return complete_image_sizes(source, images)
    return open_dataset(source, images).ground_truth


def load_ground_truth(source: GroundTruthSource, images: ImageSource | None = None, split: str = "val") -> GroundTruth:
    """Like `read_annotations`, but `source` may already be a `GroundTruth`."""
    if isinstance(source, GroundTruth):
        return complete_image_sizes(source, images)
    return read_annotations(source, images, split=split)
