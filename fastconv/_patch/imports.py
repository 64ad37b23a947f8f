"""Acts on modules as they are imported, so that a program waits for none that it does not use."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _NotifyingLoader:
    """Stands in for a loader until the module runs."""

    def __init__(self, spec: ModuleSpec, notify: Callable[[ModuleType], None]) -> None:
        self._spec, self._notify = spec, notify
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._notify(module)


class ImportWatcher:
    """While in `sys.meta_path`, it calls `notify` with each of the named modules, once that has run."""

    def __init__(self, names: Collection[str], notify: Callable[[ModuleType], None]) -> None:
        self._names, self._notify = names, notify

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _NotifyingLoader(spec, self._notify)  # type: ignore[assignment]
                return spec
        return None
