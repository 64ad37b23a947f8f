"""Records a module's `forward` by running it on stand-ins for its inputs.

torch.fx would patch torch for every thread meanwhile, record `a += b` as `a + b`, and lose side effects.
"""

from __future__ import annotations

import dis
import inspect
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from fastconv.torch._graph import Node, leaves, mapped
from fastconv.torch._purity import CONSTANTS, Untraceable, check_frame

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OTHER_OPERATORS = ["neg", "abs", "invert", "getitem", "setitem", "lt", "le", "eq", "ne", "gt", "ge"]
_MAKES_A_NEW_TENSOR = re.compile(r"(__r?)?(add|sub|mul|div|truediv|pow|matmul|where)(__)?")
_RANDOM_OR_IN_PLACE = re.compile(
    rf"rand.*|normal|bernoulli|multinomial|poisson|.*dropout.*|.*[^_]_|__(set|setitem|i({'|'.join(_ARITHMETIC)}))__"
)
# The rest, such as `grad` and `is_cuda`, are only read to be branched on.
_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "data", "T", "mT", "real", "imag"}
_local = threading.local()


class _Unknown:
    """Code that needs its value cannot be recorded."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("a value that only a call has")

    __bool__ = __eq__ = __hash__ = __repr__ = _refuse


class _Method(_Unknown):
    """It may be no method after all: tensors have a `type`, and so has `x.device`."""

    def __init__(self, owner: Symbol, name: str) -> None:
        self._owner, self._name = owner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._name

        def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(tensor, name)(*args, **kwargs)

        return record(name, method, (self._owner, *args), kwargs)


class Symbol(_Unknown):
    """Stands for a tensor or a size."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return record(function.__name__, function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _ATTRIBUTES:
            return record(name, operator.attrgetter(name), (self,))
        if name in ("numpy", "item", "tolist", "requires_grad_"):  # what follows is not torch's to record
            raise Untraceable(name)
        if name.startswith("is_") or not callable(getattr(torch.Tensor, name, None)):
            raise Untraceable(name)
        return _Method(self, name)

    def __iter__(self) -> Iterator[Any]:
        """Only for `a, b = symbol`, where the caller's code says how many there are."""
        frame = sys._getframe(1)
        instruction, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if dis.opname[instruction] != "UNPACK_SEQUENCE":
            raise Untraceable("a loop over a tensor")
        items = record("unpack", _unpacked, (self, count))
        return iter([items[index] for index in range(count)])


def _unpacked(values: Any, count: int) -> tuple:
    if len(items := tuple(values)) != count:
        raise ValueError(f"expected {count} values to unpack, not {len(items)}")
    return items


def _recorder(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return lambda *args: record(name, function, args[::-1] if reflected else args)


for _name in _ARITHMETIC + [f"i{name}" for name in _ARITHMETIC] + _OTHER_OPERATORS:
    setattr(Symbol, f"__{_name}__", _recorder(_name))
for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _recorder(_name, reflected=True))


def is_tracing() -> bool:
    return hasattr(_local, "nodes")


def _argument(value: Any) -> Any:
    if not isinstance(value, (Symbol, torch.Tensor, *CONSTANTS)):
        raise Untraceable(type(value).__name__)
    return value._node if isinstance(value, Symbol) else value


def record(name: str, function: Any, args: tuple, kwargs: Any = None) -> Any:
    args, kwargs = mapped(_argument, (tuple(args), dict(kwargs or {})))
    node = Node(name, function, args, kwargs)
    # A tensor that the code made for itself would be one object in every run, so nothing may write to it.
    exposed = leaves(args) if name == "return" else [kwargs.get("out"), *args[:1]]
    if any(isinstance(value, torch.Tensor) for value in exposed) and not _MAKES_A_NEW_TENSOR.fullmatch(name):
        raise Untraceable(name)
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        raise Untraceable("a change of mode")
    _local.nodes.append(node)
    return Symbol(node)


class _Constants(torch.overrides.TorchFunctionMode):
    """Work that does not depend on the inputs is done once, now, unless it would differ the next time."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if "dropout" in name and function.__module__ == "torch.nn.functional" and kwargs["training"] is False:
            return args[0]
        if any(isinstance(leaf, Symbol) for leaf in leaves((args, kwargs))):
            return record(name, function, args, kwargs)
        changes = kwargs.get("inplace") or kwargs.get("training") or kwargs.get("out") is not None
        if changes or _RANDOM_OR_IN_PLACE.fullmatch(name):
            raise Untraceable(name)
        return function(*args, **kwargs)


def trace(forward: Callable[..., Any], modules: list[torch.nn.Module]) -> list[Node] | None:
    """A node for each required argument, then the calls, then "return". None if it cannot be recorded.

    It takes over its thread's profiler and gradient mode, so give it a thread of its own.
    """
    refusals = []

    def watch(frame: Any, event: str, _: Any) -> None:
        if event == "call":
            try:
                check_frame(frame, modules)
            except Untraceable as refusal:
                refusals.append(refusal)  # in case something on the way up swallows it
                raise

    try:
        parameters = inspect.signature(forward).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        nodes = _local.nodes = [Node("input") for _ in range(len(required) or 1)]
        with torch.no_grad(), _Constants():
            sys.setprofile(watch)
            try:
                result = forward(*map(Symbol, nodes))
            finally:
                sys.setprofile(None)
            record("return", lambda value: value, (result,))
    except Exception:  # whatever it was, the module's own code will run, and raise if it should
        return None
    finally:
        vars(_local).clear()
    return None if refusals else nodes
