from pathlib import Path

import detectron2
import torch
from detectron2.config import get_cfg
from detectron2.evaluation import DatasetEvaluator

from ctxcalib.adapters.detectron2 import add_context_config

CONFIGS = Path(__file__).parents[3] / "configs" / "detectron2"
STOCK_SCRIPTS = Path(detectron2.__file__).parents[1] / "tools"
SMALL_MODEL_OVERRIDES = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.PIXEL_STD": [64.0] * 3,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
    "MODEL.ROI_HEADS.NUM_CLASSES": 4,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 50,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 100,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 100,
    "TEST.DETECTIONS_PER_IMAGE": 12,
    "INPUT.MIN_SIZE_TRAIN": (128,),
    "INPUT.MIN_SIZE_TEST": 128,
    "DATALOADER.NUM_WORKERS": 0,
    "DATASETS.TRAIN": ("scenes_train",),
    "DATASETS.TEST": ("scenes_val",),
}


def build_small_config(path, **changes):
    cfg = add_context_config(get_cfg())
    cfg.merge_from_file(str(path))
    if cfg.MODEL.META_ARCHITECTURE != "ContextDetector":
        cfg.CONTEXT.DETECTOR = cfg.MODEL.META_ARCHITECTURE
        cfg.MODEL.META_ARCHITECTURE = "ContextDetector"
    cfg.merge_from_list([token for pair in (SMALL_MODEL_OVERRIDES | changes).items() for token in pair])
    torch.manual_seed(0)
    return cfg


class ScoreSumEvaluator(DatasetEvaluator):
    """A user's evaluator that has no dataset name, and whose `reset` keeps its list."""

    def __init__(self):
        self.scores = []

    def reset(self):
        self.scores.clear()

    def process(self, inputs, outputs):
        self.scores += [score for output in outputs for score in output["instances"].scores.tolist()]

    def evaluate(self):
        return {"scores": {"sum": sum(self.scores)}}
