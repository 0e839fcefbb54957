"""A wheel has one native layer for each torch version that it supports."""

import importlib.machinery
import os
import re
import sys

import torch
from torch._vendor.packaging.version import Version

_FILE = re.compile(rf"_C_(\d+_\d+_\d+){re.escape(importlib.machinery.EXTENSION_SUFFIXES[0])}")
_ADVICE = (
    "build it for this torch, as the page Getting started shows, or set TORCH_TPU_PLATFORM=off"
)


def supported() -> list[str]:
    folders = filter(os.path.isdir, sys.modules["torch_tpu"].__path__)
    matches = (_FILE.fullmatch(file) for folder in folders for file in os.listdir(folder))
    return sorted({match[1].replace("_", ".") for match in matches if match})


def choose() -> str:
    """The name of the module for the running torch, once it has loaded."""
    version = Version(torch.__version__).base_version
    if version not in (versions := supported()):
        raise ImportError(
            f"this open-torch-tpu was built for torch {' and '.join(versions) or 'of no version'}, "
            f"but torch {torch.__version__} is installed. Install that torch, or {_ADVICE}"
        )
    name = f"torch_tpu._C_{version.replace('.', '_')}"
    try:
        importlib.import_module(name)
    except ImportError as error:
        if "undefined symbol" not in str(error):
            raise
        raise ImportError(
            f"torch {torch.__version__} differs from the release {version} that this "
            f"open-torch-tpu was built for. Install that release, or {_ADVICE}"
        ) from None
    return name
