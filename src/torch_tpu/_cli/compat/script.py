"""Writes one call of an op as a standalone script, which fails for as long as the fault lasts."""

import base64
import math
from typing import Any

import torch

# Looser than the ops' own tests: a culprit has to explain a failure that is plain to see.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3}
TOLERANCE = 1e-4
_MOST_LITERALS = 64

_TEMPLATE = """\
{imports}import torch


def run(device):
    torch.manual_seed(0)
{tensors}    return torch.ops.{op}({arguments})


{check}
"""


def _values(x: torch.Tensor, exact: bool) -> str:
    """An expression for the elements of the vector `x`."""
    if x.numel() <= _MOST_LITERALS and not x.is_complex():
        return f"torch.tensor({_literal(x.tolist(), {})}, dtype={x.dtype})"
    if exact:
        data = base64.b64encode(x.view(torch.uint8).numpy().tobytes())
        return f"torch.frombuffer(bytearray(base64.b64decode({data!r})), dtype={x.dtype})"
    if x.is_floating_point() or x.is_complex():
        positive = x.is_floating_point() and bool((x >= 0).all())
        return f"torch.{'rand' if positive else 'randn'}({x.numel()}, dtype={x.dtype})"
    return f"torch.randint({int(x.min())}, {int(x.max()) + 1}, [{x.numel()}], dtype={x.dtype})"


def span(x: torch.Tensor) -> torch.Tensor:
    """The part of its storage from the first element of `x` to the last."""
    extent = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([extent if x.numel() else 0], [1])


def _tensor(x: torch.Tensor, on_device: bool, exact: bool) -> str:
    stored = _values(span(x), exact)
    stored += ".to(device)" if on_device else ""
    if x.is_contiguous():
        return f"{stored}.view({list(x.shape)})"
    return f"{stored}.as_strided({list(x.shape)}, {list(x.stride())})"


def _literal(value: Any, names: dict[int, str]) -> str:
    if isinstance(value, torch.Tensor):
        return names[id(value)]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal(each, names) for each in value)}]"
    if isinstance(value, torch.device):
        return "device" if value.type == "tpu" else repr(str(value))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return "None" if isinstance(value, torch.Generator) else repr(value)


def write(op: Any, args: Any, kwargs: Any, values: dict[int, Any], kind: str, exact: bool) -> str:
    """`values` has, by id, each tensor among the arguments and what it held before the call."""
    names = {key: f"x{number}" for number, key in enumerate(values)}
    tensors = "".join(
        f"    {names[key]} = {_tensor(held, x.device.type == 'tpu', exact)}\n"
        for key, (x, held) in values.items()
    )
    arguments = [_literal(each, names) for each in args]
    arguments += [f"{name}={_literal(each, names)}" for name, each in kwargs.items()]
    if kind == "falls back":
        check = 'run("tpu")\nassert torch.tpu.metrics()["cpu_fallbacks"] == 0'
    else:
        limit = max((TOLERANCES.get(x.dtype, TOLERANCE) for x, _ in values.values()), default=0)
        check = (
            'torch.testing.assert_close(\n    run("tpu"), run("cpu"), '
            f"rtol={limit}, atol={limit}, equal_nan=True, check_device=False\n)"
        )
    return _TEMPLATE.format(
        imports="import base64\n\n" if "base64." in tensors else "",
        tensors=tensors,
        op=op,
        arguments=", ".join(arguments),
        check=check,
    )


def fails(script: str) -> bool:
    with torch.random.fork_rng():
        try:
            exec(script, {})
        except Exception:
            return True
    return False
