from detectron2 import model_zoo

from ctxcalib.adapters.detectron2 import add_context

stock = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py")
model = stock.model
dataloader = stock.dataloader
train = stock.train
optimizer = stock.optimizer
lr_multiplier = stock.lr_multiplier
del stock

add_context(model, dataloader)
