"""What a plan found."""

import dataclasses
import json


def size(count: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count:.0f} B"


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on each chip when it is fullest."""

    weights: int
    optimizer_state: int
    # All else that is kept from one step to the next, the inputs included.
    cache: int
    # Tensors that one program of the step leaves for another, such as activations and gradients.
    between_programs: int
    # What the compiler adds to a program: scratch space, padding and code.
    temporaries: int

    @property
    def peak(self) -> int:
        return sum(dataclasses.astuple(self))

    def parts(self) -> dict[str, int]:
        titles = [
            "weights",
            "optimiser state",
            "cache and inputs",
            "between programs",
            "temporaries",
        ]
        return dict(zip(titles, dataclasses.astuple(self), strict=True))


@dataclasses.dataclass(frozen=True)
class Collective:
    count: int
    # Of the larger of each one's operand and result.
    bytes: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """One step on one chip of `target`, compiled and not run. `print` gives it as text."""

    target: str
    fits: bool
    memory: Memory
    chip_memory: int
    # If it does not fit, the smallest known target on which it was compiled and does; or None.
    smallest_target: str | None
    # False if it was too large to be worth compiling. Then `temporaries` and `bytes_moved` are low.
    compiled: bool
    programs: int
    executions: int
    # Of products, convolutions, attention and Pallas kernels.
    flops: float
    bytes_moved: float
    collectives: dict[str, Collective]
    fallbacks: list[str]
    # Reads by the host of values that depend on the weights. Each was given zeros.
    guessed_reads: int
    # A lower bound, from the chip's peak speeds, that leaves out collectives and the host.
    estimated_seconds: float
    description: str = "The step"
    # True if libtpu is not installed, so that `temporaries` and the verdict are our own estimate.
    estimated: bool = False

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        fields["memory"]["peak"] = self.memory.peak
        return json.dumps(fields, indent=2)

    def _verdict(self) -> str:
        peak, limit = size(self.memory.peak), size(self.chip_memory)
        if self.fits:
            fits, about = ("Should fit", "about ") if self.estimated else ("Fits", "")
            return f"{fits} on {self.target}: each chip needs {about}{peak} of its {limit}."
        parts = self.memory.parts()
        largest = max(parts, key=parts.__getitem__)
        advice = (
            f"The smallest target that holds it is {self.smallest_target}."
            if self.smallest_target
            else "No known target holds it."
        )
        bound = "" if self.compiled else "about " if self.estimated else "at least "
        return (
            f"Does not fit on {self.target}: each chip needs {bound}"
            f"{peak} and has {limit}. The most goes to {largest}.\n{advice}"
        )

    def __str__(self) -> str:
        def row(title: str, text: str) -> str:
            return f"  {title:<18}{text}"

        lines = [self.description, "", self._verdict(), "", "Memory of each chip"]
        lines += [row(title, f"{size(count):>10}") for title, count in self.memory.parts().items()]
        collectives = [
            f"{each.count} {kind} ({size(each.bytes)})" for kind, each in self.collectives.items()
        ]
        lines += [
            "",
            "One step on each chip",
            row("programs", f"{self.programs}, in {self.executions} execution(s)"),
            row("FLOPs", f"{self.flops:.3g}"),
            row("bytes moved", size(self.bytes_moved)),
            row("collectives", ", ".join(collectives) or "none"),
            row("ops on the host", ", ".join(self.fallbacks) or "none"),
            row("time (estimate)", f"at least {self.estimated_seconds * 1e3:.3g} ms"),
            "",
        ]
        if self.guessed_reads:
            lines.append(
                f"The step read {self.guessed_reads} value(s) that depend on the weights, and was "
                "given zeros. If they steer it, a real run may differ."
            )
        if self.estimated:
            lines.append(
                "The temporaries are an estimate of our own, as libtpu is not installed. It may "
                "need more, and may refuse a program."
            )
        done = "compiled" if self.compiled else "traced"
        return "\n".join([*lines, f"This was {done} for {self.target}, and not run."])
