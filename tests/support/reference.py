"""A layer in plain NumPy, patch by patch, in more precision than the code under test."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "abs": np.abs,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "tanh": np.tanh,
    "leaky_relu": lambda z, slope=0.01: np.where(z > 0, z, z * slope),
    "relu6": lambda z: np.clip(z, 0, 6),
    "silu": lambda z: np.maximum(z, -1e3) / (1 + np.exp(-z)),
    "gelu": lambda z: np.maximum(z, -1e3) * np.vectorize(math.erfc, "d")(-z.astype(float) / math.sqrt(2)) / 2,
}
PADDINGS = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(x, widths, mode, **options):
    """np.pad. Before NumPy 2.0 it loses the period if one side needs more reflections than the other."""
    if mode not in ("reflect", "symmetric"):
        return np.pad(x, widths, mode, **options)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if most := max(before, after):
            x = x.take(np.pad(np.arange(size), most, mode)[most - before : most + size + after], axis)
    return x


def each_axis(value, spatial):
    return list(value) if isinstance(value, (tuple, list)) else [value] * spatial


def _pool_axis(maps, axis, reduce, size, stride, grid):
    positions = np.arange(maps.shape[axis])
    regions = (
        np.array_split(positions, grid) if grid else sliding_window_view(positions, size)[:: stride or size]
    )
    return np.stack([reduce(maps.take(region, axis), axis) for region in regions], axis)


def windows(x, kernel, stride=1, padding=0, dilation=1, padding_mode="zeros"):
    """(image, channel, *outputs, *taps)."""
    spatial = len(kernel)
    dilation = each_axis(dilation, spatial)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    if isinstance(padding, str):
        axes = zip(x.shape[2:], each_axis(stride, spatial), spans, strict=True)
        totals = [max((math.ceil(n / step) - 1) * step + span - n, 0) for n, step, span in axes]
        padding = [(total // 2, total - total // 2) for total in totals]
    x = pad(
        x, [(0, 0), (0, 0), *(each_axis(p, 2) for p in each_axis(padding, spatial))], PADDINGS[padding_mode]
    )
    patches = sliding_window_view(x, spans, axis=tuple(range(2, x.ndim)))
    return patches[:, :, *(np.s_[::step] for step in each_axis(stride, spatial) + dilation)]


@np.errstate(all="ignore")
def layer(
    x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, *, activation=None, threshold=0.0,
    normalize=None, connections=None, pool=None, pool_size=None, pool_stride=None, pool_grid=None,
    layout="NCHW", padding_mode="zeros", residual=None, negative_slope=0.01,
):  # fmt: skip
    spatial = weight.ndim - 2
    exact = np.longdouble if np.result_type(x, weight) == np.float64 else np.float64
    x, weight = x.astype(exact), weight.astype(exact)
    if layout == "NHWC":
        x = np.moveaxis(x, -1, 1)
    patches = windows(x, weight.shape[2:], stride, padding, dilation, padding_mode)
    patches = np.moveaxis(patches, 1, 1 + spatial)
    patches = patches.reshape(*patches.shape[: 1 + spatial], groups, weight[0].size)
    if normalize is not None:
        patches = patches - patches[..., :1]  # or the mean of a high level would round off the detail
        patches = (patches - patches.mean(-1, keepdims=True)) / np.sqrt(
            patches.var(-1, keepdims=True) + normalize
        )
    maps = []
    for k, taps in enumerate(weight):
        reads = np.s_[:] if connections is None else np.repeat(connections[k], taps[0].size)
        maps.append(
            patches[..., k // (len(weight) // groups), reads] @ taps.ravel()[reads]
            + (0 if bias is None else bias[k])
        )
    z = np.stack(maps, 1)
    if residual is not None:
        z = z + (np.moveaxis(residual, -1, 1) if layout == "NHWC" else residual)
    z = (
        np.maximum(np.concatenate([z, -z], 1) - threshold, 0)
        if activation == "split_relu"
        else ACTIVATIONS[activation](z, *[negative_slope] * (activation == "leaky_relu"))
    )
    if pool:
        settings = zip(
            *(each_axis(value, spatial) for value in (pool_size, pool_stride, pool_grid)), strict=True
        )
        for axis, setting in enumerate(settings, 2):
            z = _pool_axis(z, axis, getattr(np, pool), *setting)
    return np.moveaxis(z, 1, -1) if layout == "NHWC" else z


def contract(dtype, x, weight, bias=None):
    """The largest error that docs/accuracy.md allows in one output."""
    size = np.abs(weight).reshape(len(weight), -1).sum(1, dtype=float) * np.abs(x.astype(float)).max()
    return (4e-6 if dtype == np.float32 else 1e-14) * (size + (0 if bias is None else np.abs(bias))).max()


def backward(dy, x, weight, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    """The three gradients in float64, a tap at a time."""
    dy, x, weight = (np.asarray(array, float) for array in (dy, x, weight))
    padded = np.pad(x, ((0, 0), (0, 0), *padding))
    dx, dweight = np.zeros_like(padded), np.zeros_like(weight)
    others = (0, *range(2, x.ndim))
    filters, channels = len(weight) // groups, weight.shape[1]
    for group, *tap in np.ndindex(groups, *weight.shape[2:]):
        k, c = (slice(group * n, (group + 1) * n) for n in (filters, channels))
        axes = zip(tap, dilation, stride, dy.shape[2:], strict=True)
        under = (slice(None), c, *(slice(i * d, i * d + n * s, s) for i, d, s, n in axes))
        dweight[k, :, *tap] = np.tensordot(dy[:, k], padded[under], [others, others])
        dx[under] += np.einsum("nk...,kc->nc...", dy[:, k], weight[k, :, *tap])
    inside = (slice(before, before + n) for (before, _), n in zip(padding, x.shape[2:], strict=True))
    return dx[:, :, *inside], dweight, dy.sum(axis=others)


def window_peaks(x, weight_shape, groups=1, layout="NCHW", **geometry):
    """For each output, the largest finite magnitude in its window, over its channels."""
    x = np.moveaxis(x, -1, 1) if layout == "NHWC" else x
    sizes = (
        np.nan_to_num(abs(x.astype(float)), nan=0, posinf=0).reshape(len(x), groups, -1, *x.shape[2:]).max(2)
    )
    peaks = windows(sizes, weight_shape[2:], **geometry).max(tuple(range(2 - len(weight_shape), 0)))
    peaks = peaks.repeat(weight_shape[0] // groups, 1)
    return np.moveaxis(peaks, 1, -1) if layout == "NHWC" else peaks


@np.errstate(all="ignore")
def assert_local(result, x, weight, bias=None, **geometry):
    """Every promise of docs/accuracy.md, for a layer with no activation or pooling."""
    expected, is_single = layer(x, weight, bias, **geometry), result.dtype == np.float32
    assert result.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite].astype(result.dtype))
    by_filter = (-1,) + (1,) * (0 if geometry.get("layout") == "NHWC" else weight.ndim - 2)
    gains = abs(weight.astype(float)).reshape(len(weight), -1).sum(1).reshape(by_filter)
    offsets = np.zeros(by_filter[1:]) if bias is None else bias.reshape(by_filter)
    peaks, error = window_peaks(x, weight.shape, **geometry), np.where(finite, abs(result - expected), 0)
    underflow = weight[0].size * np.finfo(result.dtype).smallest_subnormal * (peaks > 0)
    local = (1e-4 if is_single else 1e-10) * (gains * peaks + abs(offsets)) + underflow
    overall = (4e-6 if is_single else 1e-14) * (
        gains * np.nan_to_num(abs(x.astype(float)), posinf=0).max() + abs(offsets)
    )
    assert (error <= local).all(), f"{np.nanmax(error / local):.3g} times the local bound"
    assert (error <= overall + underflow).all(), f"{np.nanmax(error / overall):.3g} times the overall bound"
    assert (result == offsets)[finite & (peaks == 0)].all()
    if not (x < 0).any() and not (weight < 0).any():
        assert not (result < offsets).any()


# np.pad's name for each mode of scipy.ndimage.
PAD_MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}


def by_sorting(x, rank, footprint, mode="reflect", cval=0, origin=None):
    """A rank filter. A window that holds a NaN gives NaN."""
    before = np.array(footprint.shape) // 2 + (origin or 0)
    fill = {"constant_values": cval} if mode == "constant" else {}
    padded = pad(x, list(zip(before, footprint.shape - before - 1, strict=True)), PAD_MODES[mode], **fill)
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(padded, footprint.shape)[..., footprint])
    return np.where(windows[..., -1] != windows[..., -1], windows[..., -1], windows[..., rank])
