"""The convolution and pooling exercise of Stanford's UFLDL tutorial, in its MATLAB conventions.

A patch is a vector that runs down the rows, then across the columns, then through the channels.
"""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._core.arrays import as_array
from fastconv._core.checks import integer
from fastconv._io.matfile import read_mat
from fastconv.conv import FilterBank, conv2d, fold_whitening
from fastconv.pooling import avg_pool2d, max_pool2d


def load_features(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Read `W, b, zca_white, mean_patch` from the linear-decoder exercise's STL10Features.mat."""
    saved = read_mat(path)
    names = ("optTheta", "ZCAWhite", "meanPatch")
    if missing := [name for name in names if name not in saved]:
        raise ValueError(f"{path} holds no numeric {' or '.join(missing)}")
    theta, zca_white, mean_patch = (np.asarray(saved[name], np.float64) for name in names)
    theta, mean_patch = theta.ravel(), mean_patch.ravel()
    visible = mean_patch.size
    hidden, remainder = divmod(theta.size - visible, 2 * visible + 1)  # W1, W2, b1, b2
    if remainder or hidden < 1 or zca_white.shape != (visible, visible):
        raise ValueError(
            f"{path}: optTheta of {theta.size} values and ZCAWhite of shape {zca_white.shape} do not fit "
            f"an autoencoder on patches of {visible} values"
        )
    weights = theta[: hidden * visible].reshape(hidden, visible, order="F")
    return weights, theta[2 * hidden * visible :][:hidden], zca_white, mean_patch


def _folded(
    patch_dim: int, W: ArrayLike, b: ArrayLike, zca_white: ArrayLike, mean_patch: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    patch_dim, W = integer(patch_dim, "patch_dim"), as_array(W, "W")
    if W.ndim != 2 or W.shape[1] % patch_dim**2:
        raise ValueError(f"W must have shape (features, {patch_dim} * {patch_dim} * channels), not {W.shape}")
    weight, bias = fold_whitening(
        W.astype(np.result_type(W, np.float64)), as_array(b, "b").ravel(), zca_white, mean_patch
    )
    return weight.reshape(len(W), -1, patch_dim, patch_dim).swapaxes(2, 3), bias


def cnn_convolve(
    patch_dim: int,
    num_features: int,
    images: ArrayLike,
    W: ArrayLike,
    b: ArrayLike,
    zca_white: ArrayLike,
    mean_patch: ArrayLike,
) -> np.ndarray:
    """Sigmoid maps (feature, image, row, column) of images (row, column, channel, image), in float64."""
    weight, bias = _folded(patch_dim, W, b, zca_white, mean_patch)
    if integer(num_features, "num_features") > len(weight):
        raise ValueError(f"num_features is {num_features}, but W has shape {np.shape(W)}")
    images = as_array(images, "images")
    if images.ndim == 3:  # MATLAB drops a last axis of length one
        images = images[..., None]
    if images.ndim != 4 or images.shape[2] != weight.shape[1]:
        raise ValueError(
            f"images must have shape (rows, columns, {weight.shape[1]}, images), not {images.shape}"
        )
    maps = conv2d(
        images.transpose(3, 2, 0, 1), weight[:num_features], bias[:num_features], activation="sigmoid"
    )
    return maps.swapaxes(0, 1)


def cnn_pool(pool_dim: int, maps: ArrayLike, method: str = "mean") -> np.ndarray:
    """Pool maps (feature, image, row, column) over squares of side `pool_dim`, dropping any remainder."""
    if method not in ("mean", "max"):
        raise ValueError(f'method must be "mean" or "max", not {method!r}')
    maps = as_array(maps, "maps")
    if maps.ndim != 4:
        raise ValueError(f"maps must have shape (features, images, rows, columns), not {maps.shape}")
    pool = avg_pool2d if method == "mean" else max_pool2d
    return pool(maps.swapaxes(0, 1), pool_dim).swapaxes(0, 1)


def filter_bank(
    patch_dim: int,
    W: ArrayLike,
    b: ArrayLike,
    zca_white: ArrayLike,
    mean_patch: ArrayLike,
    pool_dim: int = 19,
    dtype: DTypeLike = np.float32,
) -> FilterBank:
    """cnn_convolve and cnn_pool in one pass. The bank takes (image, channel, row, column) in [0, 1]."""
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    weight, bias = _folded(patch_dim, W, b, zca_white, mean_patch)
    return FilterBank(
        weight.astype(dtype), bias.astype(dtype), activation="sigmoid", pool="mean", pool_size=pool_dim
    )
