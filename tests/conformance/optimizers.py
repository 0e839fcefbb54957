"""Checks of `optim_db`: three steps, in each implementation."""

import copy
import random

import torch
from torch.testing._internal.common_optimizers import optim_db

from . import judge

ENTRIES = {entry.name: entry for entry in optim_db}


def variants(name):
    entry = ENTRIES[name]
    fast = [form for form in ("foreach", "fused") if form in entry.supported_impls]
    sparse = ["sparse"] if entry.supports_sparse else []
    return [
        (form, "float32")
        for form in (sparse if entry.only_supports_sparse_grads else ["loop", *fast, *sparse])
    ]


def train(entry, settings, form, device, dtype):
    torch.manual_seed(0)
    table = torch.nn.Embedding(7, 4, sparse=form == "sparse").to(device, dtype)
    rows = torch.tensor([[1, 4, 4], [0, 1, 6], [5, 5, 5]]).to(device)
    optimizer = entry.optim_cls(table.parameters(), **copy.deepcopy(settings))
    for step in range(3):

        def loss(step=step):
            optimizer.zero_grad()
            total = (table(rows[step]) - 1).square().sum() + table(rows[0]).square().sum()
            total.backward()
            return total

        optimizer.step(loss)
    return table.weight


def check(name, form, dtype, limit):
    entry = ENTRIES[name]
    samples = [sample.kwargs for sample in entry.optim_inputs_func("cpu")]
    if form == "sparse":
        samples = [settings for settings in samples if not settings.get("weight_decay")]
    if form == "foreach":
        samples = [
            s for s in samples if not any(map(torch.is_tensor, [s.get("lr"), *s.get("betas", ())]))
        ]
    by_accuracy = False
    for sample in random.Random(0).sample(samples, min(limit, len(samples))):
        settings = {**sample, form: True} if form in ("foreach", "fused") else sample
        by_accuracy |= judge.assert_same(
            entry,
            train(entry, settings, form, "tpu", getattr(torch, dtype)),
            train(entry, settings, form, "cpu", getattr(torch, dtype)),
            lambda settings=settings: train(entry, settings, form, "cpu", torch.float64),
        )
    return by_accuracy
