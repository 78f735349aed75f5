"""A synthetic dataset in which only context tells two classes apart.

A ball and an orange are the same disc. Balls come with a goal and oranges with a bowl, too far away for a small
detector to see both at once.
"""

import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

CLASSES = ("goal", "ball", "bowl", "orange")
IMAGE_SIZE = 160

Box = tuple[int, int, int, int]


def _sample_box(rng: random.Random, landmark: Box | None, other_boxes: list[Box]) -> Box:
    while True:
        size = rng.randint(18, 26)
        x = rng.randint(2, IMAGE_SIZE - size - 2)
        y = rng.randint(2, IMAGE_SIZE - size - 2)
        is_separated = all(max(abs(x - other[0]), abs(y - other[1])) > 28 for other in other_boxes)
        if is_separated and (landmark is None or math.dist((x, y), landmark[:2]) > 64):
            return x, y, x + size, y + size


def _draw_scene(rng: random.Random) -> tuple[Image.Image, list[tuple[str, Box]]]:
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), tuple(rng.randint(40, 90) for _ in range(3)))
    canvas = ImageDraw.Draw(image)
    landmark, disc = rng.choice([("goal", "ball"), ("bowl", "orange")])
    x1, y1, x2, y2 = landmark_box = _sample_box(rng, None, [])
    if landmark == "goal":
        canvas.line([(x1, y2), (x1, y1), (x2, y1), (x2, y2)], "white", 3)
    else:
        canvas.pieslice((x1, 2 * y1 - y2, x2, y2), 0, 180, "skyblue")
    discs: list[Box] = []
    for _ in range(rng.randint(1, 3)):
        discs.append(_sample_box(rng, landmark_box, discs))
        canvas.ellipse(discs[-1], (rng.randint(225, 255), rng.randint(130, 170), 30))
    return image, [(landmark, landmark_box), *((disc, box) for box in discs)]


def write_split(directory: Path, name: str, count: int) -> None:
    """Write `name`.json with `count` images, and the image files into `directory`/images."""
    rng = random.Random(name)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    images = []
    annotations = []
    for image_id in range(1, count + 1):
        image, objects = _draw_scene(rng)
        file_name = f"{name}_{image_id:04}.png"
        image.save(directory / "images" / file_name)
        images.append({"id": image_id, "file_name": file_name, "width": IMAGE_SIZE, "height": IMAGE_SIZE})
        for class_name, (x1, y1, x2, y2) in objects:
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": CLASSES.index(class_name) + 1}
            annotations.append(ids | box)
    categories = [{"id": category_id, "name": class_name} for category_id, class_name in enumerate(CLASSES, 1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (directory / f"{name}.json").write_text(json.dumps(content))
