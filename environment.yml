# Both frameworks on a CPU. `make env` builds it; conda, mamba and micromamba can too.
name: ctxcalib
channels:
  - conda-forge
dependencies:
  - python=3.10
  - pytorch=2.1.*=cpu*
  - detectron2=0.6=cpu*
  - mmcv=2.1.0=cpu*
  - mmdet=3.3.0
  - mmengine=0.10.7
  - numpy=1.23 # Detectron2's mask training fails on later ones
  - setuptools<81 # MMEngine needs pkg_resources
  - pip
