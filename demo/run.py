"""Train a tiny detector with the training hook on, then test it without and with context: run.py OUTPUT_DIRECTORY."""

import contextlib
import io
import os
import sys
import warnings
from pathlib import Path

from PIL import Image, ImageDraw

import ctxcalib
from ctxcalib.cli import main as run_cli
from demo.scenes import IMAGE_SIZE, write_split

CONFIG = Path(__file__).with_name("detector.py")
DISPLAY_THRESHOLD = 0.4
ZOOM = 2


def train_detector(directory: Path) -> str:
    """Train the detector and return its checkpoint path. The training hook saves the model next to it."""
    from mmengine.config import Config
    from mmengine.runner import Runner

    with contextlib.redirect_stdout(io.StringIO()):
        cfg = Config.fromfile(CONFIG)
        cfg.work_dir = str(directory / "training")
        Runner.from_cfg(cfg).train()
    return (directory / "training" / "last_checkpoint").read_text()


def draw_comparison(directory: Path, image_count: int = 4) -> Path:
    """Draw the first test images, with raw scores in the top row and probabilities in the bottom row."""
    tile_size = IMAGE_SIZE * ZOOM
    grid = Image.new("RGB", (image_count * (tile_size + 4), 2 * (tile_size + 4)), "white")
    for row, name in enumerate(("raw", "context")):
        detections = ctxcalib.read_detections(directory / f"{name}.json", directory / "test.json")
        if detections.probability is not None:
            detections = detections.replace(scores=detections.probability)
        for column in range(image_count):
            visible = detections[(detections.image_index == column) & (detections.scores > DISPLAY_THRESHOLD)]
            image = Image.open(directory / "images" / detections.images[column].file_name).resize(
                (tile_size, tile_size)
            )
            canvas = ImageDraw.Draw(image)
            for box, score, label in zip((visible.boxes * ZOOM).tolist(), visible.scores, visible.labels, strict=True):
                class_name = detections.categories.names[label]
                canvas.rectangle(box, outline="lime")
                corner = min(box[0], tile_size - 60), box[3] if class_name == "orange" else box[1] - 12
                canvas.text(corner, f"{class_name} {score:.2f}", "white")
            canvas.text((4, tile_size - 14), ("raw score", "probability with context")[row], "yellow")
            grid.paste(image, (column * (tile_size + 4), row * (tile_size + 4)))
    grid.save(directory / "before_and_after.png")
    return directory / "before_and_after.png"


def main(directory: Path) -> None:
    warnings.simplefilter("ignore")
    os.environ["SCENES"] = str(directory)
    for name, count in (("train", 800), ("val", 400), ("test", 200)):
        write_split(directory, name, count)
    print(f"Training a tiny RetinaNet on synthetic scenes, about a minute. Its log is in {directory / 'training'}")
    test_argv = ["test", str(CONFIG), train_detector(directory), "--save-detections"]
    with contextlib.redirect_stdout(None):
        run_cli([*test_argv, str(directory / "raw.json")])
    print("On synthetic test images, which neither the detector nor the context model has seen:")
    run_cli([*test_argv, str(directory / "context.json"), "--with-context", "--report", str(directory / "report.html")])
    print(f"Before and after: {draw_comparison(directory)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
