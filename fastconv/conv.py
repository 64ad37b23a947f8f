"""Convolution with the bias, activation and pooling fused in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastconv._arrays import are_plain, as_array, check_out, check_real, empty_result, is_sequence
from fastconv._engine import streaming
from fastconv._engine.geometry import Options, Shape, parse_options
from fastconv._engine.layer import Layer, Progress, check_bias, for_kernels, result_type
from fastconv._engine.plan import Explanation, Plan, make_plan
from fastconv._extension import kernels
from fastconv.runtime import thread_count

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Activation = Literal["sigmoid", "tanh", "relu", "abs", "split_relu"]

_CONV_DOC = """Cross-correlate a batch of {n}-D images with a bank of filters, as neural networks do.

    x: (N, C, {axes}) or (C, {axes}), of any real type; with layout="NHWC", channels last.
    weight: (K, C / groups, ...); bias: (K,).
    padding: an integer, one for each axis, (before, after) for each axis, "valid" or "same".
    activation: "sigmoid", "tanh", "relu", "abs" or "split_relu", which gives 2K maps:
        relu(z - threshold), then relu(-z - threshold).
    normalize: a number eps; filters see each patch p as (p - mean(p)) / sqrt(var(p) + eps).
    connections: a (K, C / groups) boolean table of the channels that each filter reads.
    pool: "mean", "max" or "sum", after the activation, over windows (pool_size, pool_stride)
        or over pool_grid near-equal regions on each axis. The unpooled maps are never stored.
    algorithm: "auto", "direct", "fft" or "winograd".
    out: an array to fill. workers: threads for this call; -1 is every usable core.

    To apply the same filters more than once, make a FilterBank.
    """


def _output(plan: Plan, out: np.ndarray | None, threads: int, *inputs: np.ndarray | None) -> np.ndarray:
    if out is None:
        return empty_result(plan.out_shape, plan.dtype, threads)
    check_out(out, plan.out_shape, plan.dtype, *inputs)
    return out


@functools.lru_cache(maxsize=512, typed=True)
def _plan_call(
    spatial: int,
    isa: int,
    x_shape: Shape,
    x_type: np.dtype,
    weight_shape: Shape,
    weight_type: np.dtype,
    bias: tuple[Shape, np.dtype] | None,
    *arguments: Any,
) -> tuple[Plan, bool]:
    """The plan for a call's shapes and options, and whether the kernels can take its arrays as they are."""
    options = parse_options(weight_shape, spatial, *arguments)
    if bias:
        check_bias(bias[0], weight_shape)
    dtype = result_type(x_type, weight_type, bias[1] if bias else None)
    plan = make_plan(x_shape, weight_shape, dtype, options, isa, False)
    as_given = plan.algorithm == "direct" and options.activation != "split_relu" and x_type.char != "e"
    return plan, plan.is_plain and as_given


def _hashable(value: Any) -> Any:
    return (
        tuple(map(_hashable, value))
        if is_sequence(value)
        else value[()]
        if isinstance(value, np.ndarray)
        else value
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
        activation: Activation | None = None,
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
        arrays = spatial, kernels.get_isa(), x.shape, x.dtype, weight.shape, weight.dtype
        arguments = (
            *(stride, padding, dilation, groups, activation, threshold, normalize),
            *(pool, pool_size, pool_stride, pool_grid, layout, algorithm),
        )
        planner = _plan_call if are_plain(arguments) else _plan_call.__wrapped__
        plan, as_given = planner(*arrays, None if bias is None else (bias.shape, bias.dtype), *arguments)
        threads = thread_count(workers)
        out = _output(plan, out, threads, x, weight, bias)
        if as_given and connections is None:
            bias = None if bias is None else for_kernels(bias, plan.dtype)
            plan.run(
                x, out, for_kernels(weight, plan.dtype), bias, None, None, min(threads, plan.useful_threads)
            )
        else:
            layer = Layer(weight, bias, plan.options, connections, reused=False)
            layer.apply(layer.plan(x.shape, plan.dtype), x, out, threads)
        return out

    conv.__name__ = conv.__qualname__ = f"conv{spatial}d"
    conv.__doc__ = _CONV_DOC.format(n=spatial, axes=axes)
    return conv


conv1d = _convolution(1, "W")
conv2d = _convolution(2, "H, W")
conv3d = _convolution(3, "D, H, W")


_BANK_OPTIONS = {*Options._fields, "connections", "layout"} - {"channels_last"}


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
        parsed = parse_options(weight.shape, weight.ndim - 2 if 3 <= weight.ndim <= 5 else 2, **options)
        self._layer = Layer(weight, bias, parsed, connections, reused=True)
        self._options = {name: _hashable(value) for name, value in options.items()}

    @property
    def weight(self) -> np.ndarray:
        return self._layer.weight

    @property
    def bias(self) -> np.ndarray | None:
        return self._layer.bias

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that would make this bank again."""
        connections = self._layer.connections
        return self._options | ({} if connections is None else {"connections": connections.copy()})

    def __call__(
        self, x: Any, out: Any = None, workers: int | None = None, progress: Progress | None = None
    ) -> Any:
        """Apply the filters. `progress` is called with the number of images just finished."""
        layer, threads = self._layer, thread_count(workers)
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of the number of images finished, not {progress!r}")
        if (type(x) is not np.ndarray and streaming.is_stored(x)) or (
            out is not None and streaming.is_stored(out)
        ):
            return streaming.stream(layer, x, out, workers, progress)
        x = as_array(x, "x")
        key = x.shape, x.dtype, kernels.get_isa()
        if progress is None and (ready := layer.ready.get(key)):
            plan, bias, prepared = ready
            out = _output(plan, out, threads, x)
            plan.run(x, out, None, bias, prepared, None, min(threads, plan.useful_threads))
        else:
            plan = layer.plan(x.shape, layer.dtype_for(x.dtype))
            out = _output(plan, out, threads, x)
            layer.apply(plan, x, out, threads, progress)
            layer.remember(key, plan, x.dtype)
        return out

    def explain(self, shape: Sequence[int], dtype: Any = np.uint8) -> Explanation:
        """Say how an input of this shape would run. By default it is taken to have the filters' type."""
        return self._layer.plan(tuple(map(int, shape)), self._layer.dtype_for(np.dtype(dtype))).explain()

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
    dtype = result_type(weight.dtype, weight.dtype, None if given is None else given.dtype)
    offsets = np.zeros(len(weight)) if given is None else given
    check_bias(offsets.shape, weight.shape)
    if whitening.shape != (size, size) or mean.shape not in ((size,), (size, 1), (1, size), weight.shape[1:]):
        raise ValueError(
            f"a weight of shape {weight.shape} needs whitening of shape {(size, size)} and a mean of shape "
            f"{(size,)}, not {whitening.shape} and {mean.shape}"
        )
    folded = weight.reshape(-1, size).astype(np.float64) @ whitening
    return folded.reshape(weight.shape).astype(dtype), (offsets - folded @ mean.ravel()).astype(dtype)
