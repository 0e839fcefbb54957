"""Finds the first op of a program that raises, or differs from the CPU on the same inputs."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu import _C
from torch_tpu._cli.compat import script

_TIES = ("aten::sort", "aten::topk", "aten::kthvalue", "aten::median", "aten::mode")


@dataclasses.dataclass
class Cause:
    # One of: raises, differs, falls back, crashes, hangs.
    kind: str
    # Empty if no single op is at fault.
    op: str
    detail: str
    script: str = ""


def describe(error: BaseException) -> str:
    first, *rest = str(error).strip().split("\n")
    summary = f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first
    return f"{type(error).__name__}: {summary[:300]}"


def largest(x: torch.Tensor) -> float:
    return float((x * 1.0).abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error, which is infinite for whole numbers and if only one is finite."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return float("inf")
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0
    if not (expected.is_floating_point() or expected.is_complex()):
        return float("inf")
    return float((actual - expected)[differs].abs().nan_to_num(float("inf"), float("inf")).max())


def _held(x: torch.Tensor) -> torch.Tensor:
    """A copy on the host with the same strides."""
    return script.span(x.detach()).to("cpu", copy=True).as_strided(x.shape, x.stride())


def _has_no_one_answer(op: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return is_random or "empty" in op.name() or op.name() in ("aten::resize_", "aten::set_")


class _Search(TorchDispatchMode):
    def __init__(self, suspect: Callable[[Cause], None] | None) -> None:
        super().__init__()
        self.suspect = suspect
        self.fault: Cause | None = None
        self.fallback: Cause | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        devices = [x.device for x in tensors] + [x for x in leaves if isinstance(x, torch.device)]
        is_plain = not types and all(x.layout == torch.strided for x in tensors)
        if self.fault or op.is_view or not is_plain or all(x.type != "tpu" for x in devices):
            return op(*args, **kwargs)
        values = {id(x): (x, _held(x)) for x in tensors}

        def blame(kind: str, detail: str) -> Cause:
            # Random inputs make a shorter script, if they show the fault too.
            short = script.write(op, args, kwargs, values, kind, exact=False)
            exact = not script.fails(short)
            return Cause(kind, str(op), detail, script.write(op, args, kwargs, values, kind, exact))

        expected = self._on_the_cpu(op, args, kwargs, values)
        if self.suspect:
            self.suspect(Cause("", str(op), "", script.write(op, args, kwargs, values, "", False)))
        fallbacks = _C.metrics()["cpu_fallbacks"]
        try:
            result = op(*args, **kwargs)
            actual = [x.cpu() if isinstance(x, torch.Tensor) else x for x in tree_leaves(result)]
        except Exception as error:
            forbidden = "TORCH_TPU_FALLBACK" in str(error)
            if expected is not None or forbidden:
                self.fault = blame("falls back" if forbidden else "raises", describe(error))
            raise
        if not self.fallback and _C.metrics()["cpu_fallbacks"] > fallbacks:
            self.fallback = blame("falls back", "It has no lowering.")
        if expected is not None and not _has_no_one_answer(op):
            # The places of equal values may come in any order.
            count = 1 if op.name().partition(".")[0] in _TIES else len(expected)
            for ours, theirs in zip(actual, expected[:count], strict=False):
                if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
                    gap = distance(ours, theirs)
                    limit = script.TOLERANCES.get(theirs.dtype, script.TOLERANCE)
                    if gap > limit * (1 + largest(theirs)):
                        self.fault = blame("differs", f"In {theirs.dtype}, by up to {gap:.3g}")
                        break
        if self.fault and self.suspect:
            self.suspect(self.fault)
        return result

    @staticmethod
    def _on_the_cpu(op: Any, args: Any, kwargs: Any, values: dict[int, Any]) -> list[Any] | None:
        copies = {key: _held(held) for key, (_, held) in values.items()}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: copies[id(x)], (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        state = torch.get_rng_state()
        try:
            return tree_leaves(op(*args, **kwargs))
        except Exception:
            # Either the CPU has no such kernel, or the program expects this error.
            return None
        finally:
            torch.set_rng_state(state)


def find(
    program: Callable[[], Any], suspect: Callable[[Cause], None] | None = None
) -> Cause | None:
    """Runs `program` op by op. `suspect` is told of each beforehand, in case the process dies."""
    search = _Search(suspect)
    with contextlib.suppress(Exception), search:
        program()
    with contextlib.suppress(Exception):
        torch.accelerator.synchronize()
    return search.fault or search.fallback
