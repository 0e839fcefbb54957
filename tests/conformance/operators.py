"""Checks of `op_db` and of the databases of _foreach_ ops."""

import functools
import os
import random

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo import core

from . import exceptions, forms, judge

FOREACH = [
    entry
    for family in ("unary", "binary", "pointwise", "reduce", "other")
    for entry in getattr(database, f"foreach_{family}_op_db")
]
ENTRIES = {entry.full_name: entry for entry in [*database.op_db, *FOREACH]}
DTYPES = ("float32", "bfloat16", "float16", "float64", "complex64", "int64", "bool")
DIFFERENTIATING = ("backward", "double_backward", "jvp")
# Each program has a fixed cost, but the time to compile grows faster than the count of outputs.
SAMPLES_IN_A_PROGRAM = 48


def is_elementwise(entry):
    return isinstance(entry, (core.UnaryUfuncInfo, core.BinaryUfuncInfo))


def variants(name):
    """Pairs of a form and a dtype."""
    entry = ENTRIES[name]
    dtypes = [dtype for dtype in DTYPES if getattr(torch, dtype) in entry.supported_dtypes("cpu")]
    if not dtypes:
        return []
    real = dtypes[0] == "float32"
    derives = real and entry.supports_autograd
    if isinstance(entry, core.ForeachFuncInfo):
        dtypes, offered = dtypes[:1], {"in_place": entry.inplace_variant, "backward": derives}
    else:
        offered = {
            "noncontiguous": True,
            "in_place": entry.inplace_variant,
            "into_out": entry.supports_out,
            "errors": entry.error_inputs_func,
            "extreme": real and (is_elementwise(entry) or isinstance(entry, core.ReductionOpInfo)),
            "backward": derives,
            "double_backward": derives and entry.supports_gradgrad,
            "jvp": derives and entry.supports_forward_ad,
            "vmap": derives,
        }
    others = [(form, dtypes[0]) for form, exists in offered.items() if exists]
    return [("forward", dtype) for dtype in dtypes] + others


def samples_of(entry, form, dtype, limit):
    torch.manual_seed(0)
    random.seed(0)
    options = {"num_input_tensors": [2]} if isinstance(entry, core.ForeachFuncInfo) else {}
    samples = [
        sample
        for sample in entry.sample_inputs(
            "cpu", dtype, requires_grad=form in DIFFERENTIATING, **options
        )
        if not (form == "in_place" and sample.broadcasts_input)
        and not (
            os.environ.get("TORCH_TPU_VERIFY") and exceptions.is_slow_to_verify(entry.name, sample)
        )
        and all(x.layout == torch.strided for x in forms.tensors([sample.input, sample.args]))
    ]
    return samples if len(samples) <= limit else random.Random(0).sample(samples, limit)


def check_errors(entry):
    for case in entry.error_inputs("cpu"):
        try:
            forms.forward(entry, case.sample_input, "cpu")
            continue  # The error is about tensors that share memory, which the copies do not.
        except case.error_type:
            pass
        try:
            judge.to_host(forms.forward(entry, case.sample_input, "tpu"))
            torch.tpu.synchronize()
        except Exception as error:
            # A bad index is an IndexError in some of the CPU's kernels, and always here.
            late_index = isinstance(error, IndexError) and "index out of range" in str(error)
            assert late_index or isinstance(error, case.error_type), (
                f"{error!r}: {case.error_regex}"
            )
        else:
            raise AssertionError(f"no error: {case.error_regex}")


def check(name, form, dtype, limit):
    """Tells whether it took the rule AS_ACCURATE, or gives None if there was nothing to check."""
    entry = ENTRIES[name]
    if form == "errors":
        check_errors(entry)
        return False
    run = functools.partial(getattr(forms, form), entry)
    specified = functools.partial(exceptions.specified, name, form)
    expected = []
    for sample in samples_of(entry, form, getattr(torch, dtype), limit):
        try:
            expected.append((sample, run(sample, "cpu")))
        except Exception:
            continue  # The CPU has no answer for this sample in this form.
    actual = []
    for sample, _ in expected:
        actual.append(run(sample, "tpu"))
        if len(actual) % SAMPLES_IN_A_PROGRAM == 0:
            torch.tpu.synchronize()
    by_accuracy = False
    for (sample, wanted), got in zip(expected, actual, strict=True):

        def in_float64(sample=sample):
            return specified(run(sample.transform(judge.widened), "cpu"), sample)

        try:
            by_accuracy |= judge.assert_same(
                entry,
                specified(got, sample),
                specified(wanted, sample),
                in_float64,
                is_elementwise(entry),
            )
            if form in ("forward", "noncontiguous") and not exceptions.has_other_strides(name):
                judge.assert_same_strides(got, wanted)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{sample.summary()}") from None
    return by_accuracy if expected else None
