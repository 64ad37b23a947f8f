"""Transposed convolution, with the bias and activation fused in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._conv.backward.transposed import Transposed
from fastconv._conv.options import parse_options
from fastconv._conv.plan import Filters
from fastconv._core.activations import ACTIVATIONS
from fastconv._core.arrays import Shape, as_array, check_out, check_result_size, empty_result
from fastconv._core.checks import Sizes, choice, per_axis, plain_values
from fastconv._core.dtypes import FLOAT32, layer_type
from fastconv.conv import Activation, Padding
from fastconv.runtime import thread_count

_DOC = """The transpose of conv{n}d, with torch's arguments: each input adds a weighted copy of a filter.

    x: (N, C, {axes}) or (C, {axes}), of any real type; with layout="NHWC", channels last.
    weight: (C, K / groups, ...); bias: (K,).
    padding: cut from the result: an integer, one for each axis, or (before, after) for each axis.
    output_padding: added to the end of the result; less than the stride or the dilation.
    activation, negative_slope, out, workers: as in conv{n}d, but for "split_relu".

    To apply the same filters more than once, make a TransposedBank.
    """


class TransposedLayer:
    def __init__(
        self,
        spatial: int,
        reused: bool,
        weight: np.ndarray,
        bias: np.ndarray | None,
        *,
        padding: Padding,
        output_padding: Sizes,
        activation: str | None,
        **options: Any,
    ) -> None:
        if isinstance(padding, str):
            raise ValueError(f"a transposed convolution's padding must be in numbers, not {padding!r}")
        if weight.ndim != spatial + 2 or weight.size == 0:
            raise ValueError(
                f"weight must have shape (C, K / groups) and {spatial} more axes, none 0, not {weight.shape}"
            )
        activation = choice(activation, tuple(ACTIVATIONS), "activation")
        self.forward = forward = parse_options(
            weight.shape, spatial, padding=padding, activation=activation, **options
        )
        self.extra, dilation = (
            per_axis(output_padding, spatial, "output_padding", 0),
            per_axis(options["dilation"], spatial, "dilation"),
        )
        if any(
            extra >= max(w.stride, gap)
            for extra, w, gap in zip(self.extra, forward.windows, dilation, strict=True)
        ):
            raise ValueError(f"output_padding {self.extra} must be smaller than the stride or the dilation")
        self.maps = forward.channels * forward.groups
        if bias is not None and bias.shape != (self.maps,):
            raise ValueError(
                f"bias must have shape {(self.maps,)} for a weight of shape {weight.shape}, not {bias.shape}"
            )
        self.filters = Filters(weight, bias)
        self.dtype_for(FLOAT32)
        self.transposed = Transposed(self.filters, forward, reused)

    def dtype_for(self, x_type: np.dtype) -> np.dtype:
        weight, bias, _ = self.filters
        return layer_type(x_type, weight.dtype, None if bias is None else bias.dtype)

    def result_shape(self, x_shape: Shape) -> Shape:
        forward, spatial = self.forward, len(self.forward.windows)
        batch, image = x_shape[: -spatial - 1], x_shape[-spatial - 1 :]
        fits = (
            len(x_shape) - spatial in (1, 2) and image[-1 if forward.channels_last else 0] == forward.filters
        )
        sizes = image[:-1] if forward.channels_last else image[1:]
        results = [
            w.reach(n) - w.before - w.after + extra
            for w, n, extra in zip(forward.windows, sizes, self.extra, strict=False)
        ]
        if not fits or 0 in sizes or min(results) < 1:
            cause = (
                "the padding leaves no result"
                if fits and 0 not in sizes
                else f"it needs {forward.filters} channels and {spatial} spatial axes, none empty"
            )
            raise ValueError(
                f"x of shape {x_shape} does not fit a weight of shape {forward.weight_shape}: {cause}"
            )
        return (*batch, *results, self.maps) if forward.channels_last else (*batch, self.maps, *results)

    def __call__(self, x: ArrayLike, out: np.ndarray | None, workers: int | None) -> np.ndarray:
        x, threads = as_array(x, "x"), thread_count(workers)
        shape, dtype = self.result_shape(x.shape), self.dtype_for(x.dtype)
        if out is None:
            check_result_size(shape, dtype)
            out = empty_result(shape, dtype, threads)
        else:
            check_out(out, shape, dtype, x, *self.filters)
        if out.size:
            batched = x.ndim == self.filters.weight.ndim
            self.transposed.run(x if batched else x[None], out if batched else out[None], threads)
        return out


def _transposed_convolution(spatial: int, axes: str) -> Callable[..., np.ndarray]:
    def conv_transpose(
        x: ArrayLike,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        layout: str = "NCHW",
        out: np.ndarray | None = None,
        workers: int | None = None,
    ) -> np.ndarray:
        layer = TransposedLayer(
            spatial, False, as_array(weight, "weight"), None if bias is None else as_array(bias, "bias"),
            stride=stride, padding=padding, output_padding=output_padding, groups=groups, dilation=dilation,
            activation=activation, negative_slope=negative_slope, layout=layout,
        )  # fmt: skip
        return layer(x, out, workers)

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{spatial}d"
    conv_transpose.__doc__ = _DOC.format(n=spatial, axes=axes)
    return conv_transpose


conv_transpose1d = _transposed_convolution(1, "W")
conv_transpose2d = _transposed_convolution(2, "H, W")
conv_transpose3d = _transposed_convolution(3, "D, H, W")


class TransposedBank:
    """A transposed convolution whose filters are prepared once. It takes the options of conv_transpose2d.

    It keeps its own copy of the filters, can be pickled, and can be called from many threads at once.
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        layout: str = "NCHW",
    ) -> None:
        weight, bias = (
            as_array(weight, "weight").copy(),
            None if bias is None else as_array(bias, "bias").copy(),
        )
        options: dict[str, Any] = {
            "stride": stride, "padding": padding, "output_padding": output_padding, "groups": groups,
            "dilation": dilation, "activation": activation, "negative_slope": negative_slope,
            "layout": layout,
        }  # fmt: skip
        self._layer = TransposedLayer(
            weight.ndim - 2 if 3 <= weight.ndim <= 5 else 2, True, weight, bias, **options
        )
        self._options = {name: plain_values(value) for name, value in options.items()}

    def __call__(self, x: ArrayLike, out: np.ndarray | None = None, workers: int | None = None) -> np.ndarray:
        return self._layer(x, out, workers)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._options), self._layer.filters[:2]
