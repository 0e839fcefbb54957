"""What a part of a program may ask of the compiler. Each holds for every thread of the process."""

import contextlib
import enum
from collections.abc import Iterator, Mapping

import torch

from torch_tpu import _C

_Options = dict[str, bool | int | str]
_EXCESS_PRECISION = "xla_allow_excess_precision"

# Those of the process, and then those of each open block.
_layers: list[_Options] = [{}]
_accepted: set[tuple[str, bool | int | str]] = set()


class Precision(enum.Enum):
    """How many bfloat16 passes a float32 product or convolution takes on a TPU: 1, 3 or 6."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


@contextlib.contextmanager
def precision(mode: Precision) -> Iterator[None]:
    """Sets the precision of the ops in a `with` block, whatever PyTorch's own switches say."""
    if not isinstance(mode, Precision):
        raise TypeError(f"expected a torch.tpu.Precision, but got {mode!r}")
    previous = _C.override_precision(mode.value)
    try:
        yield
    finally:
        _C.override_precision(previous)


def _in_force() -> _Options:
    return {name: value for layer in _layers for name, value in layer.items()}


def _apply() -> None:
    _C.set_compiler_flags(sorted(_in_force().items()))


def _require_accepted(options: _Options) -> None:
    """Only the compiler knows its options. It is asked now, and not at some later read."""
    if _accepted.issuperset(options.items()):
        return
    try:
        torch.ones((), device="tpu").item()
    except RuntimeError as error:
        raise ValueError(f"the compiler refuses the options {options}: {error}") from None
    _accepted.update(options.items())


@contextlib.contextmanager
def custom_compiler_options(options: Mapping[str, bool | int | str]) -> Iterator[None]:
    """Compiles the ops of a `with` block with these options of XLA's.

    Besides its flags, there are "xla_optimization_level" and "xla_memory_fitting_level", which
    take "O0" to "O3".
    """
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, (bool, int, str)):
            raise TypeError(
                f"expected each option to be a str with a bool, an int or a str, but got {name!r} "
                f"with {value!r}"
            )
    # XLA takes text for any flag, but not these as they are written on a command line.
    switches: Mapping[object, bool] = {"true": True, "false": False}
    layer = {name: switches.get(value, value) for name, value in options.items()}
    _C.cut()
    _layers.append(layer)
    try:
        _apply()
        _require_accepted(layer)
        yield
        _C.cut()
    finally:
        _layers[:] = [each for each in _layers if each is not layer]
        _apply()


def allows_excess_precision() -> bool:
    return _in_force().get(_EXCESS_PRECISION) in (True, "True")


def allow_excess_precision(allows: bool) -> None:
    if not isinstance(allows, bool):
        raise TypeError(f"expected allow_excess_precision to be a bool, but got {allows!r}")
    _C.cut()
    _layers[0] = {_EXCESS_PRECISION: True} if allows else {}
    _apply()
