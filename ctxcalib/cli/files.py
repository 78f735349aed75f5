"""The implementations of the commands on files. `commands.py` describes their parameters."""

import logging
from itertools import chain
from pathlib import Path
from typing import Any, cast

from ctxcalib.audit import audit_annotations, correct_annotations
from ctxcalib.calibrator import Calibrator
from ctxcalib.cli.output import print_line
from ctxcalib.errors import InputError
from ctxcalib.evaluation import evaluate, evaluate_by_class
from ctxcalib.evaluation.detection_limit import describe_max_detections
from ctxcalib.evaluation.error_types import compute_error_costs
from ctxcalib.evaluation.summary import format_table
from ctxcalib.export import export_onnx
from ctxcalib.io.atomic_write import PathLike, check_outputs, write_json
from ctxcalib.io.class_names import read_class_names
from ctxcalib.io.class_numbering import list_index_numberings
from ctxcalib.io.datasets import load_unchecked_ground_truth, read_annotations, read_image_info
from ctxcalib.io.fused_results import write_fused_results
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.io.results import list_result_paths, open_results, read_detections
from ctxcalib.io.text_results import ResultsDirectory
from ctxcalib.io.validation import describe_disagreement
from ctxcalib.modeling.source_checks import require_source_count
from ctxcalib.report import write_report, write_review
from ctxcalib.runtime.devices import select_device
from ctxcalib.structures import Categories, GroundTruth
from ctxcalib.training.fitting import FitResult, fit_and_validate
from ctxcalib.training.head_data import TrainSet, build_train_set, find_train_set

logger = logging.getLogger("ctxcalib")

_PRINTED_FINDING_COUNT = 10
# The default model takes a few seconds for this many detections on a CPU, as long as starting CUDA does.
_MIN_GPU_ROW_COUNT = 500_000


def run_fit(
    annotations: Path,
    detections: list[Path],
    holdout: list[tuple[Path, Path]],
    images: Path | None,
    holdout_images: Path | None,
    train_annotations: Path | None,
    train_images: Path | None,
    output: Path,
    report: Path | None,
    device: str,
    options: dict[str, Any],
) -> None:
    """Run `ctxcalib fit`."""
    ground_truth = read_annotations(annotations, _check_directory(images))
    train_set = build_train_set(train_annotations, train_images, images or ground_truth.origin.image_directory)
    inputs = [path for source in chain(detections, *holdout) for path in list_result_paths(source)]
    inputs += _list_dataset_paths(ground_truth, images)
    holdout_data = None
    if holdout:
        if len({path for path, _ in holdout}) > 1:
            raise InputError("--holdout is repeated with different annotations; give the same file each time")
        holdout_data = read_annotations(holdout[0][0], holdout_images), [path for _, path in holdout]
        inputs += _list_dataset_paths(holdout_data[0], holdout_images or images)
    elif train_set is None and options.get("use_images", images is not None):
        train_set = find_train_set(ground_truth)
    check_outputs([output, report], inputs + list_train_set_paths(train_set))
    fit_result = fit_and_validate(
        ground_truth, detections, images, holdout_data, holdout_images, select_device(device), options, train_set
    )
    save_fit(fit_result, output, report, holdout_images or images)


def save_fit(fit_result: FitResult, output: Path, report: Path | None, images: PathLike | None) -> None:
    """Write a fit's model and, optionally, its report.

    Args:
        fit_result: the model, with its validation split before and after rescoring.
        output: the model's path.
        report: the report's path, or None for no report.
        images: the validation split's image directory, for the report.
    """
    fit_result.calibrator.save(output)
    print_line(f"Saved the model to {output}")
    if report:
        is_fused = fit_result.calibrator.header.sources and fit_result.raw.source_features is not None
        results = {"joined sources" if is_fused else "raw": fit_result.raw, "context": fit_result.result}
        write_report(report, fit_result.ground_truth, results, fit_result.calibrator, images, trust_model=True)
        print_line(f"Wrote the report to {report}")


def run_apply(
    model: Path,
    detections: list[Path],
    image_info: Path | None,
    images: Path | None,
    output: Path,
    device: str,
    options: dict[str, Any],
) -> None:
    """Run `ctxcalib apply`."""
    calibrator = Calibrator.load(model, **options)
    require_source_count(calibrator.header.sources, len(detections))
    source = image_info or images
    if source is None:
        raise InputError("the images' sizes are needed; give a data set with --image-info, or the images with --images")
    dataset = read_image_info(source, _check_directory(images), _infer_class_order(calibrator))
    if calibrator.embedder is not None:
        images = images or dataset.origin.image_directory
    files = [open_results(path, dataset) for path in detections]
    inputs = [model, *_list_dataset_paths(dataset, images)]
    has_directory = any(isinstance(file, ResultsDirectory) for file in files)
    is_json = output.name.lower().endswith((".json", ".json.gz"))
    if len(files) > 1 and has_directory and not is_json:
        raise InputError(
            f"several sources are written as COCO results; give an output that ends in .json, not {output}"
        )
    is_rewritten = len(files) == 1 and not (has_directory and is_json)
    if is_rewritten:
        files[0].check_output(output, inputs)
    else:
        check_outputs([output], [*inputs, *chain.from_iterable(map(list_result_paths, detections))])
    sources = [file.read(dataset, uses_pixels=calibrator.embedder is not None) for file in files]
    # Splits often number their files alike, and the wrong one would give wrong sizes and pixels.
    for path, table in zip(detections, sources, strict=True):
        if message := describe_disagreement(dataset, table):
            raise InputError(f"{path}: {message}. For another split, give data.yaml:SPLIT")
    raw, origin_rows = calibrator.merge(sources, [path.name for path in detections])
    prefers_gpu = calibrator.is_compute_bound or len(raw) >= _MIN_GPU_ROW_COUNT
    rescored = calibrator.rescore_rows(raw.to(select_device(device, prefers_gpu)), images).to("cpu")
    is_kept = calibrator.kept(rescored)
    if is_rewritten:
        files[0].rewrite(output, raw, rescored, is_kept)
    else:
        rows = slice(None) if is_kept is None else is_kept
        write_fused_results(output, files, sources, rescored[rows], origin_rows[rows])
    if fitted_count := sum(calibrator.find_fitted_images(raw.select_images(raw.image_index.unique()))):
        logger.info("%d of these images were used to fit the model, and were rescored out of fold", fitted_count)
    print_line(f"Wrote {len(rescored) if is_kept is None else int(is_kept.sum())} detections to {output}")


def run_eval(
    annotations: Path,
    detections: list[Path],
    json: Path | None,
    report: Path | None,
    images: Path | None,
    model: Path | None,
    max_detections: int | None,
) -> None:
    """Run `ctxcalib eval`."""
    if max_detections is not None and max_detections < 1:
        raise InputError(f"--max-detections must be at least 1, got {max_detections}")
    ground_truth = read_annotations(annotations, _check_directory(images))
    calibrator = Calibrator.load(model) if model else None
    result_paths = [path for source in detections for path in list_result_paths(source)]
    check_outputs([json, report], [model, *result_paths, *_list_dataset_paths(ground_truth, images)])
    if calibrator and max_detections is None:
        max_detections = calibrator.header.settings.max_detections
    results = {}
    metrics = {}
    details = {}
    for name in dict.fromkeys(map(str, detections)):
        results[name] = read_detections(name, ground_truth)
        metrics[name] = evaluate(ground_truth, results[name], max_detections=max_detections)
        if json:
            details[name] = {
                "classes": evaluate_by_class(ground_truth, results[name], max_detections=max_detections),
                "errors": compute_error_costs(ground_truth, results[name], max_detections),
            }
        if not report:
            # Only the report needs all of the files in memory at once.
            del results[name]
    print_line(format_table(metrics))
    print_line(f"AP counts up to {describe_max_detections(ground_truth, max_detections)}.")
    if json:
        write_json(json, {name: metrics[name] | details[name] for name in metrics})
    if report:
        write_report(report, ground_truth, results, calibrator, images, metrics, max_detections=max_detections)
        print_line(f"Wrote the report to {report}")


def run_audit(
    annotations: Path,
    detections: Path | None,
    output: Path,
    decisions: list[Path],
    report: Path | None,
    images: Path | None,
    device: str,
    report_from: int,
    options: dict[str, Any],
) -> None:
    """Run `ctxcalib audit`."""
    ground_truth = load_unchecked_ground_truth(annotations, _check_directory(images))
    inputs = [*list_result_paths(detections), *decisions, *_list_dataset_paths(ground_truth, images)]
    check_outputs([output, report], inputs)
    result = audit_annotations(
        ground_truth, detections, images=images, decisions=decisions, device=select_device(device), **options
    )
    write_json(output, result)
    lines = [
        f"{finding.score:.2f}  {finding.kind:<15}  image {finding.image_id}: {finding.reason}"
        for finding in result.findings[:_PRINTED_FINDING_COUNT]
    ]
    for line in lines + [omission.description for omission in result.omissions]:
        # Class names are user input, and may hold control characters.
        print_line("".join(character if character.isprintable() else "?" for character in line))
    print_line(f"Wrote {len(result.findings)} findings and the ranking of {len(result.images)} images to {output}")
    if report:
        write_review(report, ground_truth, result, images, report_from)
        print_line(f"Wrote the review page to {report}")


def run_correct(annotations: Path, decisions: list[Path], output: Path, images: Path | None) -> None:
    """Run `ctxcalib correct`."""
    action_counts = correct_annotations(annotations, decisions, output, _check_directory(images))
    summary = ", ".join(f"{action}: {count}" for action, count in action_counts.items())
    print_line(f"Wrote {output} ({summary or 'no decisions'})")


def run_export(model: Path, output: Path, drop_evidence: bool, classes: Path | None, options: dict[str, Any]) -> None:
    """Run `ctxcalib export`."""
    check_outputs([output], [model, classes])
    names = read_class_names(classes) if classes else None
    export_onnx(Calibrator.load(model, **options), output, drop_evidence=drop_evidence, classes=names)
    print_line(f"Wrote the graph to {output}")


def _infer_class_order(calibrator: Calibrator) -> Categories | None:
    """Return what a YOLO or VOC file's class indices mean if its data set has no class list, or None if in doubt."""
    header = calibrator.header
    if header.detector:
        return calibrator.detector_classes
    labels = sorted(range(len(header.categories)), key=list_index_numberings(header.categories, False)[0].__getitem__)
    # A class with id 0 that was never detected may be Roboflow's root, which the detector does not count.
    statistics = header.input_statistics
    if header.categories.ids[labels[0]] == 0 and not (statistics and statistics.class_counts[labels[0]]):
        return None
    return Categories.from_names(header.categories.names[label] for label in labels)


def _check_directory(image_directory: Path | None) -> Path | None:
    if image_directory is not None and not image_directory.is_dir():
        raise InputError(f"the --images directory {image_directory} does not exist; check the path")
    return image_directory


def list_train_set_paths(train_set: TrainSet | None) -> list[PathLike | None]:
    """Return the files of a training set whose images are in a directory."""
    return [] if train_set is None else _list_dataset_paths(train_set.annotations, cast(Path, train_set.images))


def _list_dataset_paths(dataset: GroundTruth, image_directory: Path | None) -> list[PathLike | None]:
    paths: list[PathLike | None] = [*dataset.origin.paths, image_directory]
    if image_directory := image_directory or dataset.origin.image_directory:
        paths += map(ImageReader(dataset.images, image_directory).find_path, range(len(dataset.images)))
    return paths
