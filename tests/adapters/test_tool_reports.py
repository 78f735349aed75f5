"""The reports of the training and test tools, for the real YOLOX-nano on a few images."""

import json
import re
from collections import Counter
from html.parser import HTMLParser

import pytest

import ctxcalib
from tests.synthetic import run_cli, write_json

pytest.importorskip("mmdet")

IMAGE_COUNT = 5


class Report(HTMLParser):
    """A page's text, and the number of its elements by tag and by ".class"."""

    def __init__(self, path):
        super().__init__()
        self.text = ""
        self.counts = Counter()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.counts.update([tag, *(f".{name}" for name in dict(attributes).get("class", "").split())])

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("evidence", "is_explained"), [("none", True), ("maps", False)])
def test_both_tools_write_complete_reports(evidence, is_explained, data, tmp_path):
    sample = data / "coco-sample"
    content = json.loads((sample / "annotations.json").read_text())
    content["images"] = content["images"][:IMAGE_COUNT]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] in image_ids]
    argv = [sample / "yolox_nano.py", sample / "yolox_nano.pth", "--images", sample / "images"]
    argv += ["--annotations", write_json(tmp_path / "annotations.json", content)]
    model = tmp_path / "model"
    fit_options = ["--no-guard", "--epochs", "3", "--evidence", evidence]
    run_cli("train", *argv, *fit_options, "-o", model, "--report", tmp_path / "train.html")
    outputs = ["--json", tmp_path / "metrics.json", "--report", tmp_path / "test.html"]
    run_cli("test", *argv, "--with-context", model, *outputs)

    metrics = json.loads((tmp_path / "metrics.json").read_text())
    expected_aps = [metrics[name]["AP"] for name in ("raw", "context")]
    summary_line = ctxcalib.Calibrator.load(model).summary().splitlines()[0]
    train_report, test_report = (Report(tmp_path / f"{tool}.html") for tool in ("train", "test"))
    for report in (train_report, test_report):
        aps = map(float, re.search(r"AP, from ([\d.]+) to ([\d.]+)", report.text).groups())
        assert list(aps) == pytest.approx(expected_aps, abs=0.1)
        assert summary_line in report.text and "AP50 lost" in report.text
        assert 0 < report.counts[".card"] == report.counts["image"]
    assert train_report.counts[".explanation"] >= train_report.counts[".card"]
    assert bool(test_report.counts[".explanation"]) == is_explained
    assert ("detector features that the first results lack" in test_report.text) != is_explained
