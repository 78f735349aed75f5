"""The command line on COCO files: fit, apply and eval, and their input errors. All data is synthetic."""

import gzip
import json
import subprocess
import sys

import pytest
import torch

import ctxcalib
from ctxcalib import InputError
from ctxcalib.io.atomic_write import write_bytes
from tests.synthetic import run_cli, run_cli_expecting_error, write_json


def test_fit_apply_eval(files, tmp_path, capsys):
    model = tmp_path / "model"
    output = tmp_path / "new" / "out.json.gz"
    metrics_path = tmp_path / "metrics.json"
    run_cli("fit", files.annotations, files.detections, "-o", model)
    run_cli("apply", model, files.new_detections, "--image-info", files.new_annotations, "-o", output)
    run_cli("eval", files.new_annotations, files.new_detections, output, "--json", metrics_path)
    before, after = json.loads(metrics_path.read_text()).values()
    assert after["AP"] > before["AP"] + 3
    assert f"{after['AP']:.2f}" in capsys.readouterr().out


def test_apply_preserves_rows_ids_and_extra_fields(files, tmp_path):
    rows = [row | {"image_id": str(row["image_id"]), "segmentation": [index]} for index, row in enumerate(files.rows)]
    source = write_json(tmp_path / "in.json", rows)
    run_cli("apply", files.model, source, "--image-info", files.annotations, "-o", tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    assert [(row["image_id"], row["segmentation"]) for row in written] == [
        (r["image_id"], r["segmentation"]) for r in rows
    ]
    assert [row["score"] for row in written] != [row["score"] for row in rows]


def test_apply_rejects_rescored_input(files, tmp_path):
    info = ["--image-info", files.annotations, "-o"]
    run_cli("apply", files.model, files.detections, *info, tmp_path / "once")
    assert "rescored before" in run_cli_expecting_error(
        "apply", files.model, tmp_path / "once", *info, tmp_path / "twice"
    )


def test_minimal_annotations_give_same_metrics(files, tmp_path):
    minimal_rows = [
        {key: row[key] for key in ("image_id", "category_id", "bbox")} for row in files.content["annotations"]
    ]
    categories = [row | {"name": f" {row['name']} "} for row in files.content["categories"][::-1]]
    content = files.content | {
        "annotations": [minimal_rows[0] | {"iscrowd": 0.0}, *minimal_rows[1:]],
        "categories": categories,
    }
    detections = ctxcalib.read_detections(files.detections, files.annotations)
    expected, actual = (
        ctxcalib.evaluate(path, detections) for path in (files.annotations, write_json(tmp_path / "a", content))
    )
    assert actual == pytest.approx(expected, nan_ok=True)


def test_empty_results_are_applied_and_evaluated_but_not_fitted(files, tmp_path):
    empty = write_json(tmp_path / "in.json", [])
    run_cli("apply", files.model, empty, "--image-info", files.annotations, "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == []
    assert ctxcalib.evaluate(files.annotations, empty)["AP"] == 0
    assert "none of the 0 detections" in run_cli_expecting_error(
        "fit", files.annotations, empty, "-o", tmp_path / "model"
    )


ENCODERS = {
    "bom.json": lambda rows: json.dumps(rows).encode("utf-8-sig"),
    "utf16.json": lambda rows: json.dumps(rows).encode("utf-16"),
    "zipped.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "wrapped.json": lambda rows: json.dumps({"annotations": rows}).encode(),
    "floats.json": lambda rows: json.dumps([row | {"image_id": float(row["image_id"])} for row in rows]).encode(),
    "quoted.json": lambda rows: json.dumps(
        [{k: list(map(str, v)) if k == "bbox" else str(v) for k, v in row.items()} for row in rows]
    ).encode(),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_alternative_encodings_give_same_detections(files, tmp_path, name):
    (tmp_path / name).write_bytes(ENCODERS[name](files.rows))
    expected, actual = (
        ctxcalib.read_detections(path, files.annotations) for path in (files.detections, tmp_path / name)
    )
    assert all(torch.equal(column, actual.get_columns()[field]) for field, column in expected.get_columns().items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_id": 9999}, "image ids 9999"),
        ({"category_id": 0}, "category ids 0"),
        ({"score": 87}, "not between 0 and 1"),
        ({"score": float("nan")}, "NaN"),
        ({"bbox": [1, 2, 3]}, "$[3].bbox"),
        ({"background_score": 0.1}, "background_score"),
    ],
)
def test_invalid_row_is_reported_and_nothing_is_written(files, tmp_path, change, cause):
    source = write_json(
        tmp_path / "in.json", [row | change if index == 3 else row for index, row in enumerate(files.rows)]
    )
    assert cause in run_cli_expecting_error(
        "apply", files.model, source, "--image-info", files.annotations, "-o", tmp_path / "out"
    )
    assert list(tmp_path.iterdir()) == [source]


def test_invalid_files_and_options_are_reported(files, tmp_path):
    (tmp_path / "truncated.json").write_text(files.detections.read_text()[:500])
    output = ["-o", tmp_path / "model"]
    assert "not valid JSON" in run_cli_expecting_error("fit", files.annotations, tmp_path / "truncated.json", *output)
    assert "absent.json" in run_cli_expecting_error("fit", tmp_path / "absent.json", files.detections, *output)
    assert "expected a COCO data set" in run_cli_expecting_error("fit", files.detections, files.annotations, *output)
    assert "epochs" in run_cli_expecting_error("fit", files.annotations, files.detections, "--epochs", "0", *output)
    assert "also an input" in run_cli_expecting_error(
        "fit", files.annotations, files.detections, "-o", files.annotations
    )
    assert not (tmp_path / "model").exists()


def test_failed_write_preserves_existing_file(tmp_path):
    def generate_chunks():
        yield b"half"
        raise OSError("disk full")

    (tmp_path / "out").write_text("old")
    with pytest.raises(OSError):
        write_bytes(tmp_path / "out", generate_chunks())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_field_lengths_are_validated(files):
    detections = ctxcalib.read_detections(files.detections, files.annotations)
    with pytest.raises(InputError, match="`scores` must have shape"):
        detections.replace(scores=detections.scores[1:])


def run_python(code, *argv):
    return subprocess.run([sys.executable, "-c", code, *map(str, argv)], capture_output=True, text=True)


def test_help_does_not_import_torch():
    result = run_python("import sys; sys.modules['torch'] = None; import ctxcalib.__main__", "fit", "--help")
    assert result.returncode == 0 and "--method" in result.stdout


def test_missing_framework_gives_one_line_error(files, tmp_path):
    (tmp_path / "config.yaml").write_text("MODEL: {}")
    code = "import sys; sys.modules['detectron2'] = None; import ctxcalib.__main__"
    result = run_python(code, "test", tmp_path / "config.yaml", files.model)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "needs Detectron2, which is not installed" in result.stderr
