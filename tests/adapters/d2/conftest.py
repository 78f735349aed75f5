import pytest
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger

from ctxcalib.adapters.detectron2 import ContextTrainer
from tests.adapters.d2.building import CONFIGS, build_small_config


@pytest.fixture(scope="session")
def sample_image(scenes):
    for split in ("train", "val", "test") * ("scenes_val" not in DatasetCatalog):
        register_coco_instances(f"scenes_{split}", {}, str(scenes / f"{split}.json"), str(scenes / "images"))
    return read_image(str(scenes / "images" / "test_0001.png"), "BGR")


@pytest.fixture(scope="session")
def trained(sample_image, tmp_path_factory):
    """The config of a short real training run with the training hook. MODEL.WEIGHTS is its final checkpoint."""
    directory = tmp_path_factory.mktemp("training")
    schedule = {"MAX_ITER": 120, "IMS_PER_BATCH": 4, "WARMUP_ITERS": 10, "STEPS": (), "BASE_LR": 0.02}
    schedule |= {"CLIP_GRADIENTS.ENABLED": True, "CLIP_GRADIENTS.CLIP_TYPE": "norm"}
    changes = {f"SOLVER.{name}": value for name, value in schedule.items()} | {"MODEL.RESNETS.NORM": "BN"}
    cfg = build_small_config(
        CONFIGS / "faster_rcnn_R_50_FPN.yaml", **changes, **{"TEST.EVAL_PERIOD": 80, "OUTPUT_DIR": str(directory)}
    )
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[16], [24], [32], [48], [64]]
    # So short a run can leave an image without a score above the default of 0.05.
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.01
    # The sampler and the augmentations draw from numpy's generator.
    seed_all_rng(0)
    setup_logger(str(directory))
    ContextTrainer(cfg).train()
    cfg.MODEL.WEIGHTS = str(directory / "model_final.pth")
    (directory / "config.yaml").write_text(cfg.dump())
    return cfg
