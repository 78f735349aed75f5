# For the model zoo's COCO-Detection/faster_rcnn_R_50_C4_3x.
_BASE_: base.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
