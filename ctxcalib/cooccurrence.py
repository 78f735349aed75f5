"""Finding the classes that are unexpected in an image, or missing from it, from annotations alone."""

import torch

from ctxcalib.grouping.folds import UNSEEN, assign_folds, find_groups
from ctxcalib.io.datasets import GroundTruthSource, load_ground_truth
from ctxcalib.io.image_sizes import estimate_image_sizes
from ctxcalib.modeling.cooccurrence import ClassPresence, CooccurrenceModel
from ctxcalib.modeling.cooccurrence.anomalies import Kind, get_default_width
from ctxcalib.modeling.train_loop import use_seed


def fit_scene_model(
    annotations: GroundTruthSource, kind: Kind = "masked", hidden: int | None = None, seed: int = 0
) -> CooccurrenceModel:
    """Fit an autoencoder of which classes occur together.

    Args:
        annotations: a data set's path, or already in memory.
        kind: the masked autoencoder, or the paper's.
        hidden: the number of hidden units; by default it depends on `kind` and on the number of images.
        seed: the same seed gives the same model.

    Returns:
        The model, whose `anomalies` method checks other annotations.
    """
    ground_truth = estimate_image_sizes(load_ground_truth(annotations))
    folds = assign_folds(find_groups(ground_truth))
    if kind == "paper":
        folds = torch.full_like(folds, UNSEEN)
    hidden = hidden or get_default_width(kind, len(folds))
    with use_seed(seed):
        model = CooccurrenceModel(kind, len(ground_truth.categories), int(folds.max()) + 1, hidden)
        model.fit(ClassPresence.from_boxes(ground_truth)[0], folds)
    return model
