"""cleanlab's ObjectLab, from two COCO files to a score for every image."""

import gzip
import json
from pathlib import Path

import numpy as np
from cleanlab.object_detection.rank import get_label_quality_scores


def read_json(path: Path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rb") as file:
        return json.load(file)


def compute_objectlab_scores(annotations: Path, detections: Path) -> dict[int, float]:
    content = read_json(annotations)
    class_indices = {category["id"]: index for index, category in enumerate(content["categories"])}
    objects_by_image = {image["id"]: [] for image in content["images"]}
    detections_by_image = {image["id"]: [[] for _ in class_indices] for image in content["images"]}
    for row in content["annotations"]:
        x, y, width, height = row["bbox"]
        if not row["iscrowd"]:
            objects_by_image[row["image_id"]].append([x, y, x + width, y + height, class_indices[row["category_id"]]])
    for row in read_json(detections):
        x, y, width, height = row["bbox"]
        detections_by_image[row["image_id"]][class_indices[row["category_id"]]].append(
            [x, y, x + width, y + height, row["score"]]
        )
    tables = [np.array(rows).reshape(-1, 5) for rows in objects_by_image.values()]
    labels = [{"bboxes": table[:, :4], "labels": table[:, 4].astype(int)} for table in tables]
    predictions = [[np.array(rows).reshape(-1, 5) for rows in by_class] for by_class in detections_by_image.values()]
    quality = get_label_quality_scores(labels, predictions, verbose=False)
    return dict(zip(objects_by_image, (1 - quality).tolist(), strict=True))
