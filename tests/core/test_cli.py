"""Argument parsing, help, and exit statuses of the command line. All data is synthetic."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import ctxcalib
from ctxcalib.cli import files as file_commands
from ctxcalib.cli import main
from ctxcalib.settings import ApplySettings, FitSettings, HookSettings
from tests.synthetic import create_coco_dataset, parse_cli, run_cli, run_cli_expecting_error, write_json

FIT = ["fit", "a.json", "d.json", "-o", "model"]
APPLY = ["apply", "model", "d.json", "--image-info", "a.json", "-o", "out.json"]
TRAIN = ["train", "config.yaml", "weights.pth"]
TEST = ["test", "config.yaml", "weights.pth"]


@pytest.mark.parametrize("argv", [FIT, APPLY, TRAIN, TEST], ids=lambda argv: argv[0])
def test_omitted_settings_are_not_passed(argv):
    assert parse_cli(*argv)["options"] == {}


def test_given_settings_are_passed_even_if_equal_to_default():
    argv = ["--no-guard", "--keep-boxes", "--no-use-images", "--seed=0", "--learning-rate", "1e-3", "--method=context"]
    assert parse_cli(*TRAIN, *argv)["options"] == {
        "guard": False,
        "keep_boxes": True,
        "use_images": False,
        "seed": 0,
        "learning_rate": 0.001,
        "method": "context",
    }


@pytest.mark.parametrize("output", [["-o", "model"], ["-omodel"], ["-o=model"], ["--output=model"]])
def test_fit_arguments(output):
    assert parse_cli("fit", "a.json", "--holdout", "b.json", "e.json", "d.json", *output) == {
        "annotations": Path("a.json"),
        "detections": [Path("d.json")],
        "holdout": [(Path("b.json"), Path("e.json"))],
        "output": Path("model"),
        "images": None,
        "holdout_images": None,
        "train_annotations": None,
        "train_images": None,
        "report": None,
        "device": "auto",
        "options": {},
    }


@pytest.mark.parametrize(
    ("argv", "with_context", "overrides"),
    [
        ("", None, []),
        ("--with-context", "", []),
        ("--with-context --tta", "", []),
        ("--with-context model a.b=1", "model", ["a.b=1"]),
        ("--with-context=model", "model", []),
        ("--with-context a.b=1", "", ["a.b=1"]),
        ("--with-context MODEL.DEVICE cpu", "", ["MODEL.DEVICE", "cpu"]),
        ("--with-context --cfg-options a.b=1 c=-2", "", ["a.b=1", "c=-2"]),
        ("a=1 --split val B.C 2 --tta d=3", None, ["a=1", "B.C", "2", "d=3"]),
        ("SEED -1 A.B -.5 --tta A.C -1e-3", None, ["SEED=-1", "A.B=-.5", "A.C=-1e-3"]),
        ("--with-context SEED -1", "", ["SEED=-1"]),
    ],
)
def test_overrides_and_with_context(argv, with_context, overrides):
    arguments = parse_cli(*TEST, *argv.split())
    assert arguments["with_context"] == with_context
    assert arguments["overrides"] == overrides


def test_with_context_accepts_existing_file_named_like_override(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("seed=1").touch()
    assert parse_cli(*TEST, "--with-context", "seed=1")["with_context"] == "seed=1"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "command"),
        (["fitt"], "fitt"),
        (FIT[:-2], "--output"),
        ([*FIT[:-1], "--no-guard"], "--no-guard"),
        ([*FIT, "--holdout", "b.json"], "--holdout"),
        ([*FIT, "--epochs", "many"], "many"),
        ([*FIT, "--method", "unknown"], "cnn"),
        ([*FIT, "--booster", "unknown"], "masked"),
        ([*TEST, "--unknown"], "--unknown"),
        (["eval", "a.json"], "DETECTIONS"),
    ],
)
def test_usage_error_is_one_line_with_status_2(argv, cause, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    assert exit_info.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("ctxcalib: error: ") and cause in line


def test_interrupt_exits_with_status_130(monkeypatch):
    def interrupt(**arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(file_commands, "run_fit", interrupt)
    with pytest.raises(SystemExit) as exit_info:
        main(FIT)
    assert exit_info.value.code == 130


def test_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out == f"{ctxcalib.__version__}\n"


@pytest.mark.parametrize(
    ("command", "settings_type"),
    [("fit", FitSettings), ("train", FitSettings), ("apply", ApplySettings), ("test", HookSettings)],
)
def test_help_lists_every_setting(command, settings_type, capsys):
    main([command, "-h"])
    tokens = capsys.readouterr().out.split()
    assert all(f"--{name.replace('_', '-')}" in tokens for name in settings_type.__struct_fields__ if name != "model")


def test_method_lists_and_accepts_entry_point_without_importing_it(tmp_path, monkeypatch):
    distribution = tmp_path / "plugin-1.0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text("[ctxcalib.rescorers]\nexternal = absent_module:Rescorer\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert parse_cli(*FIT, "--method", "external")["options"] == {"method": "external"}

    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = "import sys; sys.modules['torch'] = None; import ctxcalib.__main__"
    output = subprocess.check_output([sys.executable, "-c", code, "fit", "--help"], text=True)
    assert "[context|cnn|none|external]" in output


@pytest.mark.parametrize("value", ["0", "-1"])
def test_eval_rejects_max_detections_below_one(value):
    message = run_cli_expecting_error("eval", "a.json", "d.json", "--max-detections", value)
    assert f"--max-detections must be at least 1, got {value}" in message


def test_eval_releases_each_results_file_before_reading_the_next(tmp_path, monkeypatch):
    content, rows = create_coco_dataset(4)
    references = []

    def read_detections(*arguments):
        assert all(reference() is None for reference in references)
        detections = ctxcalib.read_detections(*arguments)
        references.append(weakref.ref(detections.scores))
        return detections

    monkeypatch.setattr(file_commands, "read_detections", read_detections)
    run_cli("eval", write_json(tmp_path / "a", content), *(write_json(tmp_path / name, rows) for name in "bc"))
    assert len(references) == 2
