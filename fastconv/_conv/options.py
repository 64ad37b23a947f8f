"""Checks a convolution's arguments, and works out the shape of its result. Nothing here touches the data."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastconv._core.activations import ACTIVATIONS
from fastconv._core.arrays import Shape, as_array
from fastconv._core.checks import choice, finite, integer, is_channels_last, padding_pairs, per_axis
from fastconv._core.window import Window

LAYER_ACTIVATIONS = ACTIVATIONS | {"split_relu": ACTIVATIONS["relu"]}
POOLS = (None, "sum", "mean", "max")
ALGORITHMS = ("auto", "direct", "fft", "winograd")
# torch's names for the kernels' boundaries. Its "reflect" does not repeat the edge.
PADDING_MODES = {"zeros": "constant", "reflect": "mirror", "replicate": "nearest", "circular": "wrap"}

_SPATIAL_NAMES = {1: "W", 2: "H, W", 3: "D, H, W"}


class Options(NamedTuple):
    """A layer's options, checked, with one entry for each spatial axis."""

    filters: int  # of all groups together
    channels: int  # that each filter reads
    windows: tuple[Window, ...]
    groups: int = 1
    activation: str | None = None
    threshold: float = 0.0
    normalize: float | None = None
    pool: str | None = None
    pool_windows: tuple[Window, ...] | None = None
    pool_grid: Shape | None = None
    channels_last: bool = False
    algorithm: str = "auto"
    connected: bool = False  # whether the filters come with a table of connections
    boundary: str = "constant"
    negative_slope: float = 0.0
    residual: bool = False  # whether calls come with one
    padding_follows_size: bool = False  # as "same" does under a stride; see `for_input`
    network_bytes: int = 0  # of all the weights of a network whose other layers run between its calls

    @property
    def weight_shape(self) -> Shape:
        return self.filters, self.channels, *(window.kernel for window in self.windows)

    @property
    def maps(self) -> int:
        return self.filters * 2 if self.activation == "split_relu" else self.filters

    def unpadded(self) -> Options:
        return self._replace(
            windows=tuple(window.unpadded() for window in self.windows), padding_follows_size=False
        )

    def for_input(self, x_shape: Shape) -> Options:
        """The same options, with the padding that an input of this shape gets."""
        if not self.padding_follows_size or len(x_shape) <= len(self.windows):
            return self
        sizes = x_shape[-len(self.windows) - self.channels_last :]
        return self._replace(
            windows=tuple(map(Window.padded_to_same, self.windows, sizes)), padding_follows_size=False
        )


def parse_options(
    weight_shape: Shape,
    spatial: int,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    activation: Any = None,
    threshold: Any = 0.0,
    normalize: Any = None,
    pool: Any = None,
    pool_size: Any = None,
    pool_stride: Any = None,
    pool_grid: Any = None,
    layout: Any = "NCHW",
    algorithm: Any = "auto",
    connected: bool = False,
    padding_mode: Any = "zeros",
    negative_slope: Any = 0.01,
) -> Options:
    if len(weight_shape) != spatial + 2 or 0 in weight_shape:
        wanted = f"(K, C / groups, {_SPATIAL_NAMES[spatial]})"
        raise ValueError(f"weight must have shape {wanted} with no empty axis, not {weight_shape}")
    groups = integer(groups, "groups")
    if weight_shape[0] % groups:
        raise ValueError(
            f"the filters of a weight of shape {weight_shape} do not divide into {groups} groups"
        )
    stride, dilation = per_axis(stride, spatial, "stride"), per_axis(dilation, spatial, "dilation")
    if normalize is not None and (normalize := finite(normalize, "normalize")) < 0:
        raise ValueError(f"normalize is added to a variance, so it cannot be negative, as {normalize} is")

    pool_windows = None
    if choice(pool, POOLS, "pool") is None:
        if pool_size is not None or pool_stride is not None or pool_grid is not None:
            raise ValueError('pool_size, pool_stride and pool_grid need pool="mean", "max" or "sum"')
    elif (pool_size is None) == (pool_grid is None):
        raise ValueError(f"pool={pool!r} needs either pool_size or pool_grid, and not both")
    elif pool_grid is not None:
        if pool_stride is not None:
            raise ValueError("pool_stride goes with pool_size, not with pool_grid")
        pool_grid = per_axis(pool_grid, spatial, "pool_grid")
    else:
        pool_size = per_axis(pool_size, spatial, "pool_size")
        pool_stride = pool_size if pool_stride is None else per_axis(pool_stride, spatial, "pool_stride")
        pool_windows = tuple(map(Window, pool_size, pool_stride))

    pairs = padding_pairs(padding, spatial)
    axes = zip(weight_shape[2:], stride, dilation, pairs or ((0, 0),) * spatial, strict=True)
    windows = [Window(taps, step, gap if taps > 1 else 1, *pads) for taps, step, gap, pads in axes]
    if pairs is None:
        windows = [window.padded_to_same(1) for window in windows]
    return Options(
        filters=weight_shape[0],
        channels=weight_shape[1],
        windows=tuple(windows),
        groups=groups,
        activation=choice(activation, tuple(LAYER_ACTIVATIONS), "activation"),
        threshold=finite(threshold, "threshold"),
        normalize=normalize,
        pool=pool,
        pool_windows=pool_windows,
        pool_grid=pool_grid,
        channels_last=is_channels_last(layout),
        algorithm=choice(algorithm, ALGORITHMS, "algorithm"),
        connected=connected,
        boundary=PADDING_MODES[choice(padding_mode, tuple(PADDING_MODES), "padding_mode")],
        negative_slope=finite(negative_slope, "negative_slope"),
        padding_follows_size=pairs is None and max(stride) > 1,
    )


def check_bias(bias_shape: Shape, weight_shape: Shape) -> None:
    if bias_shape != weight_shape[:1]:
        raise ValueError(
            f"bias must have shape {weight_shape[:1]} for a weight of shape {weight_shape}, not {bias_shape}"
        )


def connection_table(connections: Any, weight_shape: Shape) -> np.ndarray:
    table = as_array(connections, "connections")
    if table.shape != weight_shape[:2]:
        raise ValueError(
            f"connections must have shape {weight_shape[:2]} for a weight of shape {weight_shape}, "
            f"not {table.shape}"
        )
    if table.dtype != bool and not np.isin(table, (0, 1)).all():
        raise ValueError(f"connections, of shape {table.shape}, must hold only True and False")
    if not (connected := table.any(axis=1)).all():
        raise ValueError(f"filter {connected.argmin()} has no connection in the table of shape {table.shape}")
    return table.astype(bool)


def _wrong_rank(x_shape: Shape, options: Options) -> ValueError:
    names, last = _SPATIAL_NAMES[len(options.windows)], options.channels_last
    one = f"{names}, C" if last else f"C, {names}"
    bare = len(x_shape) == len(options.windows)
    hint = f" (add a channel axis: x[{'..., None' if last else 'None'}])" if bare else ""
    return ValueError(
        f"x must have shape (N, {one}) or ({one}) for a weight of shape {options.weight_shape}, "
        f"not {x_shape}{hint}"
    )


def _mismatch(x_shape: Shape, options: Options, channels: int, sizes: Shape, outputs: Shape) -> ValueError:
    wanted, last, spatial = options.channels * options.groups, options.channels_last, len(sizes)
    if channels != wanted:
        grouped = f" in {options.groups} groups" if options.groups > 1 else ""
        problem = f"it has {channels} channels, and the filters read {wanted}{grouped}"
    elif 0 in sizes:
        problem = "its images are empty"
    elif min(outputs) < 1:
        window, size = next((w, n) for w, n in zip(options.windows, sizes, strict=True) if w.outputs(n) < 1)
        padded = size + window.before + window.after
        problem = f"the kernel spans {window.span} samples, larger than the padded image's {padded}"
    else:
        pool_size = tuple(window.kernel for window in options.pool_windows or ())
        asked = f"pool_grid={options.pool_grid}" if options.pool_grid else f"pool_size={pool_size}"
        problem = f"{asked} is larger than its feature maps, {outputs}"
    if x_shape[-spatial - 1 if last else -1] == wanted:
        letters = _SPATIAL_NAMES[spatial].replace(", ", "")
        other = f"NC{letters}" if last else f"N{letters}C"
        problem += f'; if its channels are {"first" if last else "last"}, pass layout="{other}"'
    return ValueError(
        f"x of shape {x_shape} does not fit a weight of shape {options.weight_shape}: {problem}"
    )


def result_shape(x_shape: Shape, options: Options) -> tuple[Shape, Shape, Shape]:
    """The result's shape, the input's as (images, *spatial axes), and that of one map before pooling."""
    if not 0 <= (first := len(x_shape) - len(options.windows) - 1) <= 1:
        raise _wrong_rank(x_shape, options)
    if options.padding_follows_size:
        options = options.for_input(x_shape)
    batch, last = x_shape[:first], options.channels_last
    channels, sizes = (x_shape[-1], x_shape[first:-1]) if last else (x_shape[first], x_shape[first + 1 :])
    outputs = pooled = tuple(map(Window.outputs, options.windows, sizes))
    if options.pool_windows:
        pooled = tuple(map(Window.outputs, options.pool_windows, outputs))
    elif options.pool_grid:
        pooled = tuple(
            [n if n <= length else 0 for n, length in zip(options.pool_grid, outputs, strict=True)]
        )
    if channels != options.channels * options.groups or 0 in sizes or min(pooled) < 1:
        raise _mismatch(x_shape, options, channels, sizes, outputs)
    maps = (options.maps,)
    return batch + pooled + maps if last else batch + maps + pooled, (batch or (1,)) + sizes, outputs


def check_residual(shape: Shape, x_shape: Shape, options: Options) -> None:
    plain = options._replace(pool=None, pool_windows=None, pool_grid=None, activation=None)
    if tuple(shape) != (wanted := result_shape(x_shape, plain)[0]):
        raise ValueError(
            f"residual must have the shape of the maps before pooling, {wanted}, not {tuple(shape)}"
        )
