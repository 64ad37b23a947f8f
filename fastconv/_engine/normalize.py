"""Patch normalisation.

w . (p - mean(p)) / sqrt(var(p) + eps) equals (w - mean(w)) . p times a factor for each position. So the
filters are centred once, and the kernels' epilogue applies the factors that are worked out here.
"""

from __future__ import annotations

import math

import numpy as np

from fastconv._arrays import FLOAT64
from fastconv._engine.geometry import Options, Shape, parse_options
from fastconv._engine.plan import make_plan
from fastconv._extension import kernels


def centre_filters(weight: np.ndarray) -> np.ndarray:
    return weight - weight.mean(axis=tuple(range(1, weight.ndim)), keepdims=True, dtype=FLOAT64)


def shifted_images(images: np.ndarray, options: Options) -> np.ndarray:
    """The images in float64, channels first, padded, each less its value nearest to zero.

    Centred filters ignore that shift, and it keeps a large offset from swamping the detail.
    """
    if options.channels_last:
        images = np.moveaxis(images, -1, 1)
    shifted = np.ascontiguousarray(images, FLOAT64)
    flat, column = shifted.reshape(len(shifted), -1), (-1,) + (1,) * (shifted.ndim - 1)
    offset = np.clip(0, np.fmin.reduce(flat, axis=1), np.fmax.reduce(flat, axis=1))
    if any(map(any, options.padding)):
        shifted = np.pad(shifted, ((0, 0), (0, 0), *options.padding))
    return shifted - np.where(np.isfinite(offset), offset, 0).reshape(column)


def patch_factors(shifted: np.ndarray, weight_shape: Shape, options: Options, threads: int) -> np.ndarray:
    """1 / sqrt(var(p) + eps) for each patch, as (image, group, ...); zero where a patch is flat."""
    assert options.normalize is not None
    images, groups, sizes = len(shifted), options.groups, shifted.shape[2:]
    grouped = shifted.reshape(images * groups, -1, math.prod(sizes))
    powers = np.stack([grouped.sum(axis=1), np.einsum("ncp,ncp->np", grouped, grouped)]).reshape(
        -1, 1, *sizes
    )
    box = np.full((1, 1, *weight_shape[2:]), 1 / math.prod(weight_shape[1:]))
    direct = parse_options(box.shape, len(sizes), options.stride, 0, options.dilation, algorithm="direct")
    plan = make_plan(powers.shape, box.shape, FLOAT64, direct, kernels.get_isa(), False)
    moments = np.empty(plan.out_shape)
    plan.run(powers, moments, box, None, None, None, min(threads, plan.useful_threads))
    mean, square = moments.reshape(2, images, groups, *moments.shape[2:])
    variance = square - mean * mean
    return np.where(variance <= 1e-14 * square, 0, 1 / np.sqrt(variance + options.normalize))
