"""Turns the patch on and off, and decides where each call goes."""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastconv import ndimage, signal
from fastconv._dropin.originals import call_original, this_thread
from fastconv._patch.imports import ImportWatcher
from fastconv._patch.profile import Profile
from fastconv._patch.redirect import Redirection, Target, signature_of
from fastconv.pooling import block_reduce

_REPLACEMENTS: dict[str, dict[str, Callable[..., Any]]] = {
    "scipy.ndimage": {name: getattr(ndimage, name) for name in ndimage._COMPILED},
    "scipy.signal": {name: getattr(signal, name) for name in signal._COMPILED},
    "skimage.measure.block": {"block_reduce": block_reduce},
}
_ARRAY_PROTOCOLS = ("__array__", "__array_namespace__", "__dlpack__", "__cuda_array_interface__")


class Settings(NamedTuple):
    exact: bool
    profile: Profile | None = None


@functools.lru_cache(maxsize=256)
def _is_another_kind_of_array(kind: Any) -> bool:
    return not issubclass(kind, np.generic) and any(hasattr(kind, name) for name in _ARRAY_PROTOCOLS)


def _suits_the_kernels(values: tuple[Any, ...]) -> bool:
    """Other libraries' arrays, subclasses with a meaning of their own, long doubles and objects do not."""
    for value in values:
        kind: Any = type(value)
        if kind is np.ndarray or kind is np.memmap:
            if value.dtype.char in "gGO":
                return False
        elif _is_another_kind_of_array(kind):
            return False
    return True


def _target(name: str, ours: Callable[..., Any] | None, settings: Settings, original: FunctionType) -> Target:
    if ours and not settings.exact and "exact" in signature_of(ours).parameters:
        ours = functools.partial(ours, exact=False)

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if ours is None or this_thread.in_original:
            return original(*args, **kwargs)
        if _suits_the_kernels((*args, *kwargs.values()) if kwargs else args):
            return ours(*args, **kwargs)
        return call_original(original, args, kwargs)

    return settings.profile.recording(name, choose, ours is not None) if settings.profile else choose


class _Switch:
    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._requests: dict[object, Settings] = {}
        self._redirections: dict[FunctionType, Redirection] = {}
        self._watcher = ImportWatcher(_REPLACEMENTS, self._patch_module)
        self._lock = threading.RLock()

    def request(self, key: object, settings: Settings | None) -> None:
        """None withdraws a request. Threads end their blocks in any order: the latest one left rules."""
        with self._lock:
            if settings:
                self._requests[key] = settings
            else:
                self._requests.pop(key, None)
            self._apply(next(reversed(self._requests.values()), None))

    def clear(self) -> None:
        with self._lock:
            self._requests.clear()
            self._apply(None)

    def _apply(self, settings: Settings | None) -> None:
        if settings == self._settings:
            return
        self._settings = settings
        while self._redirections:
            self._redirections.popitem()[1].undo()
        if self._watcher in sys.meta_path:
            sys.meta_path.remove(self._watcher)
        if settings:
            sys.meta_path.insert(0, self._watcher)
            for module in filter(None, map(sys.modules.get, _REPLACEMENTS)):
                self._patch_module(module)

    def _patch_module(self, module: ModuleType) -> None:
        replacements, (package, part, *_) = _REPLACEMENTS[module.__name__], module.__name__.split(".")
        with self._lock:
            if not (settings := self._settings):
                return
            # A profile also shows the functions that stay SciPy's.
            for name in (*replacements, *(getattr(module, "__all__", ()) if settings.profile else ())):
                function = vars(module).get(name)
                if (
                    isinstance(function, FunctionType)
                    and function.__module__.startswith(f"{package}.")  # not what a program put in its place
                    and function not in self._redirections
                ):
                    label, ours = f"{package}.{part}.{name}", replacements.get(name)
                    target = functools.partial(_target, label, ours, settings)
                    self._redirections[function] = Redirection(function, target)


_switch = _Switch()


def switch_on(settings: Settings) -> AbstractContextManager[object]:
    if importlib.util.find_spec("scipy") is None:
        raise ModuleNotFoundError("there is no SciPy to speed up: pip install scipy", name="scipy")
    undo = ExitStack()
    key = object()
    _switch.request(key, settings)
    undo.callback(_switch.request, key, None)
    return undo


def patch_scipy(exact: bool = True) -> AbstractContextManager[object]:
    """From now on, run the filters of `scipy.ndimage` and `scipy.signal`, and scikit-image's `block_reduce`,
    on fastconv.

    This holds on every thread, and in packages that were imported earlier too. What fastconv does not
    accelerate runs on the original. `exact=False` becomes the default of `ndimage`'s linear filters, which
    may then sum in float32 or by FFT. As a `with` statement, it lasts until the end of the block.
    """
    if not isinstance(exact, (bool, np.bool_)):
        raise TypeError(f"exact must be True or False, not {exact!r}")
    return switch_on(Settings(bool(exact)))


def unpatch_scipy() -> None:
    """Undo `patch_scipy`, however often it was called."""
    _switch.clear()
