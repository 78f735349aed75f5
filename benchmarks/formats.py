"""Reading YOLO and VOC data sets, beside supervision: python -m benchmarks.formats VOC_IMAGES WORK_DIRECTORY.

VOC's test images and `yolov2`'s detections are written in each format first.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import supervision

import ctxcalib
from benchmarks.protocol import get_data_directory, load_row, measure_best_times
from ctxcalib.io.atomic_write import write_directory
from ctxcalib.io.text_rows import encode_lines
from ctxcalib.io.yolo_lines import format_box
from ctxcalib.structures import BoxTable
from ctxcalib.structures.segments import split_rows_by_key


def encode_files(table: BoxTable, suffix: str) -> Iterator[tuple[str, bytes]]:
    names = table.categories.names
    for image, rows in zip(table.images, split_rows_by_key(table.image_index, len(table.images)), strict=True):
        boxes = table[rows]
        if suffix == ".txt":
            scores = boxes.scores[:, None].tolist() if isinstance(boxes, ctxcalib.Detections) else [[]] * len(rows)
            columns = boxes.labels.tolist(), (boxes.boxes / boxes.get_clip_bounds()).tolist(), scores
            lines = [
                " ".join(map(str, [label, *format_box(box), *score]))
                for label, box, score in zip(*columns, strict=True)
            ]
        else:
            edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
            objects = (
                f"<object><name>{names[label]}</name><bndbox>{edges.format(*box)}</bndbox></object>"
                for label, box in zip(boxes.labels.tolist(), (boxes.boxes.long() + 1).tolist(), strict=True)
            )
            size = f"<size><width>{image.width:g}</width><height>{image.height:g}</height></size>"
            lines = ["<annotation>", size, *objects, "</annotation>"]
        yield Path(image.file_name).stem + suffix, encode_lines(lines)


def main(image_directory: Path, root: Path) -> None:
    ground_truth, detections = load_row("yolov2")
    for name, table, suffix in (
        ("labels", ground_truth, ".txt"),
        ("xml", ground_truth, ".xml"),
        ("predict", detections, ".txt"),
    ):
        write_directory(root / name, encode_files(table, suffix))
    (root / "images").mkdir(exist_ok=True)
    for image in ground_truth.images:
        if not (link := root / "images" / image.file_name).exists():
            link.symlink_to((image_directory / image.file_name).resolve())
    (root / "data.yaml").write_text(f"val: images\nnames: {list(ground_truth.categories.names)}\n")
    images, labels, config, xml = (str(root / name) for name in ("images", "labels", "data.yaml", "xml"))
    dataset = ctxcalib.read_annotations(config)
    json_path = get_data_directory() / "voc07-test" / "detections" / "yolov2.json.gz"
    jobs = {
        "YOLO": lambda: ctxcalib.read_annotations(config),
        "YOLO, supervision": lambda: supervision.DetectionDataset.from_yolo(images, labels, config),
        "VOC": lambda: ctxcalib.read_annotations(xml),
        "VOC, supervision": lambda: supervision.DetectionDataset.from_pascal_voc(images, xml),
        "YOLO results": lambda: ctxcalib.read_detections(root / "predict", dataset),
        "COCO results": lambda: ctxcalib.read_detections(json_path, ground_truth),
    }
    for name, seconds in measure_best_times(jobs, rounds=2).items():
        print(f"{name}: {seconds:.2f} s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
