"""Reading Pascal VOC data sets. Shapes: N objects."""

import os
from pathlib import Path

import torch

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.class_names import find_class_file, read_class_names
from ctxcalib.io.ids import build_stem_ids
from ctxcalib.io.image_paths import list_image_files
from ctxcalib.io.text_rows import list_files, read_lines
from ctxcalib.io.voc_xml import VocFile, VocObject
from ctxcalib.runtime.progress import track_progress
from ctxcalib.structures import Categories, GroundTruth, Image
from ctxcalib.structures.box_ops import compute_area
from ctxcalib.structures.dataset_origin import DatasetOrigin

_ANNOTATION_DIRECTORIES = ("Annotations", "annotations")
_IMAGE_DIRECTORIES = ("JPEGImages", "images")
# ImageSets/Main/val.txt is this many directories below the data set's root.
_IMAGE_SET_DEPTH = 3
_VOC_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person pottedplant "
    "sheep sofa train tvmonitor"
)


def find_voc_files(path: Path) -> list[Path]:
    """Return the XML files of a directory, a data set's root, an image set's list or a single file; else none."""
    if path.is_dir():
        directories = [path, *(path / name for name in _ANNOTATION_DIRECTORIES)]
        return next(filter(None, (list_files(directory, [".xml"]) for directory in directories)), [])
    if path.suffix.lower() == ".xml" and path.is_file():
        return [path]
    if path.suffix.lower() != ".txt":
        return []
    parents = Path(os.path.abspath(path)).parents[:_IMAGE_SET_DEPTH]
    by_stem = {file.stem: file for file in next(filter(None, map(find_voc_files, parents)), [])}
    # A class's list has a flag after each name.
    lines = filter(None, map(str.strip, read_lines(path)))
    stems = list(dict.fromkeys(line if line in by_stem else line.rsplit(None, 1)[0] for line in lines))
    if missing := [stem for stem in stems if stem not in by_stem]:
        raise InputError(
            f"{path} lists {format_examples(missing, 3)}, without XML files in a directory Annotations above it; give "
            "an image set of a VOC data set, or for YOLO the data.yaml or the labels' directory"
        )
    return [by_stem[stem] for stem in stems]


def parse_voc_boxes(objects: list[VocObject]) -> tuple[torch.Tensor, int]:
    """Return (N, 4) corners, and the files' first pixel: 1 by VOC's definition, but 0 in some tools' exports."""
    boxes = torch.tensor([item.box for item in objects], dtype=torch.float64).reshape(-1, 4)
    first_pixel = int((boxes[:, :2] < 1).sum() <= (boxes[:, :2] == 1).sum())
    boxes[:, :2] -= first_pixel
    return boxes, first_pixel


class VocDataset:
    """Attributes:
    files: each image's XML file.
    first_pixel: see `parse_voc_boxes`.
    ground_truth: not yet validated. A difficult object is a crowd region, so that it is ignored.
    """

    def __init__(self, source: Path, files: list[Path], default_categories: Categories | None) -> None:
        """`default_categories` gives the order of the classes if the data set has no class list."""
        self.files = files
        directory = Path(os.path.abspath(files[0])).parent
        image_directory, image_names = _find_images(directory, {path.stem for path in files})
        images = []
        objects: list[VocObject] = []
        object_numbers: list[int] = []
        image_index = []
        for index, (path, id_) in enumerate(
            zip(track_progress(files, "reading XML files"), build_stem_ids([path.name for path in files]), strict=True)
        ):
            file = VocFile(path)
            # The files are often renamed without their <filename>.
            suffix = Path(file.root.findtext("filename", "").strip()).suffix or ".jpg"
            images.append(Image(id_, *file.get_size(), image_names.get(path.stem, path.stem + suffix)))
            objects += file.parse_objects()
            object_numbers += range(1, len(file.objects) + 1)
            image_index += [index] * len(file.objects)

        self.class_file = find_class_file([directory, directory.parent])
        names = _order_class_names({item.name for item in objects}, self.class_file, default_categories)
        if not names:
            raise InputError(f"{source} has no objects, and so no classes; list them in a classes.txt beside the files")
        label_by_name = {name: label for label, name in enumerate(names)}
        boxes, self.first_pixel = parse_voc_boxes(objects)
        self.ground_truth = GroundTruth(
            boxes=boxes,
            labels=torch.tensor([label_by_name[item.name] for item in objects], dtype=torch.long),
            image_index=torch.tensor(image_index, dtype=torch.long),
            areas=compute_area(boxes),
            crowd=torch.tensor([item.is_difficult for item in objects], dtype=torch.bool),
            file_rows=torch.arange(len(objects)),
            file_ids=object_numbers,
            images=images,
            categories=Categories(tuple(range(1, len(names) + 1)), tuple(names)),
            origin=DatasetOrigin(
                paths=[source, directory, *files],
                image_directory=image_directory,
                has_ids=False,
                has_class_order=self.class_file is not None,
            ),
        )


def _find_images(directory: Path, stems: set[str]) -> tuple[Path | None, dict[str, str]]:
    """Return the directory of the images of `stems`, and their file names by stem."""
    for candidate in (directory, *(directory.parent / name for name in _IMAGE_DIRECTORIES)):
        if names := {
            path.stem: path.name for path in list_image_files(candidate, recursive=False) if path.stem in stems
        }:
            return candidate, names
    return None, {}


def _order_class_names(
    annotated_names: set[str], class_file: Path | None, default_categories: Categories | None
) -> list[str]:
    """Results number the classes, so a subset of the images must not lose the classes that it lacks."""
    listed = []
    if class_file:
        listed = list(dict.fromkeys(read_class_names(class_file)))
    elif default_categories and annotated_names <= set(default_categories.names):
        listed = list(default_categories.names)
    elif annotated_names <= set(voc_classes := _VOC_CLASSES.split()) and 2 * len(annotated_names) > len(voc_classes):
        listed = voc_classes
    return listed + sorted(annotated_names - set(listed))
