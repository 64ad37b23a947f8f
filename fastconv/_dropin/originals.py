"""SciPy's own functions: the names that the drop-in modules borrow, and the calls that they hand back."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _ThreadState(threading.local):
    in_original = False  # a patched function then does not come back to fastconv
    hand_backs = 0


this_thread = _ThreadState()


def scipy_module(name: str, needed_by: str) -> ModuleType:
    """Import `scipy.<name>`, or say what needs it."""
    try:
        return importlib.import_module(f"scipy.{name}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "scipy":
            raise
        raise ModuleNotFoundError(f"{needed_by} needs SciPy: pip install scipy", name="scipy") from error


def call_original(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function with the patch, if there is one, out of the way on this thread."""
    before, this_thread.in_original = this_thread.in_original, True
    this_thread.hand_backs += 1
    try:
        return function(*args, **kwargs)
    finally:
        this_thread.in_original = before


@functools.cache
def _place_of(name: str) -> tuple[ModuleType, str]:
    module, _, function = name.partition(".")
    return scipy_module(module, f"This call of {name}"), function


def hand_back(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Pass a call that fastconv does not accelerate to SciPy's own function, such as "signal.lfilter"."""
    if kwargs.get("axes", 0) is None:
        del kwargs["axes"]  # older releases of SciPy lack it
    return call_original(getattr(*_place_of(name)), args, kwargs)


def borrow_names(namespace: dict[str, Any]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` by which a drop-in module has every public name of its original.

    The module's `__all__`, which lists its own functions, becomes `_COMPILED`. The whole list takes an import
    of SciPy, so it is made when it is asked for.
    """
    module, compiled = namespace["__name__"], namespace.pop("__all__")
    original = module.rpartition(".")[2]
    namespace["_COMPILED"] = tuple(compiled)

    def public_names() -> list[str]:
        try:
            return sorted({*compiled, *scipy_module(original, module).__all__})
        except ModuleNotFoundError:
            return sorted(compiled)

    def find(name: str) -> Any:
        if name == "__all__":
            return public_names()
        if name.startswith("_") or not hasattr(source := scipy_module(original, f"{module}.{name}"), name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        namespace[name] = getattr(source, name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *public_names()})
