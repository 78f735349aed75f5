"""The package is described in pyproject.toml. The configs stay at the top of the clone, and install inside it."""

from setuptools import find_packages, setup

CONFIGS = {f"ctxcalib.configs.{framework}": f"configs/{framework}" for framework in ("detectron2", "mmdet")}

setup(packages=[*find_packages(include=["ctxcalib*"]), *CONFIGS], package_dir=CONFIGS)
