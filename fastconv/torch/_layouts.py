"""Decides where, and in which layout, each step leaves its result."""

from __future__ import annotations

import itertools
import re
from typing import Any

from fastconv.torch._convolution import Convolution
from fastconv.torch._graph import Node, per_axis
from fastconv.torch._linear import Linear
from fastconv.torch._steps import Join, Step

# Calls that mean the same for any strides, and whose results may have their inputs' layout.
_BLIND_TO_LAYOUT = re.compile(
    r"i?(add|sub|mul|div|truediv|pow)_?|neg|abs|sqrt|rsqrt|exp|clamp_?|(hard)?(sigmoid|tanh)_?|(leaky_|p)?relu6?_?"
    r"|silu|gelu|elu|mish|hardswish|softplus|(log_)?softmax|cat|concat|chunk|split|unpack|getitem|permute|pad|to"
    r"|float|interpolate|pixel_(un)?shuffle|(batch|instance|group)_norm|(adaptive_)?(max|avg)_pool\dd|mean|sum"
    r"|conv(_transpose)?\dd|expand_as"
)
# Those whose results say nothing of it.
_HIDES_LAYOUT = {"shape", "size", "dim", "ndim", "dtype", "device", "linear", "layer_norm"}
_KEEPS_CHANNELS = {"interpolate", "pad", "batch_norm", "elu", "mish", "hardswish", "prelu"}


def arrange(steps: list[Any]) -> None:
    _mark_visible_layouts(steps)
    _link_hidden_layouts(steps)
    _place_parts_in_joins(steps)


def _mark_visible_layouts(steps: list[Any]) -> None:
    """`view` fails on channels last, so a result that may reach it, or leave, gets torch's own layout."""
    shown: set[Node] = set()
    for step in reversed(steps):
        if isinstance(step, Step):
            step.layout_shows = step.nodes[-1] in shown
            passes_on = not (isinstance(step, Convolution) or _hides_layout(step.nodes[0]))
            shown.update(step.inputs if step.layout_shows and passes_on else ())
        elif not _hides_layout(step) and (step in shown or not _BLIND_TO_LAYOUT.fullmatch(step.name)):
            shown.update(step.inputs)


def _link_hidden_layouts(steps: list[Any]) -> None:
    """A convolution's layout follows its input's, so it must know what torch would have made that."""
    origins: dict[Node, Any] = {}  # of the values whose strides may not be torch's
    for step in steps:
        first, last = (step.nodes[0], step.nodes[-1]) if isinstance(step, Step) else (step, step)
        if isinstance(step, Convolution):
            step.follows = {node: origins.get(node) for node in step.inputs}
            origins[last] = None if step.layout_shows else step
        elif first.name in ("softmax", "log_softmax", "instance_norm"):  # torch's are always contiguous
            origins[last] = False
        elif _BLIND_TO_LAYOUT.fullmatch(first.name):
            found = (origins.get(node) for node in step.inputs)
            origins[last] = next((origin for origin in found if origin is not None), None)
    for step in reversed(steps):
        if isinstance(step, Convolution) and (step.layout_shows or step.layout_matters):
            for earlier in (step, *step.follows.values()):
                if earlier:
                    earlier.layout_matters = True


def is_global_pooling(node: Node) -> bool:
    return set(per_axis(node.arguments(output_size=None)["output_size"], 1)) == {1}


def _hides_layout(node: Node) -> bool:
    if re.fullmatch(r"adaptive_(max|avg)_pool\dd", node.name):
        return is_global_pooling(node)
    if node.name == "mean":
        return set(per_axis(node.arguments(dim=None)["dim"], 1)) in ({2, 3}, {-1, -2}, {2, 3, 4})
    return node.name in _HIDES_LAYOUT


def _place_parts_in_joins(steps: list[Any]) -> None:
    """A part may lie in the result of a join that is its last reader, if only steps read it before."""
    channels: dict[Node, int] = {}  # as expected; a join checks them at each call
    makers: dict[Node, Step] = {}
    covered: set[Node] = set()  # by the steps so far
    for step in steps:
        if not isinstance(step, Step):
            if step.name in _KEEPS_CHANNELS and step.is_unary() and step.inputs[0] in channels:
                channels[step] = channels[step.inputs[0]]
            continue
        result, parts = step.nodes[-1], step.inputs
        covered.update(step.nodes)
        makers[result] = step
        if isinstance(step, Convolution):
            channels[result] = step.maps
        elif not isinstance(step, Linear) and all(part in channels for part in parts):
            ends = [0, *itertools.accumulate(channels[part] for part in parts)]
            channels[result] = ends[-1]
            if isinstance(step, Join) and not step.layout_shows and len(set(parts)) == len(parts):
                step.spans = dict(zip(parts, map(slice, ends, ends[1:]), strict=False))
                for part in parts:
                    if part in makers and covered.issuperset(part.users):
                        makers[part].join = step
