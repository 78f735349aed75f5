# Both papers: the calibration CNN with its image branch, under the guard, then the autoencoder booster.
# The image branch needs the `images` extra.
_base_ = "faster_rcnn_r50_fpn.py"

custom_hooks = [dict(type="ContextFitHook", method="cnn", use_images=True, booster="paper")]
