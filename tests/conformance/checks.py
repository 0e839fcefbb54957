"""Lists the checks, and runs one."""

import contextlib
import os
import sys
import typing
import warnings
from unittest import mock

import torch

from . import exceptions, modules, operators, optimizers, overloads

SUITES = {"op": operators, "module": modules, "optimizer": optimizers, "overload": overloads}
# These forms run on every sample. The others take a seeded choice of them.
EXHAUSTIVE = (
    "forward",
    "backward",
    "train",
    "eval",
    "inference",
    "loop",
    "foreach",
    "fused",
    "sparse",
)
SAMPLES = 6


class Check(typing.NamedTuple):
    suite: str
    name: str
    form: str
    dtype: str

    def __str__(self):
        return f"{self.name}-{self.form}-{self.dtype}"


class Outcome(typing.NamedTuple):
    # One of: pass, wrong, raised, refused (by another compiler), skipped, empty and crashed.
    status: str
    detail: str = ""
    on_host: bool = False
    by_accuracy: bool = False


def all_checks():
    return [
        Check(suite, name, *variant)
        for suite, source in SUITES.items()
        for name in source.ENTRIES
        for variant in source.variants(name)
    ]


def run(check, limit=None):
    if reason := exceptions.reason_to_skip(check):
        return Outcome("skipped", reason)
    limit = limit or (sys.maxsize if check.form in EXHAUSTIVE else SAMPLES)
    fallbacks = torch.tpu.metrics()["cpu_fallbacks"]
    try:
        with warnings.catch_warnings(), mock.patch.dict(os.environ, TORCH_TPU_FALLBACK="warn"):
            warnings.simplefilter("ignore")
            by_accuracy = SUITES[check.suite].check(*check[1:], limit)
            torch.tpu.synchronize()
    except Exception as error:
        with contextlib.suppress(Exception):
            torch.tpu.synchronize()
        if "compiler refused a program" in str(error):
            return Outcome("refused", str(error))
        return (
            Outcome("wrong", str(error))
            if isinstance(error, AssertionError)
            else Outcome("raised", repr(error))
        )
    on_host = torch.tpu.metrics()["cpu_fallbacks"] > fallbacks
    return Outcome("empty" if by_accuracy is None else "pass", "", on_host, bool(by_accuracy))
