"""Checks of `module_db`: outputs, gradients and buffers."""

import copy
import random

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map_only

from . import forms, judge

ENTRIES = {entry.name: entry for entry in module_db}


def variants(name):
    return [("train", "float32")] + [
        (form, "float32") for form in ("eval", "inference") if ENTRIES[name].train_and_eval_differ
    ]


def run(module, inputs, device, form, change=lambda x: x):
    module = copy.deepcopy(module)._apply(change).to(device)
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda x: forms.moved(change(x), device), (inputs.args, inputs.kwargs)
    )
    arguments = [
        x._replace(batch_sizes=x.batch_sizes.cpu())
        if isinstance(x, torch.nn.utils.rnn.PackedSequence)
        else x
        for x in arguments
    ]
    with torch.set_grad_enabled(form != "inference"):
        outputs = module(*arguments, **keywords)
    leaves = [
        x
        for x in forms.tensors([arguments, keywords, list(module.parameters())])
        if x.requires_grad
    ]
    return outputs, forms.gradients(outputs, leaves), list(module.buffers())


def without_chance(module):
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        elif isinstance(part, torch.nn.RReLU):
            part.upper = part.lower
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    return module


def check(name, form, dtype, limit):
    entry = ENTRIES[name]
    torch.manual_seed(0)
    options = {"device": "cpu", "dtype": getattr(torch, dtype), "training": form == "train"}
    samples = entry.module_inputs_func(entry, requires_grad=True, **options)
    cases = []
    for sample in random.Random(0).sample(samples, min(limit, len(samples))):
        made = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        if entry.is_lazy:
            made(*sample.forward_input.args, **sample.forward_input.kwargs)
        cases.append(
            (without_chance(made.to(options["dtype"]).train(form == "train")), sample.forward_input)
        )
    actual = [run(*case, "tpu", form) for case in cases]
    by_accuracy = False
    for case, got in zip(cases, actual, strict=True):
        by_accuracy |= judge.assert_same(
            entry,
            got,
            run(*case, "cpu", form),
            lambda case=case: run(*case, "cpu", form, judge.widened),
        )
    return by_accuracy
