"""What rewritten code calls, under the name `__tpu__`. Dynamo can trace all of it."""

from typing import Any

import torch

from torch_tpu._cli.run import cuda

__all__ = ["argument", "comparable", "cuda", "device", "is_cuda", "keywords", "lookup"]

# The keywords that take a device, a backend, or a table of them.
KEYWORDS = frozenset(
    ["accelerator", "backend", "device", "device_id", "device_map", "device_type", "devices",
     "map_location", "onload_device", "output_device", "torch_device"]
)  # fmt: skip


def _name(text: str) -> str:
    if text in ("cuda", "cuda:") or (text.startswith("cuda:") and text[5:].isdigit()):
        return "tpu" + text[4:]
    if text == "nccl" or "cuda:nccl" in text:
        return text.replace("cuda:", "tpu:").replace("nccl", "tpu_dist")
    return text


def device(value: Any) -> Any:
    """Ours in place of CUDA's device or backend. Anything else stays the same object."""
    if isinstance(value, str):
        name = _name(value)
        return value if name == value else name
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("tpu", value.index)
    return value


def comparable(value: Any) -> Any:
    """Also looks into a plain container, which is copied only if it has something to translate."""
    if type(value) in (list, tuple, set, frozenset) and any(device(x) is not x for x in value):
        return type(value)([device(x) for x in value])
    if type(value) is dict and any(device(x) is not x for item in value.items() for x in item):
        return {device(key): device(x) for key, x in value.items()}
    return device(value)


def keywords(given: Any) -> dict[str, Any]:
    return {key: argument(key, given[key]) for key in given.keys()}  # noqa: SIM118


def argument(keyword: str, value: Any) -> Any:
    if keyword == "accelerator" and value == "gpu":
        return "tpu"
    return comparable(value) if keyword in KEYWORDS else value


def is_cuda(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, torch.UntypedStorage)):
        return value.device.type == "tpu"
    return value.is_cuda


def lookup(table: Any, key: Any) -> Any:
    """For `table[x.type]`, where the table knows "cuda" and not us."""
    if isinstance(key, str) and key == "tpu" and isinstance(table, dict):
        return table["cuda" if "cuda" in table and key not in table else key]
    return table[key]
