"""From a JAX function to StableHLO text that our programs can call. This does not import torch."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src.pallas import mpmd, pallas_call
from jax.experimental.pallas import tpu as pltpu
from jax.extend.mlir import ir
from jax.interpreters import mlir

DEFAULT_CHIP = "TPU v6 lite"


@contextlib.contextmanager
def tracing(arguments: Sequence[jax.ShapeDtypeStruct], chip: str) -> Iterator[None]:
    """Kernels may ask which chip they are for, and JAX has none."""
    device = jax.sharding.AbstractDevice(device_kind=chip, num_cores=1, platform="tpu")
    has_64_bits = any(x.dtype.name.endswith(("t64", "x128")) for x in arguments)
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)),
        jax.enable_x64(has_64_bits),
    ):
        yield


@contextlib.contextmanager
def _short_locations() -> Iterator[None]:
    """A kernel's text names its source lines. Those of its callers would spoil the disk cache."""
    setting = "jax_include_full_tracebacks_in_locations"
    before = getattr(jax.config, setting)
    jax.config.update(setting, False)
    try:
        yield
    finally:
        jax.config.update(setting, before)


def _interpret(rule: Callable[..., Any], *operands: Any, **parameters: Any) -> Any:
    return rule(*operands, **parameters | {"interpret": True})


# For a kernel that was made before its export began, and for `pl.kernel`, which refuses platforms
# that it does not list.
_INTERPRETING = mlir.LoweringParameters(
    override_lowering_rules=(  # type: ignore[arg-type]
        (
            pallas_call.pallas_call_p,
            functools.partial(_interpret, pallas_call._pallas_call_lowering),
        ),
        (mpmd.mpmd_map_p, functools.partial(_interpret, mpmd._mpmd_map_fallback_lowering)),
    )
)


def export(
    function: Callable[..., Sequence[jax.Array]],
    arguments: Sequence[jax.ShapeDtypeStruct],
    *,
    interpreted: bool,
    chip: str = DEFAULT_CHIP,
) -> str:
    """The functions of a module, the first being `main`. Interpreted kernels run anywhere."""
    mode: Any = True if interpreted else None
    with tracing(arguments, chip), pltpu.force_tpu_interpret_mode(mode), _short_locations():
        # The CPU's own lowerings call into jaxlib, which our plugins are not.
        traced = jax.jit(function, keep_unused=True).trace(*arguments)
        platform = "torch_tpu" if interpreted else "tpu"
        rules = _INTERPRETING if interpreted else None
        lowered = traced.lower(lowering_platforms=(platform,), _private_parameters=rules)
        text = lowered.as_text(debug_info=False)
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        return "".join(f"{each.get_asm(use_local_scope=True)!s}\n" for each in module.body)


def named(text: str, symbol: str) -> str:
    """Renames `main` to `symbol`, and the other functions after it."""
    defined = set(re.findall(r"func\.func (?:\w+ )?@([\w.$-]+|\"[^\"]*\")", text))
    names = {name: f"{symbol}_{i}" for i, name in enumerate(sorted(defined))} | {"main": symbol}
    text = re.sub(r"@([\w.$-]+|\"[^\"]*\")", lambda use: "@" + names.get(use[1], use[1]), text)
    return text.replace("func.func public ", "func.func private ")
