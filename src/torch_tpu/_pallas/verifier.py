"""Checks kernels and their callers. The program runs on tensors that have no values."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from torch_tpu._api.hardware import TpuVersion
from torch_tpu._pallas import chips, custom_op, meshes
from torch_tpu._pallas.findings import FindingCategory as Category
from torch_tpu._pallas.findings import Phase, Severity, VerificationFinding, VerificationReport
from torch_tpu._pallas.kernel import Kernel, tensors_among
from torch_tpu._reports import current_place

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct)


class VerificationMode(enum.Enum):
    FULL = "full"
    """Also runs each op that has a gradient, to compare that with differences."""
    STATIC = "static"


@dataclasses.dataclass(frozen=True)
class VerificationOptions:
    # The chip to lower for, if not the one that the kernel would be exported for.
    tpu_version: TpuVersion | None = None
    check_autograd: bool = True


def _storage(x: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


class _Watcher(TorchDispatchMode):
    def __init__(self, chip: str, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.findings: dict[VerificationFinding, None] = {}
        # An example of each call of an op, by its kernel and its types.
        self.calls: dict[Any, tuple[Any, Any, Any]] = {}
        self._chip = chip
        self._donors: dict[StorageWeakRef, str] = {}
        self._own = {_storage(x) for x in inputs if not isinstance(x, torch.nn.Parameter)}
        self._seen = set(map(_storage, inputs))

    def find(self, category: Category, phase: Phase, op: str, message: str) -> None:
        severity = (
            Severity.WARNING if category is Category.VERIFICATION_INCOMPLETE else Severity.ERROR
        )
        self.findings[
            VerificationFinding(category, severity, phase, message, op, current_place())
        ] = None

    def use(self, user: str, tree: Any) -> None:
        for x in tensors_among(tree):
            if donor := self._donors.get(_storage(x)):
                message = f"a tensor that was donated to it is then used by {user}"
                self.find(Category.USE_AFTER_DONATE, Phase.FX_GRAPH, donor, message)

    def lower(self, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        """Gives the call, unless it cannot be traced."""
        call = None
        try:
            call = kernel.call(args, kwargs, self._chip)
            kernel.results(call)
            kernel.export(call)
        except meshes.SpecError as error:
            self.find(Category.PARTITION_SPEC_MISMATCH, Phase.CONTRACTS, kernel.name, str(error))
            return None
        except (ValueError, NotImplementedError) as error:
            self.find(Category.LOWERING_FAILURE, Phase.LOWERING, kernel.name, str(error))
        return call

    def _donate(self, kernel: Kernel, args: Any, kwargs: Any) -> None:
        storages = list(map(_storage, tensors_among(args, kwargs)))
        for storage in map(_storage, kernel.donated(args)):
            if storages.count(storage) > 1:
                message = "a donated argument shares its memory with another"
                self.find(Category.ALIASED_DONOR_INPUTS, Phase.CONTRACTS, kernel.name, message)
            if storage not in self._own:
                message = "a parameter, a buffer or a tensor from outside is donated"
                self.find(Category.DONATED_PARAMETER, Phase.CONTRACTS, kernel.name, message)
            self._donors[storage] = kernel.name

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op._schema.name
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if name in ("aten::copy_", "aten::zero_", "aten::fill_"):
            self.use(name, args[1:])
            self._donors.pop(_storage(args[0]), None)
        elif not op.is_view:
            self.use(name, (args, kwargs))
        self._seen.update(map(_storage, tensors_among(args, kwargs)))
        kernel = custom_op.kernels.get(name)
        call = kernel and self.lower(kernel, args, kwargs)
        if kernel and not call:
            raise _Stop
        results = op(*args, **kwargs)
        if not op.is_view:
            self._own.update(set(map(_storage, tensors_among(results))) - self._seen)
        elif not isinstance(args[0], FakeTensor):
            self._seen.update(map(_storage, tensors_among(results)))
        if kernel and call:
            self._donate(kernel, args, kwargs)
            self.calls[name, call] = op, args, kwargs
            told = [(x.dtype, tuple(x.shape)) for x in tensors_among(results)]
            if told != (given := kernel.results(call)):
                message = f"its fake kernel gives {told}, but it gives {given}"
                self.find(Category.FAKE_KERNEL_MISMATCH, Phase.CONTRACTS, name, message)
        return results


class _Stop(Exception):
    """An op cannot be traced, so nothing is known of what follows it."""


def _gradient_error(op: Any, args: Any, kwargs: Any) -> float:
    """The gap between the gradient and a central difference along a random direction, as a
    share of their size. The arguments are random, and integers are zero."""
    generator = torch.Generator().manual_seed(0)

    def like(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return torch.zeros(x.shape, dtype=x.dtype, device="tpu")
        return (torch.rand(x.shape, generator=generator, device="cpu") + 0.25).to("tpu", x.dtype)

    leaves, structure = tree_flatten(tree_map_only(torch.Tensor, like, (args, kwargs)))
    floats = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and x.is_floating_point()]

    def outputs(points: list[torch.Tensor]) -> list[torch.Tensor]:
        given = [dict(zip(floats, points, strict=True)).get(i, x) for i, x in enumerate(leaves)]
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, tree_unflatten(given, structure))
        return [x for x in tensors_among(op(*args, **kwargs)) if x.is_floating_point()]

    points = [leaves[i].requires_grad_() for i in floats]
    results = outputs(points)
    weights = list(map(like, results))
    grads = torch.autograd.grad(results, points, weights, allow_unused=True)
    worst = 0.0
    for i, grad in enumerate(grads):
        if grad is None:
            continue
        point, direction = points[i].detach(), like(grad)
        step = torch.finfo(point.dtype).eps ** (1 / 3) * direction
        ends = [point + step, point - step]
        with torch.no_grad():
            above, below = (outputs([*points[:i], end, *points[i + 1 :]]) for end in ends)
        terms = [
            (a.float() - b.float()) * weight.float()
            for a, b, weight in zip(above, below, weights, strict=True)
        ]
        predicted = grad.float() * (ends[0].float() - ends[1].float())
        gap = sum(x.sum() for x in terms) - predicted.sum()
        scale = torch.maximum(
            predicted.abs().sum(), torch.stack([x.abs().sum() for x in terms]).sum()
        )
        worst = max(worst, float((gap.abs() / scale).nan_to_num(0)))
    return worst


def _check_gradients(watcher: _Watcher) -> None:
    for (name, _), (op, args, kwargs) in watcher.calls.items():
        if torch._library.custom_ops.OPDEFS[name]._backward_fn is None:
            continue
        try:
            if custom_op.kernels[name].has_several_ranks:
                raise RuntimeError("it runs on several ranks")
            with torch.enable_grad():
                error = _gradient_error(op, args, kwargs)
        except (RuntimeError, ValueError) as failure:
            message = f"its gradient was not checked: {failure}"
            watcher.find(Category.VERIFICATION_INCOMPLETE, Phase.AUTOGRAD, name, message)
            continue
        if error > 0.05:
            message = f"its gradient is {error:.0%} away from the differences of its results"
            watcher.find(Category.AUTOGRAD_PARITY_MISMATCH, Phase.AUTOGRAD, name, message)


def _watch(target: Callable[..., Any], args: Any, kwargs: Any, chip: str) -> _Watcher:
    fakes = FakeTensorMode(allow_non_fake_inputs=True)
    args, kwargs = tree_map_only(torch.Tensor, fakes.from_tensor, (args, kwargs))
    watcher, saved = _Watcher(chip, tensors_among(args, kwargs)), []

    def save(x: torch.Tensor) -> torch.Tensor:
        saved.append(x)
        return x

    try:
        with fakes, watcher, torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            watcher.use("the caller, to whom it is returned", target(*args, **kwargs))
        watcher.use("the backward pass", saved)
    except _Stop:
        pass
    return watcher


def verify(
    target: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mode: VerificationMode = VerificationMode.FULL,
    options: VerificationOptions | None = None,
) -> VerificationReport:
    """Checks an op from `jax_op`, anything that calls such ops, or a JAX function of arrays.

    The example arguments may be on any device, and are left as they are.
    """
    if not callable(target) or not isinstance(mode, VerificationMode):
        raise TypeError(
            f"verify expected a callable and a VerificationMode, but got {target!r} and {mode!r}"
        )
    options = options or VerificationOptions()
    chip = chips.KINDS[options.tpu_version] if options.tpu_version else chips.for_export()
    args = (args,) if isinstance(args, (torch.Tensor, *_ARRAYS)) else tuple(args)
    given = args, dict(kwargs or {})
    phases = [Phase.CONTRACTS, Phase.LOWERING]
    if any(isinstance(x, _ARRAYS) for x in tree_leaves(given)):

        def stand_in(x: Any) -> Any:
            if not isinstance(x, _ARRAYS):
                return x
            return torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device="meta")

        watcher = _Watcher(chip, [])
        name = getattr(target, "__name__", "the function")
        watcher.lower(Kernel(name, target, []), *tree_map(stand_in, given))
    else:
        watcher = _watch(target, *given, chip)
        phases.append(Phase.FX_GRAPH)
        if mode is VerificationMode.FULL and options.check_autograd:
            _check_gradients(watcher)
            phases.append(Phase.AUTOGRAD)
    return VerificationReport(tuple(watcher.findings), tuple(phases))
