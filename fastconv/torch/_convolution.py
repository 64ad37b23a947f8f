"""The step that runs a convolution, with all that is fused into it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from fastconv._conv.bank import Bank
from fastconv._conv.options import Options, check_residual, parse_options
from fastconv._conv.plan import Filters
from fastconv._core import machine
from fastconv.torch._graph import Node, Values, has_channels_last, in_layout, is_plain
from fastconv.torch._steps import Step, as_array, channels_first, empty
from fastconv.torch._threads import take_cores
from fastconv.transposed import TransposedLayer


class _LeanBank(Bank):
    """Keeps only the prepared filters. The plain ones are made again in the rare call that needs them."""

    def __init__(self, make_filters: Callable[[], Filters], options: Options, dtype: np.dtype) -> None:
        self._make_filters, self._dtype = make_filters, dtype
        super().__init__(Filters(np.empty(0)), options, True, dtype if options.residual else None)

    @property
    def filters(self) -> Filters:
        return self._make_filters()

    @filters.setter
    def filters(self, _: Filters) -> None:
        pass

    def dtype_for(self, x_type: np.dtype) -> np.dtype:
        return self._dtype


class Convolution(Step):
    """`norm` is a batch norm's mean, variance, weight, bias and eps."""

    def __init__(self, nodes: list[Node], weight: Any, bias: Any, norm: Any, options: dict[str, Any]) -> None:
        super().__init__(nodes)
        self.weight, self.bias, self.norm, self.options = weight, bias, norm, options
        self.transposed = "output_padding" in options
        self.maps = weight.shape[1] * options["groups"] if self.transposed else len(weight)
        # Where an input's own strides may mislead: the step whose layout torch would pass on, or a plain no.
        self.follows: dict[Node, Convolution | Literal[False] | None] = {}
        self.layout_matters = False  # whether the layout that torch would give shows, here or further on
        self.network_bytes = weight.nbytes  # of all the weights that a call of its program reads
        self._layers: dict[bool, Any] = {}  # made when needed, as most modules only run inside their parents
        self._least_sizes: list[int] = []  # torch reflects or wraps an axis once at most
        if (mode := options.get("padding_mode")) in ("reflect", "circular"):
            self._least_sizes = [max(pair) + (mode == "reflect") for pair in options["padding"]]

    def _filters(self) -> Filters:
        weight, bias = self.weight, self.bias
        if self.norm is not None:
            mean, variance, gain, offset, eps = self.norm
            scale = (variance.double() + eps).rsqrt() * (1 if gain is None else gain)
            bias = ((0 if bias is None else bias) - mean.double()) * scale + (0 if offset is None else offset)
            grouped = weight.unflatten(0, (self.options["groups"], -1))
            shape = [len(grouped)] + [1] * weight.ndim
            shape[1 + self.transposed] = -1
            weight, bias = (grouped * scale.to(weight.dtype).view(shape)).flatten(0, 1), bias.to(weight.dtype)
        return Filters(as_array(weight), None if bias is None else as_array(bias))

    def _layer(self, channels_last: bool, dtype: np.dtype) -> Any:
        axes, layout = self.weight.ndim - 2, "NHWC" if channels_last else "NCHW"
        options: dict[str, Any] = {"activation": None, "layout": layout, **self.options}
        layer: Any
        if self.transposed:
            layer = TransposedLayer(axes, True, *self._filters()[:2], **options)
        else:
            parsed = parse_options(tuple(self.weight.shape), axes, **options)
            layer = _LeanBank(
                self._filters,
                parsed._replace(residual=len(self.inputs) > 1, network_bytes=self.network_bytes),
                dtype,
            )
        return self._layers.setdefault(channels_last, layer)

    def _torch_gives_channels_last(self, values: Values) -> bool:
        def has_it(node: Node) -> bool:
            if (step := self.follows.get(node)) is None:
                return is_plain(values[node]) and has_channels_last(values[node])
            return bool(step and values[step])

        def is_map(node: Node) -> bool:
            x = values[node]
            return is_plain(x) and x.ndim == self.weight.ndim and math.prod(x.shape[2:]) > 1

        source, *residual = self.inputs
        if residual and is_map(residual[0]):  # a sum follows its first operand, unless that is broadcast
            leads = any(node.inputs[:1] == residual for node in self.nodes if len(node.inputs) == 2)
            if leads or not is_map(source):
                return has_it(residual[0])
        kept = self.weight.ndim > 3 and self.options.get("padding_mode") != "circular"  # which torch copies
        return (kept and has_it(source)) or has_channels_last(self.weight)

    def run(self, values: Values) -> None:
        if self.layout_matters:
            values[self] = self._torch_gives_channels_last(values)
        super().run(values)
        if self.layout_shows:  # where torch ran the call, it may have followed our input
            result = values[self.nodes[-1]]
            if is_plain(result) and result.ndim == self.weight.ndim:
                values[self.nodes[-1]] = in_layout(result, values[self])

    def compute(self, values: Values, *inputs: Any) -> torch.Tensor | None:
        rank, dtype = self.weight.ndim, self.weight.dtype
        for tensor in inputs:
            if tensor.ndim != rank or tensor.dtype != dtype:
                return None
        if self._least_sizes and np.less(inputs[0].shape[2:], self._least_sizes).any():
            return None
        gives_last = not self.layout_shows or values[self]
        # It is quicker to change the layout while writing than while reading.
        last = gives_last or (inputs[0].stride(1) == 1 and inputs[0].shape[1] > 1)
        x, threads = as_array(inputs[0], last), take_cores()
        residual = as_array(inputs[1], last) if len(inputs) > 1 else None
        try:
            layer = self._layers.get(last) or self._layer(last, x.dtype)
            if self.transposed:
                shape = layer.result_shape(x.shape)
            else:
                known = layer.ready.get((x.shape, x.dtype, machine.active))
                plan, shape, prepared = known or layer.make_ready(x, threads)
                if residual is not None and (residual.shape != shape or "pool" in self.options):
                    check_residual(residual.shape, x.shape, layer.options)
        except ValueError:  # shapes that do not fit, or a residual that is broadcast
            return None
        if gives_last:
            result = channels_first(out := self.room(values, shape, x.dtype, threads))
        else:
            result = empty((shape[0], shape[-1], *shape[1:-1]) if last else shape, x.dtype, threads)
            out = np.moveaxis(result, 1, -1) if last else result
        if self.transposed:
            layer(x, out, threads)
        else:
            plan.run(x, out, prepared, threads, None, residual)
        return torch.from_numpy(result)
