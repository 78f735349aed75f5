_base_ = "mmdet::yolox/yolox_nano_8xb8-300e_coco.py"

custom_imports = dict(imports=["ctxcalib.adapters.mmdet"])
model = dict(type="ContextDetector", detector_type="YOLOX")
val_evaluator = test_evaluator = dict(type="ContextCocoMetric")
custom_hooks = [*_base_.custom_hooks, dict(type="ContextFitHook")]
