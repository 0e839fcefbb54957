"""Gives Helion's kernels the one backend that runs on the device."""

import os
from typing import Any

import torch


def prefer_pallas(_: Any) -> None:
    if not torch.cuda.is_available():
        os.environ.setdefault("HELION_BACKEND", "pallas")
