"""Calls a function on a module when it is imported, so that importing torch need not import it."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

Adapter = Callable[[Any], None]


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, loader: Any, adapters: list[Adapter]) -> None:
        self._loader, self._adapters = loader, adapters

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for adapt in self._adapters:
            adapt(module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.adapters: dict[str, list[Adapter]] = {}
        self._thread = threading.local()

    def find_spec(
        self, name: str, path: Any = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.adapters or getattr(self._thread, "asking", None) == name:
            return None
        self._thread.asking = name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._thread.asking = None
        if spec is not None and name not in sys.modules:
            spec.loader = _Loader(spec.loader, self.adapters[name])  # type: ignore[assignment]
        return spec


_finder = _Finder()


def _when_finished(spec: Any, adapt: Adapter) -> None:
    """A library that is imported first runs us from its own `import torch`, before it has defined
    anything. The import system clears a flag on its spec when it ends, and tells no one else."""

    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                object.__setattr__(self, "__class__", usual)
                when_imported(self.name, adapt)

    usual = next(kind for kind in type(spec).__mro__ if kind.__module__ != __name__)
    spec.__class__ = Watched


def when_imported(name: str, adapt: Adapter) -> None:
    if (module := sys.modules.get(name)) is not None:
        if getattr(spec := getattr(module, "__spec__", None), "_initializing", False):
            _when_finished(spec, adapt)
        else:
            adapt(module)
        return
    _finder.adapters.setdefault(name, []).append(adapt)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
