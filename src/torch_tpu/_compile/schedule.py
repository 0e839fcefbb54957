"""Runs a graph. A schedule holds only what can be pickled, since PyTorch's cache stores it."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torch_tpu import _C, _reports

Flags = list[tuple[str, bool | int | str]]
Registers = dict[int, Any]
Runner = Callable[[list[Any]], list[Any]]

_TRIES, _MOST_SIZES = 2, 64


@dataclasses.dataclass(frozen=True)
class Register:
    number: int


@dataclasses.dataclass
class Step:
    # An operator is named by its path under torch.ops.
    target: str | Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    result: int
    # Where the user's code calls it.
    origin: str
    # A value that is still held at a cut would become an output of that program.
    last_uses: list[int] = dataclasses.field(default_factory=list)

    def run(self, registers: Registers) -> None:
        target = self.target
        function: Any = (
            functools.reduce(getattr, target.split("."), torch.ops)
            if isinstance(target, str)
            else target
        )
        args, kwargs = map_aggregate(
            self.arguments, lambda x: registers[x.number] if isinstance(x, Register) else x
        )
        try:
            registers[self.result] = function(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            message = f"{error}\nThis was {target} in a compiled graph, called at:\n{self.origin}"
            error.args = (message,)
            raise
        for number in self.last_uses:
            del registers[number]


@dataclasses.dataclass
class Segment:
    """Steps that run in Python on every call."""

    steps: list[Step]
    inputs: list[int]
    outputs: list[int]
    # Those of the inputs that no later segment needs.
    last_uses: list[int]

    def interpret(self, inputs: list[Any]) -> list[Any]:
        registers = dict(zip(self.inputs, inputs, strict=True))
        inputs.clear()
        with torch.no_grad(), torch._C._DisableAutocast():
            for step in self.steps:
                step.run(registers)
        return [registers[number] for number in self.outputs]

    def prepare(self, flags: Flags) -> Runner:
        return self.interpret


@dataclasses.dataclass
class DeviceSegment(Segment):
    """Steps that are captured once, and then are one program."""

    device: torch.device
    movable: list[bool]
    # The places of CPU tensors among the inputs.
    on_host: list[int]
    # If it has collectives: the same steps, for when the ranks do not run them as one program.
    apart: list[Segment]

    def prepare(self, flags: Flags) -> Runner:
        return _Launcher(self, flags).run


def _run_in_turn(segments: list[Segment], runners: list[Runner], registers: Any) -> None:
    for segment, run in zip(segments, runners, strict=True):
        arguments = [registers[number] for number in segment.inputs]
        for number in segment.last_uses:
            registers[number] = None
        for number, value in zip(segment.outputs, run(arguments), strict=True):
            registers[number] = value


class _CaptureError(Exception):
    pass


class _Launcher:
    """A segment cannot be captured if an op reads its tensors or runs on the host. It then runs op
    by op. The cause may pass, or hold for some sizes only, so each set of sizes has two tries."""

    def __init__(self, segment: DeviceSegment, flags: Flags) -> None:
        self._segment, self._graph = segment, _C.CompiledGraph(segment.movable, flags)
        self._apart = [part.prepare(flags) for part in segment.apart]
        self._failures: collections.Counter[tuple[Any, ...]] = collections.Counter()

    def _capture(self, stand_ins: list[Any]) -> list[Any]:
        try:
            return self._segment.interpret(stand_ins)
        except Exception as error:
            raise _CaptureError(error) from None

    def _run_apart(self, inputs: list[Any]) -> list[Any]:
        registers = dict(zip(self._segment.inputs, inputs, strict=True))
        inputs.clear()
        _run_in_turn(self._segment.apart, self._apart, registers)
        return [registers[number] for number in self._segment.outputs]

    def _note_failure(self, sizes: tuple[Any, ...]) -> None:
        if len(self._failures) == _MOST_SIZES:
            self._failures.popitem()
        self._failures[sizes] += 1

    def run(self, inputs: list[Any]) -> list[Any]:
        segment, reason = self._segment, None
        if self._apart and not _C.may_capture_collectives():
            return self._run_apart(inputs)
        if not self._failures or self._failures[_sizes(inputs)] < _TRIES:
            uploaded = inputs.copy() if segment.on_host else inputs
            for place in segment.on_host:
                uploaded[place] = inputs[place].to(segment.device)
            try:
                if (results := self._graph.call(uploaded, self._capture)) is not None:
                    return results
            except _CaptureError as error:
                reason = str(error)
        sizes, fallbacks = _sizes(inputs), _C.metrics()["cpu_fallbacks"]
        if self._apart:
            if reason:
                self._note_failure(sizes)
            return self._run_apart(inputs)
        # A mistake in the program raises again here, and is no failure of the capture.
        outputs = segment.interpret(inputs)
        if _C.metrics()["cpu_fallbacks"] == fallbacks:
            _C.count_fallback()
        if reason:
            if not self._failures:
                _reports.warn(f"a part of a compiled graph runs op by op, because: {reason}")
            self._note_failure(sizes)
        return outputs


def _sizes(inputs: list[Any]) -> tuple[Any, ...]:
    return tuple(x.shape for x in inputs if isinstance(x, torch.Tensor))


@dataclasses.dataclass
class Schedule:
    """The first registers hold the inputs, and the next ones the constants."""

    constants: list[Any]
    # How many registers follow those.
    results: int
    segments: list[Segment]
    outputs: list[Any]

    def prepare(self, flags: Flags) -> None:
        self._runners = [segment.prepare(flags) for segment in self.segments]
        self._rest = self.constants + [None] * self.results

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def run(self, inputs: list[Any]) -> list[Any]:
        registers = inputs + self._rest
        inputs.clear()
        _run_in_turn(self.segments, self._runners, registers)
        return [registers[x.number] if isinstance(x, Register) else x for x in self.outputs]
