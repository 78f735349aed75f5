# The default environment, for `make lint` and `make test-latest`. The Makefile adds the latest release of each library.
channels:
  - conda-forge
dependencies:
  - python=3.14 # as in .python-version: onnxruntime has no build for 3.15
  - pip
  - pip:
      - torch
