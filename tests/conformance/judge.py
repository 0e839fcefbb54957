"""Decides whether results on the device are those of the CPU."""

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves, tree_map_only


def to_host(tree):
    return tree_leaves(tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), tree))


def is_inexact(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def widened(x):
    if not is_inexact(x):
        return x
    dtype = torch.complex128 if x.is_complex() else torch.float64
    return x.detach().to(dtype).requires_grad_(x.requires_grad)


def tolerance(entry, dtype):
    """PyTorch's default, or what the database grants this entry in any of its tests."""
    rtol, atol = default_tolerances(dtype)
    for item in getattr(entry, "decorators", None) or ():
        for decorator in getattr(item, "decorators", [item]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return {"rtol": rtol, "atol": atol}


def assert_close(entry, got, wanted):
    limits = tolerance(entry, wanted.dtype) if is_inexact(wanted) else {}
    if isinstance(wanted, (torch.Tensor, float, complex)):
        torch.testing.assert_close(got, wanted, equal_nan=True, **limits)
    else:
        assert got == wanted, f"got {got}, but expected {wanted}"


def assert_as_accurate(entry, got, wanted, exact, elementwise):
    """The rule AS_ACCURATE of exceptions.py."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    limits = tolerance(entry, wanted.dtype)
    agrees = torch.isclose(got, wanted, equal_nan=True, **limits) | (got == exact.to(got.dtype))
    their_error = (widened(wanted) - exact).abs().nan_to_num(0, 0)
    size = exact.abs().nan_to_num(0, 0)
    if not elementwise:
        their_error, size = their_error.max(), size.max()
    bound = 4 * their_error + limits["rtol"] * size + limits["atol"]
    assert (agrees | ((widened(got) - exact).abs() <= bound)).all()


def layout(x):
    """The strides that mean something."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.numel() == 0:
        return []
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def assert_same_strides(got, wanted):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        assert layout(ours) == layout(theirs), f"strides {ours.stride()}, not {theirs.stride()}"


def assert_same(entry, got, wanted, in_float64, elementwise=False):
    """Tells whether that took the rule AS_ACCURATE. `in_float64` computes the exact results."""
    got, wanted = to_host(got), to_host(wanted)
    assert len(got) == len(wanted), f"{len(got)} results, but expected {len(wanted)}"
    exact = None
    for i, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        try:
            assert_close(entry, ours, theirs)
        except AssertionError as difference:
            try:
                assert is_inexact(ours) and is_inexact(theirs)
                exact = exact or to_host(in_float64())
                assert_as_accurate(entry, ours, theirs, widened(exact[i]), elementwise)
            except (AssertionError, RuntimeError):
                raise AssertionError(f"result {i}: {difference}") from None
    return exact is not None
