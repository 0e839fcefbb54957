"""Prints the StableHLO of one of our kernels.

The runtime runs this file, with a symbol and the words of a request (csrc/platform/tpu/pallas.h).
Its neighbours are imported by their plain names, since importing the package would import torch.
"""

import importlib
import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp

_DTYPES = {
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
    "f8E4M3FN": jnp.float8_e4m3fn,
    "f8E5M2": jnp.float8_e5m2,
    "i32": jnp.int32,
}


def main(symbol: str, kernel: str, chip: str, *words: str) -> None:
    export, module = map(importlib.import_module, ("export", kernel))
    settings, arguments = {}, {}
    for name, described in (word.split("=") for word in words):
        dtype, is_array, sizes = described.partition(":")
        if is_array:
            shape = [int(size) for size in sizes.split(",") if size]
            arguments[name] = jax.ShapeDtypeStruct(shape, _DTYPES[dtype])
        else:
            settings[name] = int(described)
    interpreted = bool(settings.pop("interpreted"))
    text = export.export(
        lambda *arrays: module.attention(dict(zip(arguments, arrays, strict=True)), **settings),
        list(arguments.values()),
        interpreted=interpreted,
        chip=chip or export.DEFAULT_CHIP,
    )
    sys.stdout.write(export.named(text, symbol))


if __name__ == "__main__":
    main(*sys.argv[1:])
