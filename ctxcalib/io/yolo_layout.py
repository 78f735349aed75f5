"""Locating the images, the label files and the class names of a YOLO data set."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.class_names import CLASS_FILE_NAMES, find_class_file, read_class_names
from ctxcalib.io.image_paths import list_image_files, list_suffixes
from ctxcalib.io.json_file import read_utf8
from ctxcalib.io.text_rows import list_files, read_lines

YAML_SUFFIXES = (".yaml", ".yml")
_CONFIG_NAMES = ("data.yaml", "dataset.yaml", "data.yml")
_SPLIT_NAMES = ("train", "val", "valid", "test")
# The config is at most this many directories above the labels, as in labels/val and valid/labels.
_CONFIG_DEPTH = 2


class _Config(msgspec.Struct):
    names: list[str] | dict[int, str] = []
    nc: int = 0
    path: str = ""
    kpt_shape: list[int] = []
    train: str | list[str] = ""
    val: str | list[str] = ""
    valid: str | list[str] = ""
    test: str | list[str] = ""

    def get_class_names(self) -> list[str]:
        if isinstance(self.names, dict):
            return [self.names[index] for index in range(len(self.names))]
        return self.names or [str(index) for index in range(self.nc)]


class YoloLayout(NamedTuple):
    """Attributes:
    images, labels: each image's file, and its label file, which does not exist for a background image.
    class_names: empty if the data set lists none.
    keypoint_length: the number of values after each box.
    source_paths: the files and directories that define the data set.
    train_source: the path of the data set's training split, if this is another split of a config.
    """

    images: list[Path]
    labels: list[Path]
    class_names: list[str]
    keypoint_length: int
    source_paths: list[Path]
    train_source: str | None = None


def find_config(directory: Path) -> Path | None:
    return next((path for name in _CONFIG_NAMES if (path := directory / name).is_file()), None)


def locate_split(path: Path, split: str) -> YoloLayout:
    """Return the layout of one split of the config at `path`. Its `download` key is never run."""
    config = _read_config(path)
    splits = {name: entry for name in _SPLIT_NAMES if (entry := getattr(config, name)) not in ("", "null", "~", [])}
    entries = splits.get(split) or (splits.get("valid") if split == "val" else None)
    if not entries:
        raise InputError(f"{path} has no `{split}` split (it has {format_examples(splits)}); write {path}:SPLIT")
    sources = [
        _resolve_entry(path, config.path, entry) for entry in ([entries] if isinstance(entries, str) else entries)
    ]
    images = [image for source in sources for image in _list_split_images(source, path)]
    images = list(dict.fromkeys(images))
    labels = [_replace_last(image, "images", "labels").with_suffix(".txt") for image in images]
    train_source = f"{path}:train" if split != "train" and "train" in splits else None
    return _build_layout(images, labels, config, [path, *sources])._replace(train_source=train_source)


def locate_directory(directory: Path, image_directory: PathLike | None) -> YoloLayout:
    """Return the layout of a directory of labels, of images, or of both.

    Args:
        directory: it may also hold the two as `images` and `labels`.
        image_directory: where the images are, if `directory` holds labels with no images beside them.
    """
    directory = Path(os.path.abspath(directory))
    image_root = (
        directory / "images" if (directory / "images").is_dir() else _replace_last(directory, "labels", "images")
    )
    label_root = _replace_last(image_root, "images", "labels")
    if not label_root.is_dir():
        label_root = image_root
    images = list_image_files(image_root)
    if not images and image_directory is not None:
        image_root = Path(os.path.abspath(image_directory))
        images = list_image_files(image_root)
        label_root = directory
    if not images:
        raise InputError(
            f"{directory} is not a data set: there is no VOC XML file in it and no image in {image_root}. YOLO labels "
            "need their images for their sizes; give the data.yaml, or the images' directory with --images"
        )
    labels = [label_root / image.relative_to(image_root).with_suffix(".txt") for image in images]
    directories = [label_root, *label_root.parents[:_CONFIG_DEPTH]]
    class_file = find_class_file(directories[:1]) or next(filter(None, map(find_config, directories)), None)
    class_file = class_file or find_class_file(directories)
    config = _Config()
    if class_file:
        config = (
            _read_config(class_file) if class_file.suffix in YAML_SUFFIXES else _Config(read_class_names(class_file))
        )
    return _build_layout(images, labels, config, [directory, *filter(None, [class_file])])


def list_text_files(directory: Path) -> list[Path]:
    """Return the text files in `directory` that may hold boxes."""
    return [path for path in list_files(directory, [".txt"]) if path.name not in CLASS_FILE_NAMES]


def _build_layout(images: list[Path], labels: list[Path], config: _Config, sources: list[Path]) -> YoloLayout:
    source_paths = [*sources, *{path.parent for path in (*images, *labels)}, *labels]
    keypoint_length = math.prod(config.kpt_shape) if config.kpt_shape else 0
    return YoloLayout(images, labels, config.get_class_names(), keypoint_length, source_paths)


def _read_config(path: Path) -> _Config:
    try:
        # This loader keeps scalars as text, so that a class named `no` or `007` is not converted.
        content: Any = yaml.load(read_utf8(path), yaml.BaseLoader)
        fields = {key: value for key, value in dict(content).items() if value != ""}
        config = msgspec.convert(fields, _Config, strict=False, str_keys=True)
        config.get_class_names()
    except InputError:
        raise
    except (yaml.YAMLError, TypeError, ValueError, KeyError, RecursionError) as error:
        raise InputError(
            f"{path} is not a YOLO data set: {error}; expected `val`, and `names` as a list or by index from 0"
        ) from error
    return config


def _resolve_entry(config_path: Path, root: str, entry: str) -> Path:
    """Return an existing path. A config from another machine is resolved by its entry's longest suffix."""
    directory = Path(os.path.abspath(config_path)).parent
    root, entry = (text.replace("\\", "/") for text in (root, entry))
    # A last component alone, such as `images`, could name another split.
    min_length = min(len([part for part in entry.split("/") if part not in ("", ".", "..")]), 2)
    suffixes = [
        suffix
        for suffix in list_suffixes(f"{root}/{entry}")
        if suffix.count("/") + 1 >= min_length and ".." not in suffix
    ]
    # Roboflow writes ../valid/images for a directory beside the config, so that directory comes first.
    candidates = [
        directory / root / entry.removeprefix("../"),
        directory / root / entry,
        Path(root, entry) if root else None,
    ]
    candidates += [directory / suffix for suffix in suffixes] + [directory.parent / "datasets" / root / entry]
    for candidate in filter(None, candidates):
        if os.path.exists(candidate):
            return Path(os.path.abspath(candidate))
    raise InputError(f"{config_path}: cannot find {entry!r} under {directory / root}; correct `path` or that entry")


def _list_split_images(source: Path, config_path: Path) -> Sequence[Path]:
    if source.is_dir():
        images = list_image_files(source)
    else:
        lines = filter(None, map(str.strip, read_lines(source)))
        images = [_resolve_entry(source if line.startswith("./") else config_path, "", line) for line in lines]
    if not images:
        raise InputError(f"{config_path}: {source} has no images; YOLO labels need their images for their sizes")
    return images


def _replace_last(path: Path, old: str, new: str) -> Path:
    """Replace the last component `old`, if there is one. This is how Ultralytics finds an image's labels."""
    parts = list(path.parts)
    if old in parts:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)
