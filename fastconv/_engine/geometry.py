"""Checks a convolution's arguments and works out its shapes. Nothing here touches the data."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

from fastconv._arrays import integer, is_channels_last, is_sequence, per_axis

Shape = tuple[int, ...]

ACTIVATIONS = (None, "relu", "abs", "sigmoid", "tanh", "split_relu")
POOLS = (None, "sum", "mean", "max")
ALGORITHMS = ("auto", "direct", "fft", "winograd")

_SPATIAL_NAMES = {1: "W", 2: "H, W", 3: "D, H, W"}


class Options(NamedTuple):
    """The options of a layer, checked, with one entry for each spatial axis."""

    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int
    activation: str | None
    threshold: float
    normalize: float | None
    pool: str | None
    pool_size: Shape | None
    pool_stride: Shape | None
    pool_grid: Shape | None
    channels_last: bool
    algorithm: str


class Regions(NamedTuple):
    """Pooling along one axis. Region i starts at `i * stride + min(i, extra)`.

    The first `extra` regions are longer by one.
    """

    number: int
    size: int = 1
    stride: int = 1
    extra: int = 0


class Axis(NamedTuple):
    size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    outputs: int = 1  # before pooling
    regions: Regions = Regions(1)


class Geometry(NamedTuple):
    images: int
    groups: int
    channels: int  # in each group
    filters: int  # in each group
    axes: tuple[Axis, ...]  # always three: depth, height and width
    out_shape: Shape

    @property
    def taps(self) -> int:
        """The terms in each sum."""
        return self.channels * math.prod(axis.kernel for axis in self.axes)


def _choice(value: Any, choices: tuple[str | None, ...], name: str) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def _finite(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return float(value)


def _padding(padding: Any, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[tuple[int, int], ...]:
    spatial = len(kernel)
    if isinstance(padding, str):
        if _choice(padding, ("valid", "same"), "a named padding") == "valid":
            return ((0, 0),) * spatial
        if max(stride) > 1:
            raise ValueError(f'padding="same" needs a stride of 1, not {stride}')
        reaches = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
        return tuple((reach // 2, reach - reach // 2) for reach in reaches)
    entries = list(padding) if is_sequence(padding) else [padding]
    if spatial == 1 and len(entries) == 2:
        entries = [entries]
    if len(entries) not in (1, spatial):
        raise ValueError(f"padding must have one entry, or one for each of {spatial} axes, not {padding!r}")
    pairs = [per_axis(entry, 2, "padding", least=0) for entry in entries]
    return tuple((before, after) for before, after in pairs) * (spatial // len(entries))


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
    if normalize is not None and (normalize := _finite(normalize, "normalize")) < 0:
        raise ValueError(f"normalize is added to a variance, so it cannot be negative, as {normalize} is")

    if _choice(pool, POOLS, "pool") is None:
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

    return Options(
        stride,
        _padding(padding, weight_shape[2:], stride, dilation),
        dilation,
        groups,
        _choice(activation, ACTIVATIONS, "activation"),
        _finite(threshold, "threshold"),
        normalize,
        pool,
        pool_size,
        pool_stride,
        pool_grid,
        is_channels_last(layout),
        _choice(algorithm, ALGORITHMS, "algorithm"),
    )


def _regions(options: Options, axis: int, outputs: int) -> Regions:
    if options.pool_grid:
        size, extra = divmod(outputs, options.pool_grid[axis])
        return Regions(options.pool_grid[axis] if size else 0, size, size, extra)
    if options.pool_size and options.pool_stride:
        size, stride = options.pool_size[axis], options.pool_stride[axis]
        number = (outputs - size) // stride + 1
        return Regions(number, size, stride if number > 1 else size)
    return Regions(outputs)


def describe(x_shape: Shape, weight_shape: Shape, options: Options) -> Geometry:
    """The geometry of a layer on an input of this shape, or an error that shows the shapes."""
    spatial, last = len(weight_shape) - 2, options.channels_last
    names = _SPATIAL_NAMES[spatial]
    if len(x_shape) - spatial not in (1, 2):
        one = f"{names}, C" if last else f"C, {names}"
        hint = (
            f" (add a channel axis: x[{'..., None' if last else 'None'}])" if len(x_shape) == spatial else ""
        )
        raise ValueError(
            f"x must have shape (N, {one}) or ({one}) for a weight of shape {weight_shape}, "
            f"not {x_shape}{hint}"
        )
    batch, image = x_shape[: -spatial - 1], x_shape[-spatial - 1 :]
    channels, sizes = (image[-1], image[:-1]) if last else (image[0], image[1:])
    wanted = weight_shape[1] * options.groups

    def mismatch(problem: str) -> ValueError:
        letters = names.replace(", ", "")
        other = f"NC{letters}" if last else f"N{letters}C"
        misplaced = image[0 if last else -1] == wanted
        hint = (
            f'; if its channels are {"first" if last else "last"}, pass layout="{other}"' if misplaced else ""
        )
        return ValueError(
            f"x of shape {x_shape} does not fit a weight of shape {weight_shape}: {problem}{hint}"
        )

    if channels != wanted:
        grouped = f" in {options.groups} groups" if options.groups > 1 else ""
        raise mismatch(f"it has {channels} channels, and the filters read {wanted}{grouped}")
    if 0 in sizes:
        raise mismatch("its images are empty")
    axes = []
    for i, (size, kernel) in enumerate(zip(sizes, weight_shape[2:], strict=True)):
        padded, reach = size + sum(options.padding[i]), (kernel - 1) * options.dilation[i] + 1
        if reach > padded:
            raise mismatch(f"the kernel spans {reach} samples, larger than the padded image's {padded}")
        outputs = (padded - reach) // options.stride[i] + 1
        dilation = options.dilation[i] if kernel > 1 else 1
        regions = _regions(options, i, outputs)
        axes.append(Axis(size, kernel, options.stride[i], dilation, options.padding[i][0], outputs, regions))
    if any(axis.regions.number < 1 for axis in axes):
        asked = f"pool_grid={options.pool_grid}" if options.pool_grid else f"pool_size={options.pool_size}"
        raise mismatch(f"{asked} is larger than its feature maps, {tuple(axis.outputs for axis in axes)}")

    maps = weight_shape[0] * (2 if options.activation == "split_relu" else 1)
    pooled = tuple(axis.regions.number for axis in axes)
    return Geometry(
        batch[0] if batch else 1,
        options.groups,
        weight_shape[1],
        weight_shape[0] // options.groups,
        (Axis(),) * (3 - spatial) + tuple(axes),
        (*batch, *pooled, maps) if last else (*batch, maps, *pooled),
    )
