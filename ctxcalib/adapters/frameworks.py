"""The registry of frameworks. Detecting a config's framework imports none of them."""

import re
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from ctxcalib.errors import InputError
from ctxcalib.registry import Registry

_YAML_SUFFIXES = (".yaml", ".yml")


class ConfigMatch(IntEnum):
    """How strongly a config file indicates a framework."""

    NONE = 0
    SUFFIX = 1
    SYNTAX = 2
    KEYS = 3


class Framework(NamedTuple):
    """An entry of `FRAMEWORKS`.

    Attributes:
        display_name: the name in messages.
        package: the top-level package that must be installed.
        match_config: takes a config's suffix and its text without comments.
        opener: the "module:attribute" path of a function from `ExperimentOptions` to an `Experiment`.
    """

    display_name: str
    package: str
    match_config: Callable[[str, str], ConfigMatch]
    opener: str


def _match_detectron2_config(suffix: str, text: str) -> ConfigMatch:
    if suffix in _YAML_SUFFIXES:
        return ConfigMatch.SUFFIX
    # Lazy configs inherit by importing; MMEngine's do so only inside `read_base`.
    if suffix == ".py" and re.search(r"^(from|import)\s.*\bdetectron2\b|^from\s+\.|\bLazyCall\b", text, re.M):
        return ConfigMatch.SYNTAX
    return ConfigMatch.NONE


def _match_mmdet_config(suffix: str, text: str) -> ConfigMatch:
    if suffix == ".py":
        has_keys = re.search(r"^(_base_|default_scope|test_dataloader)\s*=|\bread_base\b", text, re.M)
        return ConfigMatch.KEYS if has_keys else ConfigMatch.SUFFIX
    if suffix in _YAML_SUFFIXES and re.search(r"^(_base_|default_scope|test_dataloader):", text, re.M):
        return ConfigMatch.KEYS
    return ConfigMatch.NONE


DETECTRON2 = Framework(
    "Detectron2", "detectron2", _match_detectron2_config, "ctxcalib.adapters.detectron2.experiment:open_config"
)
MMDETECTION = Framework("MMDetection", "mmdet", _match_mmdet_config, "ctxcalib.adapters.mmdet.experiment:open_config")
FRAMEWORKS = Registry("framework", {"detectron2": f"{__name__}:DETECTRON2", "mmdet": f"{__name__}:MMDETECTION"})


def detect_framework(config: Path) -> Framework:
    """Return the framework that matches `config` best. A tie goes to the one registered last."""
    if not config.is_file():
        raise InputError(f"the config {config} does not exist; check the path")
    text = re.sub(r"#.*", "", config.read_text(errors="replace"))
    frameworks: list[Framework] = [FRAMEWORKS.get(name) for name in FRAMEWORKS.list_names()]
    best = max(reversed(frameworks), key=lambda framework: framework.match_config(config.suffix, text))
    if not best.match_config(config.suffix, text):
        names = " or ".join(framework.display_name for framework in frameworks)
        raise InputError(f"{config} is not a supported config; pass a .yaml or .py file of {names}")
    return best
