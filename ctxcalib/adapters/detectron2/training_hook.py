"""Fitting the calibrator inside Detectron2's train loop."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, hooks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ctxcalib.adapters.common.collecting import DetectionCollector, fit_during_training, require_hook
from ctxcalib.adapters.common.logs import forward_logs
from ctxcalib.adapters.detectron2.augmentation import ContextRCNNWithTTA
from ctxcalib.adapters.detectron2.config import get_fit_options
from ctxcalib.adapters.detectron2.convert import load_dataset_ground_truth, load_train_annotations, read_predictions
from ctxcalib.adapters.detectron2.evaluator import ContextEvaluator, find_max_detections
from ctxcalib.adapters.detectron2.model_hook import get_framework_logger
from ctxcalib.adapters.detectron2.stock_evaluators import build_dataset_evaluator
from ctxcalib.calibrator import get_default_model_path
from ctxcalib.errors import InputError
from ctxcalib.settings import parse_fit_settings


def build_collector(model: nn.Module, dataset_name: str, loader: Any, config: Any = None) -> DetectionCollector:
    """Return a collector for `model`, which is the detector or its wrapper for test-time augmentation."""
    detector = model.model if isinstance(model, ContextRCNNWithTTA) else model
    ground_truth = load_dataset_ground_truth(dataset_name)
    return DetectionCollector(
        detector,
        ground_truth,
        loader,
        lambda inputs: read_predictions(inputs, model(inputs), bool(ground_truth.source_records)),
        _get_image_ids,
        config,
    )


def _get_image_ids(inputs: list[dict[str, Any]]) -> list[Any]:
    return [record["image_id"] for record in inputs]


class ContextFitHook(HookBase):
    """After the last step, fits a model for the final weights and saves it next to `model_final.pth`.

    Register it last. EvalHook's final evaluation comes after every hook's last step, and so uses the model.

    Args:
        dataset_name: the images to fit on, normally the validation set.
        build_loader: returns a test loader for a dataset name.
        output_dir: the checkpoint directory.
        holdout: if `dataset_name` is the training set, a validation set for the guard.
        train_datasets: the datasets on which the image head is trained; by default the trainer's `DATASETS.TRAIN`.
        options: the fields of `FitSettings`.
    """

    def __init__(
        self,
        dataset_name: str,
        build_loader: Callable[[str], Any],
        output_dir: str,
        holdout: str | None = None,
        train_datasets: Sequence[str] = (),
        **options: Any,
    ) -> None:
        parse_fit_settings(options)
        self._train_dataset_names = train_datasets
        self._dataset_names = [dataset_name, *([holdout] if holdout else [])]
        self._build_loader = build_loader
        self._output = get_default_model_path(Path(output_dir, "model_final.pth"))
        self._options = options

    @property
    def _detector(self) -> nn.Module:
        model = self.trainer.model
        return model.module if isinstance(model, DistributedDataParallel) else model

    def before_train(self) -> None:
        require_hook(self._detector).mark_training()

    def after_step(self) -> None:
        # Not in after_train, which also runs after a crash.
        if self.trainer.iter + 1 == self.trainer.max_iter:
            # Save the checkpoint first, in case the fit is killed.
            for hook in self.trainer._hooks[self.trainer._hooks.index(self) :]:
                if isinstance(hook, hooks.PeriodicCheckpointer):
                    hook.after_step()
            with forward_logs(get_framework_logger):
                fit_during_training(self._build_collectors, self._output, self._options)

    def _build_collectors(self) -> list[DetectionCollector]:
        collectors = [build_collector(self._detector, name, self._build_loader(name)) for name in self._dataset_names]
        cfg = self.trainer.cfg if isinstance(self.trainer, DefaultTrainer) else None
        train_dataset_names = self._train_dataset_names or (cfg.DATASETS.TRAIN if cfg else ())
        collectors[0].load_train_annotations = partial(load_train_annotations, train_dataset_names)
        if cfg and cfg.DATASETS.TEST:
            # DefaultTrainer itself has no evaluator.
            with contextlib.suppress(NotImplementedError):
                collectors[0].max_detections = find_max_detections(
                    self.trainer.build_evaluator(cfg, cfg.DATASETS.TEST[0])
                )
        return collectors


class ContextTrainer(DefaultTrainer):
    """DefaultTrainer with the evaluator wrapper and the training hook, for a config that has CONTEXT."""

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> ContextEvaluator:
        output_dir = str(Path(cfg.OUTPUT_DIR, "inference", dataset_name))
        max_detections = get_fit_options(cfg).get("max_detections")
        with forward_logs(get_framework_logger):
            evaluator = build_dataset_evaluator(
                dataset_name, output_dir, max_detections, kpt_oks_sigmas=cfg.TEST.KEYPOINT_OKS_SIGMAS
            )
        return ContextEvaluator(dataset_name, evaluator=evaluator)

    def build_hooks(self) -> list[HookBase]:
        cfg = self.cfg
        options = get_fit_options(cfg)
        test_dataset_name = next(iter(cfg.DATASETS.TEST), None)
        name = options.pop("dataset", None) or test_dataset_name
        if name is None or (name in cfg.DATASETS.TRAIN and test_dataset_name is None):
            raise InputError("the fit needs images that the detector is not trained on; set DATASETS.TEST")
        holdout = test_dataset_name if name in cfg.DATASETS.TRAIN and name != test_dataset_name else None
        hook = ContextFitHook(name, partial(self.build_test_loader, cfg), cfg.OUTPUT_DIR, holdout, **options)
        return [*super().build_hooks(), hook]
