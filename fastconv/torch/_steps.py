"""The steps that run in place of some of torch's calls."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
import torch
from torch.nn import functional

import fastconv as fc
from fastconv._core.arrays import empty_result
from fastconv.torch._graph import Node, Values, has_channels_last, in_layout, is_plain
from fastconv.torch._norms import Norm, as_group_norm, normalize
from fastconv.torch._threads import take_cores

_IN_PLACE: dict[str | None, Any] = {
    None: lambda x: x,
    "relu": torch.relu_,
    "leaky_relu": functional.leaky_relu_,
    "relu6": lambda x: x.clamp_(0, 6),
    "silu": lambda x: functional.silu(x, inplace=True),
    "gelu": lambda x: torch.ops.aten.gelu_(x),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
}
_LEAST_VALUES = 1 << 16  # below it, torch's one call for a join is quicker than ours


def _array(tensor: torch.Tensor, channels_last: bool = False) -> np.ndarray:
    array = tensor.numpy(force=True)
    return array.transpose(0, *range(2, array.ndim), 1) if channels_last else array


def _tensor(array: np.ndarray, channels_last: bool) -> torch.Tensor:
    return torch.from_numpy(array.transpose(0, -1, *range(1, array.ndim - 1)) if channels_last else array)


def _empty_channels_last(shape: Any, like: torch.Tensor) -> torch.Tensor:
    """NumPy's memory comes in huge pages, which are quicker to touch for the first time than torch's."""
    return _tensor(empty_result((shape[0], *shape[2:], shape[1]), np.dtype(f"f{like.element_size()}")), True)


class Step:
    """Stands for consecutive nodes, of which only the last has a value that others read."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.inputs = [source for node in nodes for source in node.inputs if source not in nodes]
        self.fallback: list[Any] = list(nodes)
        self.layout_shows = False  # whether code that could tell sees the result's strides

    def compute(self, *inputs: Any) -> torch.Tensor | None:
        """None leaves the call to torch, which also raises the errors that its users know."""
        raise NotImplementedError

    def run(self, values: Values, **options: Any) -> None:
        inputs = [values[node] for node in self.inputs]
        result = self.compute(*inputs, **options) if all(map(is_plain, inputs)) else None
        if result is not None:
            values[self.nodes[-1]] = result
            return
        for part in self.fallback:
            part.run(values)
        for node in self.nodes[:-1]:
            values.pop(node, None)


class Convolution(Step):
    """`norm` is a batch norm's mean, variance, weight, bias and eps."""

    def __init__(self, nodes: list[Node], weight: Any, bias: Any, norm: Any, options: dict[str, Any]) -> None:
        super().__init__(nodes)
        self.weight, self.bias, self.norm, self.options = weight, bias, norm, options
        self._dilated = bool(np.min(options["dilation"]) > 1)
        # Where an input's own strides may mislead: the step whose layout torch would pass on, or a plain no.
        self.follows: dict[Node, Convolution | Literal[False] | None] = {}
        self._banks: dict[bool, Any] = {}  # made when needed, as most modules only run inside their parents

    def _bank(self, channels_last: bool) -> Any:
        transposed, weight, bias = "output_padding" in self.options, self.weight, self.bias
        if self.norm is not None:
            mean, variance, gain, offset, eps = self.norm
            scale = (variance.double() + eps).rsqrt() * (1 if gain is None else gain)
            bias = ((0 if bias is None else bias) - mean.double()) * scale + (0 if offset is None else offset)
            grouped = weight.unflatten(0, (self.options["groups"], -1))
            shape = [len(grouped)] + [1] * weight.ndim
            shape[1 + transposed] = -1
            weight, bias = (grouped * scale.view(shape)).flatten(0, 1).to(weight.dtype), bias.to(weight.dtype)
        layout = "NHWC" if channels_last else "NCHW"
        kind = fc.TransposedBank if transposed else fc.FilterBank
        bank = kind(_array(weight), None if bias is None else _array(bias), layout=layout, **self.options)
        return self._banks.setdefault(channels_last, bank)

    def _torch_is_quicker(self, x: torch.Tensor, channels_last: bool) -> bool:
        kernel, sizes = self.weight.shape[2:], x.shape[2:]
        if x.dtype != torch.float32 or "output_padding" in self.options or self.options["groups"] > 1:
            return False
        if math.prod(kernel) == 1:  # a matrix product, where only fusing or a change of layout gains anything
            dense = (x.movedim(1, -1) if channels_last else x).is_contiguous()
            return self.norm is None and len(self.inputs) == 1 and "pool" not in self.options and dense
        # torch skips the taps that fall in the padding, which under a wide dilation is many of them.
        gaps = np.broadcast_to(self.options["dilation"], len(sizes)) if self._dilated else ()
        return self._dilated and all(
            gap * (taps - 1) > size / 2 for gap, taps, size in zip(gaps, kernel, sizes, strict=True)
        )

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

    def run(self, values: Values, **options: Any) -> None:
        last = values[self] = self._torch_gives_channels_last(values)
        rank = self.weight.ndim
        super().run(values, last=last or not self.layout_shows)
        result = values[self.nodes[-1]]
        if (
            self.layout_shows and is_plain(result) and result.ndim == rank
        ):  # torch may have followed our input
            values[self.nodes[-1]] = in_layout(result, last)

    def compute(self, x: Any, *residual: Any, last: bool) -> torch.Tensor | None:  # type: ignore[override]
        if any(t.ndim != self.weight.ndim or t.dtype != self.weight.dtype for t in (x, *residual)):
            return None
        if self._torch_is_quicker(x, last):
            return None
        added = {"residual": _array(residual[0], last)} if residual else {}
        try:
            bank = self._banks.get(last) or self._bank(last)
            return _tensor(bank(_array(x, last), workers=take_cores(), **added), last)
        except ValueError:  # shapes that do not fit, or a residual that is broadcast
            return None


class Pooling(Step):
    def __init__(self, nodes: list[Node], options: dict[str, Any]) -> None:
        super().__init__(nodes)
        self.options, self._pool = options, getattr(fc, nodes[0].name)

    def compute(self, x: Any) -> torch.Tensor | None:  # type: ignore[override]
        if x.ndim != int(self.nodes[0].name[-2]) + 2:
            return None
        try:
            out = torch.from_numpy(self._pool(_array(x), workers=take_cores(), **self.options))
        except ValueError:
            return None
        return in_layout(out, has_channels_last(x)) if self.layout_shows else out


class Normalization(Step):
    """`rank` is that of a batch, if the norm takes no other. With `in_place`, the input is overwritten."""

    def __init__(self, nodes: list[Node], norm: Norm, rank: int | None, activation: dict[str, Any]) -> None:
        super().__init__(nodes)
        self.norm, self.rank, self.in_place = norm, rank, False
        function, options = _IN_PLACE[activation.pop("activation", None)], activation
        self._activation = lambda x: function(x, **options)

    def compute(self, x: Any) -> torch.Tensor | None:  # type: ignore[override]
        if not x.numel() or x.ndim < 3 or x.ndim != (self.rank or x.ndim):
            return None
        images, channels, *sizes = x.shape
        parameters = [t for t in (self.norm.weight, self.norm.bias) if t is not None]
        if (
            not (x.is_contiguous() or x.movedim(1, -1).is_contiguous())
            or channels % (self.norm.groups or 1)
            or math.prod(sizes) == 1
            or any(t.shape != (channels,) or t.dtype != x.dtype for t in parameters)
        ):
            return None
        if self.layout_shows:  # torch's instance norm never gives channels last
            x = in_layout(x, self.norm.groups is not None and has_channels_last(x))
        if (out := as_group_norm(x, self.norm)) is not None:
            return self._activation(out)
        out = x if self.in_place else _empty_channels_last(x.shape, x)
        source, target = (t.movedim(1, -1).view(images, -1, channels) for t in (x, out))
        normalize(source, target, self.norm, self._activation)
        return out


class Join(Step):
    """torch.cat along the channels."""

    def compute(self, *parts: Any) -> torch.Tensor | None:
        first = parts[0]
        if first.numel() < _LEAST_VALUES or not all(
            has_channels_last(t) and t.dtype == first.dtype for t in parts
        ):
            return None
        shape = (len(first), sum(part.shape[1] for part in parts), *first.shape[2:])
        return torch.cat(parts, 1, out=_empty_channels_last(shape, first))
