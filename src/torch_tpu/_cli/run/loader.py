"""Rewrites the program's own modules as they are imported, in the processes that it spawns too."""

import ast
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import multiprocessing.spawn
import os
import site
import sys
import sysconfig
import types
from typing import Any

from torch_tpu._cli.run import adapt
from torch_tpu._cli.run.rewrite import rewrite
from torch_tpu._patches.table import PATCHES

# The name under which the script itself is found.
SCRIPT = "__script__"
# These know the device already, even where they are installed from a checkout.
_ADAPTED = {"torch_tpu", *(patch.library for patch in PATCHES)}
_INSTALLED = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        """Neither reads nor writes __pycache__, which plain Python shares."""
        tree = ast.parse(self.get_data(self.path), self.path)
        return compile(rewrite(tree), self.path, "exec", dont_inherit=True)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, script: str | None, package: str | None) -> None:
        self._script, self._package = script, package

    def _is_own(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        path = os.path.realpath(file)
        is_installed = path.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in path
        return package not in _ADAPTED and (package == self._package or not is_installed)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == SCRIPT and self._script:
            loader = _Loader(name, self._script)
            return importlib.util.spec_from_file_location(name, self._script, loader=loader)
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        is_source = spec is not None and type(spec.loader) is importlib.machinery.SourceFileLoader
        if spec and is_source and spec.origin and self._is_own(name, spec.origin):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Installer:
    """Unpickling this in a new process installs the same there, before its main module loads."""

    def __init__(self, *arguments: str | None) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return install, self._arguments


@functools.cache
def install(script: str | None, package: str | None) -> None:
    """The `package` is the program's own, wherever it is installed."""
    adapt.install()
    usual = sys.meta_path.index(importlib.machinery.PathFinder)
    sys.meta_path.insert(usual, _Finder(script, package))
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: (
        prepare(name) | {"torch_tpu": _Installer(script, package)}
    )
