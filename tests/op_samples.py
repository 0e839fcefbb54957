"""Compares entries of PyTorch's operator database with the CPU.

All the samples of an entry are recorded before any is read, so they compile as one program.
"""

import random

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

ENTRIES = {entry.full_name: entry for entry in op_db}


def samples_of(entry, dtype, limit, requires_grad=False):
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    return samples if len(samples) <= limit else random.Random(0).sample(samples, limit)


def moved(tensor, device):
    """A copy with the same strides and offset, which `.to` would not keep."""
    source = tensor.detach()
    if source.layout != torch.strided:
        return source.to(device)
    elements = source.untyped_storage().nbytes() // source.element_size()
    memory = source.as_strided((elements,), (1,), 0).to(device, copy=True)
    view = memory.as_strided(source.shape, source.stride(), source.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


def call(function, sample, device, **extra):
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda x: moved(x, device), ((sample.input, *sample.args), sample.kwargs)
    )
    if keywords.get("device") is not None:
        keywords["device"] = device
    return function(*arguments, **keywords, **extra), tree_leaves((arguments, keywords))


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def forward(entry, sample, device):
    return call(entry.op, sample, device)[0]


def in_place(entry, sample, device):
    if sample.broadcasts_input:
        return ()
    try:
        call(entry.inplace_variant, sample, "cpu")
    except RuntimeError:
        return ()  # The result cannot be cast to the dtype of the input.
    return call(entry.inplace_variant, sample, device)[1][0]


def into_out(entry, sample, device):
    """The destinations have gaps between their elements."""

    def destination(like):
        return like.new_zeros((*like.shape, 2), device=device)[..., 0]

    out = tree_map_only(torch.Tensor, destination, forward(entry, sample, "cpu"))
    call(entry.op, sample, device, out=out if isinstance(out, torch.Tensor) else tuple(out))
    return out


def backward(entry, sample, device):
    result, inputs = call(entry.op, sample, device)
    outputs = [y for y in tensors(sample.output_process_fn_grad(result)) if y.requires_grad]
    if not outputs:
        return ()
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    leaves = [x for x in tensors(inputs) if x.requires_grad]
    return torch.autograd.grad(outputs, leaves, grads, allow_unused=True)


def compare(entry, samples, run):
    expected = [run(entry, sample, "cpu") for sample in samples]
    actual = [run(entry, sample, "tpu") for sample in samples]
    for sample, got, wanted in zip(samples, actual, expected, strict=True):
        torch.testing.assert_close(
            tree_leaves(tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), got)),
            tree_leaves(wanted),
            equal_nan=True,
            msg=lambda problem, sample=sample: f"{problem}\n{sample.summary()}",
        )


def compare_errors(entry, samples, run):
    """Against float64, our largest error may be four times the CPU's, plus four roundings."""

    def widened(x):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        return x

    actual = [run(entry, sample, "tpu") for sample in samples]
    for sample, results in zip(samples, actual, strict=True):
        on_cpu = tensors(run(entry, sample, "cpu"))
        in_float64 = tensors(run(entry, sample.transform(widened), "cpu"))
        for got, wanted, exact in zip(tensors(results), on_cpu, in_float64, strict=True):
            assert got.dtype == wanted.dtype
            finite = exact.isfinite() & wanted.isfinite()
            bound = 0.0
            if finite.any():
                rounding = torch.finfo(wanted.dtype).eps * exact[finite].abs().max().clamp(min=1)
                bound = 4 * ((wanted - exact)[finite].abs().max() + rounding).item()
            expected = torch.where(finite, exact, wanted)
            torch.testing.assert_close(
                got.cpu().double(), expected, rtol=0, atol=bound, equal_nan=True
            )
