"""Leaves the chips to our runtime."""

import os
from typing import Any


def keep_off_the_chips(module: Any) -> None:
    if not os.environ.get("JAX_PLATFORMS"):
        module.config.update("jax_platforms", "cpu")
