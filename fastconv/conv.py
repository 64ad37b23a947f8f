"""Convolution with the bias, activation and pooling fused in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastconv._conv.bank import Bank, Progress
from fastconv._conv.choose import Planner, planner
from fastconv._conv.options import Options, check_bias, connection_table, parse_options
from fastconv._conv.plan import Explanation, Filters
from fastconv._conv.weights import Weights, classify
from fastconv._core import machine
from fastconv._core.arrays import Shape, as_array, check_out, empty_result
from fastconv._core.checks import Padding, Sizes, are_plain, plain_values
from fastconv._core.dtypes import FLOAT32, check_real, layer_type
from fastconv._stream import blocks
from fastconv._stream.stored import is_stored
from fastconv.runtime import thread_count

Activation = Literal["sigmoid", "tanh", "relu", "abs", "leaky_relu", "relu6", "silu", "gelu", "split_relu"]

_CONV_DOC = """Cross-correlate a batch of {n}-D images with a bank of filters, as neural networks do.

    x: (N, C, {axes}) or (C, {axes}), of any real type; with layout="NHWC", channels last.
    weight: (K, C / groups, ...); bias: (K,).
    padding: an integer, one for each axis, (before, after) for each axis, "valid" or "same".
    padding_mode: "zeros", "reflect", "replicate" or "circular".
    residual: added before the activation; it has the shape of the maps before pooling.
    activation: "sigmoid", "tanh", "relu", "abs", "leaky_relu" (with negative_slope), "relu6", "silu", "gelu",
        or "split_relu", which gives 2K maps: relu(z - threshold), then relu(-z - threshold).
    normalize: a number eps; filters see each patch p as (p - mean(p)) / sqrt(var(p) + eps).
    connections: a (K, C / groups) boolean table of the channels that each filter reads.
    pool: "mean", "max" or "sum", after the activation, over windows (pool_size, pool_stride)
        or over pool_grid near-equal regions on each axis. The unpooled maps are never stored.
    algorithm: "auto", "direct", "fft" or "winograd".
    out: an array to fill. workers: threads for this call; -1 is every usable core.

    To apply the same filters more than once, make a FilterBank.
    """


@functools.lru_cache(maxsize=256, typed=True)
def _check_call(
    on: machine.Machine,
    x_type: np.dtype,
    weight_type: np.dtype,
    bias: tuple[Shape, np.dtype] | None,
    weight_shape: Shape,
    *arguments: Any,
) -> tuple[Options, Planner]:
    options = parse_options(weight_shape, *arguments)
    if bias:
        check_bias(bias[0], weight_shape)
    return options, planner(
        options, layer_type(x_type, weight_type, bias[1] if bias else None), on, False, Weights.EVEN
    )


def _convolution(spatial: int, axes: str) -> Callable[..., np.ndarray]:
    def conv(
        x: ArrayLike,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        residual: ArrayLike | None = None,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        threshold: float = 0.0,
        normalize: float | None = None,
        connections: ArrayLike | None = None,
        pool: str | None = None,
        pool_size: Sizes | None = None,
        pool_stride: Sizes | None = None,
        pool_grid: Sizes | None = None,
        layout: str = "NCHW",
        algorithm: str = "auto",
        out: np.ndarray | None = None,
        workers: int | None = None,
    ) -> np.ndarray:
        x, weight = as_array(x, "x"), as_array(weight, "weight")
        bias = None if bias is None else as_array(bias, "bias")
        arguments = (
            stride, padding, dilation, groups, activation, threshold, normalize,
            pool, pool_size, pool_stride, pool_grid, layout, algorithm, connections is not None,
            padding_mode, negative_slope,
        )  # fmt: skip
        check = _check_call if are_plain(arguments) else _check_call.__wrapped__
        described = None if bias is None else (bias.shape, bias.dtype)
        options, plans = check(
            machine.active, x.dtype, weight.dtype, described, weight.shape, spatial, *arguments
        )
        table = None if connections is None else connection_table(connections, weight.shape)
        filters, threads = Filters(weight, bias, table), thread_count(workers)
        plan, out_shape = plans.plan(x.shape)
        if residual is not None:
            residual = as_array(residual, "residual")
            plan, _ = Bank(filters, options, False).with_residual(residual, x.shape).plan(x.shape, x.dtype)
        elif plan.method.algorithm != "direct":
            weights = classify(plan.multiplied(filters).weight)
            if not weights.allow(*plan.method[:2]):
                plan, _ = planner(options, plan.dtype, machine.active, False, weights).plan(x.shape)
        if out is None:
            out = empty_result(out_shape, plan.dtype, threads)
        else:
            check_out(out, out_shape, plan.dtype, x, weight, bias, residual)
        plan.run(x, out, plan.prepare(filters, threads), threads, None, residual)
        return out

    conv.__name__ = conv.__qualname__ = f"conv{spatial}d"
    conv.__doc__ = _CONV_DOC.format(n=spatial, axes=axes)
    return conv


conv1d = _convolution(1, "W")
conv2d = _convolution(2, "H, W")
conv3d = _convolution(3, "D, H, W")


_BANK_OPTIONS = set(conv2d.__kwdefaults__ or ()) - {"out", "workers", "residual"}


def _frozen_copy(value: ArrayLike, name: str) -> np.ndarray:
    array = as_array(value, name).copy()
    array.flags.writeable = False
    return array


class FilterBank:
    """Filters that are prepared once, then applied to any number of images of any size.

    It takes the options of conv2d; the weight's rank decides between one, two and three spatial axes.
    It keeps its own copy of the filters, can be pickled, and can be called from many threads at once.
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - _BANK_OPTIONS:
            raise TypeError(f"FilterBank got an unexpected keyword argument {min(unknown)!r}")
        weight = _frozen_copy(weight, "weight")
        bias = None if bias is None else _frozen_copy(bias, "bias")
        connections = options.pop("connections", None)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups} | options
        spatial = weight.ndim - 2 if 3 <= weight.ndim <= 5 else 2
        parsed = parse_options(weight.shape, spatial, connected=connections is not None, **options)
        if bias is not None:
            check_bias(bias.shape, weight.shape)
        table = None if connections is None else connection_table(connections, weight.shape)
        self._bank = Bank(Filters(weight, bias, table), parsed)
        self._bank.dtype_for(FLOAT32)
        self._options = {name: plain_values(value) for name, value in options.items()}

    @property
    def weight(self) -> np.ndarray:
        return self._bank.filters.weight

    @property
    def bias(self) -> np.ndarray | None:
        return self._bank.filters.bias

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that would make this bank again."""
        connections = self._bank.filters.connections
        return self._options | ({} if connections is None else {"connections": connections.copy()})

    def __call__(
        self,
        x: Any,
        out: Any = None,
        workers: int | None = None,
        progress: Progress | None = None,
        *,
        residual: Any = None,
    ) -> Any:
        """Apply the filters. `progress` is called with the number of images just finished."""
        bank, threads = self._bank, thread_count(workers)
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of the number of images finished, not {progress!r}")
        stored = out is not None and is_stored(out)
        if type(x) is not np.ndarray:
            x, stored = (x, True) if is_stored(x) else (as_array(x, "x"), stored)
        if residual is not None:
            residual, stored = (
                (residual, True) if is_stored(residual) else (as_array(residual, "residual"), stored)
            )
            bank = bank.with_residual(residual, x.shape)
        if stored:
            return blocks.stream(bank, x, out, workers, progress, residual)
        plan, out_shape, prepared = bank.ready.get((x.shape, x.dtype, machine.active)) or bank.make_ready(
            x, threads
        )
        if out is None:
            out = empty_result(out_shape, plan.dtype, threads)
        else:
            check_out(out, out_shape, plan.dtype, x, residual)
        if progress is None:
            plan.run(x, out, prepared, threads, None, residual)
        else:
            bank.apply(plan, x, out, threads, progress, residual)
        return out

    def explain(self, shape: Sequence[int], dtype: Any = np.uint8) -> Explanation:
        """Say how an input of this shape would run. By default it is taken to have the filters' type."""
        plan, out_shape = self._bank.plan(tuple(map(int, shape)), np.dtype(dtype))
        return plan.explain(out_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        # Prepared filters belong to one instruction set, so the receiver makes its own.
        return functools.partial(type(self), **self.options), (self.weight, self.bias)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"FilterBank(<{self.weight.dtype} weight of shape {self.weight.shape}>{options})"


def fold_whitening(
    weight: ArrayLike, bias: ArrayLike | None, whitening: ArrayLike, mean: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the filters that give `w . whitening @ (patch - mean) + b` on raw images.

    A patch is flattened as a filter is, by `weight[k].ravel()`: channel, then row, then column.
    `whitening` is square in that length, and `mean` has that many values. The result has the weight's
    shape and float type.
    """
    weight, whitening = as_array(weight, "weight"), as_array(whitening, "whitening")
    if weight.ndim < 2 or weight.size == 0:
        raise ValueError(f"weight must have shape (K, C, ...) with no empty axis, not {weight.shape}")
    size = weight[0].size
    mean = np.zeros(size) if mean is None else as_array(mean, "mean")
    given = None if bias is None else as_array(bias, "bias")
    check_real(whitening.dtype, "whitening")
    check_real(mean.dtype, "mean")
    dtype = layer_type(weight.dtype, weight.dtype, None if given is None else given.dtype)
    offsets = np.zeros(len(weight)) if given is None else given
    check_bias(offsets.shape, weight.shape)
    if whitening.shape != (size, size) or mean.shape not in ((size,), (size, 1), (1, size), weight.shape[1:]):
        raise ValueError(
            f"a weight of shape {weight.shape} needs whitening of shape {(size, size)} and a mean of shape "
            f"{(size,)}, not {whitening.shape} and {mean.shape}"
        )
    folded = weight.reshape(-1, size).astype(np.float64) @ whitening
    return folded.reshape(weight.shape).astype(dtype), (offsets - folded @ mean.ravel()).astype(dtype)
