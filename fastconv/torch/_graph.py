"""A recorded `forward`: a list of calls, each of which names earlier ones among its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# By the node that gave each. A convolution adds the layout that torch would give; a join, its memory.
Values = dict[Any, Any]


class Node:
    """One call to torch, or with no function, an input."""

    def __init__(self, name: str, function: Any = None, args: tuple = (), kwargs: Any = None) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs or {}
        self.inputs: list[Node] = [leaf for leaf in leaves((args, self.kwargs)) if isinstance(leaf, Node)]
        self.users: list[Node] = []
        for node in self.inputs:
            node.users.append(self)

    def arguments(self, **defaults: Any) -> dict[str, Any]:
        """The arguments after the first, by name. `defaults` lists them in their order."""
        return defaults | dict(zip(defaults, self.args[1:], strict=False)) | self.kwargs

    def is_unary(self) -> bool:
        """Whether its first argument alone changes from call to call, and it has no `out`."""
        first = self.args[0] if self.args else None
        return self.inputs == [first] if isinstance(first, Node) and "out" not in self.kwargs else False

    def run(self, values: Values) -> None:
        def look_up(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, Node) else leaf

        values[self] = self.function(*mapped(look_up, self.args), **mapped(look_up, self.kwargs))


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists, dicts and slices, with the function applied to what they hold."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(function, item) for item in value])
    if kind is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that NumPy can view, of a type that the kernels work in."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.dtype in (torch.float32, torch.float64)
        and value.layout == torch.strided
        and not value.is_nested
    )


def has_channels_last(tensor: torch.Tensor) -> bool:
    """As torch judges it, when it chooses a result's layout."""
    if tensor.ndim < 4 or tensor.is_contiguous():
        return False
    sizes, strides, least = tensor.shape, tensor.stride(), 1
    for axis in (1, *range(len(sizes) - 1, 1, -1), 0):
        if strides[axis] < least:
            return False
        least = strides[axis] * sizes[axis]
    return True


def in_layout(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()


def per_axis(value: Any, axes: int) -> tuple:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * axes if len(values) == 1 else values
