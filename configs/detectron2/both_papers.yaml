# Both papers: the calibration CNN with its image branch, under the guard, then the autoencoder booster.
# The image branch needs the `images` extra.
_BASE_: faster_rcnn_R_50_C4.yaml
CONTEXT:
  FIT: {METHOD: cnn, USE_IMAGES: true, BOOSTER: paper}
