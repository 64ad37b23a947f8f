"""Decides whether to average mirror images, by trying both ways with a few filters."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length
from sklearn.utils.multiclass import type_of_target

import fastconv as fc
from fastconv.learn._blocks import slices
from fastconv.learn._images import ScaledImages, batch_size
from fastconv.learn._summaries import Summariser
from fastconv.learn.ridge import CalibratedRidgeClassifier

_IMAGES, _FILTERS = 2000, 64


def mirroring_is_safe(
    summariser: Summariser, images: ScaledImages, y: ArrayLike | None, rng: np.random.RandomState
) -> bool:
    """Whether a small classifier does about as well when it cannot tell left from right."""
    if y is None or type_of_target(y) not in ("binary", "multiclass"):
        return False
    check_consistent_length(range(images.shape[0]), y)
    rows = np.sort(rng.permutation(images.shape[0])[:_IMAGES])
    labels = np.ravel(y)[rows]
    if len(np.unique(labels)) < 2:
        return False
    bank, losses = summariser.bank, []
    few = fc.FilterBank(bank.weight[:_FILTERS], np.asarray(bank.bias)[:_FILTERS], **bank.options)
    for mirror in (False, True):
        summarise = summariser._replace(bank=few, mirror=mirror)
        parts = slices(len(rows), batch_size(images))
        features = np.concatenate([summarise(images[rows[part]]) for part in parts])
        losses.append(CalibratedRidgeClassifier().fit(features, labels).loo_loss_)
    return losses[1] < losses[0]
