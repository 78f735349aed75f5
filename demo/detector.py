"""An MMDetection config: a tiny RetinaNet for the scenes in the directory $SCENES."""

_base_ = "mmdet::_base_/default_runtime.py"

custom_imports = dict(imports=["ctxcalib.adapters.mmdet"])
custom_hooks = [dict(type="ContextFitHook")]

model = dict(
    type="ContextDetector",
    detector_type="RetinaNet",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[96] * 3, std=[64] * 3),
    backbone=dict(
        type="ResNet",
        depth=18,
        base_channels=16,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(1,),
        norm_eval=False,
    ),
    neck=None,
    bbox_head=dict(
        type="RetinaHead",
        num_classes=4,
        in_channels=32,
        feat_channels=32,
        stacked_convs=1,
        anchor_generator=dict(type="AnchorGenerator", scales=[2.75], ratios=[1.0], strides=[8]),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True, alpha=0.5),
        loss_bbox=dict(type="L1Loss"),
    ),
    train_cfg=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4), allowed_border=-1, pos_weight=-1
    ),
    test_cfg=dict(score_thr=0.1, nms=dict(type="nms", iou_threshold=0.4), max_per_img=30),
)

scenes = "{{$SCENES:output/demo}}"
dataset = dict(
    type="CocoDataset",
    data_root=scenes,
    data_prefix=dict(img="images"),
    metainfo=dict(classes=("goal", "ball", "bowl", "orange")),
    pipeline=[
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations"),
        dict(type="Resize", scale=(160, 160)),
        dict(type="PackDetInputs"),
    ],
)
sequential_sampler = dict(type="DefaultSampler", shuffle=False)
train_dataloader = dict(batch_size=8, sampler=dict(type="DefaultSampler"), dataset=dict(dataset, ann_file="train.json"))
val_dataloader = dict(
    batch_size=8, sampler=sequential_sampler, dataset=dict(dataset, ann_file="val.json", test_mode=True)
)
test_dataloader = dict(
    batch_size=8, sampler=sequential_sampler, dataset=dict(dataset, ann_file="test.json", test_mode=True)
)
val_evaluator = dict(type="ContextCocoMetric", ann_file=scenes + "/val.json")
test_evaluator = dict(type="ContextCocoMetric", ann_file=scenes + "/test.json")

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=6, val_interval=3)
val_cfg = dict()
test_cfg = dict()
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=0.004))
param_scheduler = dict(type="CosineAnnealingLR", convert_to_iter_based=True)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
randomness = dict(seed=0)
