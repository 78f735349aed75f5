"""Files with missing sizes, invalid boxes or extreme numbers, and outputs that are cut short."""

import contextlib
import copy
import json
import math
import os
import subprocess
import sys

import PIL.Image
import pytest

import ctxcalib
from tests.synthetic import run_cli, run_cli_expecting_error, write_json


def test_missing_sizes_are_read_from_images_or_named(files, tmp_path):
    content = json.loads(files.new_annotations.read_text())
    content["images"][0] |= {"width": None, "height": None}
    content["images"][1] |= {"width": 0}
    del content["images"][2]["height"]
    annotations = write_json(tmp_path / "annotations.json", content)
    assert ctxcalib.evaluate(annotations, files.new_detections)["AP"] == pytest.approx(
        ctxcalib.evaluate(files.new_annotations, files.new_detections)["AP"]
    )
    run_cli("eval", annotations, files.new_detections, "--json", tmp_path / "metrics.json")
    run_cli("audit", annotations, "-o", tmp_path / "audit.json", "--report", tmp_path / "review.html")

    fit = "fit", annotations, files.new_detections, "-o", tmp_path / "model", "--no-use-images", "--method", "none"
    apply = "apply", files.model, files.new_detections, "-o", tmp_path / "out.json", "--image-info"
    for arguments in (fit, (*apply, annotations)):
        assert "3 images have no width and height ('new0001.jpg'" in run_cli_expecting_error(*arguments)
    for image in content["images"][:3]:
        PIL.Image.new("RGB", (320, 240)).save(tmp_path / image["file_name"])
    run_cli(*fit, "--images", tmp_path)
    outputs = []
    for arguments in ((annotations, "--images", tmp_path), (files.new_annotations,)):
        run_cli(*apply, *arguments)
        outputs.append((tmp_path / "out.json").read_text())
    assert outputs[0] == outputs[1]


def test_invalid_boxes_are_findings_that_correct_resolves(files, tmp_path):
    content = copy.deepcopy(files.content)
    x, y, width, height = content["annotations"][5]["bbox"]
    content["annotations"][5]["bbox"] = [x + width, y, -width, height]
    for id_, bbox in enumerate(([], None, [math.inf, math.inf, -math.inf, -math.inf], [9, 9, 0, 9]), 9000):
        content["annotations"].append({"id": id_, "image_id": 2, "category_id": 1, "bbox": bbox})
    content["info"] = {"note": "a, NaN, b", "mean": math.nan}
    annotations = write_json(tmp_path / "annotations.json", content)
    assert "3 annotations have an empty, NaN" in run_cli_expecting_error("eval", annotations, files.detections)

    options = "--detections", files.detections, "--report", tmp_path / "review.html"
    run_cli("audit", annotations, *options, "-o", tmp_path / "audit.json")
    findings = json.loads((tmp_path / "audit.json").read_text())["findings"]
    assert {(item["kind"], item["annotation_id"]) for item in findings[:5]} == {
        ("invalid_box", id_) for id_ in (6, 9000, 9001, 9002, 9003)
    }
    assert not any(item["image_id"] == content["annotations"][5]["image_id"] for item in findings[5:])
    decisions = {"decisions": [{"decision": "accept", "finding": finding} for finding in findings[:5]]}
    run_cli("correct", annotations, write_json(tmp_path / "decisions.json", decisions), "-o", tmp_path / "out.json")
    corrected = json.loads((tmp_path / "out.json").read_text())
    assert corrected["annotations"][5]["bbox"] == pytest.approx([x, y, width, height], abs=0.01)
    assert len(corrected["annotations"]) == len(files.content["annotations"])
    assert corrected["info"]["note"] == "a, NaN, b" and math.isnan(corrected["info"]["mean"])


def test_extreme_numbers_in_other_fields_are_copied(files, tmp_path):
    fields = '"large": 1e999, "long": ' + "9" * 5000 + ', "area": 1e999, "score"'
    (tmp_path / "rows.json").write_text(files.new_detections.read_text().replace('"score"', fields, 1))
    run_cli("apply", files.model, tmp_path / "rows.json", "--image-info", files.new_annotations, "-o", tmp_path / "out")
    assert '"large":1e999,"long":' + "9" * 5000 in (tmp_path / "out").read_text()


def test_an_added_lvis_box_leaves_the_negative_classes(files, tmp_path):
    content = copy.deepcopy(files.content)
    content["images"][0]["neg_category_ids"] = [1, 5]
    box = [200, 200, 30, 30]
    finding = {"image_id": 1, "file_name": "fit0001.jpg", "kind": "missing", "score": 1, "reason": "", "category_id": 5}
    finding["suggestion"] = {"action": "add", "category_id": 5, "bbox": box}
    decisions = write_json(tmp_path / "decisions.json", {"decisions": [{"decision": "accept", "finding": finding}]})
    run_cli("correct", write_json(tmp_path / "lvis.json", content), decisions, "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["images"][0]["neg_category_ids"] == [1]


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_pipe_gives_no_traceback_and_loses_no_file(unbuffered, files, tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "ctxcalib", "eval", files.new_annotations, files.new_detections]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    result = subprocess.run(
        [*command, "--json", tmp_path / "metrics.json"], stdout=write_end, stderr=subprocess.PIPE, env=environment
    )
    os.close(write_end)
    assert result.stderr == b"" and result.returncode in (0, 141) and (tmp_path / "metrics.json").is_file()


def test_command_runs_without_stdout(files, tmp_path):
    with contextlib.redirect_stdout(None):
        run_cli("eval", files.new_annotations, files.new_detections, "--json", tmp_path / "metrics.json")
    assert (tmp_path / "metrics.json").is_file()
