"""Stands for the native layer that was built for the running torch."""

import importlib
import sys

from torch_tpu import _layers

sys.modules[__name__] = importlib.import_module(_layers.choose())
