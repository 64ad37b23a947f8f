"""The steps that run in place of some of torch's calls. Convolutions have a file of their own."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

import fastconv as fc
from fastconv._core import machine
from fastconv._core.activations import ACTIVATIONS
from fastconv._core.arrays import Shape, aligned_empty, dense, empty_result
from fastconv._core.extension import kernels
from fastconv.torch._graph import Node, Values, has_channels_last, in_layout, is_plain
from fastconv.torch._threads import take_cores, team

_TO_LAST = {rank: (0, *range(2, rank), 1) for rank in (3, 4, 5)}
_TO_FIRST = {rank: (0, rank - 1, *range(1, rank - 1)) for rank in (3, 4, 5)}
_LEAST_ALIGNED = 1 << 12  # values; fewer do not repay the search for a cache line's start
_MOST_ALIGNED = 1 << 17  # from here on, empty_result sees to it


def as_array(tensor: torch.Tensor, channels_last: bool = False) -> np.ndarray:
    array = tensor.numpy(force=True)
    return array.transpose(_TO_LAST[array.ndim]) if channels_last else array


def channels_first(array: np.ndarray) -> np.ndarray:
    return array.transpose(_TO_FIRST[array.ndim])


def empty(shape: Shape, dtype: np.dtype, threads: int) -> np.ndarray:
    """NumPy's memory comes in huge pages, which are quicker to touch for the first time than torch's."""
    if _LEAST_ALIGNED <= math.prod(shape) < _MOST_ALIGNED:
        return aligned_empty(shape, dtype)
    return empty_result(shape, dtype, threads)


class Step:
    """Stands for consecutive nodes, of which only the last has a value that others read."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.inputs = [source for node in nodes for source in node.inputs if source not in nodes]
        self.fallback: list[Any] = list(nodes)
        self.layout_shows = False  # whether code that could tell sees the result's strides
        self.join: Join | None = None  # in whose result this one's is to lie

    def compute(self, values: Values, *inputs: Any) -> torch.Tensor | None:
        """None leaves the call to torch, which also raises the errors that its users know."""
        raise NotImplementedError

    def run(self, values: Values) -> None:
        inputs = [values[node] for node in self.inputs]
        before = kernels.borrow_team(team())
        try:
            result = self.compute(values, *inputs) if all(map(is_plain, inputs)) else None
        finally:
            kernels.borrow_team(before)
        if result is not None:
            values[self.nodes[-1]] = result
            return
        for part in self.fallback:
            part.run(values)
        for node in self.nodes[:-1]:
            values.pop(node, None)

    def room(self, values: Values, shape: Shape, dtype: np.dtype, threads: int) -> np.ndarray:
        """For a result with channels last."""
        place = self.join.place(values, self.nodes[-1], shape, dtype, threads) if self.join else None
        return empty(shape, dtype, threads) if place is None else place


class Pooling(Step):
    """With no options, it is the mean of each whole map."""

    def __init__(self, nodes: list[Node], options: dict[str, Any]) -> None:
        super().__init__(nodes)
        self.options, self._pool = options, getattr(fc, nodes[0].name.removeprefix("adaptive_"))

    def compute(self, values: Values, x: Any) -> torch.Tensor | None:  # type: ignore[override]
        if x.ndim != int(self.nodes[0].name[-2]) + 2 or not x.numel():
            return None
        options = self.options or {"kernel_size": tuple(x.shape[2:])}
        try:
            out = torch.from_numpy(self._pool(as_array(x), workers=take_cores(), **options))
        except ValueError:
            return None
        return in_layout(out, has_channels_last(x)) if self.layout_shows else out


class Norm(NamedTuple):
    groups: int | None  # None is one for each channel
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float


class Normalization(Step):
    """`rank` is that of a batch, if the norm takes no other. With `in_place`, the input is overwritten."""

    def __init__(self, nodes: list[Node], norm: Norm, rank: int | None, activation: dict[str, Any]) -> None:
        super().__init__(nodes)
        self.norm, self.rank, self.in_place = norm, rank, False
        self._settings = {
            "epsilon": norm.eps,
            "activation": ACTIVATIONS[activation.get("activation")].code,
            "activation_parameter": activation.get("negative_slope", 0),
        }

    def compute(self, values: Values, x: Any) -> torch.Tensor | None:  # type: ignore[override]
        if not x.numel() or x.ndim not in _TO_LAST or x.ndim != (self.rank or x.ndim):
            return None
        (images, channels, *sizes), (groups, weight, bias, eps) = x.shape, self.norm
        if (
            channels % (groups or 1)
            or math.prod(sizes) == 1
            or any(t is not None and (t.shape != (channels,) or t.dtype != x.dtype) for t in (weight, bias))
        ):
            return None
        # torch's instance norm never gives channels last.
        last = groups is not None and has_channels_last(x) if self.layout_shows else x.stride(1) == 1
        if not last or channels == 1:  # torch's group norm is quick and accurate on planes
            values[self.nodes[0]] = torch.group_norm(x.contiguous(), groups or channels, weight, bias, eps)
            for activation in self.nodes[1:]:
                activation.run(values)
                del values[self.nodes[0]]
            return values[self.nodes[-1]]
        source, threads = as_array(x, True), take_cores()
        source = dense(source, source.dtype)
        out = (
            source
            if self.in_place and not self.join
            else self.room(values, source.shape, source.dtype, threads)
        )
        kernels.group_norm(
            *(array.reshape(images, -1, channels) for array in (source, out)),
            *(None if t is None else dense(as_array(t), source.dtype) for t in (weight, bias)),
            isa=machine.active.isa,
            groups=groups or channels,
            threads=threads,
            **self._settings,
        )
        return torch.from_numpy(channels_first(out))


class Join(Step):
    """torch.cat along the channels. Steps that make its parts may write them straight into its result."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__(nodes)
        self.spans: dict[Node, slice] = {}  # the channels of each part, if all are known beforehand

    def place(
        self, values: Values, part: Node, shape: Shape, dtype: np.dtype, threads: int
    ) -> np.ndarray | None:
        """Where a part belongs, with channels last. None if it does not fit those that came before."""
        if self not in values:
            values[self] = empty((*shape[:-1], self.spans[self.inputs[-1]].stop), dtype, threads)
        place = values[self][..., self.spans[part]]
        return place if place.shape == shape and place.dtype == dtype else None

    def compute(self, values: Values, *parts: Any) -> torch.Tensor | None:
        if (joined := values.pop(self, None)) is None:
            return None
        result = torch.from_numpy(channels_first(joined))
        places = [result[:, span] for span in self.spans.values()]
        if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(places, parts, strict=True)):
            return None
        for place, part in zip(places, parts, strict=True):
            if place.data_ptr() != part.data_ptr():
                place.copy_(part)
        return result
