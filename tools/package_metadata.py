"""The parts of the package's metadata that the build works out."""

import importlib.util
import os
import pathlib
import runpy
from typing import Any

from packaging.version import Version


def _torch_versions() -> list[tuple[int, ...]]:
    """Those that CMakeLists.txt builds a layer for."""
    folders = [folder for folder in os.environ.get("BUILD_FOR_TORCH", "").split(":") if folder]
    if not folders and (installed := importlib.util.find_spec("torch")):
        folders = list(installed.submodule_search_locations or [])
    found = [runpy.run_path(os.path.join(each, "version.py"))["__version__"] for each in folders]
    if not found:
        raise RuntimeError("The build needs torch; see build-system in pyproject.toml")
    return sorted(Version(version).release for version in found)


def dynamic_metadata(settings: Any, project: Any) -> dict[str, Any]:
    versions = [".".join(map(str, version)) for version in _torch_versions()]
    lines = pathlib.Path("requirements-dev.txt").read_text().splitlines()
    development = [line for line in lines if line and not line.startswith(("#", "torch=="))]
    return {
        "dependencies": [f"torch>={versions[0]},<={versions[-1]}"],
        "optional-dependencies": {"dev": development},
    }


def dynamic_wheel(settings: Any) -> dict[str, bool]:
    return {"dependencies": True}
