"""The framework registry, and the global state that the adapters restore."""

import logging
import sys

import pytest

from ctxcalib import InputError
from ctxcalib.adapters.common.logs import forward_logs
from ctxcalib.adapters.frameworks import FRAMEWORKS, ConfigMatch, Framework, detect_framework
from ctxcalib.adapters.loader import open_experiment


@pytest.mark.parametrize(
    ("file_name", "text", "expected"),
    [
        ("config.yaml", "_BASE_: base.yaml", "detectron2"),
        ("config.yml", "default_scope: mmdet", "mmdet"),
        ("config.py", "from .base import model", "detectron2"),
        ("config.py", "from .base import model\nwith read_base(): pass", "mmdet"),
        ("config.py", "model = dict()  # LazyCall", "mmdet"),
    ],
)
def test_framework_is_detected_from_config(file_name, text, expected, tmp_path):
    (tmp_path / file_name).write_text(text)
    assert detect_framework(tmp_path / file_name).package == expected


def test_unknown_config_suffix_is_rejected(tmp_path):
    (tmp_path / "config.toml").touch()
    with pytest.raises(InputError, match="not a supported config"):
        detect_framework(tmp_path / "config.toml")


def open_config(options):
    return options


def test_registered_framework_opens_config_and_sys_path_is_restored(tmp_path, monkeypatch):
    def match_config(suffix, text):
        return ConfigMatch.SUFFIX if suffix == ".toml" else ConfigMatch.NONE

    monkeypatch.setattr(FRAMEWORKS, "_entries", dict(FRAMEWORKS._entries))
    FRAMEWORKS.register("custom", Framework("Custom", "json", match_config, f"{__name__}:open_config"))
    for name in ("config.toml", "weights.pth", "custom_registrations.py"):
        (tmp_path / name).touch()
    original_path = sys.path.copy()
    imports = [str(tmp_path / "custom_registrations.py")]
    with open_experiment(
        tmp_path / "config.toml", str(tmp_path / "weights.pth"), split="val", imports=imports
    ) as options:
        assert options.config == tmp_path / "config.toml"
        assert sys.modules.pop("custom_registrations")
    assert sys.path == original_path


def test_log_forwarding_is_scoped(monkeypatch, caplog):
    logger = logging.getLogger("ctxcalib")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    level = logger.level

    def get_target():
        return logging.getLogger("framework")

    with caplog.at_level(logging.INFO, "framework"), forward_logs(get_target), forward_logs(get_target):
        logger.info("summary")
    assert caplog.record_tuples == [("framework", logging.INFO, "ctxcalib: summary")]
    assert (logger.handlers, logger.level, logger.propagate) == ([], level, True)
