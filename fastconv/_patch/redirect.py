"""Sends the calls of a function elsewhere, by changing its code in place.

The function stays the same object. So the change reaches everything that holds it, whenever it was imported:
modules, tables, default arguments and partials. It still pickles by its name, and can be put back exactly.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeAlias

Target: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# New code must have as many free variables as the function has cells.
_FORWARDER = """
def enclose({cells}):
    def forward(*args, **kwargs):
        if False:
            [{cells}]
        target = "TARGET"
        return target(args, kwargs)
    return forward
"""


signature_of = functools.cache(inspect.signature)  # or it would take most of the time of switching


@functools.cache
def _forwarder(cell_count: int) -> CodeType:
    cells = [f"cell{i}" for i in range(cell_count)]
    scope: dict[str, Any] = {}
    exec(compile(_FORWARDER.format(cells=", ".join(cells)), "<fastconv.patch_scipy>", "exec"), scope)
    return scope["enclose"](*cells).__code__


def _forwarding_code(like: CodeType, target: Target) -> CodeType:
    """The target is a constant of the code, because the function's globals are not ours to add to."""
    code = _forwarder(len(like.co_freevars))
    constants = tuple(target if value == "TARGET" else value for value in code.co_consts)
    return code.replace(co_consts=constants, co_name=like.co_name, co_qualname=like.co_qualname)


class Redirection:
    """`original` is a copy of the function as it was."""

    def __init__(self, function: FunctionType, make_target: Callable[[FunctionType], Target]) -> None:
        self.function = function
        self.original = original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        # With these, `help` and `inspect` still show the function's own signature and source.
        described = {"__signature__": signature_of(function), "__wrapped__": original}
        self._added = {name: value for name, value in described.items() if name not in vars(function)}
        function.__code__ = _forwarding_code(original.__code__, make_target(original))
        vars(function).update(self._added)

    def undo(self) -> None:
        self.function.__code__ = self.original.__code__
        for name in self._added:
            vars(self.function).pop(name, None)
