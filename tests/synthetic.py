"""Synthetic data, for testing integration, not accuracy. Balls co-occur with goals, and oranges with bowls."""

import json
import random
import re

import PIL.Image
import pytest
import torch

import ctxcalib
from ctxcalib import Categories, Detections
from ctxcalib.cli import main
from ctxcalib.cli.commands import root

NAMES = ("goal", "ball", "bowl", "orange")
IDS = (1, 2, 5, 9)


def create_coco_dataset(count=120, seed=0, prefix="fit"):
    """Return annotations, and results whose scores do not distinguish a ball from an orange."""
    rng = random.Random(seed)
    images = []
    annotations = []
    results = []
    for image_id in range(1, count + 1):
        images.append({"id": image_id, "file_name": f"{prefix}{image_id:04}.jpg", "width": 320, "height": 240})
        context_label = rng.choice([0, 2])
        for column, label in enumerate([context_label, *[context_label + 1] * rng.randint(1, 3)]):
            box = [5 + 75 * column + rng.random() * 9, rng.random() * 150, rng.uniform(30, 60), rng.uniform(30, 60)]
            row = {"image_id": image_id, "category_id": IDS[label], "bbox": box}
            annotations.append(row | {"id": len(annotations) + 1, "area": box[2] * box[3], "iscrowd": 0})
            for predicted_label in [label] if label == context_label else [1, 3]:
                prediction = {"category_id": IDS[predicted_label], "bbox": [round(v + rng.gauss(0, 1), 2) for v in box]}
                results.append(row | prediction | {"score": round(rng.uniform(0.3, 0.9), 4)})
    categories = [{"id": id_, "name": name} for id_, name in zip(IDS, NAMES, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories}, results


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


class Files:
    """A fitted model, the files of its fit, and the files of new images."""

    def __init__(self, directory):
        self.content, self.rows = create_coco_dataset()
        self.annotations = write_json(directory / "annotations.json", self.content)
        self.detections = write_json(directory / "detections.json", self.rows)
        new_content, new_rows = create_coco_dataset(60, seed=1, prefix="new")
        self.new_annotations = write_json(directory / "new_annotations.json", new_content)
        self.new_detections = write_json(directory / "new_detections.json", new_rows)
        self.model = directory / "model.safetensors"
        ctxcalib.fit(self.annotations, self.detections).save(self.model)


def create_random_detections(counts, classes=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    parts = []
    for image_id, count in enumerate(counts):
        corners = torch.rand(count, 2, 2, generator=generator).mul(1.1).sub(0.05).clamp(0, 1).sort(1).values
        parts.append(
            Detections.from_image(
                corners.flatten(1) * torch.tensor([200, 100, 200, 100]),
                torch.rand(count, generator=generator),
                torch.randint(classes, (count,), generator=generator),
                width=200,
                height=100,
                image_id=image_id,
                categories=Categories.from_names(map(str, range(classes))),
            )
        )
    return Detections.concat(parts)


def parse_cli(command, *argv):
    """Return the keyword arguments that `command` would run with."""
    return root.commands[command].make_context(command, list(argv), **root.context_settings).params


def run_cli(*argv):
    main([str(argument) for argument in argv])


def run_cli_expecting_error(*argv):
    """Return the one-line error message of a command that must fail."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*argv)
    message = exit_info.value.code
    assert message.startswith("ctxcalib: error: ") and "\n" not in message
    return message


def create_image_dataset(directory, prefix, count):
    """Write images with red squares, and results in which as many empty boxes have equally high scores."""
    rng = random.Random(prefix)
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "square"}]}
    rows = []
    for image_id in range(1, count + 1):
        image = PIL.Image.new("RGB", (160, 128), "navy")
        name = f"{prefix}{image_id:04}.png"
        content["images"].append({"id": image_id, "file_name": name, "width": 160, "height": 128})
        for index, (x, y) in enumerate(rng.sample([(8, 8), (100, 8), (8, 72), (100, 72)], 4)):
            row = {"image_id": image_id, "category_id": 1, "bbox": [x, y, 48, 48]}
            rows.append(row | {"score": rng.uniform(0.3, 0.9)})
            if index < 2:
                image.paste("red", (x, y, x + 48, y + 48))
                content["annotations"].append(row)
        image.save(directory / name)
    return write_json(directory / f"{prefix}.json", content), write_json(directory / f"{prefix}_detections.json", rows)


def save_backbone(directory, name="test_resnet", seed=0):
    """Save a tiny timm model with random weights, and return its directory."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(seed)
    timm.models._hub.save_for_hf(timm.create_model(name), str(directory), safe_serialization=True)
    return str(directory)


def count_offered_train_images(summary):
    """Return how many training images a fit's summary lists, as used or as left out."""
    return sum(map(int, re.search(r"trained on (\d+) training images\.(?: (\d+) that)?", summary).groups("0")))
