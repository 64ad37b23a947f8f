"""Settles a choice between kinds of features by trying each, with a few filters, on training images."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length
from sklearn.utils.multiclass import type_of_target

import fastconv as fc
from fastconv.learn._blocks import slices
from fastconv.learn._images import ScaledImages, batch_size
from fastconv.learn.ridge import CalibratedRidgeClassifier

if TYPE_CHECKING:
    from fastconv.learn.features import ConvFeatures

_IMAGES, _FILTERS = 2000, 64


def mirroring_is_safe(
    model: ConvFeatures, images: ScaledImages, y: ArrayLike | None, rng: np.random.RandomState
) -> bool:
    """Whether a small classifier does about as well when it cannot tell left from right."""
    if y is None or type_of_target(y) not in ("binary", "multiclass"):
        return False
    check_consistent_length(range(images.shape[0]), y)
    rows = np.sort(rng.permutation(images.shape[0])[:_IMAGES])
    labels = np.ravel(y)[rows]
    if len(np.unique(labels)) < 2:
        return False
    probe, bank = copy.copy(model), model.bank_
    probe.bank_ = fc.FilterBank(bank.weight[:_FILTERS], np.asarray(bank.bias)[:_FILTERS], **bank.options)
    losses = []
    for probe.mirror_ in (False, True):
        parts = slices(len(rows), batch_size(images))
        features = np.concatenate([probe._pooled(images[rows[part]]) for part in parts])
        losses.append(CalibratedRidgeClassifier().fit(features, labels).loo_loss_)
    return losses[1] < losses[0]
