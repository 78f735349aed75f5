_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"

custom_imports = dict(imports=["ctxcalib.adapters.mmdet"])
model = dict(type="ContextDetector", detector_type="RetinaNet")
val_evaluator = test_evaluator = dict(type="ContextCocoMetric")
custom_hooks = [dict(type="ContextFitHook")]
