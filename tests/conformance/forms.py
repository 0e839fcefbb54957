"""The ways to run one sample of an operator. Each gives the results to compare."""

import torch
from torch.autograd import forward_ad
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def moved(tensor, device):
    """A copy with the same strides and offset, which `.to` would not keep."""
    source = tensor.detach()
    if source.layout != torch.strided or source.is_conj() or source.is_neg():
        return source.to(device, copy=True).requires_grad_(tensor.requires_grad)
    elements = source.untyped_storage().nbytes() // source.element_size()
    memory = source.as_strided((elements,), (1,), 0).to(device, copy=True)
    view = memory.as_strided(source.shape, source.stride(), source.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


def arguments_of(entry, sample, device, change=lambda x: x):
    def place(x):
        return moved(change(x), device)

    arguments, keywords = tree_map_only(
        torch.Tensor, place, ([sample.input, *sample.args], dict(sample.kwargs))
    )
    if keywords.get("device") is not None or getattr(entry, "is_factory_function", False):
        keywords["device"] = device
    if getattr(entry, "name", "") == "tensor_split" and isinstance(arguments[1], torch.Tensor):
        arguments[1] = arguments[1].cpu()  # PyTorch wants these on the CPU for every device.
    return arguments, keywords


def forward(entry, sample, device, change=lambda x: x):
    arguments, keywords = arguments_of(entry, sample, device, change)
    return entry.op(*arguments, **keywords), arguments[0]


def noncontiguous(entry, sample, device):
    return forward(entry, sample, device, noncontiguous_like)


def extreme(entry, sample, device):
    """Some of each floating-point argument is NaN, infinite or zero."""
    generator = torch.Generator().manual_seed(0)

    def spoiled(x):
        if not x.is_floating_point():
            return x
        specials = x.new_tensor([torch.nan, torch.inf, -torch.inf, 0.0])
        choice = torch.randint(12, x.shape, generator=generator)
        return torch.where(choice < 4, specials[choice % 4], x)

    return forward(entry, sample, device, spoiled)


def in_place(entry, sample, device):
    arguments, keywords = arguments_of(entry, sample, device)
    entry.inplace_variant(*arguments, **keywords)
    return arguments[0]


def into_out(entry, sample, device):
    """The device's destinations have gaps, which some of the CPU's kernels would ignore."""

    def destination(like):
        return like.new_zeros((*like.shape, 1 if device == "cpu" else 2), device=device)[..., 0]

    out = tree_map_only(torch.Tensor, destination, forward(entry, sample, "cpu")[0])
    arguments, keywords = arguments_of(entry, sample, device)
    entry.op(*arguments, **keywords, out=out if isinstance(out, torch.Tensor) else tuple(out))
    return out, arguments[0]


def directions(like):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(
            x.shape, generator=generator, dtype=torch.cfloat if x.is_complex() else None
        ).to(x.device, x.dtype)
        for x in like
    ]


def gradients(outputs, leaves, **options):
    outputs = [y for y in tensors(outputs) if y.requires_grad]
    if not outputs:
        return []
    return torch.autograd.grad(
        outputs, leaves, directions(outputs), materialize_grads=True, **options
    )


def backward(entry, sample, device, twice=False):
    arguments, keywords = arguments_of(entry, sample, device)
    leaves = [x for x in tensors((arguments, keywords)) if x.requires_grad]
    outputs = sample.output_process_fn_grad(entry.op(*arguments, **keywords))
    grads = gradients(outputs, leaves, create_graph=twice)
    return gradients(grads, leaves) if twice else grads


def double_backward(entry, sample, device):
    return backward(entry, sample, device, twice=True)


def jvp(entry, sample, device):
    def dual(x):
        return (
            forward_ad.make_dual(x.detach().clone(), directions([x])[0]) if x.requires_grad else x
        )

    with forward_ad.dual_level():
        arguments, keywords = tree_map_only(torch.Tensor, dual, arguments_of(entry, sample, device))
        outputs = tensors(sample.output_process_fn_grad(entry.op(*arguments, **keywords)))
        return [forward_ad.unpack_dual(y).tangent for y in outputs]


def vmap(entry, sample, device):
    (first, *rest), keywords = arguments_of(entry, sample, device)
    batch = torch.stack([first, first])
    return torch.func.vmap(lambda x: entry.op(x, *rest, **keywords))(batch), batch
