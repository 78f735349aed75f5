"""Running an unmodified config from the command line."""

import contextlib
import uuid
from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS, MODELS, RUNNERS
from mmengine.config import Config, DictAction
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ctxcalib.adapters.common.annotation_remapping import write_normalized_annotations
from ctxcalib.adapters.common.comparison import Comparison, EvaluationResult
from ctxcalib.adapters.common.experiment import (
    ExperimentOptions,
    suppress_stdout,
    wrap_checkpoint_errors,
    wrap_errors,
    wrap_evaluator_errors,
)
from ctxcalib.adapters.common.ground_truth import check_images
from ctxcalib.adapters.mmdet.config import ContextDetector, build_dataloader_config, select_evaluation_split
from ctxcalib.adapters.mmdet.convert import (
    get_dataset_categories,
    list_dataset_configs,
    list_datasets,
    load_joined_dataset,
)
from ctxcalib.adapters.mmdet.evaluator import EvaluatorPair
from ctxcalib.adapters.mmdet.evaluator_config import EvaluatorConfig, resolve_type
from ctxcalib.adapters.mmdet.lazy_imports import restore_lazy_imports
from ctxcalib.adapters.mmdet.training_hook import ContextFitHook, build_collector
from ctxcalib.errors import InputError
from ctxcalib.runtime.progress import track_progress
from ctxcalib.structures import Categories

_PATH_KEYS = ("ann_file", "data_root", "data_prefix")


class _Experiment:
    def __init__(self, options: ExperimentOptions) -> None:
        with wrap_errors(f"read {options.config}", "fix the config or its overrides, or add --import"):
            cfg, self._evaluator_config, annotated_categories = _load_config(options)
        with wrap_errors(f"build the detector of {options.config}", "fix the config, or add --import"):
            runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
            self._runner = runner
            runner.call_hook("before_run")
        with wrap_checkpoint_errors(options.checkpoint):
            runner.load_or_resume()
        config_dict = cfg.to_dict()
        config = {
            "model": {
                key: value
                for key, value in config_dict["model"].get("module", config_dict["model"]).items()
                if key != "context"
            },
            "tta": options.tta and config_dict["tta_model"],
            "datasets": [
                {key: value for key, value in dataset.items() if key not in _PATH_KEYS}
                for dataset in list_dataset_configs(config_dict["test_dataloader"]["dataset"])
            ],
            "others": [cfg.test_dataloader.get("batch_size"), config_dict["test_cfg"]],
        }
        with wrap_errors("load the dataset", "fix its paths, or pass --annotations and --images"), suppress_stdout():
            loader = runner.test_dataloader
            self._dataset = load_joined_dataset(loader.dataset)
            self.collector = build_collector(runner, loader, self._dataset, config)
        self.collector.annotated_categories = annotated_categories
        self.collector.max_detections = self._evaluator_config.find_max_detections()
        if options.tta:
            self.collector.hook.mark_augmented()
        self.annotation_files = [getattr(part, "ann_file", None) for part in list_datasets(loader.dataset)]
        check_images(self.collector.ground_truth.images)
        self.fit_options = next((hook.options for hook in runner.hooks if isinstance(hook, ContextFitHook)), {})

    def test(self, max_detections: int | None) -> EvaluationResult:
        with wrap_evaluator_errors(), suppress_stdout():
            metric = EvaluatorPair(*self._evaluator_config.build_evaluators(), Comparison(None, {}), self._dataset)
        loop = self._runner.test_loop
        loop.evaluator = Evaluator(metric)
        loop.evaluator.dataset_meta = loop.dataloader.dataset.metainfo
        metric.max_detections = max_detections
        self._runner.register_hook(_ProgressHook())
        with suppress_stdout():
            self._runner.test()
        assert metric.evaluation_result is not None
        return metric.evaluation_result


class _ProgressHook(Hook):
    def before_test_epoch(self, runner: Runner) -> None:
        self._steps = iter(track_progress(range(len(runner.test_dataloader)), "running the detector"))

    def before_test_iter(self, runner: Runner, **_: Any) -> None:
        next(self._steps)

    def after_test_epoch(self, runner: Runner, **_: Any) -> None:
        next(self._steps, None)


def _load_config(options: ExperimentOptions) -> tuple[Config, EvaluatorConfig, Categories | None]:
    cfg = Config.fromfile(options.config)
    if invalid := [override for override in options.overrides if "=" not in override]:
        raise InputError(f"the override {invalid[0]!r} has no value; write key=value")
    pairs = (override.split("=", 1) for override in options.overrides)
    cfg.merge_from_dict({key: DictAction._parse_iterable(value) for key, value in pairs})
    if options.tta and not (cfg.get("tta_model") and cfg.get("tta_pipeline")):
        raise InputError(f"{options.config} has no tta_model and tta_pipeline; add them, or omit --tta")
    # A pure-Python config has no default scope, so the types that are added here name theirs.
    if resolve_type(cfg.model, MODELS) is not ContextDetector:
        cfg.model.update(type="mmdet.ContextDetector", detector_type=cfg.model.type)
    configured_evaluator = cfg.get(f"{select_evaluation_split(cfg, options.split)}_evaluator")
    cfg.test_dataloader = build_dataloader_config(cfg, options.split)
    datasets = list_dataset_configs(cfg.test_dataloader.dataset)
    if options.tta:
        for dataset in datasets:
            dataset.pipeline = cfg.tta_pipeline
    annotated_categories = None
    if options.annotations is not None:
        annotated_categories = _replace_dataset(datasets[0], options.annotations, options)
        cfg.test_dataloader.dataset = datasets[0]
    evaluator_config = EvaluatorConfig(configured_evaluator, options, list_dataset_configs(cfg.test_dataloader.dataset))
    # Only `test` needs the evaluator, which may be slow to build or need further packages.
    cfg.test_evaluator = []
    if evaluator_config.hook_options:
        cfg.model.context = {**evaluator_config.hook_options, **cfg.model.get("context", {})}
    if options.tta:
        cfg.model = {**cfg.tta_model, "module": cfg.model}
    cfg.test_cfg = cfg.get("test_cfg") or cfg.get("val_cfg") or {}
    cfg.merge_from_dict(
        {"load_from": options.checkpoint, "resume": False, "work_dir": str(options.work_dir), "log_level": "WARNING"}
    )
    # Under torchrun the process group already exists, and testing needs no model wrapper.
    cfg.launcher = "none"
    # Do not log to the user's tracking services. MMEngine reuses a visualizer or logger with a known name.
    name = f"ctxcalib_{uuid.uuid4().hex}"
    cfg.experiment_name = name
    cfg.visualizer = {"type": "mmdet.DetLocalVisualizer", "name": name, "vis_backends": [{"type": "LocalVisBackend"}]}
    restore_lazy_imports(cfg._cfg_dict)
    # A Runner prints its config five times, and yapf takes seconds for each.
    object.__setattr__(cfg, "_format_python_code", False)
    return cfg, evaluator_config, annotated_categories


def _replace_dataset(dataset: Any, annotations: Path, options: ExperimentOptions) -> Categories:
    dataset_class = resolve_type(dataset, DATASETS)
    classes = dataset_class._load_metainfo(dataset.get("metainfo")).get("classes")
    # The config's annotation file, if available, defines the label order of the detector's training.
    with contextlib.suppress(InputError, KeyError):
        classes = get_dataset_categories(DATASETS.build({**dataset, "lazy_init": True})).names
    annotated_categories = write_normalized_annotations(
        annotations, options.normalized_annotations, classes, str(options.images)
    )
    if not issubclass(dataset_class, CocoDataset):
        pipeline = dataset.pipeline
        dataset.clear()
        dataset.update(type="mmdet.CocoDataset", pipeline=pipeline, test_mode=True)
    dataset.update(data_root="", ann_file=str(options.normalized_annotations), indices=None)
    dataset["data_prefix"] = {"img": str(options.images)}
    dataset["metainfo"] = {"classes": classes or annotated_categories.names}
    return annotated_categories


def open_config(options: ExperimentOptions) -> _Experiment:
    return _Experiment(options)
