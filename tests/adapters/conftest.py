import os
from importlib.util import find_spec


def pytest_ignore_collect(collection_path):
    """Outside CI, skip the tests of a framework that is not installed."""
    framework = {"d2": "detectron2", "mm": "mmdet"}.get(collection_path.name)
    return True if framework and not os.environ.get("CI") and find_spec(framework) is None else None
