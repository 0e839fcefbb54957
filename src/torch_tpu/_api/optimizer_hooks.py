"""Hooks that every optimiser gets. They make its step all or nothing, and end it with a cut."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_tpu import _C

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _History:
    def __init__(self) -> None:
        # The ids of the parameters that have taken a step.
        self.stepped: set[int] = set()
        self.hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []


_histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()


def _begin(optimizer: Optimizer) -> None:
    """A parameter's first step makes its state, which has no earlier value to fall back on. So that
    step waits for the checks, and if one has failed it is shown no gradients."""
    history = _histories.get(optimizer) or _histories.setdefault(optimizer, _History())
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    new = [id(x) for x in parameters if id(x) not in history.stepped and x.grad is not None]
    history.hidden = []  # A step that raised may have left some.
    if _C.begin_step(parameters, bool(new)):
        history.hidden = [(each, each.grad) for each in parameters]
        for each in parameters:
            each.grad = None
    else:
        history.stepped.update(new)


def _end(optimizer: Optimizer) -> None:
    _C.end_step()
    history = _histories.get(optimizer)
    while history and history.hidden:
        parameter, gradient = history.hidden.pop()
        parameter.grad = gradient


def _around(optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
    """The closure computes the gradients, and is no part of the step."""

    @functools.wraps(closure)
    def evaluate() -> Any:
        _end(optimizer)
        loss = closure()
        _begin(optimizer)
        return loss

    return evaluate


def _require_capturable(optimizer: Optimizer) -> None:
    """A count of steps on the host would stay as it was in every replay."""
    for group in optimizer.param_groups:
        if not group.get("capturable", True) and not group.get("fused"):
            raise RuntimeError(
                "Attempting TPU graph capture of step() for an instance of "
                f"{type(optimizer).__name__} but param_groups' capturable is False."
            )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> _Arguments | None:
    # A compiled step is one op to errors, and is launched at once.
    if torch.compiler.is_compiling() or not _C.started():
        return None
    if _C.is_capturing():
        _require_capturable(optimizer)
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _around(optimizer, kwargs["closure"])}
    if len(args) == 2 and callable(args[1]):
        return (args[0], _around(optimizer, args[1])), kwargs
    _begin(optimizer)
    return None


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """With the cut, a loop that reads nothing runs the same programs every time."""
    if not torch.compiler.is_compiling() and not _C.is_capturing():
        _end(optimizer)
        _C.cut()


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
