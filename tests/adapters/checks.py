"""Checks that the tests of both frameworks share."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

import ctxcalib
from ctxcalib.adapters.common import candidate_fields
from ctxcalib.adapters.loader import open_experiment
from ctxcalib.evaluation.guard import Guard
from ctxcalib.io.yolo_lines import format_box
from ctxcalib.modeling import drift
from ctxcalib.modeling.rescorers.context.candidates import find_source_rows
from ctxcalib.structures.sources import split_source_features
from tests.synthetic import run_cli, run_cli_expecting_error, write_json

ROOT = Path(__file__).parents[2]


def check_hook_evaluator_and_fit(config, checkpoint, scenes, directory, monkeypatch, background, extra_tasks=()):
    """Random weights detect nothing, so two detections of each image become synthetic annotations."""
    errors = []

    def record_errors(boxes, scores, labels, candidates):
        rows = find_source_rows(boxes, scores, labels, candidates)
        source_boxes = candidates.boxes[rows, labels if candidates.boxes.shape[1] > 1 else 0]
        errors.extend(
            torch.column_stack([(source_boxes - boxes) / 100, candidates.probabilities[rows, labels] / scores - 1])
        )
        return rows

    content = json.loads((scenes / "test.json").read_text())
    image_directory = scenes / "images"
    for row in content["annotations"]:
        row["segmentation"] = [[0, 0, 9, 0, 9, 9]]
    data = {"annotations": write_json(directory / "annotations.json", content), "images": image_directory}
    with monkeypatch.context() as patch, open_experiment(config, str(checkpoint), split="test", **data) as experiment:
        patch.setattr(candidate_fields, "find_source_rows", record_errors)
        detections = experiment.collector.collect("maps")
    assert torch.stack(errors).abs().amax(1).quantile(0.9) < 1e-3, "the candidates do not contain the detections"
    assert (detections.background is not None) == background and detections.roi_features.std(0).max() > 0

    detections = detections[(detections.boxes[:, 2:] - detections.boxes[:, :2]).amin(1) > 2]
    # Some heads do not clip their boxes, and annotations far outside their image are refused.
    detections = detections[(detections.boxes <= 1.1 * detections.get_clip_bounds()).all(1)]
    # Random weights predict similar boxes in every image, so stay below the 20 annotations at which the
    # fit starts to test for chance agreement.
    rows_by_image = [(detections.image_index == index).nonzero()[:, 0] for index in range(len(detections.images))]
    detections = detections[torch.cat([rows[:4:2] for rows in rows_by_image])]
    ctxcalib.write_detections(directory / "detections.json", detections)
    content["annotations"] = json.loads((directory / "detections.json").read_text())
    for row, file_row in zip(
        content["annotations"], detections.file_rows.tolist() if extra_tasks else [], strict=False
    ):
        row |= json.loads(detections.source_records[file_row])
        if "keypoints" in row:
            row["keypoints"][2::3] = [2] * 17
            row["num_keypoints"] = 17
    argv = [
        config,
        checkpoint,
        "--annotations",
        write_json(directory / "synthetic.json", content),
        "--images",
        image_directory,
    ]
    run_cli(
        "train",
        *argv,
        "--evidence",
        "maps",
        "--no-guard",
        "--epochs",
        "2",
        "-o",
        directory / "model",
        "--report",
        directory / "fit.html",
    )
    run_cli(
        "test",
        *argv,
        "--with-context",
        directory / "model",
        "--json",
        directory / "metrics.json",
        "--report",
        directory / "test.html",
    )
    assert all("Fit summary" in (directory / f"{tool}.html").read_text() for tool in ("fit", "test"))

    calibrator = ctxcalib.Calibrator.load(directory / "model")
    metrics = json.loads((directory / "metrics.json").read_text())
    assert calibrator.header.evidence.candidates and calibrator.header.uses_background == background
    assert metrics["raw"]["AP"] > 1 and metrics["context"] != metrics["raw"]
    # No gain is learnable here, so the hook must reproduce the fit's out-of-fold gain, whatever its sign.
    # Where random weights saturate the scores, AP depends on the order of the tied rows, which the fit changes.
    if detections.scores.max() < 1:
        gain = metrics["context"]["AP"] - metrics["raw"]["AP"]
        assert gain == pytest.approx(calibrator.header.verdict.gain, abs=0.5)
    for task_name, metric_prefix in extra_tasks:
        assert f"The {task_name} AP gains" in calibrator.summary() and metrics["context"][f"{metric_prefix}_AP"] >= 0


def assert_background_matches_boxes(boxes, scores, background):
    """Every class of every candidate was kept, and a candidate's classes share one box."""
    unique_boxes, candidate = boxes.float().unique(dim=0, return_inverse=True)
    is_complete = candidate.bincount() == 4
    assert is_complete.sum() > 10 and background.std() > 0.1
    expected = 1 - torch.zeros(len(unique_boxes)).index_add(0, candidate, scores.float())
    torch.testing.assert_close(
        background[is_complete[candidate]], expected[candidate][is_complete[candidate]], atol=0.01, rtol=0
    )


def run_on_two_ranks(directory, *argv):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.environ.get("PYTHONPATH", "") + os.pathsep + str(ROOT),
    }
    command = [sys.executable, *launcher, *map(str, argv)]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def check_two_ranks_match_one(config, checkpoint, scenes, directory):
    """Uses an odd number of images, so that the distributed sampler pads."""
    content = json.loads((scenes / "val.json").read_text())
    content["images"].pop()
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] < 48]
    argv = [
        config,
        checkpoint,
        "--annotations",
        write_json(directory / "odd.json", content),
        "--images",
        scenes / "images",
    ]
    fit = [*argv, "--no-guard", "--evidence", "candidates"]
    run_cli("train", *fit, "-o", directory / "one", "--cache-dir", directory / "cache one")
    run_on_two_ranks(directory, ROOT / "tools" / "train_calib.py", *fit, "-o", "two", "--cache-dir", "cache two")
    one, two = (ctxcalib.Calibrator.load(directory / name).header.verdict for name in ("one", "two"))
    assert two.image_count == 47 and two.raw_ap == pytest.approx(one.raw_ap, abs=0.01)

    test = [*argv, "--with-context", directory / "two"]
    run_cli("test", *test, "--json", directory / "one.json", "--save-detections", directory / "one.detections")
    stdout = run_on_two_ranks(
        directory, ROOT / "tools" / "test.py", *test, "--json", "two.json", "--save-detections", "two.detections"
    )
    assert stdout.count("47 of these 47 images") == 1
    one, two = (json.loads((directory / f"{name}.json").read_text()) for name in ("one", "two"))
    assert all(two[variant]["AP"] == pytest.approx(one[variant]["AP"], abs=0.01) for variant in ("raw", "context"))
    assert len({len(json.loads((directory / f"{name}.detections").read_text())) for name in ("one", "two")}) == 1


def check_annotation_metadata(config, scenes, directory):
    """Sequences, `ignore` and LVIS's lists survive `--annotations`, under other category ids. Paths are confined."""
    content = json.loads((scenes / "test.json").read_text())
    content["categories"] = [row | {"id": 10 - row["id"]} for row in content["categories"]]
    content["annotations"] = [row | {"category_id": 10 - row["category_id"]} for row in content["annotations"]]
    content["annotations"][0]["ignore"] = 1
    image = content["images"][0]
    image |= {"sequence": "clip", "neg_category_ids": [9], "not_exhaustive_category_ids": [6]}
    torch.save({"model": {}, "state_dict": {}}, checkpoint := str(directory / "empty.pth"))

    def read_ground_truth():
        data = {"annotations": write_json(directory / "annotations.json", content), "images": scenes / "images"}
        with open_experiment(config, checkpoint, split="test", **data) as experiment:
            return experiment.collector.ground_truth

    ground_truth = read_ground_truth()
    assert [row.sequence for row in ground_truth.images[:2]] == ["clip", None]
    assert len(ground_truth) == len(content["annotations"])
    x, y, width, height = content["annotations"][0]["bbox"]
    assert ground_truth.boxes[ground_truth.ignore].flatten().tolist() == pytest.approx([x, y, x + width, y + height])
    federated = ground_truth.federated
    assert [federated.categories.names[label] for label in federated.negative[image["id"]]] == ["goal"]
    assert [federated.categories.names[label] for label in federated.not_exhaustive[image["id"]]] == ["orange"]

    image["file_name"] = "../test.json"
    with pytest.raises(ctxcalib.InputError, match="cannot find the image"):
        read_ground_truth()


def check_max_detections(arguments, fit_arguments, directory):
    """The fit and the test table give one AP, at a limit of one detection per image and class."""
    run_cli("train", *arguments, *fit_arguments, "--epochs", "1", "--evidence", "none", "-o", directory / "model")
    outputs = ["--json", directory / "metrics.json", "--report", directory / "report.html"]
    run_cli("test", *arguments, "--split", "val", *outputs, "--with-context", directory / "model")
    header = ctxcalib.Calibrator.load(directory / "model").header
    raw = json.loads((directory / "metrics.json").read_text())["raw"]
    assert header.settings.max_detections == 1 and "AR100" not in raw
    assert raw["AP"] == pytest.approx(header.verdict.raw_ap, abs=0.02)


def evaluate_with_cli(directory, *argv):
    """Run `ctxcalib test`, and return the contents of its `--json` file."""
    run_cli("test", *argv, "--json", directory / "metrics.json")
    return json.loads((directory / "metrics.json").read_text())


def write_without_fields(scenes, directory, *names):
    """Write the test split's annotations without the fields `names`, and return the path."""
    content = json.loads((scenes / "test.json").read_text())
    content["annotations"] = [{key: row[key] for key in row.keys() - set(names)} for row in content["annotations"]]
    return write_json(directory / "reduced.json", content)


def write_voc_dataset(ground_truth, image_directory, directory):
    """Write `ground_truth` as VOC's split `test`, with `crowd` as `difficult`."""
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (directory / name).mkdir(parents=True)
    for index, image in enumerate(ground_truth.images):
        rows = ground_truth.select_images([index])
        objects = ""
        for box, label, crowd in zip(rows.boxes.int().tolist(), rows.labels.tolist(), rows.crowd.tolist(), strict=True):
            tags = ("xmin", "ymin", "xmax", "ymax")
            edges = "".join(f"<{tag}>{value + 1}</{tag}>" for tag, value in zip(tags, box, strict=True))
            flags = f"<pose>Left</pose><truncated>0</truncated><difficult>{crowd:d}</difficult>"
            objects += f"<object><name>{rows.categories.names[label]}</name>{flags}<bndbox>{edges}</bndbox></object>"
        size = "<size><width>160</width><height>160</height></size>"
        (directory / "Annotations" / f"{image.id:03}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
        shutil.copy(image_directory / image.file_name, directory / "JPEGImages" / f"{image.id:03}.jpg")
    (directory / "ImageSets/Main/test.txt").write_text("\n".join(f"{image.id:03}" for image in ground_truth.images))


def check_weights_only_remedy(config, checkpoint, directory, monkeypatch):
    """The environment variable gives every PyTorch release the default of 2.6."""
    content = torch.load(checkpoint, weights_only=False)
    torch.save(content | {"arguments": argparse.Namespace()}, directory / "pickled.pth")
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", raising=False)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    message = run_cli_expecting_error("test", config, directory / "pickled.pth")
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1" in message and "matches this config" not in message


def check_yolo_annotations_and_hook_options(config, checkpoint, model, scenes, directory, monkeypatch, capsys):
    """A YOLO copy of the validation set gives the same AP. The hook thresholds by class, and reports a drift."""
    ground_truth = ctxcalib.read_annotations(scenes / "val.json")
    (directory / "images").mkdir()
    (directory / "labels").mkdir()
    for index, image in enumerate(ground_truth.images):
        rows = ground_truth[ground_truth.image_index == index]
        pairs = zip(rows.labels.tolist(), (rows.boxes / rows.get_clip_bounds()).tolist(), strict=True)
        lines = [" ".join([str(label), *format_box(box)]) for label, box in pairs]
        (directory / "labels" / image.file_name).with_suffix(".txt").write_text("\n".join(lines))
        (directory / "images" / image.file_name).symlink_to(scenes / "images" / image.file_name)
    (directory / "data.yaml").write_text(f"val: images\nnames: {list(ground_truth.categories.names)}")

    calibrator = ctxcalib.Calibrator.load(model, min_recall=0.1, per_class=True)
    statistics = msgspec.structs.replace(calibrator.header.input_statistics, means=[0, 9, 0], deviations=[0, 0, 0])
    calibrator.header = msgspec.structs.replace(calibrator.header, input_statistics=statistics)
    calibrator.save(directory / "model")
    monkeypatch.setattr(drift, "WINDOW_IMAGE_COUNT", 40)
    options = ["--with-context", directory / "model", "--min-recall", "0.1", "--per-class"]
    outputs = ["--json", directory / "metrics.json", "--save-detections", directory / "kept.json"]
    run_cli("test", config, checkpoint, "--annotations", directory / "data.yaml", *options, *outputs)
    assert capsys.readouterr().err.count("have drifted from those of the fit") == 1
    raw_ap = json.loads((directory / "metrics.json").read_text())["raw"]["AP"]
    assert raw_ap == pytest.approx(calibrator.header.verdict.raw_ap, abs=0.05)
    kept = ctxcalib.read_detections(directory / "kept.json", directory / "data.yaml")
    thresholds = torch.tensor([threshold.value for threshold in calibrator.get_class_thresholds().values()])
    assert len(kept) and len(thresholds.unique()) > 1 and (kept.probability >= thresholds[kept.labels]).all()


def check_views_as_sources(argv, view_count, directory, monkeypatch):
    """Fit and test with the tools' `argv`, whatever the views gain, and check the views that the hook was given."""
    monkeypatch.setattr(Guard, "is_significantly_better", lambda *_: True)
    run_cli("train", *argv, "-o", directory / "model", "--no-guard")
    assert ctxcalib.Calibrator.load(directory / "model").header.evidence.source_count == view_count
    inputs = []
    run = ctxcalib.Calibrator.run

    def record_input(calibrator, detections, *arguments):
        assert calibrator.pipeline.has_required_features(detections)
        inputs.append(detections)
        return run(calibrator, detections, *arguments)

    monkeypatch.setattr(ctxcalib.Calibrator, "run", record_input)
    run_cli("test", *argv, "--with-context", directory / "model", "--json", directory / "metrics.json")
    metrics = json.loads((directory / "metrics.json").read_text())
    assert metrics["context"]["AP"] > metrics["raw"]["AP"]
    merged = ctxcalib.Detections.concat(inputs)
    presence, scores, _ = split_source_features(merged[merged.scores > 0.3].source_features)
    # Views come in pairs, of which one is flipped. Their boxes agree only in the original image's coordinates.
    agreement = presence.unflatten(1, (-1, 2)).prod(2).mean(0)
    assert agreement.max() > 0.2, agreement
    assert (scores.amax(1) == merged.scores[merged.scores > 0.3]).double().mean() > 0.8
