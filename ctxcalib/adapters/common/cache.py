"""A cache of detections, keyed by a hash of all their inputs."""

import hashlib
import inspect
import json
import logging
import sys
import uuid
from pathlib import Path
from typing import Any

import msgspec
import torch

import ctxcalib
from ctxcalib.adapters.common.collecting import DetectionCollector
from ctxcalib.errors import InputError
from ctxcalib.io.safetensors_file import load_tensors, save_tensors
from ctxcalib.modeling.metadata import FORMAT_VERSION
from ctxcalib.runtime.fingerprint import compute_tensor_digest
from ctxcalib.settings import DetectorFeatureMode
from ctxcalib.structures import Detections, Image

logger = logging.getLogger("ctxcalib")


class _CacheHeader(msgspec.Struct):
    images: list[Image]
    format_version: int = 1


class DetectionCache:
    """Detections for the same weights, config, images and source code of the modules in `module_names`."""

    def __init__(
        self, collector: DetectionCollector, feature_mode: DetectorFeatureMode, directory: Path, module_names: list[str]
    ) -> None:
        self._categories = collector.ground_truth.categories
        self._directory = directory / (_compute_cache_key(collector, module_names) + "-maps" * (feature_mode == "maps"))
        self._is_writable = True

    def load(self) -> list[Detections]:
        parts = []
        for path in sorted(self._directory.glob("*.safetensors")):
            try:
                header, columns = load_tensors(path, "detections", _CacheHeader, 1)
            except InputError:
                logger.warning("the saved detections in %s are damaged, so the detector runs again", path)
                path.unlink()
            else:
                fields: dict[str, Any] = columns | {
                    "source_records": msgspec.msgpack.decode(columns["source_records"].numpy().data)
                }
                parts.append(Detections(images=header.images, categories=self._categories, **fields))
        if parts:
            logger.info("reusing the detections saved in %s", self._directory)
        return parts

    def add(self, part: Detections) -> None:
        path = self._directory / f"{uuid.uuid4().hex}.safetensors"
        encoded_records = torch.frombuffer(bytearray(msgspec.msgpack.encode(part.source_records)), dtype=torch.uint8)
        try:
            if self._is_writable:
                save_tensors(
                    path,
                    "detections",
                    _CacheHeader(list(part.images)),
                    part.get_columns() | {"source_records": encoded_records},
                )
        except OSError as error:
            self._is_writable = False
            logger.warning("could not save the detections (%s); choose another directory with --cache-dir", error)


def _compute_cache_key(collector: DetectionCollector, module_names: list[str]) -> str:
    modules = {*module_names, *(type(module).__module__ for module in collector.detector.modules())}
    state = collector.detector.state_dict()
    parts = {
        "versions": [ctxcalib.__version__, FORMAT_VERSION, torch.__version__],
        "weights": {
            name: compute_tensor_digest(value).hex() for name, value in state.items() if torch.is_tensor(value)
        },
        "config": collector.config,
        "source_records": bool(collector.ground_truth.source_records),
        "code": {name: _hash_file(getattr(sys.modules.get(name), "__file__", None)) for name in sorted(modules)},
        "images": [(image, _get_size_and_mtime(Path(image.file_name))) for image in collector.ground_truth.images],
    }
    return hashlib.sha256(json.dumps(parts, default=_serialize_config_value).encode()).hexdigest()[:32]


def _hash_file(path: str | None) -> str | None:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path and Path(path).is_file() else None


def _get_size_and_mtime(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _serialize_config_value(value: Any) -> Any:
    """Serialize a config's classes and functions by name and source hash, since their repr varies between runs."""
    if inspect.isclass(value) or inspect.isroutine(value):
        code = getattr(inspect.unwrap(value), "__code__", None)
        file = code.co_filename if code else getattr(inspect.getmodule(value), "__file__", None)
        return [value.__qualname__, _hash_file(file)]
    return repr(value)
