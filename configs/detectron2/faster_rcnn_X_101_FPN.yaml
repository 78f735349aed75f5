# For the model zoo's COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x.
_BASE_: faster_rcnn_R_50_FPN.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/FAIR/X-101-32x8d.pkl
  PIXEL_STD: [57.375, 57.120, 58.395]
  RESNETS: {DEPTH: 101, NUM_GROUPS: 32, WIDTH_PER_GROUP: 8, STRIDE_IN_1X1: false}
