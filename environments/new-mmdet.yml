# The base for MMDetection's maintained fork, which the Makefile puts on top: `make test-new-mmdet`.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch=2.10.*=cpu*
  - torchvision=*=cpu*
  - mmcv=2.2.0=cpu*
  - mmdet=3.3.0
  - scikit-image # for imaug, whose pins on OpenCV would fight conda's
  - pip
