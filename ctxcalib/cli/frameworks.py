"""The commands that run a framework's config."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from ctxcalib.adapters.common.cache import DetectionCache
from ctxcalib.adapters.common.collecting import DetectionCollector
from ctxcalib.adapters.common.distributed import is_main_process, join_process_group
from ctxcalib.adapters.common.experiment import Experiment
from ctxcalib.adapters.loader import get_module_name, open_experiment
from ctxcalib.calibrator import get_default_model_path
from ctxcalib.cli.files import list_train_set_paths, save_fit
from ctxcalib.cli.output import print_line
from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import check_outputs, write_json
from ctxcalib.io.coco_results import write_detections
from ctxcalib.report import write_report
from ctxcalib.settings import DetectorFeatureMode, parse_fit_settings
from ctxcalib.structures import Detections
from ctxcalib.training.head_data import build_train_set


def run_train(
    output: Path | None,
    report: Path | None,
    train_annotations: Path | None,
    train_images: Path | None,
    cache_dir: Path | None,
    options: dict[str, Any],
    **setup: Any,
) -> None:
    """Run a config's detector on a dataset, then fit and save a model.

    Args:
        output: the model file; by default next to the checkpoint.
        report: the path of an HTML report.
        train_annotations, train_images: a COCO file and its image directory that replace the config's training set.
        cache_dir: the directory of cached detections; by default in the user's cache directory.
        options: fields of `FitSettings`, which override the config's.
        setup: the arguments of `open_experiment`.
    """
    if output is None and "://" in setup["checkpoint"]:
        raise InputError("the checkpoint is a URL, so there is no default model path; pass one with -o")
    output = output or get_default_model_path(setup["checkpoint"])
    train_set = build_train_set(train_annotations, train_images, setup["images"] or train_images)
    check_outputs([output, report], _list_argument_paths(setup) + list_train_set_paths(train_set))
    if train_set:
        options = {"use_images": True} | options
    parse_fit_settings(options)
    cache_directory = cache_dir or platformdirs.user_cache_path("ctxcalib") / "detections"
    module_names = [get_module_name(name) for name in setup["imports"]]

    def collect_cached(collector: DetectionCollector, feature_mode: DetectorFeatureMode) -> Detections:
        return collector.collect(feature_mode, DetectionCache(collector, feature_mode, cache_directory, module_names))

    with join_process_group(), _open_quietly(setup) as experiment:
        check_outputs([output, report], _list_dataset_paths(experiment))
        options = experiment.fit_options | options
        feature_mode = parse_fit_settings(options).evidence
        holdout = None
        if setup["split"] == "train":
            # The detector has overfitted its training set, so the guard validates on other images.
            with _open_quietly(setup | {"split": "val", "annotations": None, "images": None}) as validation:
                holdout = validation.collector.ground_truth, collect_cached(validation.collector, feature_mode)
        detections = collect_cached(experiment.collector, feature_mode)
        if is_main_process():
            # A framework's file names are complete paths, so the image directory is empty.
            save_fit(experiment.collector.fit(detections, holdout, options, train_set), output, report, "")


def run_test(
    with_context: str | None,
    options: dict[str, Any],
    json: Path | None,
    report: Path | None,
    save_detections: Path | None,
    **setup: Any,
) -> None:
    """Evaluate a config's detector, and print the metrics.

    Args:
        with_context: the model file, "" for the default one, or None to evaluate only the raw detections.
        options: fields of `HookSettings`, which override the config's.
        json: the path for the metrics.
        report: the path of an HTML report.
        save_detections: the path for the detections, as COCO results.
        setup: the arguments of `open_experiment`.
    """
    outputs = [json, save_detections, report]
    check_outputs(outputs, [*_list_argument_paths(setup), with_context, get_default_model_path(setup["checkpoint"])])
    with join_process_group(), _open_quietly(setup) as experiment:
        hook = experiment.collector.hook
        hook.configure(options | ({"model": with_context} if with_context else {}))
        check_outputs(outputs, [*_list_dataset_paths(experiment), hook.settings.model])
        hook.enabled = with_context is not None
        active_model = hook.select_model(experiment.collector.detector)
        evaluation_result = experiment.test(
            experiment.fit_options.get("max_detections")
            or experiment.collector.max_detections
            or (active_model.calibrator.header.settings.max_detections if active_model else None)
        )
        if not is_main_process():
            return
    if experiment.collector.annotated_categories:
        evaluation_result.restrict_to_categories(experiment.collector.annotated_categories)
    print_line(evaluation_result)
    if json:
        write_json(json, evaluation_result.metrics)
    if save_detections:
        write_detections(save_detections, evaluation_result.detections["context" if hook.enabled else "raw"])
    if report:
        if evaluation_result.ground_truth is None:
            raise InputError("the dataset has no annotations, so there is nothing to report on; omit --report")
        images_by_id = {image.id: image for image in experiment.collector.ground_truth.images}
        ground_truth = evaluation_result.ground_truth.replace(
            images=[images_by_id.get(image.id, image) for image in evaluation_result.ground_truth.images]
        )
        calibrator = active_model.calibrator if active_model else None
        write_report(
            report,
            ground_truth,
            evaluation_result.detections,
            calibrator,
            "",
            evaluation_result.get_box_metrics(),
            max_detections=evaluation_result.max_detections,
            trust_model=True,
        )
        print_line(f"Wrote the report to {report}")


@contextmanager
def _open_quietly(setup: dict[str, Any]) -> Iterator[Experiment]:
    with warnings.catch_warnings():
        # Users cannot act on the frameworks' deprecation warnings, which would obscure the output.
        warnings.filterwarnings("ignore", "pkg_resources|torch.meshgrid|.*is deprecated")
        with open_experiment(**setup) as experiment:
            yield experiment


def _list_argument_paths(setup: dict[str, Any]) -> list[Any]:
    return [setup["config"], setup["checkpoint"], setup["annotations"], *setup["imports"]]


def _list_dataset_paths(experiment: Experiment) -> list[Any]:
    return [*experiment.annotation_files, *(image.file_name for image in experiment.collector.ground_truth.images)]
