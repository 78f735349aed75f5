_base_ = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"

custom_imports = dict(imports=["ctxcalib.adapters.mmdet"])
model = dict(type="ContextDetector", detector_type="FasterRCNN")
val_evaluator = test_evaluator = dict(type="ContextCocoMetric")
custom_hooks = [dict(type="ContextFitHook")]
