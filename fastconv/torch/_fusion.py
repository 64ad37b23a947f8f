"""Finds the runs of recorded calls that one step can do.

Only consecutive calls are joined, and only if nothing else reads the values between them. So no call moves
past another, and in-place operations keep their meaning.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from fastconv.torch._convolution import Convolution
from fastconv.torch._graph import Node, is_plain, per_axis
from fastconv.torch._layouts import arrange, is_global_pooling
from fastconv.torch._linear import Linear
from fastconv.torch._steps import Join, Norm, Normalization, Pooling, Step

Options = dict[str, Any]

_LEAST_WEIGHTS = 1 << 18  # of a linear layer that is worth replacing


class _Chain:
    """Grows along the calls that follow its first."""

    def __init__(self, nodes: list[Node], start: int) -> None:
        self.nodes, self._later = [nodes[start]], nodes[start + 1 : start + 7]

    def take(self, match: Callable[[Node], Any]) -> Any:
        """Add the next call, if it alone reads the last and `match` makes something of it."""
        follower = self._later[len(self.nodes) - 1]
        if self.nodes[-1].users == [follower] and (found := match(follower)) is not None:
            self.nodes.append(follower)
            return found
        return None


def _activation(node: Node) -> Options | None:
    name = node.name.rstrip("_")
    if not node.is_unary():
        return None
    if name == "leaky_relu":
        return {"activation": name, "negative_slope": node.arguments(negative_slope=0.01)["negative_slope"]}
    if name == "hardtanh":
        limits = node.arguments(min_val=-1, max_val=1)
        return {"activation": "relu6"} if (limits["min_val"], limits["max_val"]) == (0, 6) else None
    exact = node.kwargs.get("approximate", "none") == "none"
    return (
        {"activation": name}
        if exact and name in ("relu", "relu6", "silu", "gelu", "sigmoid", "tanh")
        else None
    )


def _batch_norm(node: Node, rank: int, maps: int) -> tuple | None:
    if node.name != "batch_norm" or not node.is_unary():
        return None
    if node.function is functional.batch_norm:
        given = node.arguments(running_mean=None, running_var=None)
        if given["training"]:
            return None
    elif module := getattr(node.function, "module", None):
        if rank != max(_rank(module), 3):
            return None
        given = {
            name: getattr(module, name) for name in ("running_mean", "running_var", "weight", "bias", "eps")
        }
    else:
        return None
    tensors = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
    fits = [
        is_plain(t) and t.shape == (maps,) for t in tensors[:2] + [t for t in tensors[2:] if t is not None]
    ]
    # An infinite scale, once in the filters, would give NaNs where torch has none.
    return (*tensors, given["eps"]) if all(fits) and (tensors[1] + given["eps"] > 0).all() else None


def _rank(norm: torch.nn.Module) -> int:
    """Of the batches that one of torch's norm layers takes."""
    named = (re.fullmatch(r"\w+Norm(\d)d", kind.__name__) for kind in reversed(type(norm).__mro__))
    return next((int(match[1]) + 2 for match in named if match), 0)


def _pooling(node: Node) -> Options | None:
    if not (re.fullmatch(r"(max|avg)_pool[123]d", node.name) and node.is_unary()):
        return None
    shared = {"kernel_size": None, "stride": None, "padding": 0}
    if node.name.startswith("max"):
        given = node.arguments(**shared, dilation=1, ceil_mode=False, return_indices=False)
    else:
        given = node.arguments(**shared, ceil_mode=False, count_include_pad=True, divisor_override=None)
    sides = zip(per_axis(given["padding"], 3), per_axis(given["kernel_size"], 3), strict=False)
    # fastconv takes wider padding too, which torch refuses.
    return given if all(type(pad) is type(size) is int and 2 * pad <= size for pad, size in sides) else None


def _fused_pooling(node: Node, axes: int) -> Options | None:
    if (given := _pooling(node)) is None or int(node.name[-2]) != axes:
        return None
    size, stride = (
        per_axis(value, axes) for value in (given["kernel_size"], given["stride"] or given["kernel_size"])
    )
    plain = set(per_axis(given["padding"], 1)) == {0} and set(per_axis(given.get("dilation", 1), 1)) == {1}
    if size != stride or not plain or given["ceil_mode"] or given.get("divisor_override"):
        return None
    return {"pool": "max" if node.name.startswith("max") else "mean", "pool_size": size}


def _residual(node: Node, result: Node, fresh: set[Node]) -> Node | None:
    if (
        node.name not in ("add", "add_", "iadd")
        or node.kwargs
        or len(node.args) != 2
        or len(node.inputs) != 2
    ):
        return None
    other = node.inputs[node.inputs[0] is result]
    overwritten = node.name != "add" and other is node.inputs[0]
    return None if overwritten and not (other in fresh and other.users == [node]) else other


def _padding(node: Node, axes: int) -> Options | None:
    given = node.arguments(pad=(), mode="constant", value=None)
    sides = given["pad"]
    if not node.is_unary() or given["value"] or len(sides) != 2 * axes or min(sides) < 0:
        return None
    pairs = list(zip(sides[::2], sides[1::2], strict=True))[::-1]
    return {"padding": pairs, "padding_mode": "zeros" if given["mode"] == "constant" else given["mode"]}


def _filters(node: Node) -> Options | None:
    if not (re.fullmatch(r"conv(_transpose)?[123]d", node.name) and node.is_unary()):
        return None
    shared = {"weight": None, "bias": None, "stride": 1, "padding": 0}
    rest = (
        {"output_padding": 0, "groups": 1, "dilation": 1}
        if "transpose" in node.name
        else {"dilation": 1, "groups": 1}
    )
    given, axes = node.arguments(**shared, **rest), int(node.name[-2])
    weight, bias = given["weight"], given["bias"]
    if (
        not is_plain(weight)
        or weight.ndim != axes + 2
        or not (bias is None or (is_plain(bias) and bias.dtype == weight.dtype))
    ):
        return None
    strided = set(per_axis(given["stride"], 1)) != {1}
    return None if strided and given["padding"] == "same" else given  # which torch refuses


def _convolution(chain: _Chain, fresh: set[Node]) -> Step | None:
    def padded(node: Node) -> Options | None:
        given = _filters(node)
        if given is None or "output_padding" in given or set(per_axis(given["padding"], 1)) != {0}:
            return None
        padding = _padding(chain.nodes[0], given["weight"].ndim - 2)
        return padding and given | padding

    options = chain.take(padded) if chain.nodes[0].name == "pad" else _filters(chain.nodes[0])
    if options is None:
        return None
    weight, bias, transposed = options.pop("weight"), options.pop("bias"), "output_padding" in options
    maps = weight.shape[1] * options["groups"] if transposed else len(weight)
    norm = chain.take(lambda node: _batch_norm(node, weight.ndim, maps))
    bare = Convolution(list(chain.nodes), weight, bias, norm, dict(options))
    residual = None if transposed else chain.take(lambda node: _residual(node, chain.nodes[-1], fresh))
    options |= chain.take(_activation) or {}
    if not transposed:
        options |= chain.take(lambda node: _fused_pooling(node, weight.ndim - 2)) or {}
    step = Convolution(chain.nodes, weight, bias, norm, options)
    if residual is not None:  # it may turn out to be a number, or to need broadcasting
        step.fallback[: len(bare.nodes)] = [bare]
    return step


def _normalization(chain: _Chain, fresh: set[Node]) -> Step | None:
    node = chain.nodes[0]
    module = getattr(node.function, "module", None)
    if node.function is functional.group_norm:
        norm, rank = Norm(*node.arguments(num_groups=1, weight=None, bias=None, eps=1e-5).values()), None
    elif node.name == "instance_norm" and module and not module.track_running_stats:
        norm, rank = Norm(None, module.weight, module.bias, module.eps), _rank(module)
    else:
        return None
    step = Normalization(chain.nodes, norm, rank, chain.take(_activation) or {})
    step.in_place = node.args[0] in fresh and node.args[0].users == [node]
    return step


def _linear(node: Node) -> Step | None:
    if node.function is not functional.linear or not node.is_unary():
        return None
    weight, bias = node.arguments(weight=None, bias=None).values()
    fits = (
        is_plain(weight) and weight.ndim == 2 and weight.is_contiguous() and weight.numel() >= _LEAST_WEIGHTS
    )
    if not fits or not (
        bias is None or (is_plain(bias) and (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype))
    ):
        return None
    return Linear([node], weight, bias)


def _step(chain: _Chain, fresh: set[Node]) -> Step | None:
    node = chain.nodes[0]
    if node.name in ("cat", "concat") and node.args and "out" not in node.kwargs:
        parts = node.args[0]
        listed = isinstance(parts, (tuple, list)) and all(isinstance(part, Node) for part in parts)
        return Join([node]) if listed and node.arguments(dim=0) == {"dim": 1} else None
    if not node.is_unary() or node.name == "return":
        return None
    if (options := _pooling(node)) is not None:
        return Pooling([node], options)
    if re.fullmatch(r"adaptive_avg_pool[123]d", node.name) and is_global_pooling(node):
        return Pooling([node], {})
    return _normalization(chain, fresh) or _convolution(chain, fresh)


def fuse(nodes: list[Node]) -> list[Any]:
    """The same calls, with steps in place of those that they cover."""
    steps: list[Any] = []
    fresh: set[Node] = set()  # values that share their memory with no other
    start = 0
    while start < len(nodes):
        step = _step(_Chain(nodes, start), fresh)
        if step is None and fresh:  # a model with nothing else to replace keeps to torch's threads
            step = _linear(nodes[start])
        steps.append(step or nodes[start])
        start += len(step.nodes) if step else 1
        if step:
            fresh.add(step.nodes[-1])
    arrange(steps)
    total = sum(step.weight.nbytes for step in steps if isinstance(step, (Convolution, Linear)))
    for step in steps:
        if isinstance(step, Convolution):
            step.network_bytes = total
    return steps
