"""Finding related images, assigning them to folds, and recognising the images of a fit."""
