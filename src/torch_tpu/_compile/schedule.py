"""Runs a graph. A schedule holds only what can be pickled, since PyTorch's cache stores it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torch_tpu import _C

Flags = list[tuple[str, bool | int | str]]
Registers = dict[int, Any]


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

    def prepare(self, flags: Flags) -> Callable[[list[Any]], list[Any]]:
        return self.interpret


@dataclasses.dataclass
class DeviceSegment(Segment):
    """Steps that are captured once, and then are one program."""

    device: torch.device
    movable: list[bool]
    # The places of CPU tensors among the inputs.
    on_host: list[int]

    def prepare(self, flags: Flags) -> Callable[[list[Any]], list[Any]]:
        graph = _C.CompiledGraph(self.movable, flags)
        capturable = True

        def capture(stand_ins: list[Any]) -> list[Any]:
            nonlocal capturable
            try:
                return self.interpret(stand_ins)
            except Exception:
                capturable = False
                raise

        def run(inputs: list[Any]) -> list[Any]:
            if capturable:
                uploaded = inputs.copy() if self.on_host else inputs
                for place in self.on_host:
                    uploaded[place] = inputs[place].to(self.device)
                try:
                    return graph.call(uploaded, capture)
                except Exception:
                    if capturable:
                        raise
            # An op reads its tensors or runs on the host, or else it raises again here.
            return self.interpret(inputs)

        return run


@dataclasses.dataclass
class Schedule:
    """The first registers hold the inputs, and the next ones the constants."""

    constants: list[Any]
    # How many registers follow those.
    results: int
    segments: list[Segment]
    outputs: list[Any]
    # What runs under spmd_safe instead, if the graph has collectives.
    fused: "Schedule | None" = None

    def prepare(self, flags: Flags) -> None:
        if self.fused:
            self.fused.prepare(flags)
        self._runners = [segment.prepare(flags) for segment in self.segments]
        self._rest = self.constants + [None] * self.results

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def run(self, inputs: list[Any]) -> list[Any]:
        if self.fused and _C.fusing():
            return self.fused.run(inputs)
        registers = inputs + self._rest
        inputs.clear()
        for segment, run in zip(self.segments, self._runners, strict=True):
            arguments = [registers[number] for number in segment.inputs]
            for number in segment.last_uses:
                registers[number] = None
            for number, value in zip(segment.outputs, run(arguments), strict=True):
                registers[number] = value
        return [registers[x.number] if isinstance(x, Register) else x for x in self.outputs]
