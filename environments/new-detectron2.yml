# Detectron2 on a new Python, torch and numpy: `make test-new-detectron2`.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.10.*=cpu*
  - detectron2=0.6=cpu*
  - setuptools<81 # its model zoo needs pkg_resources
  - pip
