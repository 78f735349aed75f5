"""ctxcalib in Detectron2. Importing this registers the meta-architecture `ContextDetector`."""


# Defined before the imports: Detectron2 calls it in the middle of its own import, which the next line may start.
def setup_environment() -> None:
    """For DETECTRON2_ENV_MODULE: lets a stock script's `get_cfg()` accept CONTEXT, and its TTA use the hook."""
    from detectron2 import modeling
    from detectron2.config.defaults import _C

    from ctxcalib.adapters.detectron2.augmentation import ContextRCNNWithTTA
    from ctxcalib.adapters.detectron2.config import add_context_config

    add_context_config(_C)
    modeling.GeneralizedRCNNWithTTA = ContextRCNNWithTTA


import detectron2  # noqa: E402, F401

from ctxcalib.adapters.detectron2.augmentation import ContextRCNNWithTTA  # noqa: E402
from ctxcalib.adapters.detectron2.config import add_context, add_context_config  # noqa: E402
from ctxcalib.adapters.detectron2.evaluator import ContextEvaluator  # noqa: E402
from ctxcalib.adapters.detectron2.model_hook import attach  # noqa: E402
from ctxcalib.adapters.detectron2.training_hook import ContextFitHook, ContextTrainer  # noqa: E402

__all__ = [
    "ContextEvaluator",
    "ContextFitHook",
    "ContextRCNNWithTTA",
    "ContextTrainer",
    "add_context",
    "add_context_config",
    "attach",
]
