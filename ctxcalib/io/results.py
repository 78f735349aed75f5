"""Reading a detector's results in any supported format."""

from pathlib import Path

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.coco_results import CocoResults
from ctxcalib.io.datasets import GroundTruthSource, read_image_info
from ctxcalib.io.text_results import DevkitResults, ResultsDirectory, VocXmlResults, YoloResults, find_class_of_file
from ctxcalib.io.text_rows import list_files
from ctxcalib.io.validation import check_conventions
from ctxcalib.io.yolo_layout import list_text_files
from ctxcalib.structures import BoxTable, Detections, GroundTruth

DetectionSource = Detections | PathLike


def open_results(source: PathLike, info: BoxTable) -> CocoResults | ResultsDirectory:
    """Return the reader of the results at `source`, which refer to the images and categories of `info`."""
    path = Path(source)
    if not path.is_dir():
        return CocoResults(path)
    # Ultralytics' run directory has the text files in `labels`.
    for directory in (path / "labels", path):
        if files := list_text_files(directory):
            stems = {Path(image.file_name).stem for image in info.images}
            is_by_class = not any(file.stem in stems for file in files) and (
                max(find_class_of_file(file, info.categories) for file in files[: len(info.categories)]) >= 0
            )
            return DevkitResults(directory, files) if is_by_class else YoloResults(directory, files)
        if files := list_files(directory, [".xml"]):
            return VocXmlResults(directory, files)
    if (path / "predictions.json").is_file():
        return CocoResults(path / "predictions.json")
    raise InputError(f"{path} has no .txt or .xml files and no predictions.json; give a detector's results")


def list_result_paths(source: PathLike | None) -> list[PathLike | None]:
    """Return the files that `open_results` may read, without reading them."""
    if source is None or not Path(source).is_dir():
        return [source]
    files = (
        file for directory in (Path(source), Path(source, "labels")) for file in list_files(directory, [".txt", ".xml"])
    )
    return [source, Path(source, "predictions.json"), *files]


def read_detections(path: PathLike, image_info: GroundTruthSource, *, any_scale: bool = False) -> Detections:
    """Read and validate a detector's results.

    Args:
        path: a COCO, LVIS or Ultralytics JSON file, optionally gzipped, or a directory of YOLO or VOC files.
        image_info: the data set, or its path, with the images and categories that the results refer to.
        any_scale: accept logits or percentages as scores, and replace the scores by their fractional ranks.

    Returns:
        One detection per row, in file order, on the CPU.
    """
    info = image_info if isinstance(image_info, BoxTable) else read_image_info(image_info)
    return open_results(path, info).read(GroundTruth.from_table(info).to("cpu"), any_scale)


def load_detections(source: DetectionSource, ground_truth: GroundTruth, *, check_in_memory: bool = False) -> Detections:
    """Read or convert detections for use with `ground_truth`.

    Args:
        source: a results file, or detections in memory.
        ground_truth: the annotations.
        check_in_memory: run `check_conventions` on detections in memory too. A file always gets that check.

    Returns:
        Detections with the images, categories and device of `ground_truth`.
    """
    if not isinstance(source, Detections):
        return read_detections(source, ground_truth).to(ground_truth.device)
    source.check()
    detections = source.with_images(ground_truth.images)
    detections = detections.with_categories(
        ground_truth.categories, "the annotations", ground_truth.find_unused_labels()
    )
    detections = detections.to(ground_truth.device)
    if check_in_memory:
        check_conventions(ground_truth, detections)
    return detections
