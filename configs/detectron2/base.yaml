# COCO's 3x schedule with the hook enabled, and the 0.05 score threshold and 100 detections of the calibration CNN's paper.
VERSION: 2
MODEL:
  META_ARCHITECTURE: ContextDetector
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.05
CONTEXT:
  DETECTOR: GeneralizedRCNN
TEST:
  DETECTIONS_PER_IMAGE: 100
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  BASE_LR: 0.02
  MAX_ITER: 270000
  STEPS: [210000, 250000]
