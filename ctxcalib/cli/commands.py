"""The commands and their parameters. Each imports its implementation when it runs, so that --help needs no torch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from ctxcalib import __version__
from ctxcalib.cli.base import Command, FrameworkCommand
from ctxcalib.cli.options import add_setting_options
from ctxcalib.settings import ApplySettings, AuditSettings, FitSettings, HookSettings

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _parse_path(value: str) -> Path:
    # Without this check, `-o --no-guard` would write a file named "--no-guard".
    if value.startswith("--"):
        raise click.BadParameter(f"expected a path, got the option {value!r}")
    return Path(value)


_path_argument = partial(click.argument, type=_parse_path)
_file_option = partial(click.option, type=_parse_path, metavar="FILE")
_directory_option = partial(click.option, type=_parse_path, metavar="DIR")
_output_option = partial(_file_option, "-o", "--output", required=True)
_device_option = click.option(
    "--device", default="auto", help="the torch device (default: auto, a CUDA GPU for the work that is faster there)"
)
_report_option = partial(_file_option, "--report", help="also write an HTML report of what changed, and why")
_train_annotations_option = _file_option(
    "--train-annotations", help="the data set that the detector was trained on, for the image head"
)
_train_images_option = _directory_option("--train-images", help="its image directory, if it differs from --images")


@click.group(no_args_is_help=False, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def root() -> None:
    """Improve a trained object detector's output with context."""


@add_setting_options(FitSettings)
@root.command("fit", cls=Command)
@_path_argument("annotations")
@_path_argument("detections", nargs=-1, required=True)
@_output_option(metavar="MODEL", help="the model file to write")
@_file_option(
    "--holdout",
    nargs=2,
    multiple=True,
    metavar="ANNOTATIONS DETECTIONS",
    help="if the detector was trained on the fit's images: the files of other images, on which the guard measures AP; "
    "repeat it for each DETECTIONS",
)
@_directory_option("--images", help="the image directory; enables image features, unless --no-use-images is given")
@_directory_option("--holdout-images", help="the holdout's image directory, if it differs from --images")
@_train_annotations_option
@_train_images_option
@_report_option()
@_device_option
def fit_model(**arguments: Any) -> None:
    """Fit a model on annotations and detections.

    ANNOTATIONS is a COCO or LVIS file, a YOLO data.yaml (or data.yaml:SPLIT) or label directory, or a Pascal VOC
    directory or image set. DETECTIONS are results for the same images: a JSON file, or a YOLO or VOC directory.
    With several, from different detectors, the model fuses them.
    """
    from ctxcalib.cli.files import run_fit

    run_fit(**arguments)


@add_setting_options(ApplySettings)
@root.command("apply", cls=Command)
@_path_argument("model")
@_path_argument("detections", nargs=-1, required=True)
@_file_option("--image-info", help="a data set that lists the images and categories (default: the --images directory)")
@_output_option(help="the results to write, in the format of DETECTIONS; a name in .json gives COCO results")
@_directory_option("--images", help="the image directory, if the model uses image features")
@_device_option
def apply_model(**arguments: Any) -> None:
    """Rescore a detector's results.

    MODEL is a fitted model. DETECTIONS are results of the detector that it was fitted for, in any format of `fit`.
    A model of several detectors takes one for each, in the fit's order.
    """
    from ctxcalib.cli.files import run_apply

    run_apply(**arguments)


@root.command("eval", cls=Command)
@_path_argument("annotations")
@_path_argument("detections", nargs=-1, required=True)
@_file_option("--json", help="also write the metrics, with AP, calibration error and thresholds by class")
@_report_option(help="also write an HTML report that compares the last results file with the first")
@_directory_option("--images", help="the image directory, for the report and for sizes that are not listed")
@_file_option("--model", metavar="MODEL", help="the model that wrote the last results file, for explanations")
@click.option(
    "--max-detections",
    type=int,
    metavar="N",
    help="the number of detections per image and class that AP counts (default: 100, as in COCO)",
)
def evaluate_results(**arguments: Any) -> None:
    """Evaluate results.

    ANNOTATIONS and DETECTIONS are in any format of `fit`. Each DETECTIONS gives one column of metrics.
    """
    from ctxcalib.cli.files import run_eval

    run_eval(**arguments)


@add_setting_options(AuditSettings)
@root.command("audit", cls=Command)
@_path_argument("annotations")
@_file_option("--detections", help="results for the same images, with scores on any scale")
@_output_option(help="the JSON file of findings to write")
@_file_option(
    "--decisions", multiple=True, help="an earlier review, whose rejected findings are left out; may be repeated"
)
@_report_option(help="also write an HTML page on which to accept or reject the findings")
@_directory_option(
    "--images", help="the image directory, for the report and, unless --no-use-images, for an image head"
)
@_device_option
@click.option("--report-from", default=1, metavar="N", help="the rank of the report's first finding (default: 1)")
def audit_annotations(**arguments: Any) -> None:
    """Find the annotations that are probably wrong.

    ANNOTATIONS is a data set in any format of `fit`. It is never modified.
    """
    from ctxcalib.cli.files import run_audit

    run_audit(**arguments)


@root.command("correct", cls=Command)
@_path_argument("annotations")
@_path_argument("decisions", nargs=-1, required=True)
@_output_option(help="the corrected copy to write; for YOLO and VOC, a directory")
@_directory_option("--images", help="the image directory, if the audit took the images' sizes from it")
def correct_annotations(**arguments: Any) -> None:
    """Apply an audit's decisions to a copy of the annotations.

    ANNOTATIONS is the data set that was audited. It is never modified. DECISIONS are the files that the audit's
    report downloads.
    """
    from ctxcalib.cli.files import run_correct

    run_correct(**arguments)


@add_setting_options(ApplySettings)
@root.command("export", cls=Command)
@_path_argument("model")
@_output_option(help="the ONNX file to write")
@click.option(
    "--drop-evidence", is_flag=True, help="export a model that reads detector features without them, at a lower gain"
)
@_file_option(
    "--classes", help="the detector's class names in label order, one on each line, if they differ from the fit's"
)
def export_model(**arguments: Any) -> None:
    """Export a model to ONNX.

    MODEL is a model of the default method.
    """
    from ctxcalib.cli.files import run_export

    run_export(**arguments)


_FRAMEWORK_ARGUMENT_HELP = (
    "CONFIG is a Detectron2 (YAML or lazy) or MMDetection config, and CHECKPOINT has the detector's weights. "
    "OVERRIDES are key=value, or KEY VALUE for a YAML config."
)


def _add_framework_parameters(default_split: str) -> _Decorator:
    decorators: list[_Decorator] = [
        _path_argument("config"),
        click.argument("checkpoint"),
        click.argument("overrides", nargs=-1),
        click.option(
            "--split",
            type=click.Choice(["train", "val", "test"]),
            default=default_split,
            help=f"the config's data set to use (default: {default_split})",
        ),
        _file_option("--annotations", help="a COCO, LVIS, YOLO or VOC data set to use instead"),
        _directory_option("--images", help="the image directory of --annotations, unless it is a YOLO or VOC data set"),
        click.option(
            "--import",
            "imports",
            multiple=True,
            metavar="MODULE",
            help="a module or .py file with custom registrations; may be repeated",
        ),
        click.option("--tta", is_flag=True, help="run the config's test-time augmentation"),
        _directory_option("--work-dir", help="the directory in which to keep the framework's logs and result files"),
        _report_option(),
    ]

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


@add_setting_options(FitSettings)
@root.command(
    "train",
    cls=FrameworkCommand,
    help=f"Run a detector on its validation set, and fit a model.\n\n{_FRAMEWORK_ARGUMENT_HELP}",
)
@_add_framework_parameters("val")
@_output_option(required=False, metavar="MODEL", help="the model file to write (default: beside the checkpoint)")
@_train_annotations_option
@_train_images_option
@_directory_option("--cache-dir", help="the detection cache for later fits (default: in the user's cache directory)")
def fit_on_detector(**arguments: Any) -> None:
    from ctxcalib.cli.frameworks import run_train

    run_train(**arguments)


@add_setting_options(HookSettings)
@root.command(
    "test", cls=FrameworkCommand, help=f"Evaluate a detector without and with context.\n\n{_FRAMEWORK_ARGUMENT_HELP}"
)
@_add_framework_parameters("test")
@click.option(
    "--with-context",
    is_flag=False,
    flag_value="",
    metavar="[MODEL]",
    help="also evaluate with this model (default: the config's, else the one beside the checkpoint)",
)
@_file_option("--json", help="also write the metrics, unrounded")
@_file_option("--save-detections", help="write COCO results: rescored with --with-context, else raw")
def evaluate_detector(**arguments: Any) -> None:
    from ctxcalib.cli.frameworks import run_test

    run_test(**arguments)
