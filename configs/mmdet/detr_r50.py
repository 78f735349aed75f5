_base_ = "mmdet::detr/detr_r50_8xb2-150e_coco.py"

custom_imports = dict(imports=["ctxcalib.adapters.mmdet"])
model = dict(type="ContextDetector", detector_type="DETR")
val_evaluator = test_evaluator = dict(type="ContextCocoMetric")
custom_hooks = [dict(type="ContextFitHook")]
