"""Decides whether Python code does nothing but compute with tensors, so that a recording can replace it."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import itertools
import sys
import types
from typing import Any

import torch

_LIBRARIES = {"torch", "fastconv", *sys.stdlib_module_names}
_PURE_LIBRARIES = {"torch", "fastconv", "math", "operator", "_operator", "itertools", "functools"}
# Not isinstance, type or hasattr, which would tell a stand-in from a tensor.
_PURE_BUILTINS = (
    abs, all, any, bool, dict, divmod, enumerate, float, getattr, int, len, list, map, max, min, pow, range,
    reversed, round, slice, str, sum, super, tuple, zip,
)  # fmt: skip
_IMPURE_INSTRUCTIONS = {
    "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "MATCH_CLASS",
    "PUSH_EXC_INFO",  # in every `with` and `try`
}  # fmt: skip
_IMPURE_NAMES = {
    "is_tensor", "isinstance", "is_grad_enabled", "is_inference_mode_enabled", "manual_seed", "__class__",
    "__dict__", "register_buffer", "register_forward_hook", "register_forward_pre_hook",
}  # fmt: skip
_MUTATORS = {
    "append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "setdefault", "sort",
    "reverse",
}  # fmt: skip
CONSTANTS = (
    type(None), type(...), int, float, complex, str, enum.Enum, torch.dtype, torch.device, torch.Size,
    torch.memory_format, torch.layout,
)  # fmt: skip


class Untraceable(Exception):
    """A recording would not mean what the code does."""


def _library(name: str | None) -> str:
    return (name or "").partition(".")[0]


def _is_pure_code(value: Any) -> bool:
    """Functions from outside the libraries are judged when they are called."""
    if isinstance(value, types.MethodType):
        return isinstance(value.__self__, torch.nn.Module)
    if isinstance(value, functools.partial):
        return _is_pure_code(value.func) and _is_inert((*value.args, *value.keywords.values()), True)
    if isinstance(value, types.ModuleType):
        return _library(value.__name__) in _PURE_LIBRARIES
    if isinstance(value, type) and issubclass(value, (torch.nn.Module, BaseException)):
        return True
    library = _library(getattr(value, "__module__", None))
    if isinstance(value, types.FunctionType) and library not in _LIBRARIES:
        return True
    return callable(value) and (library in _PURE_LIBRARIES or any(value is f for f in _PURE_BUILTINS))


def _is_inert(value: Any, mutates: bool) -> bool:
    if isinstance(value, tuple) or (isinstance(value, (list, dict)) and not mutates):
        return all(
            _is_inert(item, mutates) for item in (value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, (*CONSTANTS, torch.Tensor, torch.nn.Module)) or _is_pure_code(value)


@functools.lru_cache(1024)
def _read(code: types.CodeType) -> tuple[bool, bool, set[str]]:
    """Whether it is impure by itself, whether it may change a container, and the globals that it loads."""
    instructions = list(dis.get_instructions(code))
    kinds = {instruction.opname for instruction in instructions}
    impure = kinds & _IMPURE_INSTRUCTIONS or _IMPURE_NAMES.intersection(code.co_names)
    rebinds = any(i.opname == "STORE_DEREF" and i.argval in code.co_freevars for i in instructions)
    # A stand-in cannot intercept `x.dtype is torch.float32`.
    identifies = any(
        i.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for before, i in itertools.pairwise(instructions)
    )
    mutates = kinds & {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"} or _MUTATORS.intersection(
        code.co_names
    )
    return (
        bool(impure or rebinds or identifies),
        bool(mutates),
        {i.argval for i in instructions if i.opname == "LOAD_GLOBAL"},
    )


def check_frame(frame: types.FrameType, modules: list[torch.nn.Module]) -> None:
    """Refuse a function, as it starts, that could have an effect or read something besides the modules."""
    if _library(frame.f_globals.get("__name__")) in _LIBRARIES:
        return
    code = frame.f_code
    impure, mutates, loaded = _read(code)
    outer = [frame.f_globals.get(name, getattr(builtins, name, None)) for name in loaded]
    enclosed = [frame.f_locals.get(name) for name in code.co_freevars]
    # A comprehension's free variables are the locals of a function that has been judged already.
    if not code.co_name.endswith(("comp>", "genexpr>")):
        outer += enclosed
    holders = [vars(holder) for module in modules for holder in (module, type(module))]
    state = [held[name] for held in holders for name in code.co_names if name in held]
    if (
        impure
        or not all(_is_pure_code(value) for value in outer)
        or not all(isinstance(v, (property, staticmethod)) or _is_inert(v, mutates) for v in state)
    ):
        raise Untraceable(code.co_name)
