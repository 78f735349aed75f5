# The newest Python and torch without a framework, on which `make test-package` installs the package.
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - pip:
      - torch
