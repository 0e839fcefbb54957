"""Compares architectures with the CPU, in a process that the runner starts."""

import fnmatch
import functools
import importlib
import importlib.util
import itertools
import logging
import sys
import warnings
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._cli.compat import culprit
from torch_tpu._cli.compat.channel import Channel, Outcome
from torch_tpu._cli.compat.models.subject import Results, Subject

LIBRARIES = ("transformers", "diffusers")
_TOLERANCE = 1e-3
# Rounding can tip a ReLU over, and with it a gradient. So the device may also be a few times as far
# from the CPU as the CPU is from itself when each weight moves by a millionth.
_JITTER, _SENSITIVITY = 1e-6, 4


def _library(name: str) -> Any:
    return importlib.import_module(f"torch_tpu._cli.compat.models.{name}_models")


def prepare(case: str) -> tuple[Subject, Results]:
    """The first model and inputs that work on the CPU. Raises the first error if none does."""
    library, _, name = case.partition("/")
    errors = []
    for make, ways_to_call in _library(library).attempts(name):
        try:
            model = make()
            choices = ways_to_call(model)
            first = next(choices, None)
        except Exception as error:
            errors.append(error)
            continue
        if first is None:
            raise ValueError("it takes none of the usual inputs")
        for inputs in itertools.chain([first], choices):
            try:
                subject = Subject(model, inputs)
                return subject, subject.run_all_that_the_cpu_can()
            except Exception as error:
                errors.append(error)
    raise errors[0]


def first_difference(subject: Subject, actual: Results, expected: Results) -> str | None:
    if actual.keys() != expected.keys():
        return f"only one device gives {min(actual.keys() ^ expected.keys())}"
    jittered = functools.cache(lambda: [subject.run("cpu", _JITTER) for _ in range(3)])
    gradients = [x for name, x in expected.items() if name.startswith("backward")]
    # A gradient that is zero in theory, like that of a key's bias, holds the others' rounding.
    floor = 1e-3 * max(map(culprit.largest, gradients), default=0)
    for name, theirs in expected.items():
        error = culprit.distance(actual[name], theirs)
        scale = max(culprit.largest(theirs), floor if name.startswith("backward") else 0)
        if error > _TOLERANCE * scale:
            own = max(culprit.distance(each.get(name, theirs), theirs) for each in jittered())
            if own == float("inf") or error > _SENSITIVITY * own:
                return f"{name} differs by {error:.3g}, where it is at most {scale:.3g}"
    return None


def compare(subject: Subject, expected: Results) -> Outcome:
    fallbacks = _C.metrics()["cpu_fallbacks"]
    try:
        actual = subject.run("tpu")
        torch.accelerator.synchronize()
    except Exception as error:
        kind, problem = "raises", culprit.describe(error)
    else:
        kind, problem = "differs", first_difference(subject, actual, expected) or ""
    if not problem and _C.metrics()["cpu_fallbacks"] == fallbacks:
        called = f"{type(subject.model).__name__}({', '.join(subject.inputs)})"
        return Outcome("passed", f"{called}: {', '.join(subject.stages)}")
    cause = culprit.find(lambda: subject.run("tpu"))
    if problem and (cause is None or cause.kind == "falls back"):
        cause = culprit.Cause(kind, "", problem)
    return Outcome("failed" if problem else "fell back", problem, cause)


def main(patterns: list[str]) -> None:
    channel = Channel()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cases = [
        f"{library}/{name}"
        for library in LIBRARIES
        if importlib.util.find_spec(library)
        if any(fnmatch.fnmatch(library, each.lower().partition("/")[0]) for each in patterns)
        for name in _library(library).names()
        if any(fnmatch.fnmatch(f"{library}/{name}".lower(), each.lower()) for each in patterns)
    ]
    for case in channel.offer(cases):
        channel.send(started=case, on_device=False)
        try:
            subject, expected = prepare(case)
        except Exception as error:
            channel.send(outcome=Outcome("no reference", culprit.describe(error)))
            continue
        channel.send(started=case, on_device=True)
        if channel.suspect:
            cause = culprit.find(functools.partial(subject.run, "tpu"), channel.suspect)
            channel.send(outcome=Outcome("failed", "", cause))
        else:
            channel.send(outcome=compare(subject, expected))
        # Another architecture's programs would only be padded to fit this one's sizes.
        _C.forget_programs()


if __name__ == "__main__":
    main([each if "/" in each else f"*/{each}" for each in sys.argv[1:] or ["*"]])
