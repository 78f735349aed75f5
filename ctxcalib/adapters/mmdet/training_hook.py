"""Fitting the calibrator inside MMEngine's train loop."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner, load_checkpoint
from torch import nn

from ctxcalib.adapters.common.collecting import DetectionCollector, fit_during_training, require_hook
from ctxcalib.adapters.common.concatenation import JoinedDataset
from ctxcalib.adapters.common.distributed import gather
from ctxcalib.adapters.common.experiment import wrap_checkpoint_errors
from ctxcalib.adapters.common.logs import forward_logs
from ctxcalib.adapters.mmdet.config import build_dataloader_config, load_train_annotations
from ctxcalib.adapters.mmdet.convert import load_joined_dataset, read_image, read_predictions
from ctxcalib.adapters.mmdet.evaluator import find_max_detections
from ctxcalib.calibrator import Calibrator, get_default_model_path
from ctxcalib.errors import InputError
from ctxcalib.settings import parse_fit_settings


def get_detector(runner: Runner) -> nn.Module:
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return model.module if isinstance(model, BaseTTAModel) else model


def build_collector(
    runner: Runner, loader: Any, dataset: JoinedDataset, config: Any = None, detector: Any = None
) -> DetectionCollector:
    """Return a collector for `loader`, whose annotations are `dataset`. `detector` defaults to the runner's."""
    detector = detector or get_detector(runner)
    ground_truth = dataset.ground_truth
    run_step = runner.model.test_step if isinstance(runner.model, BaseTTAModel) else detector.val_step
    return DetectionCollector(
        detector,
        ground_truth,
        loader,
        lambda batch: dataset.assign_unique_ids(read_predictions(run_step(batch), bool(ground_truth.source_records))),
        partial(_get_image_ids, dataset),
        config,
        load_train_annotations=partial(load_train_annotations, runner.cfg),
    )


def _get_image_ids(dataset: JoinedDataset, batch: dict[str, Any]) -> list[Any]:
    samples = batch["data_samples"]
    # Test-time augmentation gives a batch for each view.
    return [
        dataset.get_unique_id(read_image(sample))
        for sample in (samples[0] if isinstance(samples[0], list | tuple) else samples)
    ]


@HOOKS.register_module()
class ContextFitHook(Hook):
    """Before the last validation, fits a model for the final weights and saves it next to their checkpoint.

    After training it does the same for the checkpoints of `save_best`. Equal weights are fitted on once.

    Args:
        split: the images to fit on: `val`, `test`, or `train`, for which the guard still validates on `val`.
        options: the fields of `FitSettings`.
    """

    # After EMAHook, whose weights are the checkpoint's and are only swapped in for validation.
    priority = "LOW"

    def __init__(self, split: str = "val", **options: Any) -> None:
        if split not in ("train", "val", "test"):
            raise InputError(f"split={split!r} is not supported; use train, val or test")
        parse_fit_settings(options)
        self._split = split
        self.options = options
        self._is_fit_pending = False
        self._fitted_models: dict[str, Calibrator] = {}

    def before_train(self, runner: Runner) -> None:
        if runner.val_loop is None:
            raise InputError("ContextFitHook fits during the last validation; give the config a val_dataloader")
        require_hook(get_detector(runner)).mark_training()
        self._is_fit_pending = True
        self._fitted_models = {}

    @forward_logs(MMLogger.get_current_instance)
    def before_val_epoch(self, runner: Runner) -> None:
        if self._is_fit_pending and runner.iter >= runner.max_iters:
            self._is_fit_pending = False
            checkpoint = runner.message_hub.get_info("last_ckpt") or Path(runner.work_dir, "final.pth")
            self._fit_checkpoint(runner, checkpoint, is_loaded=True)

    @forward_logs(MMLogger.get_current_instance)
    def after_train(self, runner: Runner) -> None:
        if self._is_fit_pending:
            self._is_fit_pending = False
            runner.logger.warning("training ended without a last validation; fit with `ctxcalib train` instead")
        # Only the main process has the paths, and it has written the files before it reaches the gather.
        runtime_info = runner.message_hub.runtime_info
        best_checkpoints = [path for key, path in runtime_info.items() if key.startswith("best_ckpt") and path]
        for checkpoint in gather(best_checkpoints)[0]:
            self._fit_checkpoint(runner, checkpoint, is_loaded=False)

    def _fit_checkpoint(self, runner: Runner, checkpoint: Any, is_loaded: bool) -> None:
        build_collectors = partial(self._build_collectors, runner, None if is_loaded else checkpoint)
        fit_during_training(build_collectors, get_default_model_path(checkpoint), self.options, self._fitted_models)

    def _build_collectors(self, runner: Runner, checkpoint: str | None) -> list[DetectionCollector]:
        detector = get_detector(runner)
        if checkpoint:
            detector = copy.deepcopy(detector)
            with wrap_checkpoint_errors(checkpoint):
                load_checkpoint(detector, checkpoint, map_location="cpu", logger=runner.logger)
        loaders = [] if self._split == "test" else [runner.val_dataloader]
        if self._split != "val":
            loaders.insert(0, runner.build_dataloader(build_dataloader_config(runner.cfg, self._split)))
        collectors = [
            build_collector(runner, loader, load_joined_dataset(loader.dataset), detector=detector)
            for loader in loaders
        ]
        collectors[0].max_detections = find_max_detections(runner.val_evaluator.metrics)
        return collectors
