"""Applies the patches that table.py lists, each when its module is imported.

A patch is applied to any version that has what it needs, so a new release of a library need not
wait for one of ours. Otherwise the module is left as it is, with one warning.
"""

import functools
import importlib.metadata
import inspect
import operator
import pkgutil
import warnings
from typing import Any

from torch._vendor.packaging.version import Version

from torch_tpu._patches.imports import when_imported
from torch_tpu._patches.table import PATCHES, Patch


def _check_shape(patch: Patch, module: Any) -> None:
    """Comes before any change, so that a patch is never half applied."""
    for name in (*patch.needs, *patch.calls):
        operator.attrgetter(name)(module)
    for name, count in patch.calls.items():
        try:
            inspect.signature(operator.attrgetter(name)(module)).bind(*[None] * count)
        except TypeError:
            raise TypeError(f"{name} does not take {count} argument(s)") from None


def _warn(patch: Patch, error: Exception) -> None:
    oldest, newest = patch.versions
    try:
        version = importlib.metadata.version(patch.library)
        if patch.is_new and Version(version) < Version(oldest):
            return
        if patch.is_retired and Version(version).release > Version(newest).release:
            return
    except (importlib.metadata.PackageNotFoundError, TypeError, ValueError):
        version = "an unknown version"
    expected = oldest if oldest == newest else f"{oldest} to {newest}"
    warnings.warn(
        f'torch_tpu could not adapt {patch.module} to "tpu", and left it as it is: {error}. '
        f"The patch is for {patch.library} {expected}, and this is {version}. {patch.reason}",
        stacklevel=2,
    )


def apply(patch: Patch, module: Any) -> None:
    """A library that has changed must still import, not least for programs that want the CPU."""
    try:
        _check_shape(patch, module)
        pkgutil.resolve_name(f"{__name__}.{patch.function}")(module)
    except Exception as error:
        _warn(patch, error)


@functools.cache
def install(*, wanted_by: str = "torch") -> None:
    for patch in PATCHES:
        if patch.wanted_by == wanted_by:
            when_imported(patch.module, functools.partial(apply, patch))
