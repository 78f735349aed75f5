"""Running an unmodified config from the command line."""

import contextlib
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import load_coco_json
from detectron2.evaluation import inference_on_dataset
from detectron2.modeling import build_model
from detectron2.utils.file_io import PathManager
from omegaconf import OmegaConf
from torch import nn

from ctxcalib.adapters.common.annotation_remapping import write_normalized_annotations
from ctxcalib.adapters.common.collecting import DetectionCollector
from ctxcalib.adapters.common.comparison import EvaluationResult
from ctxcalib.adapters.common.experiment import (
    ExperimentOptions,
    ProgressLoader,
    suppress_stdout,
    warn_about_unused_evaluator,
    wrap_checkpoint_errors,
    wrap_errors,
    wrap_evaluator_errors,
)
from ctxcalib.adapters.common.ground_truth import check_images
from ctxcalib.adapters.detectron2.augmentation import ContextRCNNWithTTA
from ctxcalib.adapters.detectron2.config import (
    add_context,
    add_context_config,
    check_context_keys,
    get_fit_options,
    wrap_evaluator,
)
from ctxcalib.adapters.detectron2.convert import load_categories, load_train_annotations
from ctxcalib.adapters.detectron2.evaluator import ContextEvaluator
from ctxcalib.adapters.detectron2.stock_evaluators import build_dataset_evaluator
from ctxcalib.adapters.detectron2.training_hook import build_collector
from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.atomic_write import write_bytes
from ctxcalib.io.datasets import read_image_info
from ctxcalib.structures import Categories

_DATA_REMEDY = "register it in a module given to --import, or give --annotations and --images"


class _Experiment:
    """The base class for YAML and lazy configs. Subclasses read the config and set the attributes."""

    config: Any
    fit_options: dict[str, Any]
    evaluator_arguments: dict[str, Any]
    train_dataset_names: Any

    def __init__(self, options: ExperimentOptions) -> None:
        self._options = options
        # iopath's telemetry, where it has any, is broken in some builds, and prints a traceback.
        if hasattr(PathManager, "set_logging"):
            PathManager.set_logging(False)
        with wrap_errors(f"read {options.config}", "fix the config or its overrides, or add --import"):
            self._load_config()
        with wrap_errors(f"build the detector of {options.config}", "fix the config, or add --import"):
            detector = self._build_detector()
        with wrap_checkpoint_errors(options.checkpoint):
            DetectionCheckpointer(detector).load(options.checkpoint)
        with wrap_errors(f"load the dataset {self._dataset_name}", _DATA_REMEDY):
            annotated_categories = self._register_annotations(detector)
            self._model = self._wrap_for_tta(detector).eval()
            self.collector: DetectionCollector = build_collector(
                self._model, self._dataset_name, self._build_loader(), [self.config, options.tta]
            )
        self.collector.annotated_categories = annotated_categories
        self.collector.load_train_annotations = partial(load_train_annotations, self.train_dataset_names)
        self.collector.max_detections = self.evaluator_arguments.get("max_dets_per_image")
        if options.tta:
            self.collector.hook.mark_augmented()
        self.annotation_files = [MetadataCatalog.get(self._dataset_name).get("json_file")]
        check_images(self.collector.ground_truth.images)

    def _load_config(self) -> None:
        raise NotImplementedError

    def _build_detector(self) -> nn.Module:
        raise NotImplementedError

    def _build_loader(self) -> Any:
        raise NotImplementedError

    def _wrap_for_tta(self, detector: nn.Module) -> nn.Module:
        if self._options.tta:
            raise InputError("Detectron2 has test-time augmentation only for YAML configs; omit --tta")
        return detector

    def _choose_dataset(self, configured: Any) -> str:
        options = self._options
        names = [configured] if isinstance(configured, str) else list(configured)
        if options.annotations is None:
            if not names:
                raise InputError(f"{options.config} names no {options.split} dataset; {_DATA_REMEDY}")
            if len(names) > 1:
                raise InputError(
                    f"{options.config} names the datasets {format_examples(names)}; choose one with an override"
                )
            if names[0] not in DatasetCatalog:
                raise InputError(f"the dataset {names[0]} is not registered; {_DATA_REMEDY}")
            self._dataset_name: str = names[0]
            return self._dataset_name
        self._configured_dataset_name = names[0] if names else None
        self._dataset_name = f"ctxcalib_{uuid.uuid4().hex}"
        return self._dataset_name

    def _register_annotations(self, detector: nn.Module) -> Categories | None:
        options = self._options
        configured_categories = None
        if options.annotations is None:
            return None
        if self._configured_dataset_name:
            with contextlib.suppress(KeyError, OSError, InputError):
                configured_categories = load_categories(self._configured_dataset_name)
        # A config that was changed to other classes often still names COCO.
        class_count = getattr(getattr(detector, "roi_heads", detector), "num_classes", None)
        file_categories = read_image_info(options.annotations, options.images).categories
        if (
            configured_categories
            and class_count in (None, len(configured_categories))
            and max(file_categories.map_labels_to(configured_categories)) >= 0
        ):
            classes = configured_categories.names
        elif len(file_categories) >= (class_count or 0):
            by_id = sorted(
                zip(file_categories.ids, file_categories.names, strict=True),
                key=lambda pair: (type(pair[0]) is str, pair[0]),
            )
            classes = tuple(name for _, name in by_id)
        else:
            raise InputError(
                f"the detector has {class_count} classes and {options.annotations} lists {len(file_categories)}; "
                "list them all, or name a registered dataset with the detector's classes in the config"
            )
        annotated_categories = write_normalized_annotations(
            options.annotations, options.normalized_annotations, classes, str(options.images)
        )
        _register_normalized_annotations(self._dataset_name, options.normalized_annotations, str(options.images))
        return annotated_categories

    def _build_evaluator(self, max_detections: int | None) -> ContextEvaluator:
        arguments: dict[str, Any] = self.evaluator_arguments | {"max_dets_per_image": max_detections}
        evaluator = build_dataset_evaluator(self._dataset_name, str(self._options.work_dir), **arguments)
        return ContextEvaluator(self._dataset_name, evaluator=evaluator)

    def _warn_about_replaced_dataset(self) -> None:
        """Warn if `--annotations` has replaced a dataset whose metadata names an evaluator other than COCO's."""
        if self._options.annotations is not None and self._configured_dataset_name:
            metadata = MetadataCatalog.get(self._configured_dataset_name)
            if metadata.get("build_evaluator") or metadata.get("evaluator_type", "coco") != "coco":
                warn_about_unused_evaluator(f"evaluator of {self._configured_dataset_name}")

    def test(self, max_detections: int | None) -> EvaluationResult:
        self._warn_about_replaced_dataset()
        with wrap_evaluator_errors(), suppress_stdout():
            evaluator = self._build_evaluator(max_detections)
        evaluator.max_detections = max_detections
        with suppress_stdout():
            inference_on_dataset(self._model, ProgressLoader(self.collector.batches), evaluator)
        assert evaluator.evaluation_result is not None
        return evaluator.evaluation_result


class _YamlExperiment(_Experiment):
    def _load_config(self) -> None:
        options = self._options
        cfg = add_context_config(get_cfg())
        self._cfg = cfg
        # Projects add custom keys, which only their scripts declare.
        cfg.set_new_allowed(True)
        cfg.merge_from_file(str(options.config))
        cfg.MODEL.DEVICE = _select_device(cfg.MODEL.DEVICE)
        overrides = _split_overrides(options.overrides)
        check_context_keys(overrides[::2])
        cfg.merge_from_list(overrides)
        if cfg.MODEL.META_ARCHITECTURE != "ContextDetector":
            cfg.CONTEXT.DETECTOR = cfg.MODEL.META_ARCHITECTURE
            cfg.MODEL.META_ARCHITECTURE = "ContextDetector"
        cfg.MODEL.WEIGHTS = options.checkpoint
        self.fit_options = {name: value for name, value in get_fit_options(cfg).items() if name != "dataset"}
        self.evaluator_arguments = {"kpt_oks_sigmas": cfg.TEST.KEYPOINT_OKS_SIGMAS}
        self.config = {name: cfg[name] for name in cfg if name not in ("CONTEXT", "OUTPUT_DIR", "SOLVER", "DATASETS")}
        self.config["proposals"] = cfg.DATASETS.PROPOSAL_FILES_TEST, cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
        self.train_dataset_names = cfg.DATASETS.TRAIN
        cfg.DATASETS.TEST = (self._choose_dataset(cfg.DATASETS["TRAIN" if options.split == "train" else "TEST"]),)

    def _build_detector(self) -> nn.Module:
        return build_model(self._cfg)

    def _wrap_for_tta(self, detector: nn.Module) -> nn.Module:
        return ContextRCNNWithTTA(self._cfg, detector) if self._options.tta else detector

    def _build_loader(self) -> Any:
        return build_detection_test_loader(self._cfg, self._dataset_name)


class _LazyExperiment(_Experiment):
    def _load_config(self) -> None:
        options = self._options
        cfg = LazyConfig.load(str(options.config))
        self._cfg = cfg
        add_context(cfg.model)
        LazyConfig.apply_overrides(cfg, list(options.overrides))
        cfg.model.context.checkpoint = options.checkpoint
        loaders = cfg.dataloader
        self.fit_options = _to_container(cfg.context_fit) if "context_fit" in cfg else {}
        self.config = {
            "model": {key: value for key, value in _to_container(cfg.model).items() if key != "context"},
            "loader": {key: value for key, value in _to_container(loaders.test).items() if key != "dataset"},
        }
        wrap_evaluator(loaders)
        evaluator = _to_container(loaders.evaluator) if OmegaConf.is_dict(loaders.get("evaluator")) else {}
        cfg.model.context.model = cfg.model.context.model or evaluator.get("model")
        self.evaluator_arguments = {key: evaluator[key] for key in _EVALUATOR_ARGUMENTS if key in evaluator}
        self.train_dataset_names = OmegaConf.select(loaders, "train.dataset.names", default=())
        split = loaders.train if options.split == "train" else loaders.test
        dataset_name = self._choose_dataset(split.dataset.names)
        loaders.test.dataset.names = dataset_name
        cfg.model.context.dataset_name = dataset_name
        loaders.test.dataset.filter_empty = False

    def _build_detector(self) -> nn.Module:
        return instantiate(self._cfg.model).to(
            _select_device(OmegaConf.select(self._cfg, "train.device", default="cuda"))
        )

    def _build_loader(self) -> Any:
        return instantiate(self._cfg.dataloader.test)

    def _build_evaluator(self, max_detections: int | None) -> ContextEvaluator:
        options = self._options
        node = self._cfg.dataloader.get("evaluator")
        if not node:
            return super()._build_evaluator(max_detections)
        if node._target_ is ContextEvaluator and "evaluator" not in node:
            arguments: dict[str, Any] = self.evaluator_arguments | {"max_dets_per_image": max_detections}
            return ContextEvaluator(self._dataset_name, output_dir=str(options.work_dir), **arguments)
        is_for_other_split = options.split == "train" and node.get("dataset_name") != self._dataset_name
        if options.annotations is not None or is_for_other_split:
            warn_about_unused_evaluator(node.get("evaluator_type", "evaluator"))
            return super()._build_evaluator(max_detections)
        if "output_dir" in node:
            node.output_dir = str(options.work_dir)
        return instantiate(node)


_EVALUATOR_ARGUMENTS = ("tasks", "max_dets_per_image", "use_fast_impl", "kpt_oks_sigmas", "allow_cached_coco")


def _register_normalized_annotations(name: str, path: Path, image_directory: str) -> None:
    """Detectron2's loader rejects annotations with `ignore`, so it reads a copy without them."""
    content = msgspec.json.decode(path.read_bytes())
    content["annotations"] = [row for row in content.get("annotations", []) if not row.get("ignore")]
    loader_path = path.with_suffix(".loader.json")
    write_bytes(loader_path, [msgspec.json.encode(content)])
    DatasetCatalog.register(name, partial(load_coco_json, str(loader_path), image_directory, name))
    MetadataCatalog.get(name).set(json_file=str(path), image_root=image_directory, evaluator_type="coco")


def _to_container(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True)


def _select_device(device: str) -> str:
    return device if torch.cuda.is_available() or not device.startswith("cuda") else "cpu"


def _split_overrides(overrides: Any) -> list[str]:
    """Convert overrides, given as `KEY VALUE` or `KEY=VALUE`, to the list that `merge_from_list` takes."""
    tokens: list[str] = []
    for token in overrides:
        tokens += token.split("=", 1) if len(tokens) % 2 == 0 else [token]
    return tokens


def open_config(options: ExperimentOptions) -> _Experiment:
    return _LazyExperiment(options) if options.config.suffix == ".py" else _YamlExperiment(options)
